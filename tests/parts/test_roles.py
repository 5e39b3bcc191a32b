"""A small part for each role that no built-in method holds."""

import pytest
import torch
from toys import Knobs, returning, spy, vector_of, weights_of

from fedley import Part


class Median(Part):
    def combine(self, server, replies):
        return torch.stack([reply.delta for reply in replies]).quantile(0.5, dim=0), None


class Momentum(Part):
    def update(self, server, delta):
        server.state["velocity"] = 0.9 * server.state.get("velocity", 0) + delta
        return server.state["velocity"]


class NearestMean(Part):
    def sums(self, client):
        labels = torch.eye(len(client.task_of_class))[client.samples.labels]
        return {"sums": labels.T @ client.samples.inputs(), "counts": labels.sum(0)}

    def round(self, server):
        replies = [reply.message for reply in server.ask(self.sums)]
        sums, counts = (sum(reply[key] for reply in replies) for key in ("sums", "counts"))
        server.state["means"] = sums / counts[:, None]

    def predictor(self, model, state, inputs):
        return -torch.cdist(inputs, state["means"])


class OwnFavourite(Part):
    personal = True

    def prepare(self, client):
        client.state["counts"] = torch.tensor(client.samples.counts()).float()

    def predictor(self, model, state, inputs):
        return state["counts"].expand(len(inputs), -1)


def test_combine_sees_every_update(train):
    values = returning([0, 1, 2.5, 4.5, 100], running_mean=[0, 0, 0, 0, 6])
    run = train(counts=[2, 2, 2, 2, 4], model=Knobs, method=[values, Median()])
    assert weights_of(run)["w"].tolist() == [2.5, 2.5]
    assert weights_of(run)["norm.running_mean"].item() == 2
    assert run.rounds[0]["weights"] is None


def test_update_takes_the_servers_step(train):
    step = spy(upload=lambda client, delta: torch.ones_like(delta))
    run = train(counts=[4, 4], model=Knobs, method=[step, Momentum()], rounds=3)
    assert weights_of(run)["w"].tolist() == pytest.approx([1 + 1 + 1.9 + 2.71] * 2)


def test_pitfall_05_buffers_stay_out_of_the_server_optimiser(train):
    run = train(counts=[4, 4], model=Knobs, method=[returning(running_var=[0.1, 0.1]), Momentum()], rounds=2)
    assert weights_of(run)["norm.running_var"].item() == pytest.approx(0.1)


def test_round_and_predictor_make_a_method_that_sends_no_weights(train):
    run = train(counts=[[20, 0, 0], [0, 20, 20]], model=Knobs, method=NearestMean())
    assert run.summary["accuracy"] > 0.85
    assert (run.summary["bytes_up"], run.summary["bytes_down"]) == (2 * 4 * (3 * 4 + 3), 0)
    assert {key: run.rounds[0][key] for key in ("returned", "weights", "loss")} == {
        "returned": [0, 1],
        "weights": None,
        "loss": None,
    }


def test_a_round_made_of_fits_can_rebuild_fedavg(train):
    class ByHand(Part):
        fits = True

        def trained(self, client):
            client.fit()
            return {"parameters": client.model.parameters}

        def round(self, server):
            total = sum(reply.size * reply.message["parameters"] for reply in server.ask(self.trained))
            server.model.parameters.copy_(total / server.sizes.sum())

    by_hand, built_in = (
        train(counts=[10, 70], method=["fedprox", part], fedprox={"mu": 1}, rounds=2) for part in (ByHand(), "fedavg")
    )
    torch.testing.assert_close(vector_of(by_hand), vector_of(built_in))
    assert all(by_hand.summary[key] == built_in.summary[key] for key in ("bytes_up", "bytes_down"))


def test_a_personal_predictor_scores_each_client_with_its_own_state(train):
    summary = train(counts=[[9, 1], [0, 0], [2, 8]], model=Knobs, method=OwnFavourite()).summary
    assert summary["personal"]
    assert summary["per_client"] == pytest.approx([0.9, None, 0.8])


def test_a_part_may_share_its_name_with_a_setting(train):
    class Dropout(Part):
        share: float = 0.1

    run = train(method=Dropout(), dropout=0.5, **{"dropout.share": 0.3})
    assert (run.config["dropout"], run.config["dropout.share"]) == (0.5, 0.3)
