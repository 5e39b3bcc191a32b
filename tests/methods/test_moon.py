import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy
from toys import Knobs, vector_of

from fedley import Part, Refused
from fedley.methods.moon import contrast


def small(input_shape, outputs):
    return nn.Sequential(nn.Linear(input_shape[0], 5), nn.Tanh(), nn.Linear(5, outputs))


class ByTheBook(Part):
    """Three passes a step, and the cross-entropy of the two cosines."""

    def penalty(self, client, batch, outputs):
        if "last" not in client.state:
            return torch.zeros(())
        others = client.received, client.frozen(client.state["last"])
        cosines = [cosine_similarity(outputs.features, model(batch.inputs).features) for model in others]
        return 5 * cross_entropy(torch.stack(cosines, 1) / 0.5, torch.zeros_like(batch.labels))

    def report(self, client):
        client.state["last"] = client.model.snapshot()


def test_the_term_at_known_cosines():
    features = torch.tensor([[3.0, 0.0]], requires_grad=True)
    assert contrast(features, torch.tensor([[-1.0, 1.0]]), 0.5).item() == pytest.approx(0.1269, abs=1e-4)
    same = contrast(features, torch.zeros(1, 2), 0.5)
    assert same.item() == pytest.approx(math.log(2))
    assert not torch.autograd.grad(same, features)[0].any()


def test_it_trains_as_the_papers_loss_does_and_at_zero_as_fedavg(train):
    shared = {"counts": [[30, 2], [3, 20]], "model": small, "rounds": 3, "batch_size": 8, "lr": 0.3}
    moon, fedavg = vector_of(train(method="moon", moon={"mu": 5}, **shared)), vector_of(train(**shared))
    torch.testing.assert_close(moon, vector_of(train(method=ByTheBook(), **shared)))
    torch.testing.assert_close(vector_of(train(method="moon", moon={"mu": 0}, **shared)), fedavg)
    assert (moon - fedavg).abs().max() > 1e-3


def test_a_model_without_features_is_refused(train):
    with pytest.raises(Refused, match=r"last nn\.Linear"):
        train(counts=[4], model=Knobs, method="moon")
