"""What parts send beside the update must not give one sample away, unless they say so."""

import inspect
import re
from collections import Counter

import numpy as np
import pytest
from scipy.special import softmax
from toys import spy

from fedley import Part
from fedley.methods import GENERATORS, METHODS, find_part
from fedley.methods.generators.gaussian import Gaussian
from fedley.methods.power import Power
from fedley.methods.refit import Refit, summable

REVEALING = {"analytic", "fedcbdr", "glfc", "glm", "sliced-glfc", "icarl", "lga", "patches", "tagfed", "trees"}
#: Every other part that may send something, and why no sample can be rebuilt from that.
JUDGED = {
    "small classes are withheld": "fedproto gaussian power refit",
    "class counts": "feddkw fedeas fedeas-linear fedeas-no-entropy by-size missing-only uniform "
    "equal-steps synthetic-only",
    "one loss over all its samples": "oort power-of-choice",
    "an update, or what follows from one": "lander scaffold",
    "its report sends nothing": "ditto feddyn last-trained moon",
    "its notes are made on the server": "fedlbw",
}


def may_send(part):
    sources = [inspect.getsource(each) for each in part.__mro__ if issubclass(each, Part) and each is not Part]
    return re.search(r"def (report|round)\(|\.(ask|total)\(|(client|update)\.note\(", "".join(sources))


def test_every_part_that_sends_a_message_has_been_judged():
    parts = {name: find_part(name) for name in METHODS} | {name: find_part(name, "generator") for name in GENERATORS}
    judged = set(" ".join(JUDGED.values()).split())
    assert {name for name, part in parts.items() if may_send(part)} == REVEALING | judged
    assert {name for name, part in parts.items() if part.model_construct().reveals()} == REVEALING
    assert parts["glfc"](proxy_server=False).reveals() is None


def test_a_summary_says_what_a_method_reveals(train):
    assert train(method="analytic").summary["assumes"]["reveals"].startswith("analytic sends the sum of each class")


def listen(monkeypatch, part, hook):
    """The list that fills with what the hook returns, by client."""
    heard, send = [], getattr(part, hook)

    def listening(self, client):
        heard.append((client.id, message := send(self, client)))
        return message

    listening.__name__ = hook
    monkeypatch.setattr(part, hook, listening)
    return heard


def test_gaussian_sends_a_class_of_five_and_not_one_of_four(train, monkeypatch, caplog):
    heard = listen(monkeypatch, Gaussian, "moments")
    run = train(counts=[[30, 4, 1], [0, 5, 4], [1, 1, 1]], model="linear", method="fedeas", rounds=1)
    assert [[int(sent[key][0]) for key in "012"] for _, sent in heard] == [[30, 0, 0], [0, 5, 0], [0, 0, 0]]
    assert not any(sums.any() for _, sent in heard for sums in sent.values() if not sums[0])
    assert run.summary["synthetic_samples"] > 0
    assert "gaussian makes no samples of 2, since no client has 5" in caplog.text


def test_refit_leaves_a_small_class_out_of_the_gram_matrix_and_the_gradient_too(train, monkeypatch):
    statistics, gradients = (listen(monkeypatch, Refit, hook) for hook in ("_statistics", "_gradient"))
    large, heads, send = {}, [], Refit._gradient

    def note_inputs(client):
        large[client.id] = client.samples.inputs()[client.samples.labels == 0].double().numpy()

    def _gradient(self, client):
        heads.append(client.inbox["head"].copy())
        return send(self, client)

    monkeypatch.setattr(Refit, "_gradient", _gradient)
    method = ["refit", spy(report=note_inputs)]
    train(counts=[[5, 4], [1, 9], [2, 2]], model="linear", method=method, refit={"passes": 1}, rounds=1)
    sent, rows = dict(statistics), large[0]
    assert (sent[0]["counts"].tolist(), sent[0]["new"].tolist()) == ([5, 0], [5, 0])
    assert not any(sums.any() for sums in sent[2].values())
    assert sent[0]["gram"] == pytest.approx((rows.T @ rows)[np.triu_indices(rows.shape[1])])
    assert pytest.approx(np.stack([rows.sum(0), 0 * rows[0]])) == sent[0]["sums"].T
    rows = np.c_[rows, np.ones(5)]
    assert dict(gradients)[0]["gradient"] == pytest.approx(rows.T @ (softmax(rows @ heads[0], axis=1) - [1, 0]))


@pytest.mark.parametrize("counts", [[[130, 4], [140, 5], [2, 2]], [[4, 4], [1, 1], [2, 2]]])
def test_power_s_prototypes_are_of_five_samples_or_more_and_the_same_ones_in_every_round(train, monkeypatch, counts):
    heard = listen(monkeypatch, Power, "report")
    train(counts=counts, model="linear", method="power", rounds=2)
    first, second = dict(heard[:3]), dict(heard[3:])
    for client, own in enumerate(counts):
        assert list(first[client].get("counts", [])) == [count for count in own if count >= 5]
        assert np.array_equal(first[client].get("means", []), second[client].get("means", []))


def test_a_sum_that_would_differ_from_an_earlier_one_by_a_sample_is_made_smaller():
    state, labels = {}, np.zeros(12, int)
    assert len(summable(np.arange(12), labels, state)) == 12
    assert summable(np.arange(11), labels[:11], state).tolist() == [*range(7)]
    assert summable(np.arange(6), labels[:6], state).tolist() == []


@pytest.mark.parametrize("seed", range(10))
def test_no_series_of_sums_singles_out_fewer_than_five_samples(seed):
    rng, state = np.random.default_rng(seed), {}
    labels, summed = rng.choice(3, 80, p=[0.7, 0.25, 0.05]), np.zeros((80, 6), bool)
    for stage in range(6):
        rows = np.flatnonzero(rng.random(80) < rng.choice([0.5, 0.95]))
        summed[rows[summable(rows, labels[rows], state)], stage] = True
    cells = Counter((label, *stages) for label, stages in zip(labels, summed, strict=True) if stages.any())
    assert min(cells.values()) >= 5
