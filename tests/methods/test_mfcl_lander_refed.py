"""MFCL, LANDER and Re-Fed+."""

import json
import math
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from toys import blobs, spy, vector_of

from fedley import Refused
from fedley.methods.lander import LANDER, bound, task_weights
from fedley.methods.mfcl import MFCL, divergence, imbalance, roughness
from fedley.methods.refed_plus import ReFedPlus, importance
from fedley.methods.shared import gradient_norms
from fedley.methods.shared.anchors import read_anchors
from fedley.methods.shared.inversion import build_generator
from fedley.training.model_spec import build_model
from fedley.training.network import Network

TWO_TASKS = {"counts": [[9] * 4, [3] * 4], "tasks": 2}
BRIEF = {"mfcl": {"steps": 2, "batch_size": 4}, "lander": {"steps": 2, "batches": 2, "batch_size": 5}}


def normed(input_shape, outputs, width=16):
    body = nn.Linear(math.prod(input_shape), width), nn.BatchNorm1d(width), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *body, nn.Linear(width, outputs))


def places_in(classes, labels):
    return torch.tensor([classes.tolist().index(label) for label in labels])


@pytest.mark.parametrize(
    ("part", "others"),
    [(MFCL(), {}), (LANDER(bound_weight=0), {}), (LANDER(radius=100), {}), (ReFedPlus(), {"tasks": 2, "memory": 0})],
)
def test_reductions_to_fedavg(train, part, others):
    shared = {"counts": TWO_TASKS["counts"], "model": normed, "rounds": 2} | others
    torch.testing.assert_close(vector_of(train(method=part, **shared)), vector_of(train(**shared)))


@pytest.mark.parametrize("method", ["mfcl", "lander"])
def test_inversion_needs_batch_norm(train, method):
    with pytest.raises(Refused, match=f"^{method} .* batch norm"):
        train(method=method, **TWO_TASKS)


@pytest.mark.parametrize("part", [MFCL(steps=20, batch_size=32), LANDER(batches=4, steps=20)], ids=["mfcl", "lander"])
@pytest.mark.slow
def test_synthesis_leaves_the_teacher_alone_and_lessens_forgetting(train, part):
    ends, starts = [], []
    watcher = spy(
        end_stage=lambda server: ends.append(server.model.weights().clone()),
        begin_stage=lambda server: starts.append(server.model.weights().clone()),
    )
    shared = {"data": "digits", "clients": 3, "alpha": 100, "tasks": 2, "rounds": 8, "model": partial(normed, width=64)}
    ours, plain = train(method=[part, watcher], **shared).summary, train(**shared).summary
    assert all(map(torch.equal, ends[0], starts[1]))
    assert ours["afa"] > plain["afa"] + 0.1
    assert ours["af"] < plain["af"] - 0.5


def test_traffic(train):
    shared = {"model": normed, "rounds": 2, **TWO_TASKS}
    plain = train(**shared).summary
    mfcl, lander = (train(method=name, **{name: BRIEF[name]}, **shared).summary for name in BRIEF)

    def floats(module):
        return sum(4 * each.numel() for each in module.state_dict().values() if each.is_floating_point())

    classes, clients, turns = 2 * 8, 2, 2 * 4
    once_a_task = floats(build_generator((4,))) + floats(normed((4,), 4)) + classes
    assert (mfcl["bytes_up"], mfcl["bytes_down"]) == (plain["bytes_up"], plain["bytes_down"] + clients * once_a_task)
    mapping, anchors, samples = 4 * 512 * 17, 4 * 512 * 4, 4 * 10 * (4 + 2 + 512) + classes
    assert lander["bytes_up"] == plain["bytes_up"] + turns * mapping
    assert lander["bytes_down"] == plain["bytes_down"] + turns * mapping + clients * (anchors + samples)
    assert mfcl["memory_bytes"] == mfcl["memory_samples"] == lander["memory_samples"] == 0
    assert "random vectors" in lander["assumes"]["extra_uploads"]


def test_the_terms_of_mfcls_generator():
    assert imbalance(torch.tensor([[5.0, 0], [0, 5]])).item() == pytest.approx(0, abs=1e-6)
    assert imbalance(torch.tensor([[500.0, 0], [500, 0]])).item() == pytest.approx(1)
    assert imbalance(torch.ones(3, 1)).item() == 0
    # KL(N(0, 1) ‖ N(1, 4)) = ln 2 + 2/8 − 1/2.
    assert divergence(*torch.tensor([[1.0], [4], [0], [1]])).item() == pytest.approx(math.log(2) - 0.25)
    assert roughness(torch.ones(1, 1, 6, 3)).item() == pytest.approx(0, abs=1e-12)
    assert roughness(torch.tensor([[[[0.0, 1]]]])).item() == pytest.approx(1 / (1 + math.exp(0.25)) ** 2)


def test_mfcls_loss_and_what_each_term_trains(train):
    checked = []

    class Watched(MFCL):
        def _together(self, client, inputs):
            client.scratch["inputs"] = inputs
            client.scratch["joint"] = super()._together(client, inputs)
            return client.scratch["joint"]

        def objective(self, client, batch, outputs):
            loss = super().objective(client, batch, outputs)
            if client.stage:
                teacher, old, new = client.received, client.old_classes, client.classes
                inputs, joint, real = client.scratch["inputs"], client.scratch["joint"], len(batch)
                taught = teacher(inputs).logits[:, old]
                labels = torch.cat([batch.labels, torch.tensor(old)[taught[real:].argmax(1)]])
                own = cross_entropy(joint.logits[:real, new], places_in(new, batch.labels))
                kept = 0.1 * mse_loss(teacher.module[-1](joint.features)[:, old], taught)
                head = cross_entropy(joint.logits, labels)
                torch.testing.assert_close(loss, own + head + kept)
                first, last = client.model.module[1].weight, client.model.module[-1].weight
                for tensor, terms in ((first, own + kept), (last, own + head)):
                    found, expected = (torch.autograd.grad(each, tensor, retain_graph=True) for each in (loss, terms))
                    torch.testing.assert_close(found, expected)
                if not checked:
                    mean = teacher.module[2].running_mean.lerp(teacher.module[1](inputs).mean(0), 0.1)
                    torch.testing.assert_close(client.model.module[2].running_mean, mean)
                checked.append(kept.item())
            return loss

    train(counts=[[9] * 4], tasks=2, epochs=3, model=normed, method=Watched(**BRIEF["mfcl"]))
    assert len(checked) == 3
    assert min(checked) > 0


def test_landers_weights_and_bound():
    assert np.multiply(task_weights(3, 6), (0.2, 0.4)) == pytest.approx([0.4243, 0.5657], abs=1e-4)
    anchors = torch.tensor([[0.0, 0.4], [0, 0]])
    assert [bound(torch.zeros(2, 2), anchors, radius).item() for radius in (0.015, 0.05)] == pytest.approx([0.025, 0])


def test_landers_loss_and_the_step_of_its_mapping(train):
    stages = []

    class Watched(LANDER):
        def _distil(self, client):
            client.scratch["distilled"] = super()._distil(client)
            return client.scratch["distilled"]

        def objective(self, client, batch, outputs):
            before = client.scratch["mapping"].clone().requires_grad_()
            loss, state, new = super().objective(client, batch, outputs), client.state, client.classes

            def to_anchors(features, mapping=before):
                return features @ mapping[:, :-1].T + mapping[:, -1]

            expected = cross_entropy(outputs.logits[:, new], places_in(new, batch.labels))
            expected += 5 * (mse_loss(to_anchors(outputs.features), state["anchors"][batch.labels]) - 0.015)
            if client.stage:
                chosen, synthetic, _ = client.scratch["distilled"]
                taught, old = client.received(state["inputs"][chosen]), client.old_classes
                soft = (taught.logits[:, old] / 2).softmax(1)
                kept = (soft * (soft.log() - (synthetic.logits[:, old] / 2).log_softmax(1))).sum(1).mean()
                kept += mse_loss(to_anchors(synthetic.features), to_anchors(taught.features, client.inbox["mapping"]))
                kappa, delta = math.log2(3), math.sqrt(0.5)
                expected = 0.2 * (1 + 1 / kappa) / delta * expected + 0.4 * kappa * delta * kept
            torch.testing.assert_close(loss, expected)
            (gradient,) = torch.autograd.grad(expected, before, retain_graph=True)
            torch.testing.assert_close(client.scratch["mapping"], before - 0.5 * gradient)
            stages.append(client.stage)
            return loss

    train(counts=[[9] * 4], tasks=2, epochs=2, lr=0.5, model=normed, method=Watched(**BRIEF["lander"]))
    assert stages == [0, 0, 1, 1]


def test_landers_mapping_is_averaged_like_the_model(train):
    sent, held = {}, []

    class Watched(LANDER):
        def report(self, client):
            sent[client.id] = client.scratch["mapping"]
            return super().report(client)

        def end_stage(self, server):
            held.append(server.state["mapping"])

    train(counts=TWO_TASKS["counts"], model=normed, lr=1, method=Watched())
    torch.testing.assert_close(held[0], 0.75 * sent[0] + 0.25 * sent[1])
    assert not torch.allclose(sent[0], sent[1], atol=1e-3)


def test_a_file_of_anchors_is_matched_by_name_and_noticed_if_it_changes(train, tmp_path):
    file = tmp_path / "anchors.json"
    file.write_text(json.dumps({"dog": [3, 1], "cat": [1, 3], "0": [0, 1], "1": [1, 0]}), encoding="utf-8-sig")
    assert read_anchors(file, ["cat", "dog"]) == pytest.approx(np.array([[-0.2, 0.2], [0.2, -0.2]]))
    shared = {"counts": [8], "model": normed, "method": "lander"}
    run = train(lander={"anchors": str(file)}, **shared)
    assert "anchors.json" in run.summary["assumes"]["pretrained"]
    file.write_text("{}")
    with pytest.raises(Refused, match="has changed"):
        train(lander=run.config["lander"], **shared)
    with pytest.raises(Refused, match="no vector for '0'"):
        train(lander={"anchors": str(file)}, **shared)
    with pytest.raises(Refused, match=r"Check lander\.anchors"):
        train(lander={"anchors": str(tmp_path)}, **shared)


@pytest.mark.parametrize("rest", ["[1, 2]", "[NaN]", '["x"]', "1", "null", "[1]", "[2"])
def test_bad_anchors_are_refused(tmp_path, rest):
    (file := tmp_path / "anchors.json").write_text(f'{{"a": [1], "b": {rest}}}')
    with pytest.raises(Refused, match="a vector for each class"):
        read_anchors(file, "ab")


def test_refeds_score_discounts_later_passes():
    assert importance(torch.tensor([[4.0, 1], [2, 6]])).tolist() == [5, 4]


def in_place(input_shape, outputs):
    return nn.Sequential(nn.Linear(*input_shape, 5, bias=False), nn.ReLU(inplace=True), nn.Linear(5, outputs))


def tied(input_shape, outputs):
    return nn.Sequential(layer := nn.Linear(4, 4), nn.Tanh(), layer)


def convolved(input_shape, outputs):
    body = nn.Conv2d(2, 4, 2), nn.GroupNorm(2, 4), nn.ReLU(inplace=True), nn.Conv2d(4, 2, 1), nn.Linear(3, 2)
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(12, outputs))


def unknown_layer(input_shape, outputs):
    return nn.Sequential(nn.Linear(*input_shape, 5), nn.Softsign(), nn.Linear(5, outputs))


@pytest.mark.parametrize(
    ("model", "at_once"),
    [("linear", True), (in_place, True), (convolved, True), (unknown_layer, True), (normed, False), (tied, False)],
)
def test_gradient_norms_are_each_samples_own(train, monkeypatch, model, at_once):
    found = []
    monkeypatch.setattr(Network, "largest_pass", lambda *_: 3)

    def measure(client):
        network, samples, squares = client.model, client.samples, []
        found.append(gradient_norms.squared_gradient_norms(network, samples))
        batches = gradient_norms._traced_batches(network, samples, cross_entropy)
        assert {bool(traced) for _, traced in batches} == {at_once}
        for inputs, label in zip(samples.inputs(), samples.targets(), strict=True):
            gradients = torch.autograd.grad(cross_entropy(network.module(inputs[None])[0], label), network.trainable)
            found.append(sum(gradient.square().sum() for gradient in gradients))
            squares.append([gradient.square() for gradient in gradients])
        total = gradient_norms.summed_squared_gradients(network, samples, cross_entropy)
        torch.testing.assert_close(network.split(total), [*map(sum, zip(*squares, strict=True))])

    data = blobs([2] * 4, (2, 4, 4) if model is convolved else (4,))
    train(data=data, counts=[[2] * 4], model=model, method=spy(end_task=measure))
    torch.testing.assert_close(found[0], torch.stack(found[1:]))


@pytest.mark.parametrize(
    ("shape", "width", "size"),
    [((8,), 1024, 1024), ((2, 8), 256, 2**23 // (9 * 256 + 257 * 256 + 2)), ((2, 8), 1024, 7)],
)
def test_a_linear_layer_on_a_sequence_counts_toward_the_gradients_held(shape, width, size):
    def model(shape, outputs):
        body = nn.Linear(8, width), nn.Linear(width, width), nn.Flatten()
        return nn.Sequential(*body, nn.Linear(math.prod(shape) // 8 * width, outputs))

    network = Network(build_model(model, shape, 2, 0), torch.device("cpu"))
    assert gradient_norms._largest_batch(network, gradient_norms._known_layers(network)) == size


@pytest.mark.parametrize(("side", "at_once"), [(32, True), (128, False)])
def test_large_pictures_go_one_at_a_time(train, side, at_once):
    def model(shape, outputs):
        return nn.Sequential(nn.Conv2d(1, 32, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, outputs))

    found = []

    def measure(client):
        found.extend(bool(x) for _, x in gradient_norms._traced_batches(client.model, client.samples, cross_entropy))

    train(data=blobs([2, 2], (1, side, side)), counts=[[2, 2]], model=model, method=spy(end_task=measure))
    assert found == [at_once]


@pytest.mark.parametrize(("balance", "pull"), [(0.5, 0.5), (0.2, 2)])
def test_refed_keeps_the_highest_scores_of_a_model_pulled_to_the_global_one(train, balance, pull):
    kept = []

    class Watched(ReFedPlus):
        def end_task(self, client):
            samples = client.recall(client.state.get("rows", ())) + client.samples
            inputs, truth = torch.cat([samples.inputs(), torch.ones(len(samples), 1)], 1), samples.targets()
            layer, scores = client.model.module[1], 0
            start = personal = torch.cat([layer.weight, layer.bias[:, None]], 1).detach()

            def errors():
                return client.model.mask(inputs @ personal.T).softmax(1) - torch.eye(4)[truth]

            for number in (1, 2, 3):
                personal = personal - 0.3 * (errors().T @ inputs / len(inputs) + pull * (personal - start))
                scores += errors().square().sum(1) * inputs.square().sum(1) / number
            super().end_task(client)
            torch.testing.assert_close(layer.weight, personal[:, :-1])
            kept.append((client.state["rows"].tolist(), sorted(samples.rows[scores.topk(5).indices])))

    run = train(counts=[[9] * 4], tasks=2, model="linear", lr=0.3, memory=5, method=Watched(balance=balance))
    assert [found == expected for found, expected in kept] == [True, True]
    # It downloads the global model as each task ends, and sends nothing more.
    assert run.summary["bytes_down"] == 2 * run.summary["bytes_up"] == 4 * 4 * 20
