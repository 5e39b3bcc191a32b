"""Trying the user's metrics, target, loss, optimiser and augmentation, to refuse a wrong one before training."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from fedley.core.errors import Refused, first_line, some_of
from fedley.core.randomness import keyed_rng
from fedley.data import Dataset
from fedley.engine.plan import Plan
from fedley.report.scores import BY_KEY, SCORES
from fedley.runs.results import SUMMARY_KEYS
from fedley.runs.uncertainty import own_score
from fedley.targets.scoring import DERIVED, Metric, scores_of, total
from fedley.training.hardware import own_randomness, seed_globals
from fedley.training.network import Network

_SAMPLES, _TRIAL_ROWS = 16, 64
#: The columns of results.csv and the keys of a round, beside the summary's.
_TAKEN = {"seed", "score", "round", "stage", "loss", "seen_score", "selected", "returned", "rejected", "weights"}


def check_metrics(plan: Plan, metrics: Mapping[str, Metric]) -> None:
    """Try each metric on the training labels and made-up outputs, so that a fault shows before training."""
    target, y_true = plan.dataset.target, np.asarray(plan.dataset.train.y_true)
    for name, function in metrics.items():
        if name in SUMMARY_KEYS or name in target.scores:
            raise Refused(f"The summary has a key {name} already. Give the metric another name.")
        if target.outputs_are_sums:
            raise Refused(
                f"A run of {target.name} writes no answers to score. Apply {name} to `fedley.load(run).predict`."
            )
        outputs = keyed_rng("trial outputs").standard_normal((len(y_true), len(target.outputs)), np.float32)
        try:
            own_score(function, target, y_true, y_true % len(target.outputs) if target.per_pixel else outputs)
        except Exception as error:
            raise Refused(
                f"The metric {name} fails on made-up outputs ({type(error).__name__}: {error}). It should be a "
                "function (labels, outputs) of two NumPy arrays that returns one number."
            ) from error


def check_own_target(dataset: Dataset) -> None:
    target, labels = dataset.target, np.asarray(dataset.train.y_true)[:_TRIAL_ROWS]
    called = f"The target {type(target).__name__}"
    for key in target.scores:
        is_known = BY_KEY.get(key) in SCORES and key not in DERIVED
        if key in SUMMARY_KEYS | _TAKEN and not is_known:
            raise Refused(f"{called} has a score {key}, which is a key of the results already. Give it another name.")
        if is_known and BY_KEY[key].lower_is_better != (key in target.lower_is_better):
            raise Refused(f"{called} turns the score {key} round. Correct lower_is_better, or rename the score.")
    if labels.shape[1:] != (due := target.no_labels().shape[1:]):
        raise Refused(
            f"{called} parses labels of shape {('rows', *labels.shape[1:])}, and not {('rows', *due)}. Return a "
            "column for each number of a label, and set label_width if there is not one for each output."
        )
    outputs = keyed_rng("trial outputs").standard_normal((len(labels), len(target.outputs)), np.float32)
    try:
        # A site may have no test rows, and a server has none.
        sums = [target.score_sums(labels[:count], outputs[:count]) for count in (0, len(labels))]
        found = scores_of(target, total(sums))
        if len(labels):
            loss = target.loss(torch.tensor(outputs, requires_grad=True), torch.tensor(target.for_loss(labels)))
            loss.backward()
            if target.predict(outputs).shape != outputs.shape:
                raise ValueError("predict should give sample × output")
    except Exception as error:
        raise Refused(
            f"{called} fails on made-up outputs ({type(error).__name__}: {error}). Its loss should be one number, "
            "and score_sums should also take no rows."
        ) from error
    if {*found} != {*target.scores}:
        raise Refused(f"{called} gives the scores {some_of(found)}, but names {some_of(target.scores)}. Match them.")


def check_other_sizes(plan: Plan) -> None:
    """A model for masks is built for one crop, but meets smaller crops and whole pictures."""
    if not plan.spec.per_pixel or plan.dataset.preprocessor.data.resized:
        return
    network, whole = Network(plan.spec, plan.device), torch.zeros(1, plan.spec.input_shape[0], 96, 128)
    for inputs in (whole.to(plan.device), *(x.inputs for x in plan.data.train.everything()[:1].batches())):
        try:
            with own_randomness():
                if (size := network.logits_of(inputs).shape[2:]) != inputs.shape[2:]:
                    raise ValueError(f"its logits have the size {tuple(size)}")
        except Exception as error:
            raise Refused(
                f"The model fails on a picture of {inputs.shape[2]}×{inputs.shape[3]} ({first_line(error)}). Let it "
                "take any size, or give --image-size."
            ) from error


def check_functions(plan: Plan) -> None:
    if not (given := plan.data.functions.given):
        return
    if "loss" in given and (part := plan.method.holder("objective")) and not part.wraps_loss:
        raise Refused(f"{part.name} has a loss of its own, so yours would have no effect. Keep one of them.")
    for name, function in given.items():
        if isinstance(function, nn.Module) and any(tensor.requires_grad for tensor in function.parameters()):
            raise Refused(f"The {name} has parameters, which would not be trained. Move them into the model.")
        attempt, form = _TRIALS[name]
        try:
            first, second = (_seeded(attempt, plan) for _ in range(2))
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise Refused(f"The {name} {getattr(plan.settings, name)} fails ({cause}). It should be {form}.") from error
        if not torch.allclose(first, second):
            raise Refused(
                f"The {name} {getattr(plan.settings, name)} gives other results when it is called again with the same "
                "seed, so the run could not be repeated or resumed. Let it keep no state, and draw from the global "
                "generators of torch, numpy.random or random, which Fedley seeds for each client."
            )


def _seeded(attempt: Callable[[Plan], Tensor], plan: Plan) -> Tensor:
    with own_randomness(), torch.enable_grad():
        seed_globals(plan.device, "trial")
        result = attempt(plan).detach()
    if not result.isfinite().all():
        raise ValueError("its result is not finite")
    return result


def _try_loss(plan: Plan) -> Tensor:
    samples, outputs = plan.data.train.everything(), plan.spec.outputs
    if len(samples):
        labels = samples[np.linspace(0, len(samples) - 1, _SAMPLES).astype(np.int64)].targets()
    elif plan.spec.has_classes or plan.spec.per_pixel:  # a real server has no samples
        labels = torch.randint(outputs, (_SAMPLES, *plan.spec.output_shape[1:]), device=plan.device)
    else:
        labels = torch.ones(_SAMPLES, outputs, device=plan.device)
    logits = torch.randn(
        _SAMPLES, outputs, *labels.shape[1:] * plan.spec.per_pixel, device=plan.device, requires_grad=True
    )
    if not isinstance(loss := plan.data.loss(logits, labels), Tensor) or loss.dim():
        raise TypeError(f"it gave {_described(loss)}")
    return torch.cat([loss[None], torch.autograd.grad(loss, logits)[0].flatten()])


def _try_optimizer(plan: Plan) -> Tensor:
    network, make = Network(plan.spec, plan.device), plan.data.functions.optimizer
    assert make is not None
    optimiser = make(list(network.trainable), lr=plan.settings.lr)
    held = {id(tensor) for group in optimiser.param_groups for tensor in group["params"]}
    if not held or not held <= {*map(id, network.trainable)}:
        raise ValueError("it does not optimise the parameters that it is given")
    for tensor in network.trainable:
        tensor.grad = torch.randn_like(tensor)
    optimiser.step()
    return network.weights().parameters


def _try_augment(plan: Plan) -> Tensor:
    """Try the augmentation several times, since it may act on only some batches."""
    network = Network(plan.spec, plan.device)
    return torch.cat([_augmented(plan, network).flatten() for _ in range(8)])


def _augmented(plan: Plan, network: Network) -> Tensor:
    inputs, augment = plan.spec.trial_inputs(2, plan.device), plan.data.functions.augment
    assert augment is not None
    if plan.spec.per_pixel:
        result, masks = augment(inputs, (inputs[:, 0] > 0).long())
        if masks.shape != result[:, 0].shape or masks.dtype != torch.int64:
            raise TypeError(f"it gave masks as {_described(masks)} of {masks.dtype}, for {_described(result)}")
    else:
        result = augment(inputs)
    if not isinstance(result, type(inputs)) or len(result) != len(inputs):
        raise TypeError(f"it gave {_described(result)} for {_described(inputs)}")
    with torch.no_grad():
        logits = network.forward(result)
    if len(logits) != len(inputs):
        raise ValueError(f"the model gives {len(logits)} outputs for its {len(inputs)} samples")
    return result.float() if isinstance(result, Tensor) else logits


def _described(value: object) -> str:
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


_TRIALS: dict[str, tuple[Callable[[Plan], Tensor], str]] = {
    "loss": (
        _try_loss,
        "a function (outputs, labels) of two tensors that returns the batch's mean loss, such as "
        "nn.CrossEntropyLoss(). Among yes-or-no labels, one that is missing is NaN",
    ),
    "optimizer": (
        _try_optimizer,
        "a function (parameters, lr=...) that returns an optimiser whose step needs no closure, such as "
        "torch.optim.RMSprop",
    ),
    "augment": (
        _try_augment,
        "a function that maps a batch of standardised inputs to a batch that the model takes. "
        "For segmentation it takes and returns (inputs, masks)",
    ),
}
