import gc
from dataclasses import replace
from types import FunctionType, ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from toys import Bowl, Knobs, blobs, spy, weights_of

from fedley import Part, Refused
from fedley.data import Dataset, Split
from fedley.engine.federation import Federation
from fedley.engine.jobs import train_clients
from fedley.engine.messages import TurnInput
from fedley.executors.pool import Pool
from fedley.runs.planning import make_plan
from fedley.runs.population import populate
from fedley.runs.request import read_request


def test_each_weighting_and_rescaling_part_sees_its_own_server_state(train):
    seen = {}

    def part(name, hook):
        members = {
            "name": name,
            "begin_round": lambda self, server: server.state.update(owner=name),
            hook: lambda self, update: seen.update({name: dict(update.state)}) or 1,
        }
        return type("Own", (Part,), {"__module__": __name__, **members})()

    train(counts=[4], method=[part("a", "rescale"), part("b", "weighting"), part("c", "rescale")])
    assert seen == {name: {"owner": name} for name in "abc"}


def test_a_part_can_train_in_prepare_and_leaves_no_gradient_to_the_next_client(train):
    def prepare(client):
        module = client.model.module
        with torch.enable_grad():
            (module.w - 5).square().sum().backward()
        torch.optim.SGD([module.w], lr=0.25).step()

    assert weights_of(train(counts=[2, 2, 2], model=Knobs, method=spy(prepare=prepare)))["w"].tolist() == [3, 3]


def test_gradients_are_off_in_prepare(train):
    def in_place(client):
        client.state["calls"] = client.state.get("calls", 0) + 1
        client.model.parameters.add_(client.state["calls"])
        client.model.module.w.mul_(3)

    assert weights_of(train(counts=[2], model=Knobs, method=spy(prepare=in_place)))["w"].tolist() == [6, 6]
    anchored = spy(
        prepare=lambda client: client.scratch.update(kept=SimpleNamespace(w=2 * client.model.module.w)),
        penalty=lambda client, batch, outputs: (client.model.module.w - client.scratch["kept"].w).square().sum(),
    )
    assert weights_of(train(counts=[2], model=Knobs, method=anchored, lr=0.25))["w"].tolist() == [1.5, 1.5]


@pytest.mark.parametrize("steps", [None, 3])
def test_a_client_shows_its_local_steps(train, steps):
    seen = []
    train(
        counts=[2], model=Knobs, local_steps=steps, method=[Bowl(), spy(prepare=lambda c: seen.append(c.local_steps))]
    )
    assert seen == [steps]


def reachable_from(start):
    found, waiting = {}, [start]
    while waiting:
        if id(each := waiting.pop()) not in found and not isinstance(each, type | ModuleType | FunctionType):
            found[id(each)] = each
            waiting += gc.get_referents(each)
    return found.values()


def test_no_test_sample_can_be_reached_from_a_client_an_update_or_a_generator(train):
    data, sizes = blobs([20, 20, 20]), []

    def look(side):
        objects = reachable_from(side)
        assert not any(isinstance(each, Dataset) for each in objects)
        sizes.append({len(each) for each in objects if isinstance(each, Split)})

    watcher = spy(generate=lambda client, label, count: look(client), prepare=look, rescale=lambda u: look(u) or 1)
    train(data=data, clients=2, alpha=0.1, rounds=2, method=["fedeas", watcher])
    assert len(sizes) > 8
    assert set().union(*sizes) == {len(data["x_train"])}


def test_a_turn_needs_no_other_client_s_samples(tmp_path):
    request = read_request({"data": blobs([30, 30]), "clients": 3, "alpha": "iid", "method": "scaffold+fedper+topk"})
    plan = make_plan(request, populate(request))
    federation = Federation(plan, Pool(1), tmp_path)
    federation.call("begin_stage")
    broadcast = replace(federation.broadcast(), offers=federation._offers())
    own = (plan.stream.owners == 1)[:, None]
    train = replace(plan.dataset.train, inputs=np.where(own, plan.dataset.train.inputs, np.float32("nan")))
    alone = replace(plan, dataset=replace(plan.dataset, train=train, test=None))
    expected, found = (train_clients(each, broadcast, [TurnInput(1)])[1].mean.parameters for each in (plan, alone))
    assert expected.any()
    assert torch.equal(found, expected)


@pytest.mark.parametrize("name", ["coefficients", "reveals", "end_round"])
def test_a_helper_with_a_hook_s_name_is_refused(train, name):
    with pytest.raises(Refused, match=f"{name} does not fit the hook"):
        train(counts=[2], method=type("Mine", (Part,), {name: lambda self, one, other: None, "__module__": __name__}))


def test_a_misspelt_hook_is_refused(train):
    with pytest.raises(Refused, match=r"defines 'local_pass', which is not a hook. Did you mean 'local_passes'"):
        train(counts=[2], method=spy(local_pass=print))
