"""Power-of-choice and Oort."""

import math

import numpy as np
import pytest
from toys import Knobs, blobs, spy

from fedley import Refused
from fedley.methods import oort
from fedley.methods.power_of_choice import PowerOfChoice, draw_by_weight

#: The bytes of `Knobs`.
MODEL = 24
#: Makes a linear model's logits (1, 0) for every input.
FAVOURING_CLASS_0 = spy(begin_stage=lambda server: server.model.split(server.model.parameters.zero_())[-1][0].add_(1))


class Told(PowerOfChoice):
    def loss(self, client):
        return {"loss": (0.2, 0.9, 0.5)[client.id]}


def test_the_candidates_with_the_highest_losses_train_and_count_equally(train):
    (record,) = train(counts=[2, 4, 8], model=Knobs, method=Told(candidates=3), participation=0.6).rounds
    assert (record["returned"], record["weights"]) == ([1, 2], [0.5, 0.5])


def test_the_loss_is_a_mean_over_the_clients_samples(train):
    counts = [[40, 10], [1, 1], [30, 0]]
    run = train(
        counts=counts, model="linear", method=[PowerOfChoice(candidates=3), FAVOURING_CLASS_0], participation=0.3
    )
    assert run.rounds[0]["selected"] == [1]


def test_polling_costs_downloads_four_bytes_each_and_a_forward_pass(train):
    clock = {"link_speed": 8e-6, "compute_speed": 1, "speed_spread": 0}
    (record,) = train(counts=[6] * 10, model=Knobs, method="power-of-choice", participation=0.3, **clock).rounds
    assert (record["bytes_down"], record["bytes_up"]) == (6 * MODEL, 6 * 4 + 3 * MODEL)
    assert record["simulated_seconds"] == pytest.approx((MODEL + 2 + 4) + (6 + MODEL))


def test_candidates_that_drop_out_pay_for_their_downloads(train):
    settings = {"counts": [6] * 10, "model": Knobs, "participation": 0.3, "dropout": 0.999}
    (record,) = train(method="power-of-choice", **settings).rounds
    assert (record["bytes_down"], record["bytes_up"]) == (6 * MODEL, 0)


def test_clients_are_drawn_in_proportion_to_their_weights():
    rng, weights = np.random.default_rng(0), np.array([1.0, 0, 3, 6])
    draws = np.array([draw_by_weight(rng, np.arange(4), weights, 9) for _ in range(2000)])
    assert np.bincount(draws[:, 0]) / 2000 == pytest.approx(weights / 10, abs=0.03)
    assert set(draws[:, -1]) == {1}


@pytest.mark.parametrize(
    ("method", "reason"),
    [
        (PowerOfChoice(candidates=1), "candidates is 1, but a round asks 2 clients"),
        ("power-of-choice+analytic", "analytic averages no updates"),
        ("power-of-choice+oort", "both hold the role 'select'"),
    ],
)
def test_a_selection_that_cannot_work_is_refused(train, method, reason):
    with pytest.raises(Refused, match=reason):
        train(counts=[2, 2], model="linear", method=method)


def test_oorts_utility_squares_each_samples_loss(train):
    utilities = []

    class Heard(oort.Oort):
        def receive(self, server, reply):
            utilities.append(float(reply.message["utility"]))

    run = train(counts=[[1, 1]], model="linear", method=[Heard(), FAVOURING_CLASS_0])
    low = math.log(1 + 1 / math.e)
    assert utilities == pytest.approx([2 * math.sqrt((low**2 + (low + 1) ** 2) / 2)])
    assert run.summary["bytes_up"] == run.summary["bytes_down"] + 4


def test_oorts_score_cuts_slow_clients_and_gives_quick_ones_nothing():
    speed = oort.speed_factors(np.array([2.0, 0.5]), 1.0, 2)
    assert oort.score(np.full(2, 0.5), 10, np.full(2, 5), speed) == pytest.approx([0.1786, 0.7146], abs=1e-4)
    assert oort.scaled(np.array([2, 6, np.nan, 10])).tolist() == [0, 0.5, 0.5, 1]
    assert oort.scaled(np.append(np.arange(99.0), 1000))[-2:].tolist() == [0.098, 0.098]


@pytest.mark.parametrize(
    ("gains", "percentile"),
    [([1] * 20, 10), ([1] * 41, 10), ([1] * 20 + [0.95] * 20, 15), ([1] * 20 + [2] * 20, 10), ([1] * 20 + [6] * 20, 5)],
)
def test_oorts_pacer_admits_slower_clients_when_the_utility_stalls(gains, percentile):
    assert oort.paced(10, np.array(gains, float)) == percentile


def test_oort_tries_everyone_and_then_favours_the_quick(train):
    clock = {"compute_speed": 1, "speed_spread": 0}
    run = train(counts=[2] * 5 + [20] * 15, model=Knobs, method="oort", participation=0.25, rounds=8, **clock)
    cohorts = [record["selected"] for record in run.rounds]
    assert set(map(len, cohorts)) == {5}
    assert set().union(*cohorts[:5]) == set(range(20))
    times = np.bincount(np.concatenate(cohorts[5:]), minlength=20)
    assert times[:5].mean() > 2 * times[5:].mean()


@pytest.mark.parametrize("method", ["oort", "power-of-choice"])
@pytest.mark.parametrize("target", ["regression", "multilabel"])
def test_selection_takes_any_target(train, method, target):
    data = blobs([20, 20])
    for split in ("train", "test"):
        inputs = data[f"x_{split}"]
        data[f"y_{split}"] = inputs[:, 0] if target == "regression" else (inputs[:, :3] > inputs[:, :3].mean(0)) * 1
    run = train(
        data=data, target=target, model="linear", method=method, clients=4, alpha="iid", participation=0.5, rounds=2
    )
    assert [len(record["returned"]) for record in run.rounds] == [2, 2]
