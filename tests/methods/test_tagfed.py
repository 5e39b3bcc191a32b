import math

import numpy as np
import pytest
import torch
from toys import blobs, spy

import fedley
from fedley.methods.shared import submodels
from fedley.methods.tagfed import TagFed
from fedley.parts.state import CPU, State
from fedley.training.network import Network


def watched(states, **settings):
    """TagFed, which adds client 0's state to `states` as each task ends."""

    class Watched(TagFed):
        def end_task(self, client):
            super().end_task(client)
            if client.id == 0:
                states.append(State(client.state.export(), CPU))

    return Watched(server_epochs=1, **settings)


def test_the_loss():
    logits, targets, teacher = torch.zeros(1, 2), torch.tensor([[1.0, 0]]), torch.tensor([[5 * math.log(3), 0]])
    divergence = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert TagFed().loss(logits, targets, teacher).item() == pytest.approx(0.9 * 2 * math.log(2) + 2.5 * divergence)


def test_four_tasks_each_keep_their_largest_quarter():
    state, layers, initial = State({}, CPU), [slice(0, 1000)], torch.arange(1003.0) * (-1) ** torch.arange(1003)
    for task in range(4):
        submodels.claim(state, task, initial, layers)
        assert (state["tags"] == task).sum() == 1000 - 250 * task
        submodels.prune(state, task, layers, 1 / (4 - task))
    assert state["tags"].tolist() == [*np.repeat([3, 2, 1, 0], 250), *[submodels.PRIVATE] * 3]
    assert submodels.assemble(state, 1).equal(initial * (torch.arange(1003) >= 500))


def test_the_mask_drops_a_frozen_weight_that_raises_the_loss():
    frozen, scores = torch.tensor([2.0, -2, 0]), torch.full((3,), submodels.FIRST_SCORE)
    mask, parameters = submodels.Mask(frozen == 0, frozen, scores, lr=0.006), torch.tensor([9.0, 9, 9])
    mask.learn(torch.ones(3))
    mask.impose(parameters)
    assert scores.tolist() == pytest.approx([0.004, 0.016, 0.01])
    assert parameters.tolist() == [0, -2, 9]


@pytest.mark.parametrize(("model", "shape"), [("mlp", (4,)), ("resnet8", (1, 4, 4))])
def test_later_tasks_leave_an_earlier_one_the_same_to_the_bit(train, model, shape):
    states, frozen_moved = [], []

    def check(client):
        if states:
            first = (states[0]["tags"] == int(states[0]["tags"].max()))[: len(client.model.parameters)]
            now, then = client.model.parameters[first], states[0]["weights"][: len(first)][first]
            frozen_moved.append(bool(((now != then) & (now != 0)).any()))

    class Decaying(type(watched(states))):
        def gradients(self, client, gradient):
            super().gradients(client, gradient)
            gradient += client.model.parameters

    method = [Decaying(server_epochs=1, mask_lr=0.01), spy(after_step=check)]
    run = train(data=blobs([8] * 6, shape), counts=[[8] * 6], tasks=3, rounds=2, model=model, method=method)
    first, _, last = run.stream["orders"][0]
    before, after = (submodels.assemble(state, first).view(torch.int32) for state in (states[0], states[-1]))
    assert before.equal(after)
    assert frozen_moved == [False] * 8
    assert run.summary["task_aware"]["af"] == 0
    assert not (states[-1]["tags"] == submodels.FREE).any()
    assert 0 < submodels.uses(states[-1], last)[states[-1]["tags"] == first].float().mean() < 1


def test_a_task_that_recurs_retrains_a_copy(train, monkeypatch):
    monkeypatch.setattr(fedley.Client, "task", property(lambda client: client.stage % 2))
    states = []
    train(counts=[[8] * 6], tasks=3, method=watched(states))
    _, before, after = states
    assert before["weights"].equal(after["weights"])
    assert submodels.assemble(before, 1).equal(submodels.assemble(after, 1))
    assert not after["0.copy"].equal(after["weights"][after["tags"] == 0])
    assert submodels.assemble(after, 0)[after["tags"] == 0].equal(after["0.copy"])


def test_stages_in_which_tasks_recur_are_left_no_weights(train):
    states = []
    train(counts=[[8] * 4], tasks=2, stages=5, method=watched(states))
    tags = states[-1]["tags"]
    assert (tags == 0).sum() == (tags == 1).sum() == (tags != submodels.PRIVATE).sum() / 2


def test_a_tasks_uploads_train_its_own_server_model_alone(train):
    models = []

    class Watched(TagFed):
        def end_round(self, server):
            models.append({key: value.clone() for key, value in server.state.items() if key.endswith("head.weight")})

    train(counts=[[8] * 4], tasks=2, rounds=2, method=Watched(server_epochs=1))
    (key,) = models[0]
    assert not models[0][key].equal(models[1][key])
    assert models[1][key].equal(models[3][key])
    assert len(models[3]) == 2


def test_the_servers_logits_follow_their_samples(train):
    seen = []

    class Watched(TagFed):
        def _distil(self, client):
            super()._distil(client)
            seen.append((self._goal(client).taught, client.inbox["logits"]))

    reverse = spy(data=lambda client, samples: samples[::-1])
    train(counts=[[3] * 4], tasks=2, method=[Watched(server_epochs=1), "replay", reverse])
    (logits, weights), sent = seen[-1]
    assert weights.tolist() == [0] * 6 + [1] * 6
    assert logits[6:].equal(sent.flip(0))


class PassByPass(TagFed):
    """Keeps no logits, since its predictor is its own."""

    name = "tagfed"

    def predictor(self, model, state, inputs):
        return super().predictor(model, state, inputs)


@pytest.mark.parametrize(
    ("stages", "eval_every", "room", "passes"), [(3, 2, 9999, 3), (3, 1, 9999, 6), (5, 2, 9999, 6), (3, 2, 0, 6)]
)
def test_a_finished_sub_model_is_scored_once(train, monkeypatch, stages, eval_every, room, passes):
    """One that is growing, whose task has recurred or that finds no room runs each time, for 3 more passes."""
    scored, logits = [], Network.logits
    monkeypatch.setattr("fedley.methods.tagfed._MOST_KNOWN", room)
    monkeypatch.setattr(fedley.Client, "task", property(lambda client: client.stage % 3))
    monkeypatch.setattr(Network, "logits", lambda model, samples: scored.append(1) or logits(model, samples))
    shared = {"counts": [[8] * 6, [5] * 6], "tasks": 3, "stages": stages, "rounds": 2, "eval_every": eval_every}
    once, each_time = (train(method=kind(server_epochs=1), **shared) for kind in (TagFed, PassByPass))
    assert len(scored) == 2 * passes
    scores = [[each.get("brier") for each in run.rounds] for run in (once, each_time)]
    assert scores[0] == scores[1]
    assert len({*scores[0]}) >= stages


def test_sub_models_with_equal_weights_keep_their_own_classes(train):
    shared = {"clients": 4, "tasks": 3, "rho": 1, "alpha": 0.5, "rounds": 2, "eval_every": 1, "lr": 1e-30}
    once, each_time = (train(method=kind(server_epochs=1), **shared) for kind in (TagFed, PassByPass))
    assert [each["brier"] for each in once.rounds] == [each["brier"] for each in each_time.rounds]


def test_it_learns_sends_no_weights_and_predicts_without_task_ids(train):
    run = train(tasks=2, clients=2, alpha="iid", rounds=4, eval_every=4, method="tagfed", tagfed={"server_epochs": 2})
    summary, held = run.summary, np.sum(run.stream["counts"])
    assert summary["task_aware"]["afa"] > max(0.8, summary["afa"])
    assert summary["afa"] > 0.55
    assert not summary["protocol"]["task_id"]
    assert summary["bytes_up"] == 4 * held * (4 * (200 + 5) + 8)
    assert summary["bytes_down"] == 4 * held * 4 * 5 + 8 * 2 * 8
    assert len(set(fedley.load(run).predict("digits", client=1).labels)) > 5


@pytest.mark.parametrize("other", ["fedprox", "ewc", "derpp"])
def test_parts_that_need_a_global_model_are_refused(train, other):
    with pytest.raises(fedley.Refused, match="no global model"):
        train(counts=[4], method=["tagfed", other])
