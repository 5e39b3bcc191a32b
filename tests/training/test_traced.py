"""A traced step gives what an eager one gives. The quick tests run the traced source in place of its build."""

import random
import subprocess
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import toys
from torch import nn
from torch.nn import functional as F

from fedley import Refused
from fedley.data import Split
from fedley.models import find_model
from fedley.targets import Multiclass
from fedley.training import inductor, network, traced
from fedley.training.batches import LocalConfig
from fedley.training.choice import NO_GAIN
from fedley.training.compiler import native_library
from fedley.training.eager import EagerTrainer
from fedley.training.kernels import KernelsTrainer
from fedley.training.model_spec import build_model
from fedley.training.network import Network
from fedley.training.samples import SampleSource, Standardiser, TokenSource
from fedley.training.trace import HashedDropout, Uncompilable
from fedley.training.traced import TracedTrainer
from fedley.training.trainer import LocalWork, Pull, StepHooks, Workload
from fedley.training.user_functions import UserFunctions

pytestmark = pytest.mark.skipif(not (native_library() and inductor.cpp_compiler()), reason="needs a C++ compiler")
CPU, WIDTH, WORDS, CLASSES = torch.device("cpu"), 6, 50, 4


@pytest.fixture
def unbuilt(monkeypatch):
    """Gives a list with an entry for each call of a traced function."""
    calls = []

    def run_source(source):
        exec(source, names := {})
        return lambda tensors: calls.append(1) or list(names["step"](*(each.detach() for each in tensors)))

    monkeypatch.setattr(inductor, "built", run_source)
    return calls


@pytest.fixture(autouse=True)
def small_tables_count(monkeypatch):
    monkeypatch.setattr(network, "LARGE_EMBEDDING", 1)


class Table(nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        self.first, self.norm = nn.Linear(shape[0], 8, bias=False), nn.BatchNorm1d(8)
        self.unused, self.head = nn.Linear(2, 2), nn.Linear(8, outputs)

    def forward(self, inputs):
        scale = torch.tensor(1.0)
        scale += 0.5
        hidden = self.norm(self.first(inputs))
        return self.head(hidden + scale * F.dropout(F.gelu(hidden), 0.3, self.training))


class Recurrent(nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        self.words, self.gru, self.head = (
            nn.Embedding(WORDS, 4, 0),
            nn.GRU(4, 5, batch_first=True),
            nn.Linear(5, outputs),
        )

    def forward(self, ids):
        return self.head(self.gru(self.words(ids[:, :3]))[0][:, -1])


class Tied(nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 4), nn.Linear(WORDS, outputs)

    def forward(self, ids):
        return self.head((self.words(ids).mean(1) @ self.words.weight.T).tanh())


def convolutions(shape, outputs):
    layers = nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(24, outputs))


def smoothed(logits, labels):
    return F.cross_entropy(logits[:, :3], labels, label_smoothing=0.1)


OPTIMISERS = (
    {},
    {"momentum": 0.5, "weight_decay": 0.1, "clip_norm": 0.3},
    {"optimizer": "adam"},
    {"optimizer": "adamw", "weight_decay": 0.1},
    {"user_functions": UserFunctions(optimizer=torch.optim.RMSprop)},
    {"momentum": 0.5, "user_functions": UserFunctions(loss=smoothed)},
)


def case(model, seed=0, parts=False, pulls=False, count=21, **settings):
    rng, tokens = np.random.default_rng(seed), model in (Recurrent, Tied, Twice, Borrowed)
    raw = rng.integers(WORDS, size=(count, WIDTH)) if tokens else rng.normal(size=(count, WIDTH)).astype(np.float32)
    split, scale = Split(raw, rng.integers(CLASSES - 1, size=count)), Standardiser([0], [1], (WIDTH,), CPU)
    source = (TokenSource if tokens else SampleSource)(split, scale, Multiclass(()), CLASSES, False)
    trained = Network(build_model(model, (WIDTH,), CLASSES, seed, vocabulary=WORDS if tokens else None), CPU)
    trained.reach(np.arange(CLASSES - 1))
    config, start = LocalConfig(lr=0.02, batch_size=8, epochs=2, **settings), trained.weights().clone()
    pull = Pull(0.5, start.parameters, start.parameters.sin() / 9) if pulls else Pull(0, start.parameters)
    hooks = StepHooks(penalties=[lambda batch, outputs: outputs.features.sin().mean()] * parts)
    work = LocalWork(start, config.draw(source.everything(), rng, True), config, pull, hooks, (seed,))
    return Workload(trained, source, config, ["a part"] * parts, pulls=pulls), work


def require_same(workload, work, trainer=None):
    trainer, trained = trainer or TracedTrainer(workload), workload.network
    with HashedDropout():
        loss, found = trainer.train(work), trained.weights().clone()
        # The reference steps every row of an embedding.
        trained.large_embeddings, tables = {}, trained.large_embeddings
        assert EagerTrainer(workload).train(work) == pytest.approx(loss, rel=1e-4)
        trained.large_embeddings = tables
    assert (found.parameters - work.start.parameters).abs().max() > 1e-3
    torch.testing.assert_close(tuple(found), tuple(trained.weights()), rtol=0, atol=1e-4)


@pytest.mark.parametrize("model", [Table, Recurrent, Tied, convolutions])
def test_traced_and_eager_steps_agree_for_models_losses_and_optimisers(unbuilt, model):
    for seed, settings in enumerate(OPTIMISERS):
        parts, pulls = np.random.default_rng([seed, len(model.__name__)]).random(2) < 0.35
        workload, work = case(model, seed, bool(parts), bool(pulls), **settings)
        trainer = TracedTrainer(workload)
        unbuilt.clear()
        require_same(workload, work, trainer)
        assert len(unbuilt) == (8 if trainer.passes else 4)


@pytest.mark.parametrize(("model", "settings"), [*product([Recurrent, Tied], OPTIMISERS[:3:2])])
def test_eager_steps_that_skip_an_embedding_s_other_rows_give_the_same(model, settings):
    workload, work = case(model, count=9, **settings)
    assert workload.network.large_embeddings
    require_same(workload, work, EagerTrainer(workload))


def test_hashed_dropout_keeps_its_share_and_is_independent_between_places_and_steps():
    torch.manual_seed(0)
    with HashedDropout():
        first, second = (F.dropout(torch.ones(200_000), 0.3).ne(0).double() for _ in range(2))
    assert float(first.mean()) == pytest.approx(0.7, abs=0.004)
    shifted = torch.stack([second, *(first.roll(shift) for shift in (0, 1, 2, 16, 128, 4096))])
    assert (shifted.corrcoef() - torch.eye(7)).abs().max() < 0.01


class Doing(nn.Linear):
    def __init__(self, function, shape, outputs):
        super().__init__(shape[0], outputs)
        self.function = function

    def forward(self, inputs):
        return super().forward(self.function(inputs).tanh())


OWN = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x if x.max() < 99 else -x, "from a tensor's values"),
        (lambda x: x * x[x > 0].mean(), "from a tensor's values"),
        (lambda x: x if x.numpy().max() < 99 else -x, "out of PyTorch"),
        (lambda x: x if random.random() < 0.999 else -x, "outside PyTorch"),
        (lambda x: x if np.random.rand() < 0.999 else -x, "outside PyTorch"),
        (lambda x: x * OWN.normal(), "computes otherwise"),
    ],
)
def test_what_a_trace_would_freeze_is_not_compiled(unbuilt, function, reason):
    workload, work = case(lambda *given: Doing(function, *given))
    with pytest.raises(Uncompilable, match=reason):
        TracedTrainer(workload)
    assert torch.equal(workload.network.parameters, work.start.parameters)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_an_lstm_is_left_to_pytorch(unbuilt):
    with pytest.raises(Uncompilable, match="own LSTM"):
        TracedTrainer(case(find_model("lstm"))[0])


@pytest.mark.parametrize("parts", [False, True])
def test_a_layer_that_a_part_has_changed_is_run_as_it_is_now(unbuilt, parts):
    workload, work = case(Table, parts=parts)
    trainer, trained, found = TracedTrainer(workload), workload.network, []
    trained.module.norm.eps = 0.5
    for each in (trainer, EagerTrainer(workload)):
        trained.load(work.start)
        found.append((each.train(replace(work, start=None)), trained.snapshot().tolist()))
    assert found[0] == found[1]


def test_auto_compiles_by_the_planned_steps_and_a_run_says_why_it_does_not(unbuilt, train, monkeypatch):
    def choice(**settings):
        summary = train(**{"model": Table, "counts": [40, 40], "batch_size": 8, "reserve": 0} | settings).summary
        return summary["trainer"], summary["trainer_reason"]

    def branching(shape, outputs):
        return Doing(lambda x: x if x.max() < 99 else -x, shape, outputs)

    def grouped(shape, outputs):
        return nn.Sequential(nn.Flatten(), nn.Linear(np.prod(shape), 8), nn.GroupNorm(2, 8), nn.Linear(8, outputs))

    monkeypatch.setattr(traced, "FEWEST_STEPS", 20)
    assert choice(rounds=1) == choice(rounds=2, model=grouped) == ("eager", NO_GAIN)
    assert choice(rounds=2, model=grouped, trainer="compiled") == ("compiled", None)
    assert choice(rounds=2) == choice(rounds=1, trainer="compiled") == ("compiled", None)
    assert "from a tensor's values" in choice(rounds=2, model=branching)[1]
    with pytest.raises(Refused, match="cannot do this run, since the model or loss takes a number"):
        choice(model=branching, trainer="compiled")


def test_a_failed_build_gives_its_cause(monkeypatch):
    monkeypatch.setattr(inductor, "__name__", "no_such_error")
    with pytest.raises(Uncompilable, match=r"compiler failed on the model .*no_such_error"):
        inductor.built("")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings"),
    [(Recurrent, {"momentum": 0.99, "weight_decay": 0.1}), (Table, {"parts": True, "optimizer": "adam"})],
)
def test_builds_agree_with_eager_steps(model, settings):
    require_same(*case(model, **settings))


@pytest.mark.slow
def test_a_build_is_shared_and_neither_workers_nor_resuming_change_a_bit(train, tmp_path, caplog):
    settings = {"model": Table, "counts": [40, 27, 50, 33], "batch_size": 8, "optimizer": "adam", "trainer": "compiled"}
    whole = train(**settings, rounds=3, workers=1)
    caplog.clear()
    train(**settings, rounds=1, workers=1, lr=0.3)
    toys.run(tmp_path / "halves", **settings, rounds=2, workers=2)
    resumed = toys.run(tmp_path / "halves", **settings, rounds=3, workers=2)
    assert torch.equal(toys.vector_of(resumed), toys.vector_of(whole))
    assert "Compiling" not in caplog.text


class Twice(Tied):
    def forward(self, ids):
        return self.head((self.words(ids[:, :2]).mean(1) * self.words(ids[:, 2:4]).mean(1)).repeat(1, 13)[:, :WORDS])


class Borrowed(Tied):
    """It looks rows up with other options than its layer has."""

    def forward(self, ids):
        return self.head(F.embedding(ids % 3, self.words.weight, 1).mean(1).repeat(1, 13)[:, :WORDS])


@pytest.mark.parametrize(("model", "pulls"), [(Twice, False), (Borrowed, False), (Recurrent, True)])
def test_built_and_eager_steps_of_one_client_move_the_same_rows(unbuilt, model, pulls):
    workload, work = case(model, optimizer="adam")
    require_same(replace(workload, pulls=pulls), work)


def plain(shape, outputs):
    return nn.Sequential(nn.Linear(shape[0], 8), nn.ReLU(), nn.Linear(8, outputs))


def one_convolution(shape, outputs):
    layers = nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 8, 1), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, outputs))


def steepness(trained, outputs):
    (slope,) = torch.autograd.grad(outputs.logits[:, 0].sin().mean(), trained.trainable[0], create_graph=True)
    return slope.square().sum()


def saliency(trained, outputs):
    (slope,) = torch.autograd.grad(outputs.logits[:, 0].sin().sum(), outputs.features, create_graph=True)
    return (slope * outputs.features).mean()


def reversal(trained, outputs):
    outputs.features.register_hook(torch.neg)
    return 0


def spread(trained, outputs):
    return outputs.features.sin().mean()


@pytest.mark.parametrize("model", [plain, one_convolution, Table])
@pytest.mark.parametrize("term", [steepness, saliency, reversal, spread])
def test_a_part_s_hooks_run_once_a_step_whatever_they_ask_of_autograd(unbuilt, model, term):
    workload, work = case(model, parts=True, momentum=0.5, weight_decay=0.1)
    calls = []

    def penalty(batch, outputs):
        calls.append(1)
        return term(workload.network, outputs)

    trainer = (TracedTrainer if model is Table else KernelsTrainer)(workload)
    for hooks in [StepHooks(penalties=[penalty]), *[StepHooks(penalty)] * (term is spread)]:
        calls.clear()
        require_same(workload, replace(work, hooks=hooks), trainer)
        assert len(calls) == 2 * len(work.batches.sizes)


def assign(trained):
    trained.trainable[0].data = 0.9 * trained.trainable[0].data


def hook(trained):
    trained.trainable[0].register_hook(lambda gradient: 0.5 * gradient)


@pytest.mark.parametrize("change", [assign, hook, lambda trained: trained.module.eval()])
@pytest.mark.parametrize("each_step", [False, True])
@pytest.mark.parametrize(("model", "kind"), [(plain, KernelsTrainer), (Table, TracedTrainer)])
def test_what_a_part_does_to_the_model_holds_in_compiled_steps(unbuilt, model, kind, each_step, change):
    found = []
    for each in (kind, EagerTrainer):
        workload, work = case(model, parts=each_step)
        trainer, act = each(workload), partial(change, workload.network)
        act()
        with HashedDropout():
            trainer.train(replace(work, start=None, hooks=StepHooks(after_step=[act] * each_step)))
        found.append(workload.network.snapshot())
    torch.testing.assert_close(*found)


def test_a_buffer_that_a_part_assigns_reaches_a_built_step(unbuilt):
    found = []
    for each in (TracedTrainer, EagerTrainer):
        workload, work = case(Table, count=16)
        trainer = each(workload)
        workload.network.module.norm.running_mean = torch.ones(8)
        with HashedDropout():
            trainer.train(replace(work, start=None))
        found.append(workload.network.snapshot())
    torch.testing.assert_close(*found)


def test_a_model_with_a_generator_of_its_own_is_not_traced(unbuilt):
    class Rarely(nn.Linear):
        def __init__(self, shape, outputs):
            super().__init__(shape[0], outputs)
            self.rng = np.random.default_rng(0)

        def forward(self, inputs):
            return super().forward(inputs if self.rng.random() < 0.999 else -inputs)

    workload, _ = case(Rarely)
    assert workload.layers is None
    with pytest.raises(Uncompilable, match="outside PyTorch"):
        TracedTrainer(workload)


def test_an_interrupted_build_ends_its_process(monkeypatch, tmp_path):
    started, wait = [], subprocess.Popen.wait

    def interrupted(process, timeout=None):
        if started:
            return wait(process)
        started.append(process)
        raise KeyboardInterrupt

    monkeypatch.setattr(subprocess.Popen, "wait", interrupted)
    with pytest.raises(KeyboardInterrupt):
        inductor._build(str(tmp_path))
    assert started[0].wait() < 0
