"""qsgd, signsgd and float16. tests/engine/test_uploads.py has topk, and what all codecs share."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from toys import Knobs, returning, spy, weights_of

from fedley import Refused
from fedley.methods.float16 import Float16
from fedley.methods.qsgd import QSGD
from fedley.methods.topk import TopK
from fedley.parts.codec import decode, encode


def sent(codec, values, seed=0):
    client = SimpleNamespace(rng=lambda: np.random.default_rng(seed))
    data = encode([(codec, client)], torch.as_tensor(values, dtype=torch.float32))
    return len(data), decode([codec], data, len(values))


class FourAndTwo(torch.nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.w, self.b = torch.nn.Parameter(torch.zeros(4)), torch.nn.Parameter(torch.zeros(2))
        self.outputs = outputs

    def forward(self, inputs):
        return inputs.new_zeros(len(inputs), self.outputs) + 0 * (self.w.sum() + self.b.sum())


@pytest.fixture
def moved(train):
    def run(change, *parts, **settings):
        mover = spy(report=lambda client: client.model.parameters.add_(torch.tensor(change)) is None or None)
        return train(**{"counts": [2], "model": FourAndTwo, "method": [mover, *parts]} | settings)

    return run


def test_qsgd_at_one_level_is_unbiased_with_the_error_worked_out_by_hand():
    buckets = np.tile(np.pad([3.0, -4.0], (0, 126)), 4000)
    decoded = sent(QSGD(bits=2), buckets)[1].view(-1, 128)
    assert (set(decoded[:, 0].tolist()), set(decoded[:, 1].tolist())) == ({0, 5}, {0, -5})
    assert not decoded[:, 2:].any()
    assert decoded[:, :2].mean(0).tolist() == pytest.approx([3, -4], abs=0.12)
    assert (decoded[:, :2] - torch.tensor([3, -4])).square().sum(1).mean().item() == pytest.approx(10, abs=0.4)


@pytest.mark.parametrize("seed", range(21))
def test_qsgd_takes_its_stated_bytes_and_misses_by_under_a_level(seed):
    rng = np.random.default_rng(seed)
    size, bits = int(rng.integers(1, 600)), 2 + seed % 7
    values = rng.normal(size=size) * 10.0 ** rng.integers(-30, 30)
    values[128:256] = 0
    nbytes, decoded = sent(QSGD(bits=bits), values, seed)
    norms = np.array([np.linalg.norm(values[at // 128 * 128 :][:128]) for at in range(size)])
    assert nbytes == math.ceil(size * bits / 8) + 4 * math.ceil(size / 128)
    assert (abs(decoded.numpy() - values) <= 1.0001 * norms / (2 ** (bits - 1) - 1)).all()


@pytest.mark.parametrize("bits", [2, 8])
def test_qsgd_sends_a_lone_entry_exactly(bits):
    assert sent(QSGD(bits=bits), [0] * 7 + [2.5] + [0] * 120 + [-3])[1][[7, 128]].tolist() == [2.5, -3]


def test_clients_draw_apart_so_that_the_errors_of_qsgd_average_out(moved):
    run = moved([1.0] * 6, QSGD(bits=2), counts=[2] * 60)
    # One draw for all would give 0 or √6 in every entry.
    assert weights_of(run)["w"].tolist() == pytest.approx([1] * 4, abs=0.5)


@pytest.mark.parametrize("method", [[QSGD(bits=3, feedback=True)], ["topk", QSGD(bits=2)]])
def test_an_error_that_would_grow_is_not_fed_back(train, method):
    with pytest.raises(Refused, match=r"qsgd\.bits to 4 or more, or set (qsgd|topk)\.feedback=false"):
        train(counts=[2], method=method)


def test_signsgd_scales_each_tensor_and_feeds_its_error_back(moved):
    change = [3.0, -1.0, 0.0, 2.0, -4.0, 0.0]
    run = moved(change, "signsgd")
    assert (weights_of(run)["w"].tolist(), weights_of(run)["b"].tolist()) == ([1.5, -1.5, 1.5, 1.5], [-2, 2])
    assert run.summary["bytes_up"] == 1 + 4 + 2 * 4
    # The errors (1.5, 0.5, −1.5, 0.5) make the next update (4.5, −0.5, −1.5, 2.5), whose scale is 2.25.
    assert weights_of(moved(change, "signsgd", rounds=2))["w"].tolist() == [3.75, -3.75, -0.75, 3.75]


def test_signsgd_after_topk_has_one_scale(moved):
    run = moved([3.0, -1.0, 0.0, 2.0, -5.0, 0.0], TopK(share=0.34), "signsgd")
    assert (weights_of(run)["w"].tolist(), weights_of(run)["b"].tolist()) == ([4, 0, 0, 0], [-4, 0])
    assert run.summary["bytes_up"] == 1 + 1 + 4


def test_float16_rounds_to_half_precision():
    nbytes, decoded = sent(Float16(), [0.1, 65520, 2**-25, 1e-4])
    assert (nbytes, decoded.tolist()) == (8, pytest.approx([0.0999756, math.inf, 0, 1.00017e-4], rel=1e-5))


def test_an_update_that_overflows_float16_is_left_out(train):
    run = train(counts=[2, 2], model=Knobs, method=[returning([[3, 1], [1e5, 1]]), "float16"])
    assert (run.rounds[0]["rejected"], weights_of(run)["w"].tolist()) == ([1], [3, 1])


def test_the_clock_runs_on_the_bytes_that_were_sent(moved):
    run = moved([1.0] * 6, "float16", link_speed=8e-6, speed_spread=0)
    assert run.summary["simulated_seconds"] == pytest.approx(24 + 12)
