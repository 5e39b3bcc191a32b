"""FedBuff and FedAsync: their steps, their clock, and what they hold."""

import csv

import numpy as np
import pytest
import torch
from toys import Knobs, Stop, blobs, results_in, run, spy, stop_after, vector_of, weights_of

from fedley import Diverged, Refused
from fedley.core.settings import Settings
from fedley.engine import grouping, jobs
from fedley.engine.messages import SENT_MODEL
from fedley.engine.store import ClientStore
from fedley.methods.fedasync import FedAsync
from fedley.methods.fedbuff import FedBuff
from fedley.simulation.availability import Availability

#: The bytes of `Knobs`.
MODEL = 24
#: A client takes half a second for each of its samples.
CLOCK = {"model": Knobs, "compute_speed": 2, "speed_spread": 0}


def moving(*changes):
    """A part by which each client of `Knobs` moves its weights by its own amount."""
    return spy(upload=lambda client, delta: torch.full_like(delta, changes[client.id]))


def column(found, key):
    return [record.get(key) for record in found.rounds]


def test_clients_of_1_and_2_5_seconds_arrive_in_order_with_their_staleness(train):
    found = train(counts=[2, 5], method="fedasync", rounds=4, **CLOCK)
    assert column(found, "simulated_seconds") == [1, 2, 2.5, 3]
    assert column(found, "returned") == [[0], [0], [1], [0]]
    assert column(found, "staleness") == [[0], [0], [2], [1]]
    assert column(found, "selected") == [[0, 1], [0], [0], [1]]
    assert column(found, "bytes_down") == [2 * MODEL, 3 * MODEL, 4 * MODEL, 5 * MODEL]
    assert column(found, "bytes_up") == [MODEL, 2 * MODEL, 3 * MODEL, 4 * MODEL]
    with (found.folder / "clients.csv").open() as file:
        assert [(row["selected"], row["returned"]) for row in csv.DictReader(file)] == [("3", "3"), ("2", "1")]


@pytest.mark.parametrize(("quick", "expected"), [(0, 1.6), (1, 0.7 * 2.8 + 0.3 * 3)])
def test_fedasync_mixes_in_the_stale_model_and_not_its_change(train, quick, expected):
    found = train(counts=[2, 7], method=[FedAsync(mixing=0.6, exponent=0.5), moving(quick, 2)], rounds=4, **CLOCK)
    assert found.rounds[-1]["staleness"] == [3]
    assert weights_of(found)["w"].tolist() == pytest.approx([expected] * 2)


@pytest.mark.parametrize("lr", [1, 0.5])
def test_fedbuff_divides_the_discounted_changes_by_the_size_of_its_buffer(train, lr):
    seen = []
    method = [
        FedBuff(size=2, lr=lr),
        spy(
            upload=lambda client, delta: torch.full_like(delta, (2, 2, 4)[client.id]),
            end_round=lambda server: seen.append(float(server.model.parameters[0])),
        ),
    ]
    found = train(counts=[2, 4, 15], method=method, rounds=4, **CLOCK)
    assert (found.rounds[-1]["returned"], found.rounds[-1]["staleness"]) == ([0, 2], [0, 3])
    assert seen[3] - seen[2] == pytest.approx(2 * lr)


@pytest.mark.parametrize("other", ["", "+fedprox+topk", "+scaffold+fedper", "+fedavgm+replay+fedeas"])
def test_a_buffer_of_everyone_is_the_unweighted_mean(train, other):
    settings = {"data": blobs([20] * 4), "clients": 3, "model": "mlp", "tasks": 2, "rounds": 2, "dropout": 0.2}
    settings |= {"link_speed": 1, "compute_speed": 10, "stragglers": 0.5, "batch_size": 4}
    buffered, equal = (train(method=name + other, **settings) for name in ("fedbuff", "equal"))
    torch.testing.assert_close(vector_of(buffered), vector_of(equal))
    for key in ("selected", "returned", "bytes_up", "bytes_down", "synthetic_samples"):
        assert column(buffered, key) == column(equal, key)
    assert column(buffered, "simulated_seconds") == pytest.approx(column(equal, "simulated_seconds"))


def test_fedlbw_weighs_the_buffer(train):
    settings = {"data": blobs([40] * 2), "clients": 3, "model": "linear", "rounds": 2, "reserve": 0.2}
    buffered, alone = (train(method=name, **settings) for name in ("fedbuff+fedlbw", "fedlbw"))
    torch.testing.assert_close(vector_of(buffered), vector_of(alone))


def test_one_client_that_is_mixed_in_whole_trains_sequentially(train):
    settings = {"counts": [12], "model": "linear", "rounds": 3, "batch_size": 4}
    assert vector_of(train(method=FedAsync(mixing=1), **settings)).equal(vector_of(train(**settings)))


@pytest.mark.parametrize("other", ["fedavg", "topk", "ditto", "fedeas", "lwf", "fedrep"])
def test_the_clock_follows_what_each_turn_really_took(train, other):
    taken, sent_at = [], {}
    method = ["fedasync", other, spy(receive=lambda server, reply: taken.append(reply.duration))]
    settings = {"data": blobs([20] * 4), "clients": 3, "model": "mlp", "tasks": 2, "rounds": 4, "stragglers": 0.5}
    found = train(method=method, link_speed=1, compute_speed=10, batch_size=4, **settings)
    for record, duration in zip(found.rounds, taken, strict=True):
        # Exchanges between stages take time as well.
        if record["round"] in (1, 5):
            began = record["simulated_seconds"] - duration
        sent_at |= dict.fromkeys(record["selected"], began)
        began = record["simulated_seconds"]
        if record["round"] not in (4, 8):
            assert began == pytest.approx(sent_at[record["returned"][0]] + duration)


def test_a_client_trains_on_the_model_and_the_offer_that_it_downloaded(train):
    seen = []
    watcher = spy(
        send=lambda server: {"w": server.model.parameters},
        report=lambda client: seen.append(
            (client.id, float(client.received.parameters[0]), float(client.inbox["w"][0]))
        ),
        upload=lambda client, delta: torch.ones_like(delta),
    )
    train(counts=[2, 5], method=[FedBuff(size=1), watcher], rounds=3, **CLOCK)
    assert seen[-1] == (1, 1, 1)
    assert (0, 2, 2) in seen


def test_stale_statistics_of_a_batch_norm_stay_valid(train):
    def report(client):
        norm = client.model.module.norm
        norm.running_var.fill_(0.01)
        norm.num_batches_tracked.add_(1)

    found = train(counts=[2, 5], method=[FedBuff(size=1, lr=3), spy(report=report)], rounds=3, **CLOCK)
    assert float(weights_of(found)["norm.running_var"]) == pytest.approx(0.01, rel=1e-4)
    assert int(weights_of(found)["norm.num_batches_tracked"]) == 2


def test_a_late_client_frees_its_place_at_the_deadline_and_fills_no_buffer(train):
    found = train(counts=[2, 9], method="fedasync", deadline=2.5, rounds=4, **CLOCK)
    assert column(found, "simulated_seconds") == [1, 2, 3, 4]
    assert column(found, "late") == [None, None, [1], None]
    assert column(found, "selected") == [[0, 1], [0], [0], [0, 1]]


def test_a_round_ends_when_everyone_is_late(train):
    found = train(counts=[4, 6], method="fedasync", deadline=1, rounds=2, **CLOCK)
    assert column(found, "late") == [[0, 1]] * 2
    assert column(found, "simulated_seconds") == [1, 2]


@pytest.mark.parametrize("deadline", [None, 100])
def test_a_client_that_drops_out_costs_a_download_and_holds_its_place_only_under_a_deadline(train, deadline):
    settings = {"dropout": 0.3, "outage": 0.2}
    method, availability = FedBuff(size=2), Availability(Settings(**settings), 30)
    found = train(counts=[2] * 30, method=method, participation=0.1, rounds=5, deadline=deadline, **settings, **CLOCK)
    asked = column(found, "selected")
    answering = [len(availability.answering(round, clients)) for round, clients in enumerate(asked, 1)]
    assert found.summary["bytes_down"] == MODEL * sum(map(len, asked)) > MODEL * sum(answering)
    assert found.summary["bytes_up"] == MODEL * sum(map(len, column(found, "returned")))
    if deadline:
        assert found.summary["simulated_seconds"] >= deadline
    else:
        assert (answering, found.summary["simulated_seconds"]) == ([4, 2, 2, 2, 2], 4)


def test_no_update_crosses_into_the_next_stage(train):
    settings = {"data": blobs([20] * 4), "clients": 4, "alpha": "iid", "model": "linear", "tasks": 2, "rounds": 3}
    found = train(method="fedasync", **settings)
    assert column(found, "staleness") == [[0], [1], [2]] * 2
    assert found.summary["memory_bytes"] == 0


def test_it_takes_a_cohort_of_bad_updates_to_diverge(train):
    found = train(counts=[2, 5], method=["fedasync", moving(np.nan, 1)], rounds=3, **CLOCK)
    assert column(found, "rejected") == [[0], [0], []]
    assert found.rounds[-1]["staleness"] == [0]
    with pytest.raises(Diverged, match="in round 3 no update was finite"):
        train(counts=[2, 5], method=["fedasync", moving(np.nan, np.nan)], rounds=9, **CLOCK)


def test_only_the_models_in_flight_are_held(train, monkeypatch):
    held, put, sizes = set(), ClientStore.put, []

    def watched(store, key, part, values):
        assert part == SENT_MODEL
        (held.add if values else held.discard)(key)
        put(store, key, part, values)

    monkeypatch.setattr(ClientStore, "put", watched)
    train(counts=[2] * 40, method="fedbuff", rounds=6, on_round=lambda _: sizes.append(len(held)), **CLOCK)
    assert sizes == [1, 2, 3, 3, 3, 0]


def test_no_job_holds_the_states_of_all_the_clients_in_flight(train, monkeypatch):
    sizes, time_clients = [], jobs.time_clients
    monkeypatch.setattr(grouping, "GROUP_BYTES", 3 * 8)
    monkeypatch.setattr(jobs, "time_clients", lambda *job: sizes.append(len(job[-1])) or time_clients(*job))
    train(counts=[2] * 12, method="fedasync", trainer="eager", **CLOCK)
    assert sizes == [3] * 4


def test_a_run_resumes_and_extends_with_its_clients_in_flight(tmp_path):
    settings = {"counts": [4, 6, 10, 22], "model": "mlp", "method": FedBuff(size=2), "compute_speed": 2}
    whole = run(tmp_path / "whole", rounds=6, **settings)
    assert max(map(max, column(whole, "staleness"))) > 1
    with pytest.raises(Stop):
        run(tmp_path / "parts", rounds=4, checkpoint_every=2, on_round=stop_after(3), **settings)
    for rounds in (4, 6):
        run(tmp_path / "parts", rounds=rounds, **settings)
    assert results_in(tmp_path / "parts") == results_in(whole.folder)


@pytest.mark.parametrize(
    ("method", "reason"),
    [
        ("fedbuff+fedasync", "does so in another way"),
        ("fedbuff+oort", "oort chooses a cohort"),
        ("fedbuff+dp", "dp holds only if the clients are drawn at random"),
        ("fedbuff+median", "median compares updates"),
        ("fedbuff+feddkw", "feddkw needs all of a round's updates"),
        ("fedasync+analytic", "analytic runs a round of its own"),
        ("fedasync+fedlbw", "fedlbw weighs updates against each other"),
    ],
)
def test_a_part_that_needs_a_cohort_is_refused(train, method, reason):
    with pytest.raises(Refused, match=reason):
        train(counts=[2, 2], model="linear", method=method)
