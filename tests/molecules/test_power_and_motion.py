import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from toys import Knobs, blobs, returning, spy, vector_of, weights_of

from fedley import Origin, Part, Refused
from fedley.methods.motion import merge
from fedley.methods.power import Power, cover, expertise
from fedley.testing import check_contract

TOY = {"data": "toy-molecules", "model": "linear", "clients": 2, "alpha": "iid", "tasks": 3, "memory": 24}


def test_coverage_picks_the_sample_that_reaches_most_and_then_what_is_left():
    points = torch.tensor([[0], [0.1], [0.2], [5]])
    mean_distance = (0.1 + 0.2 + 5 + 0.1 + 4.9 + 4.8) / 6
    assert cover(points, 0.15 / mean_distance, 9).tolist() == [1, 3, 0, 2]


def test_expertise_fades_by_stage_and_is_shared_among_the_clients_that_answered():
    # Client, stage, group, count.
    table = np.array([[1, 0, 4, 10], [2, 1, 4, 7], [3, 1, 5, 9]])
    assert expertise(table, [1, 2], stage=1, decay=0.3) == pytest.approx(np.array([[0.3, 0.3, 0], [0.7, 0.7, 0]]) / 2)
    assert expertise(table, [1, 3], stage=1, decay=0.3) == pytest.approx(np.array([[0.5, 0.5, 0], [0, 0, 1]]))


@pytest.mark.parametrize("changes", [{"power": {"server_steps": 0}}, {"clients": 1}])
def test_power_with_no_memory_and_nothing_to_distil_is_fedavg(train, changes):
    settings = TOY | {"memory": 0} | changes
    found, expected = (vector_of(train(method=method, **settings)) for method in ("power", "fedavg"))
    assert torch.allclose(found, expected, atol=1e-5)


class Uploads(Part):
    def upload(self, client, delta):
        return torch.full_like(delta, [1.0, -1.0][client.id])


def zeros(shape, outputs):
    layers = nn.Sequential(nn.Linear(shape[0], 3), nn.Sigmoid(), nn.Linear(3, outputs))
    for tensor in layers.parameters():
        nn.init.zeros_(tensor)
    return layers


def test_the_server_moves_the_last_layer_alone_toward_the_client_that_knows_more(train):
    run = train(counts=[30, 10], model=zeros, method=["power", Uploads()])
    tensors = load_file(run.folder / "model.safetensors")
    # The mean is 0.75 − 0.25, and each of three Adam steps on a constant gradient is 0.01.
    assert tensors["0.weight"].unique().tolist() == [0.5]
    assert torch.cat([tensors["2.weight"].flatten(), tensors["2.bias"]]).tolist() == pytest.approx([0.53] * 8, abs=1e-5)
    assert run.rounds[0]["weights"] == [0.75, 0.25]


@pytest.mark.parametrize(("rate", "bias"), [(4, 1), (1000, 0.5)])
def test_the_server_shortens_a_move_that_overshoots(train, rate, bias):
    """The loss is least at the first client's 1, an eighth of a step of 4 from the mean."""
    run = train(counts=[30, 10], model=zeros, method=[Power(server_steps=1, server_lr=rate), Uploads()])
    assert weights_of(run)["2.bias"].tolist() == pytest.approx([bias] * 2, abs=1e-4)


def test_the_server_keeps_the_last_prototypes_of_each_stage(train):
    tables = []

    class Watched(Power):
        def end_round(self, server):
            tables.append(sorted(server.state["table"][:, :2].tolist()))

    train(**TOY | {"tasks": 2}, rounds=2, method=Watched())
    assert tables == [[[0, 0], [1, 0]]] * 2 + [[[0, 0], [0, 1], [1, 0], [1, 1]]] * 2


def test_a_client_keeps_the_samples_that_cover_most(train):
    data, kept = blobs([12] * 4), []
    twins = [12 * label + place for label in range(4) for place in (3, 7)]
    data["x_train"][twins[::2]] = data["x_train"][twins[1::2]]
    watcher = spy(report=lambda client: kept.extend(client.trained_on[client.trained_on.origins > 0].rows))
    settings = {"model": "linear", "clients": 1, "tasks": 2, "reserve": 0, "memory": 2}
    train(data=data, method=[Power(radius=1e-4), watcher], **settings)
    assert len(set(kept)) == 2
    assert set(kept) <= set(twins)


class Memory(Part):
    def report(self, client):
        past = client.trained_on[client.trained_on.origins == Origin.REPLAYED]
        kept = past[np.unique(past.rows, return_index=True)[1]]
        client.note("replayed share", len(past) / len(client.trained_on))
        client.note("kept", len(kept))
        client.note("positive", (kept.targets() == 1).any(1).sum())
        client.note("tasks", len(np.unique(client.tasks_of(kept))))


def test_power_fills_half_of_its_batches_from_a_memory_that_is_half_positives(train):
    notes = train(method=["power", Memory()], **TOY | {"memory": 12}).rounds[-1]["notes"]
    assert [notes[f"memory.{key}"] for key in ("replayed share", "kept", "positive", "tasks")] == [
        [0.5] * 2,
        [12] * 2,
        [6] * 2,
        [2] * 2,
    ]


def test_beta_weighs_the_current_task_and_the_rest_the_memory(train):
    seen = []

    class Watched(Power):
        def objective(self, client, batch, outputs):
            loss, past = super().objective(client, batch, outputs), batch.origins == Origin.REPLAYED
            if past.any():
                own = [nn.functional.cross_entropy(outputs.logits[rows], batch.labels[rows]) for rows in (~past, past)]
                seen.append((loss.item(), (0.2 * own[0] + 0.8 * own[1]).item()))
            return loss

    train(data=blobs([20] * 4), clients=1, tasks=2, batch_size=100, method=Watched(beta=0.2))
    assert len(seen) == 1
    assert seen[0][0] == pytest.approx(seen[0][1])


def test_power_refuses_a_last_layer_that_it_cannot_train(train):
    def model(shape, outputs):
        return nn.Sequential(nn.Linear(shape[0], 3), nn.Linear(3, outputs).requires_grad_(False))

    with pytest.raises(Refused, match="last layer, which is frozen"):
        train(counts=[10], model=model, method="power")


@pytest.mark.parametrize(("factor", "share"), [(1, 1), (0.1, 0.1)])
def test_equal_updates_move_their_largest_tenth(factor, share):
    delta = torch.tensor(np.random.default_rng(0).normal(size=1000))
    step = merge([delta] * 10, [factor] * 10, 0.1)
    largest = delta.abs().argsort(descending=True)
    assert set(step.nonzero().flatten().tolist()) == set(largest[:99].tolist())
    assert step[largest[1:99]].tolist() == pytest.approx((share * delta[largest[1:99]]).tolist())
    assert step[largest[0]].abs() == pytest.approx(share * delta[largest[1]].abs())


def test_opposite_updates_move_nothing_and_many_do_not_overflow():
    delta = torch.randn(200, generator=torch.Generator().manual_seed(0))
    assert not merge([delta, -delta], [1, 1], 0.1).any()
    assert merge([delta] * 800, [1] * 800, 0.1).isfinite().all()


def test_the_merge_follows_its_formula_where_clients_differ():
    vectors = np.array([[0.1, -0.4, 0.8, 0.2, 0.9], [0.5, 0.1, 0.3, -0.6, 0.2]])
    sizes = np.array([[0.1, 0.4, 0.8, 0.2, 0.8], [0.5, 0.1, 0.3, 0.5, 0.2]])
    merit = np.exp(2 * ((sizes - 0.1) / [[0.7], [0.4]]) ** 2) * np.tanh(vectors * vectors.sum(0))
    above = merit - merit.min(1, keepdims=True)
    shares = above / above.max(1, keepdims=True)
    expected = (shares * np.sign(vectors) * sizes).sum(0) / shares.sum(0)
    assert merge(list(torch.tensor(vectors / [[2], [0.5]])), [2, 0.5], 1).tolist() == pytest.approx(expected)


def test_motion_s_step_does_not_shrink_with_the_clients_unless_asked(train):
    def step(**settings):
        return vector_of(train(counts=[20] * 4, model="linear", **settings))

    start = step(dropout=1)
    ours, released = (step(method="motion", motion={"ratio": 0.5, "released_scale": flag}) - start for flag in (0, 1))
    assert ours.norm() / released.norm() == pytest.approx(4, rel=0.05)


def test_motion_replays_a_reservoir_of_all_its_earlier_tasks(train):
    notes = train(method=["motion", Memory()], **TOY).rounds[-1]["notes"]
    assert (notes["memory.kept"], notes["memory.tasks"]) == ([24] * 2, [2] * 2)


def test_motion_leaves_batch_norm_s_statistics_to_the_plain_mean(train):
    run = train(counts=[10, 30], model=Knobs, method=["motion", returning(running_mean=[0, 4])])
    assert weights_of(run)["norm.running_mean"].item() == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "method"),
    [
        ("gin-virtual", "power"),
        ("gin-4x128", "motion"),
        ("gin", "replay+derpp+ewc+fedlbw+fedprox+scaffold+moon"),
        ("mlp", "power"),
    ],
)
def test_the_contract_holds_on_molecules(model, method):
    check_contract(method, data="toy-molecules", model=model, local_steps=2, memory=20, ewc={"samples": 3})
