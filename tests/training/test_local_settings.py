"""Local optimisers against torch.optim, rate schedules, and augmentation against a slow loop."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from toys import Knobs, blobs, spy, vector_of, weights_of

from fedley import Refused
from fedley.training.augmentation import draw_moves, largest_shift, moved


def small(shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(shape[0], 5), nn.ReLU(), nn.Linear(5, outputs))


@pytest.mark.parametrize(
    "settings",
    [
        {"momentum": 0.9},
        {"weight_decay": 0.1},
        {"clip_norm": 0.2},
        {"clip_norm": 1e3},
        {"momentum": 0.5, "weight_decay": 0.1, "clip_norm": 0.2},
        {"optimizer": "adam"},
        {"optimizer": "adam", "weight_decay": 0.1, "clip_norm": 0.2},
    ],
    ids=str,
)
def test_local_training_is_torch_optims_begun_anew_each_round(train, settings):
    shared = {"counts": [[7, 9, 4]], "model": small, "rounds": 2, "batch_size": 8, "epochs": 2, "lr": 0.1}
    batches = {1: [], 2: []}

    def record(client, batch, outputs):
        batches[client.round].append(batch)
        return 0

    hooked = train(method=spy(penalty=record), **shared | settings)
    module = small((4,), 3)
    module.load_state_dict(weights_of(train(dropout=1, **shared)))
    for in_round in batches.values():
        kind = torch.optim.Adam if "optimizer" in settings else torch.optim.SGD
        options = {key: settings[key] for key in settings.keys() & {"momentum", "weight_decay"}}
        optimiser = kind(module.parameters(), lr=0.1, **options)
        for batch in in_round:
            optimiser.zero_grad()
            cross_entropy(module(batch.inputs), batch.labels).backward()
            nn.utils.clip_grad_norm_(module.parameters(), settings.get("clip_norm", np.inf))
            optimiser.step()
    for run in (hooked, train(**shared | settings)):
        torch.testing.assert_close(weights_of(run), dict(module.state_dict()))


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"lr_decay": 0.5}, [1, 0.5, 0.25]),
        ({"lr_schedule": "cosine"}, [1, 0.75, 0.25]),
        ({"lr_schedule": "cosine", "lr_decay": 0.5}, [1, 0.375, 0.0625]),
    ],
)
def test_the_rate_falls_by_round_and_restarts_each_stage(train, settings, rates):
    seen = [1.0]
    slope = spy(
        objective=lambda client, batch, outputs: client.model.module.w.sum(),
        end_round=lambda server: seen.append(server.model.parameters[0].item()),
    )
    train(counts=[4], tasks=2, model=Knobs, method=slope, rounds=3, lr=1, **settings)
    assert -np.diff(seen) == pytest.approx(rates * 2)


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 9, 17), (2, 1, 8)])
def test_augmentation_is_a_flip_and_then_a_shift(shape):
    images = torch.randn(12, *shape, generator=torch.Generator().manual_seed(0)).numpy()
    moves = draw_moves(np.random.default_rng(0), len(images), shape, "crop-flip")
    expected = np.zeros_like(images)
    for image, result, (down, across, flip) in zip(images, expected, moves, strict=True):
        for row, column in np.ndindex(shape[1:]):
            to_row, to_column = row + down, column + across
            if 0 <= to_row < shape[1] and 0 <= to_column < shape[2]:
                result[:, to_row, -1 - to_column if flip else to_column] = image[:, row, column]
    assert np.array_equal(moved(torch.tensor(images), torch.tensor(moves)), expected)
    assert expected.any(axis=(1, 2, 3)).all()


@pytest.mark.parametrize(("kind", "flips"), [("crop", {0}), ("crop-flip", {0, 1})])
def test_moves_cover_every_shift_of_up_to_an_eighth(kind, flips):
    down, across, flip = map(set, draw_moves(np.random.default_rng(0), 500, (3, 32, 16), kind).T.tolist())
    assert (down, across, flip) == (set(range(-4, 5)), set(range(-2, 3)), flips)
    assert largest_shift(28) == 3


def test_augmentation_reaches_every_way_of_training(train):
    shared = {"data": blobs([20, 20], shape=(1, 8, 8)), "clients": 2, "model": "mlp", "batch_size": 8}
    fast = vector_of(train(augment="crop-flip", **shared))
    by_autograd = train(augment="crop-flip", method=spy(after_step=lambda client: None), **shared)
    torch.testing.assert_close(fast, vector_of(by_autograd))
    assert not fast.allclose(vector_of(train(**shared)), atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"augment": "crop"}, "augment is for images"), ({"optimizer": "adam", "momentum": 0.9}, "momentum is for sgd")],
)
def test_settings_that_cannot_apply_are_refused(train, settings, message):
    with pytest.raises(Refused, match=message):
        train(counts=[4], **settings)
