"""FedLBW's baselines and diagnostics, and the other static methods, against values worked out by hand."""

import math
from types import SimpleNamespace as Fake

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from toys import Bowl, Knobs, blobs, returning, seed_whose_first_round_loses, spy, vector_of, weights_of

from fedley import Part, Refused
from fedley.methods.fednova import gradient_total
from fedley.methods.fedntd import FedNTD

SKEWED = [[30, 2, 0], [1, 9, 14], [5, 0, 3]]
#: A gradient of 1 for every weight of `Knobs`.
SLOPE = spy(objective=lambda client, batch, outputs: client.model.module.w.sum())


def final_w(run):
    return weights_of(run)["w"][0].item()


def moving(*changes):
    """A part by which each client moves every parameter by its own amount."""

    class Moving(Part):
        def upload(self, client, delta):
            return torch.full_like(delta, changes[client.id])

    return Moving()


class Guesser(nn.Module):
    """Always gives the logits (w, 0), from w = 0."""

    def __init__(self, shape, outputs):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(1))

    def forward(self, inputs):
        return (self.w * torch.tensor([1.0, 0.0])).expand(len(inputs), 2)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("fedavgm", {"momentum": 0}),
        ("fedlc", {"tau": 0}),
        ("logit-adjust", {"tau": 0}),
        ("fedntd", {"beta": 0}),
        ("fednova", {}),
        ("fedlaw", {"epochs": 0}),
    ],
)
def test_method_reduces_to_fedavg(train, method, settings):
    shared = {"data": blobs([50, 50, 50]), "clients": 3, "model": "linear", "rounds": 2, "local_steps": 3}
    reduced = train(method=method, **{method: settings}, **shared)
    torch.testing.assert_close(vector_of(reduced), vector_of(train(**shared)))


def test_equal_ignores_sizes(train):
    assert final_w(train(counts=[1, 3], model=Knobs, method=["equal", returning([0, 4])])) == 2


def test_central_is_one_client_with_all_the_data_and_no_network(train):
    shared = {"model": "linear", "rounds": 2, "batch_size": 64}
    central = train(counts=SKEWED, method="central", participation=0.3, dropout=1, link_speed=1, **shared)
    torch.testing.assert_close(vector_of(central), vector_of(train(counts=[np.sum(SKEWED, axis=0)], **shared)))
    assert [central.summary[key] for key in ("bytes_up", "bytes_down", "simulated_seconds")] == [0, 0, None]


@pytest.mark.parametrize(("nesterov", "steps"), [(False, [1, 1.5, 1.75]), (True, [1.5, 1.75, 1.875])])
def test_fedavgm_under_a_constant_update(train, nesterov, steps):
    settings = {"momentum": 0.5, "lr": 2, "nesterov": nesterov}
    run = train(counts=[2], model=Knobs, method=["fedavgm", moving(0.25)], fedavgm=settings, rounds=3)
    assert final_w(run) == pytest.approx(1 + 2 * 0.25 * sum(steps))


@pytest.mark.parametrize("method", ["fedavgm", "fedadam", "fednova"])
def test_a_server_step_leaves_buffers_to_the_mean(train, method):
    run = train(counts=[1, 3], model=Knobs, method=[method, returning(running_var=[4, 0])], batch_size=1, rounds=2)
    assert weights_of(run)["norm.running_var"].item() == pytest.approx(1)


@pytest.mark.parametrize(("method", "second"), [("fedadam", 0.99e-4 + 1e-4), ("fedyogi", 2e-4)])
def test_adaptive_servers_first_two_steps(train, method, second):
    one, two = (final_w(train(counts=[2], model=Knobs, method=[method, moving(0.1)], rounds=n)) for n in (1, 2))
    assert one - 1 == pytest.approx(0.009091, abs=1e-6)
    assert two - one == pytest.approx(0.01 * 0.019 / (second**0.5 + 1e-3), abs=1e-6)


def test_gradient_total_has_the_closed_forms():
    assert [gradient_total(steps, 0.9) for steps in (1, 2, 3, 10)] == pytest.approx([1, 2.9, 5.61, 41.381], abs=1e-3)
    assert gradient_total(7, 0) == 7
    assert gradient_total(7, 0, 0.1) == pytest.approx((1 - 0.9**7) / 0.1)


@pytest.mark.parametrize(("method", "step"), [("fednova", 3.75), ("fedavg", 4.5)])
def test_fednova_normalises_by_steps(train, method, step):
    one_or_four = spy(data=lambda client, samples: samples[: (1, 4)[client.id]])
    run = train(counts=[4, 4], model=Knobs, method=[method, one_or_four, moving(1, 8)], batch_size=1)
    assert final_w(run) == pytest.approx(1 + step)


@pytest.mark.parametrize(("momentum", "mu"), [(0.9, 0), (0, 2), (0.9, 2)])
def test_fednova_reads_the_true_gradient_off_any_sgd(train, momentum, mu):
    settings = {"momentum": momentum, "fedprox": {"mu": mu}, "lr": 0.01, "batch_size": 1}
    run = train(counts=[1, 3], model=Knobs, method=["fednova", "fedprox", SLOPE], **settings)
    assert final_w(run) == pytest.approx(1 - 0.01 * (1 / 4 + 3 / 4 * (5.61 if momentum else 3)))


def test_fednova_rejects_an_update_whose_coefficients_cancel(train):
    run = train(counts=[1, 2], model=Knobs, method="fednova+fedprox", fedprox={"mu": 4}, lr=0.5, batch_size=1)
    assert (run.rounds[0]["returned"], run.rounds[0]["rejected"]) == ([0], [1])


@pytest.mark.parametrize("method", ["fednova", "scaffold"])
def test_adam_is_refused_where_an_update_must_be_a_sum_of_gradients(train, method):
    with pytest.raises(Refused, match="Set optimizer = sgd"):
        train(method=method, optimizer="adam")


@pytest.mark.parametrize("extra", [{}, {"participation": 0.5, "stragglers": 0.3}, {"lr_decay": 0.99}])
def test_scaffold_with_momentum_reaches_the_optimum(train, extra):
    bowls = Bowl(curvatures=(1, 4, 2, 0.5), bottoms=(0, 2, -1, 5))
    settings = {"model": Knobs, "local_steps": 10, "lr": 0.01, "momentum": 0.9, "rounds": 40, "eval_every": 40}
    run = train(counts=[2, 2, 2, 2], method=["scaffold", bowls], **settings | extra)
    assert final_w(run) == pytest.approx((8 - 2 + 2.5) / 7.5, abs=2e-3 if extra else 1e-5)


def test_scaffolds_variate_is_the_mean_gradient_under_momentum_and_a_pull(train):
    settings = {"momentum": 0.9, "fedprox": {"mu": 2}, "local_steps": 6}
    variates = []
    watcher = spy(
        objective=lambda client, batch, outputs: 3 * client.model.module.w.sum(),
        end_round=lambda server: variates.append(server._engine.states["scaffold"]["variate"].tolist()),
    )
    train(counts=[2], model=Knobs, method=["scaffold", "fedprox", watcher], **settings)
    assert variates == [pytest.approx([3, 3], rel=1e-5)]


@pytest.mark.parametrize(
    ("counts", "weights"),
    [([[90, 10], [30, 70], [0, 100]], [0.0363, 0.9246, 0.0391]), ([[3, 1], [6, 2], [30, 10]], [1 / 3] * 3)],
)
def test_feddkw_weights_by_inverse_divergence_in_every_round(train, counts, weights):
    run = train(counts=counts, model=Knobs, method="feddkw", rounds=2, local_steps=1)
    assert [record["weights"] for record in run.rounds] == [pytest.approx(weights, abs=1e-4)] * 2


def test_feddkw_pools_only_the_clients_heard(train):
    seed = seed_whose_first_round_loses([2], 3, 0.3)
    run = train(counts=[[9, 1], [1, 9], [0, 50]], model=Knobs, method="feddkw", dropout=0.3, seed=seed)
    assert run.rounds[0]["weights"] == pytest.approx([0.5, 0.5])


def test_fedlaw_follows_adam_on_the_merged_models_loss(train):
    sent = torch.tensor([0.5, -0.25, 6.0])
    method = ["fedlaw", returning(sent[:, None].tolist())]
    run = train(data=blobs([50, 50]), clients=3, alpha="iid", model=Guesser, method=method, fedlaw={"epochs": 25})

    scale, scores = torch.zeros((), requires_grad=True), torch.zeros(3, requires_grad=True)
    optimiser = torch.optim.Adam([scale, scores], lr=0.01, betas=(0.5, 0.999))
    halving = torch.optim.lr_scheduler.StepLR(optimiser, 20, 0.5)
    for _ in range(25):
        optimiser.zero_grad()
        # The loss on a balanced proxy.
        (2 * (scale.exp() * scores.softmax(0) @ sent / 2).cosh()).log().backward()
        optimiser.step()
        halving.step()
    weights, gamma = scores.softmax(0).tolist(), scale.exp().item()
    assert weights[2] < 1 / 3
    assert run.rounds[0]["weights"] == pytest.approx(weights, rel=1e-4)
    assert run.rounds[0]["notes"]["fedlaw.gamma"] == pytest.approx(gamma, rel=1e-4)
    assert final_w(run) == pytest.approx(gamma * np.dot(weights, sent.tolist()), rel=1e-4)


def test_fedlaw_shrinks_the_whole_model_and_measures_batch_norm_anew(train):
    def model(shape, outputs):
        return nn.Sequential(nn.Linear(shape[0], 3), nn.BatchNorm1d(3), nn.Linear(3, outputs))

    seen = []
    watcher = spy(end_round=lambda server: seen.append(server.proxy.inputs()))
    shared = {"data": blobs([50, 50]), "clients": 1, "model": model}
    run = train(method=["fedlaw", watcher], **shared)
    merged, gamma = weights_of(run), run.rounds[0]["notes"]["fedlaw.gamma"]
    assert abs(gamma - 1) > 0.01
    torch.testing.assert_close(merged["0.weight"], gamma * weights_of(train(**shared))["0.weight"])
    hidden = seen[0] @ merged["0.weight"].T + merged["0.bias"]
    torch.testing.assert_close((merged["1.running_mean"], merged["1.running_var"]), (hidden.mean(0), hidden.var(0)))


def test_fedlaw_is_refused_with_rescaled_models(train):
    with pytest.raises(Refused, match="rescales them"):
        train(method="fedlaw+fednova")


@pytest.mark.parametrize(
    ("method", "offsets"), [("fedlc", [-1 / 2, -1, -100]), ("logit-adjust", np.log([17, 2, 1]).tolist())]
)
def test_offsets_follow_the_counts_of_the_whole_round(train, method, offsets):
    seed = seed_whose_first_round_loses([1], 2, 0.5)
    run = train(counts=[[16, 1, 0], [0, 0, 5]], model=Knobs, method=method, batch_size=4, dropout=0.5, seed=seed)
    expected = cross_entropy(torch.tensor([offsets] * 17), torch.tensor([0] * 16 + [1]))
    assert run.rounds[0]["loss"] == pytest.approx(expected.item())


@pytest.mark.parametrize("method", ["fedlc", "logit-adjust"])
def test_offsets_of_equal_counts_change_nothing(train, method):
    offset, plain = (train(counts=[[5, 5], [9, 9]], model="linear", method=each) for each in (method, "fedavg"))
    torch.testing.assert_close(vector_of(offset), vector_of(plain))


def not_true_distillation(local, teacher, label, **settings):
    """The penalty and its gradient, for one sample."""
    logits = torch.tensor([local], requires_grad=True)
    client = Fake(augments=True, received=lambda inputs: Fake(logits=torch.tensor([teacher])))
    penalty = FedNTD(**settings).penalty(client, Fake(inputs=None, labels=torch.tensor([label])), Fake(logits=logits))
    penalty.backward()
    return penalty.item(), logits.grad[0].tolist()


@pytest.mark.parametrize("augment", ["none", lambda inputs: -inputs])
def test_fedntds_teacher_sees_the_inputs_of_each_step(train, augment):
    pairs = []

    class Watched(FedNTD):
        def penalty(self, client, batch, outputs):
            found = super().penalty(client, batch, outputs)
            pairs.append((found, super().penalty(Fake(augments=True, received=client.received), batch, outputs)))
            return found

    train(counts=[[5, 4, 6], [2, 7, 3]], model="linear", batch_size=4, epochs=2, augment=augment, method=Watched())
    found, expected = map(torch.stack, zip(*pairs, strict=True))
    assert expected.max() > 1e-4
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-4)


def test_fedntd_distils_all_classes_but_the_true_one():
    penalty, gradient = not_true_distillation([0.0, 7.0, 0.0], [2 * math.log(3), -4.0, 0.0], 1, beta=3, temperature=2)
    assert penalty == pytest.approx(3 * 4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5)), rel=1e-5)
    assert gradient == pytest.approx([-1.5, 0, 1.5], rel=1e-5)
    assert not_true_distillation([1.0, 2.0, 5.0], [1.0, 2.0, 5.0], 0)[0] == 0
    assert not_true_distillation([1.0, 2.0], [9.0, -3.0], 0)[0] == 0


@pytest.mark.parametrize(
    ("method", "settings", "values", "expected"),
    [
        ("median", {}, [0, 1, 2.5, 4.5, 100], 2.5),
        ("median", {}, [0, 1, 2.5, 100], 1.75),
        ("median", {}, [0, 1, math.nan, 100], 1),
        ("trimmed-mean", {}, [0, 1, 2.5, 4.5, 100], 8 / 3),
        ("trimmed-mean", {"f": 0}, [0, 1, 2.5, 4.5, 100], 21.6),
        ("krum", {}, [0, 1, 2.5, 4.5, 100], 1),
        ("krum", {"keep": 2}, [0, 1, 2.5, 4.5, 100], 1.75),
        ("krum", {}, [1e30, 1, 2.5, 4.5, 0], 1),
        ("krum", {}, [0, 3], 1.5),
    ],
)
def test_robust_aggregators_ignore_sizes(train, method, settings, values, expected):
    sizes = range(2, 2 + len(values))
    run = train(counts=list(sizes), model=Knobs, method=[method, returning(values)], **{method: settings})
    assert final_w(run) == pytest.approx(expected)


def test_the_median_is_by_coordinate_and_krum_by_whole_update(train):
    sent = returning([[0, 9], [1, 0], [2, 1], [3, 3], [9, 2]])
    median, krum = (train(counts=[2] * 5, model=Knobs, method=[each, sent]) for each in ("median", "krum"))
    assert (weights_of(median)["w"].tolist(), median.rounds[0]["weights"]) == ([2, 2], None)
    assert (weights_of(krum)["w"].tolist(), krum.rounds[0]["weights"]) == ([2, 1], [0, 0, 1, 0, 0])


@pytest.mark.parametrize(("method", "tolerated"), [("trimmed-mean", 2), ("krum", 1)])
def test_too_few_updates_tolerate_fewer_and_say_so(train, method, tolerated):
    run = train(counts=[2] * 5, model=Knobs, method=[method, returning([0, 1, 2.5, 4.5, 100])], **{method: {"f": 9}})
    assert run.rounds[0]["notes"] == {f"{method}.tolerated": tolerated}
    assert final_w(run) == {"trimmed-mean": 2.5, "krum": 1}[method]


def guessing(train, logits, **settings):
    method = ["fedlbw", returning([[logit] for logit in logits])]
    return train(data=blobs([200, 100]), clients=len(logits), alpha=2, model=Guesser, method=method, **settings)


def test_fedlbw_records_its_diagnostics(train):
    run = guessing(train, [2 * math.acosh(math.exp(loss) / 2) for loss in (2, 2.5, 4, 10)])
    notes, sizes = run.rounds[0]["notes"], np.sum(run.stream["counts"], axis=1)
    assert notes["fedlbw.delta"] == pytest.approx(0.2, rel=1e-5)
    assert notes["fedlbw.concentration"] == pytest.approx(4 * (0.4**2 + 0.32**2 + 0.2**2 + 0.08**2), rel=1e-5)
    assert notes["fedlbw.size_concentration"] == pytest.approx(4 * (sizes**2).sum() / sizes.sum() ** 2)
    assert run.summary["part_round_seconds"]["fedlbw"]["scoring"][0] > 0


def test_fedlbw_leaves_an_outlier_some_weight(train):
    run = guessing(train, [2 * math.acosh(math.exp(loss) / 2) for loss in [2.3] * 9 + [23]])
    assert run.rounds[0]["weights"][-1] == pytest.approx(1 / 91, rel=1e-4)


def test_fedlbw_ranks_on_balanced_clean_data_however_skewed_the_proxy(train):
    logits, settings = [-3, -1, 0.5, 2], {"reserve": 0.1, "proxy_size": 6, "fedlbw": {"alignment": True}}
    clean, skewed = (guessing(train, logits, **settings, proxy_alpha=each).rounds[0]["notes"] for each in (None, 1e-3))
    for notes in (clean, skewed):
        assert notes["fedlbw.clean_loss"] == pytest.approx(np.log(2 * np.cosh(np.divide(logits, 2))), rel=1e-5)
    # A proxy of one class ranks the clients by their logit, and balanced data by its size: 4, 2, 1, 3.
    assert (clean["fedlbw.spearman"], abs(skewed["fedlbw.spearman"])) == pytest.approx((1, 0.4))


def test_alignment_without_clean_samples_is_refused(train):
    with pytest.raises(Refused, match="Set proxy_size"):
        train(method="fedlbw", fedlbw={"alignment": True})
