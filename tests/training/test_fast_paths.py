"""Every fast path gives what autograd gives, to rounding."""

import platform
import random
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
import toys
from torch import nn
from torch.nn.utils import prune

from fedley import Part
from fedley.core.machine import processor_features
from fedley.data import Split
from fedley.executors.pool import Pool
from fedley.models import find_model
from fedley.targets import Multiclass
from fedley.training import compiled, compiler
from fedley.training.backends import matmul_precision
from fedley.training.batches import LocalConfig
from fedley.training.compiled import CompiledTrainer
from fedley.training.eager import EagerTrainer
from fedley.training.fused import FusedTrainer
from fedley.training.kernels import KernelsTrainer
from fedley.training.model_spec import build_model
from fedley.training.network import Network
from fedley.training.products import onednn_is_faster_and_exact
from fedley.training.samples import SampleSource, Standardiser
from fedley.training.trainer import LocalWork, Pull, StepHooks, Workload
from fedley.training.user_functions import UserFunctions

CPU = torch.device("cpu")


@pytest.fixture(
    params=["this processor", *(pytest.param(name, marks=pytest.mark.slow) for name in ("avx2", "baseline"))]
)
def library(request):
    """Each vector width is other code."""
    if request.param == "this processor":
        built = compiler.native_library()
    elif platform.machine() != "x86_64" or (request.param == "avx2" and "avx2" not in processor_features()):
        pytest.skip(f"this processor cannot run {request.param} code")
    else:
        built = compiler.native_library(("-mavx2", "-mfma") if request.param == "avx2" else ())
    if built is None:
        pytest.skip("needs a C compiler")
    return built


class Case:
    def __init__(self, model, shape, classes, rng, count=23, batch_size=7, as_bytes=False, **settings):
        raw = rng.integers(0, 256, (count, *shape)).astype(np.uint8)
        raw = raw if as_bytes else rng.normal(128, 70, raw.shape).astype(np.float32)
        standardise = Standardiser(rng.uniform(100, 150, shape[0]), rng.uniform(50, 90, shape[0]), shape, CPU)
        reached = np.arange(classes - (classes > 2))
        self.source = SampleSource(Split(raw, rng.choice(reached, count)), standardise, Multiclass(()), classes, False)
        self.network = Network(build_model(model, shape, classes, seed=int(rng.integers(99))), CPU)
        self.network.reach(reached)
        self.start = self.network.weights().clone()
        self.shape = shape
        config = LocalConfig(lr=0.05, batch_size=batch_size, epochs=2, weight_decay=0.1 * (batch_size % 2), **settings)
        samples = self.source.samples(np.arange(count))
        samples += self.source.synthetic(torch.tensor(raw[:3]).flip(-1), rng.choice(reached, 3))
        self.batches = config.draw(samples, rng, bool(self.network.batch_norms))
        correction = torch.tensor(rng.normal(0, 0.01, len(self.start.parameters)), dtype=torch.float32)
        pull = Pull(rng.choice([0, 0.5]), self.start.parameters, [None, correction][rng.integers(2)])
        self.work = LocalWork(self.start, self.batches, config, pull, StepHooks())
        self.workload = Workload(self.network, self.source, config)

    def layout(self):
        return self.workload.layers

    def require_same_as_autograd(self, train):
        expected_loss = EagerTrainer(self.workload).train(self.work)
        expected = self.network.snapshot()
        assert (self.network.parameters - self.start.parameters).abs().max() > 1e-3
        self.network.load(self.start)
        assert float(train()) == pytest.approx(float(expected_loss), rel=1e-5)
        torch.testing.assert_close(self.network.snapshot(), expected, rtol=0, atol=2e-6)

    def fused(self):
        return FusedTrainer(self.workload).train(self.work)

    def in_steps(self, library):
        return KernelsTrainer(self.workload, library).train(self.work)

    def native(self, library):
        trainer = CompiledTrainer(self.workload, library)
        self.network.parameters.fill_(torch.nan)
        return trainer.train(self.work)


def random_case(seed, **settings):
    """Widths on both sides of every vector and tile size."""
    rng = np.random.default_rng(seed)
    convolutions = int(rng.integers(3))
    shape = (
        (int(rng.integers(1, 4)), *map(int, rng.integers(16, 22, 2))) if convolutions else (int(rng.integers(1, 120)),)
    )

    def model(shape, classes):
        layers, sample = nn.Sequential(), torch.zeros(1, *shape)
        for _ in range(convolutions):
            after = [nn.ReLU(), nn.MaxPool2d(2)][:: int(rng.choice([-1, 1]))]
            layers.extend(
                [nn.Conv2d(layers(sample).shape[1], int(rng.integers(1, 40)), int(rng.integers(1, 6))), *after]
            )
        layers.append(nn.Flatten())
        for width in rng.integers(1, 100, rng.integers(3)).tolist():
            layers.extend([nn.Linear(layers(sample).shape[1], width), nn.ReLU()])
        return layers.append(nn.Linear(layers(sample).shape[1], classes))

    return Case(
        model, shape, int(rng.integers(2, 20)), rng, batch_size=int(rng.integers(1, 27)), as_bytes=seed % 2, **settings
    )


@pytest.mark.slow
def test_compiled_training_equals_autograd_on_random_models(library):
    for seed in range(24):
        case = random_case(seed)
        case.require_same_as_autograd(lambda case=case: case.native(library))


def as_in_papers(seed):
    """Every way of joining momentum and clipping, and augmentation where the inputs are pictures."""
    settings = {"momentum": [0.5, 0, 0.5][seed % 3], "clip_norm": [None, 0.3, 0.3, 100][seed % 4]}
    return random_case(seed, **settings, augment="crop-flip" if len(random_case(seed).shape) == 3 else "none")


@pytest.mark.slow
def test_compiled_momentum_clipping_and_augmentation_equal_autograd(library):
    on_pictures = Case(find_model("linear"), (2, 9, 17), 3, np.random.default_rng(0), augment="crop-flip", clip_norm=1)
    for case in [*map(as_in_papers, range(12)), on_pictures]:
        case.require_same_as_autograd(lambda case=case: case.native(library))


def test_a_compiled_sum_is_the_weighted_sum_of_the_updates(library):
    for seed in range(12):
        case = (as_in_papers if seed % 2 else random_case)(seed)
        start = case.start.parameters
        group, weights = [case.work, replace(case.work, batches=case.batches.cut_short(0))], [2, 3]
        trainer = CompiledTrainer(case.workload, library)
        expected, results = torch.zeros_like(start), []
        for work, weight in zip(group, weights, strict=True):
            results += trainer.train(work), trainer.squared_change(start)
            assert results[-1] == pytest.approx(float((case.network.parameters - start).square().sum()), rel=1e-4)
            expected += weight * (case.network.parameters - start)
        mean, *found = trainer.train_group(group, weights)
        assert np.ravel(found, "F") == pytest.approx(results, rel=1e-4)
        torch.testing.assert_close(5 * mean.parameters, expected)


def test_fused_training_equals_autograd_on_random_models():
    for seed in range(8):
        settings = {"momentum": 0.5 * (seed % 3 == 1), "clip_norm": 0.3 if seed > 5 else None, "batch_size": 7 + seed}
        case = Case(find_model("mlp" if seed % 4 else "linear"), (2, 3, 3), 5, np.random.default_rng(seed), **settings)
        case.require_same_as_autograd(case.fused)


def with_hooks(case, seed):
    """A loss of the logits and the features, which may also use the parameters or call the model again."""
    network = case.network
    penalties = [
        lambda batch, outputs: 0.1 * outputs.features.sin().mean(),
        lambda batch, outputs: 0.01 * network.trainable[0].square().sum(),
        lambda batch, outputs: 0.1 * network(batch.inputs.flip(-1)).logits[:, 0].sin().mean(),
    ]
    hooks = StepHooks(
        lambda batch, outputs: nn.functional.cross_entropy(outputs.logits.mul_(0.5), batch.labels),
        [each for place, each in enumerate(penalties) if seed >> place & 1],
    )
    case.work = replace(
        case.work, hooks=hooks, pull=case.work.pull if seed % 3 == 0 else Pull(0, case.start.parameters)
    )
    case.workload = replace(case.workload, step_parts=["a part"])
    return case


def test_compiled_layers_under_any_loss_equal_autograd(library, monkeypatch):
    for seed in range(16):
        case = with_hooks((as_in_papers if seed > 11 else random_case)(seed), seed)
        case.require_same_as_autograd(lambda case=case: case.in_steps(library))
    case = with_hooks(Case(find_model("mlp"), (9,), 4, np.random.default_rng(0), batch_size=8), 1)
    trainer = KernelsTrainer(case.workload, library)
    monkeypatch.setattr(Network, "forward", lambda *_: pytest.fail("PyTorch ran the model"))
    trainer.train(case.work)


@pytest.mark.parametrize("allow_unused", [False, True])
def test_a_part_that_takes_gradients_of_its_own_gets_them_from_autograd(library, allow_unused):
    case = Case(find_model("mlp"), (9,), 4, np.random.default_rng(0))

    def steepness(batch, outputs):
        weights = case.network.trainable[0]
        (slope,) = torch.autograd.grad(
            outputs.logits[:, 0].mean(), weights, create_graph=True, allow_unused=allow_unused
        )
        return 0 if slope is None else slope.square().sum()

    case.work = replace(case.work, hooks=StepHooks(penalties=[steepness]))
    case.require_same_as_autograd(lambda: case.in_steps(library))


@pytest.mark.parametrize("augment", [lambda images: images.mT, lambda images: torch.cat([images, images.flip(-1)])])
def test_the_compiled_layers_take_no_batch_that_an_augmentation_has_reshaped(library, augment):
    def model(shape, classes):
        return nn.Sequential(nn.Conv2d(2, 4, 3), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(24, classes))

    def loss(logits, labels):
        return nn.functional.cross_entropy(logits, labels.repeat(len(logits) // len(labels)))

    functions = UserFunctions(loss=loss, augment=augment)
    case = Case(model, (2, 6, 8), 3, np.random.default_rng(0), 21, 8, user_functions=functions)
    trainer = KernelsTrainer(case.workload, library)
    trainer.kernels.library = None
    case.require_same_as_autograd(lambda: trainer.train(case.work))


def test_the_features_of_a_pooled_convolution_take_a_gradient(library, monkeypatch):
    for model in (lambda *_: pooled(), find_model("linear")):
        case = with_hooks(Case(model, (2, 9, 9), 3, np.random.default_rng(0)), 1)
        case.require_same_as_autograd(lambda case=case: case.in_steps(library))
        trainer = KernelsTrainer(case.workload, library)
        monkeypatch.setattr(case.network, "forward", lambda *_: pytest.fail("PyTorch ran the model"))
        trainer.train(case.work)


@pytest.mark.parametrize(("trains_before", "channels_last"), [(False, False), (True, True)])
def test_a_group_norm_trains_whether_or_not_a_layer_before_it_does(train, trains_before, channels_last):
    def model(shape, classes):
        first = nn.Conv2d(3, 4, 1).requires_grad_(trains_before)
        return nn.Sequential(first, nn.GroupNorm(2, 4), nn.Conv2d(4, classes, 8), nn.Flatten())

    assert build_model(model, (3, 8, 8), 2, 0).channels_last == channels_last
    run = train(data=toys.blobs([8, 8], (3, 8, 8)), counts=[[8, 8]], model=model)
    assert (toys.weights_of(run)["1.weight"] != 1).all()


class LeNet(nn.Module):
    """Its `view` keeps its filters from being channels-last."""

    def __init__(self, shape, classes):
        super().__init__()
        self.first, self.second = nn.Conv2d(shape[0], 6, 5), nn.Conv2d(6, 5, 3)
        self.hidden, self.head = nn.Linear(20, 11), nn.Linear(11, classes)

    def forward(self, inputs):
        for layer in (self.first, self.second):
            inputs = nn.functional.max_pool2d(nn.functional.relu(layer(inputs)), 2)
        return self.head(self.hidden(inputs.view(len(inputs), -1)).relu_())


@pytest.mark.parametrize("seed", range(3))
def test_layers_are_recognised_however_a_model_is_written(library, seed):
    case = Case(LeNet, (3, 16, 16), 4, np.random.default_rng(seed), batch_size=7 + seed)
    assert not case.network.spec.channels_last
    assert case.layout() == [(5, 3, 16, 16, 6), (3, 6, 6, 6, 5), (0, 20, 0, 0, 11), (0, 11, 0, 0, 4)]
    case.require_same_as_autograd(lambda: case.native(library))
    change = case.network.parameters - case.start.parameters
    summed = CompiledTrainer(case.workload, library).train_group([case.work], [2]).mean.parameters
    torch.testing.assert_close(summed, change)
    with_hooks(case, seed).require_same_as_autograd(lambda: case.in_steps(library))


@pytest.mark.parametrize("name", ["linear", "mlp", "cnn"])
def test_built_in_models_take_the_compiled_path(name, library):
    case = Case(find_model(name), (3, 20, 20), 10, np.random.default_rng(0), count=9)
    case.require_same_as_autograd(lambda: case.native(library))


def pooled(convolution=None, pool=None, activation=None):
    layers = [convolution or nn.Conv2d(2, 4, 3), pool or nn.MaxPool2d(2), activation or nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(nn.Sequential(*layers)(torch.zeros(1, 2, 9, 9)).shape[1], 3))


def hooked():
    model = pooled()
    model[0].register_forward_hook(lambda _, inputs, outputs: 2 * outputs)
    return model


def pruned():
    """Its weight now comes after its bias."""
    return pooled(prune.remove(prune.l1_unstructured(nn.Conv2d(2, 4, 3), "weight", 0.3), "weight"))


def with_other_kernel():
    convolution = nn.Conv2d(2, 4, 3)
    convolution.weight = nn.Conv2d(2, 4, 4).weight
    return pooled(convolution)


def with_buffer():
    model = pooled()
    model.register_buffer("spare", torch.ones(2))
    return model


class Detached(nn.Conv2d):
    @torch.no_grad()
    def forward(self, inputs):
        return super().forward(inputs)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, inputs: inputs.view_as(inputs))
    backward = staticmethod(lambda context, errors: -errors)


class Doing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs.relu())


class Reshaped(nn.Module):
    def forward(self, maps):
        return maps.reshape(len(maps), 1, 14, 14)


def blanked(inputs):
    inputs = inputs.clone()
    inputs[:, 0] = 0
    return inputs


@pytest.mark.parametrize(
    "build",
    [
        lambda: pooled(nn.Conv2d(2, 4, 3, padding=1)),
        lambda: pooled(nn.Conv2d(2, 4, 3, stride=2)),
        lambda: pooled(nn.Conv2d(2, 4, 3, dilation=2)),
        lambda: pooled(nn.Conv2d(2, 4, 3, groups=2)),
        lambda: pooled(nn.Conv2d(2, 4, (3, 2))),
        lambda: pooled(nn.Conv2d(2, 4, 3, bias=False)),
        lambda: pooled(nn.Conv2d(2, 4, 3).requires_grad_(False)),
        lambda: pooled(pool=nn.MaxPool2d(2, ceil_mode=True)),
        lambda: pooled(pool=nn.MaxPool2d(3, 2)),
        lambda: pooled(pool=nn.AvgPool2d(2)),
        lambda: pooled(activation=nn.Tanh()),
        lambda: pooled(Detached(2, 4, 3)),
        lambda: pooled(activation=Doing(Reversed.apply)),
        lambda: pooled(activation=Doing(blanked)),
        lambda: pooled(activation=Doing(torch.detach)),
        lambda: pooled(activation=Doing(lambda maps: maps.transpose(2, 3))),
        lambda: pooled(activation=Doing(lambda maps: maps if len(maps) == 1 else 2 * maps)),
        lambda: pooled(activation=Doing(lambda maps: maps if maps.max() < 99 else 2 * maps)),
        lambda: pooled(activation=Doing(lambda maps: maps if random.random() < 0.99 else 2 * maps)),
        lambda: pooled(activation=Doing(nn.Dropout(0.5))),
        lambda: pooled(pool=nn.Sequential(Reshaped(), nn.ReLU(), nn.MaxPool2d(2)), activation=nn.Identity()),
        hooked,
        pruned,
        with_buffer,
    ],
)
def test_a_model_that_only_looks_alike_is_left_to_pytorch(build):
    case = Case(lambda shape, classes: build(), (2, 9, 9), 3, np.random.default_rng(0))
    assert case.layout() is None
    assert Case(lambda shape, classes: pooled(), (2, 9, 9), 3, np.random.default_rng(0)).layout()


def test_a_replaced_weight_is_taken_as_it_is(library):
    case = Case(lambda *_: with_other_kernel(), (2, 9, 9), 3, np.random.default_rng(0))
    case.require_same_as_autograd(lambda: case.native(library))


def test_a_bias_shared_by_all_outputs_is_left_to_autograd():
    layer = nn.Linear(5, 3)
    layer.bias = nn.Parameter(torch.zeros(1))
    assert Case(lambda *_: layer, (5,), 3, np.random.default_rng(0)).layout() is None


def test_a_huge_filter_is_left_to_pytorch():
    layers = nn.Conv2d(128, 1, 17), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(1, 3)
    case = Case(lambda *_: nn.Sequential(*layers), (128, 18, 18), 3, np.random.default_rng(0), 3)
    assert "other layers" in KernelsTrainer.obstacle(case.workload)


def test_a_masked_label_moves_no_masked_weight(library):
    for path in ("fused", "native"):
        case = Case(find_model("linear"), (5,), 4, np.random.default_rng(0))
        case.batches.samples.labels[0] = 3
        case.require_same_as_autograd(case.fused if path == "fused" else lambda case=case: case.native(library))


def test_long_training_is_cut_into_calls_that_give_the_same_bits(library, monkeypatch):
    """Ctrl-C is heard between them."""
    case = as_in_papers(2)
    loss, whole = case.native(library), case.network.snapshot()
    calls, call = [], CompiledTrainer._call
    monkeypatch.setattr(CompiledTrainer, "_call", lambda *given, **named: calls.append(1) or call(*given, **named))
    monkeypatch.setattr(compiled, "LONGEST_CALL", 1)
    assert case.native(library) == pytest.approx(loss, rel=1e-12)
    assert len(calls) == len(case.batches.sizes) > 1
    assert torch.equal(case.network.snapshot(), whole)


def test_rows_outside_the_data_are_refused_by_the_compiled_code(library):
    case = random_case(0)
    case.batches.samples.rows[0] = 23
    with pytest.raises(IndexError, match="out of range"):
        case.native(library)


def test_a_blown_up_model_shows_in_the_compiled_loss(library):
    for seed in range(4):
        case = random_case(seed)
        case.start.parameters[0] = torch.nan
        assert np.isnan(case.native(library))


class Idle(Part):
    """Changes nothing, but sends every step through autograd."""

    def after_step(self, client):
        pass


@pytest.mark.parametrize("method", ["fedavg", "fedeas+replay+fedprox", "fedeas+replay+fedprox+fedlbw+scaffold"])
@pytest.mark.slow
def test_a_whole_run_is_the_same_on_every_path(method, train, monkeypatch):
    settings = {"tasks": 2, "rounds": 2, "alpha": 0.2, "fedprox": {"mu": 0.5}}
    general = toys.vector_of(train(method=[method, Idle()], trainer="eager", **settings))
    torch.testing.assert_close(toys.vector_of(train(method=[method, Idle()], **settings)), general, rtol=0, atol=1e-4)
    torch.testing.assert_close(toys.vector_of(train(method=method, **settings)), general, rtol=0, atol=1e-4)
    monkeypatch.setattr("fedley.training.kernels.native_library", lambda: None)
    torch.testing.assert_close(toys.vector_of(train(method=method, **settings)), general, rtol=0, atol=1e-4)


class Bounded(nn.Module):
    """Bounds its weights and follows its inputs' mean, in place or by assignment."""

    def __init__(self, width, assigns):
        super().__init__()
        self.assigns, self.weight = assigns, nn.Parameter(torch.randn(width, width))
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, inputs):
        weight, mean = self.weight.data.clamp(-0.5, 0.5), self.mean.lerp(inputs.mean(0), 0.1 * self.training)
        if self.assigns:
            self.weight.data, self.mean = weight, mean
        else:
            self.weight.data.copy_(weight)
            self.mean.copy_(mean)
        return (inputs - self.mean) @ self.weight


@pytest.mark.parametrize("method", ["fedprox", ["fedprox", Idle()]])
def test_a_module_that_assigns_its_tensors_trains_like_one_that_works_in_place(method, train):
    def trained(assigns):
        def model(shape, classes):
            return nn.Sequential(Bounded(shape[0], assigns), nn.Linear(shape[0], classes))

        return toys.vector_of(train(model=model, method=method, counts=[40, 50, 60], rounds=2))

    assert torch.equal(trained(assigns=True), trained(assigns=False))


class Doubling(Part):
    def prepare(self, client):
        client.scratch["hook"] = client.model.module[-1].register_forward_hook(lambda _, inputs, logits: 2 * logits)

    def report(self, client):
        client.scratch["hook"].remove()
        return {}


def test_hooks_that_a_part_puts_on_the_model_are_run(train):
    alone, general = (train(method=[Doubling(), *others], model="mlp", counts=[40, 50]) for others in ([], [Idle()]))
    assert torch.equal(toys.vector_of(alone), toys.vector_of(general))


def test_jobs_left_behind_end_before_the_next_run_and_free_their_memory(two_workers):
    plan = type("Plan", (), {"warm_up": lambda self: "nothing"})()
    channels = len(two_workers._channels)
    for _ in range(5):
        two_workers.bind(plan, pytest.fail)
        assert list(islice(two_workers.map(lambda _, shared, job: shared + job, 10, range(99)), 2)) == [10, 11]
    assert len(two_workers._channels) <= channels + 1


@pytest.mark.slow
def test_a_worker_that_would_round_differently_is_dismissed(monkeypatch):
    if compiler.native_library() is None:
        pytest.skip("needs a C compiler")
    warnings = []
    with monkeypatch.context() as patch:
        patch.setenv("FEDLEY_NATIVE", "0")
        assert compiler.native_library() is None
        pool = Pool(2)
    with pool:
        plan = type("Plan", (), {"warm_up": lambda self: "compiled" if compiler.native_library() else "eager"})
        pool.bind(plan(), warnings.append)
        assert pool.size == 1
    assert "the compiled trainer but a worker the eager one" in warnings[0]


def test_data_resident_on_the_device_gives_the_same_bits(train, monkeypatch):
    """A GPU's way of gathering batches, run on the CPU."""
    settings = {"method": ["fedeas+replay", Idle()], "tasks": 2, "alpha": 0.2}
    expected = toys.results_in(train(**settings).folder)
    monkeypatch.setattr("fedley.runs.planning.fits_on_device", lambda device, size, share: True)
    assert toys.results_in(train(**settings).folder) == expected


@pytest.mark.parametrize("path", ["general", "fused"])
def test_no_step_waits_for_the_device(path, monkeypatch):
    case = Case(find_model("mlp"), (12,), 4, np.random.default_rng(0))
    trainer = (FusedTrainer if path == "fused" else EagerTrainer)(case.workload)
    for reading in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__"):
        monkeypatch.setattr(torch.Tensor, reading, lambda *_, name=reading: pytest.fail(f"a step called {name}"))
    loss = trainer.take_steps(case.work)
    monkeypatch.undo()
    assert loss.isfinite()


def test_bfloat16_rounds_but_stays_close(train):
    settings = {"model": "resnet8", "clients": 2, "local_steps": 2}
    exact, rounded = (toys.vector_of(train(precision=each, **settings)) for each in ("float32", "bfloat16"))
    assert 1e-5 < (exact - rounded).abs().max() < 0.05


@pytest.mark.skipif(not onednn_is_faster_and_exact(), reason="products are not rerouted on this processor")
@pytest.mark.parametrize("shape", [(32, 784, 200), (600, 200, 10), (512, 32, 1024)])
def test_rerouted_products_keep_float32_precision(shape):
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randn(shape[:2], generator=generator), torch.randn(shape[1:], generator=generator)
    with matmul_precision("medium"):
        assert (left @ right - left.double() @ right.double()).abs().max() < 1e-3


def test_a_damaged_library_is_built_again_and_a_missing_compiler_is_no_error(tmp_path, monkeypatch):
    build = compiler.native_library
    monkeypatch.setattr(compiler, "_load", compiler._load.__wrapped__)
    monkeypatch.setenv("CC", "cc -pipe")
    monkeypatch.setenv("FEDLEY_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "FLAGS", ("-O0", "-fPIC", "-shared"))
    if build(()) is None:
        pytest.skip("needs a C compiler")
    (cached,) = (tmp_path / "native").iterdir()
    whole = cached.read_bytes()
    cached.unlink()
    cached.write_bytes(whole[:1000])
    assert build(()) is not None
    assert len(cached.read_bytes()) == len(whole)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert build(()) is None
