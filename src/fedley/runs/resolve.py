"""The one place where a run's settings are decided: what the user gave, and what the data, stream and method imply.

Nothing changes the result afterwards. It is what the run trains with, and what config.toml and the report show.
"""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedley.core.config import looks_like_path
from fedley.core.settings import Settings
from fedley.core.stream_settings import STREAM_SHAPE
from fedley.core.validation import validated
from fedley.data import NAMED_DATASETS, Dataset
from fedley.models import ADAM_MODELS, FINE_TUNING_RATES
from fedley.parts.local_mechanism import LocalMechanism
from fedley.parts.method import Method
from fedley.parts.state import CPU
from fedley.report.scores import BY_KEY
from fedley.runs.part_defaults import with_target_defaults
from fedley.runs.population import Population
from fedley.runs.recipe import classes_of, settings_of
from fedley.runs.request import Request
from fedley.streams.released import named
from fedley.streams.stream import Stream
from fedley.training.model_spec import ModelSpec
from fedley.training.network import Network

#: Clients that train alone lose nothing on the way, and nobody waits for them.
_NOTHING_SENT = {"dropout": 0.0, "outage": 0.0, "rogue_clients": 0.0, "deadline": None}
#: Data in one place crosses no network. Wrong labels stay wrong.
_NO_NETWORK = _NOTHING_SENT | {"stragglers": 0.0, "link_speed": None, "compute_speed": None}


def resolve(
    request: Request, population: Population, method: Method, spec: ModelSpec, model: str
) -> tuple[Settings, list[str]]:
    """The run's settings, and any warning about them. `model` is the name under which `spec` is recorded."""
    dataset, stream, warnings = population.dataset, population.stream, list[str]()
    request = with_target_defaults(request, dataset.target)
    implied = {
        **{key: stream.settings[key] for key in STREAM_SHAPE if stream.settings[key] is not None},
        **_absolute_paths(request.settings),
        "group_column": dataset.group_column or request.settings.group_column,
        "model": model,
        **optimizer_and_lr(request, dataset, model, warnings.append),
    }
    if method.pools:
        implied |= _NO_NETWORK
    elif spec.local and not method.exchanges and not Network(spec, CPU).names("shared"):
        implied |= _NOTHING_SENT
    return validated(Settings, request.given | implied), warnings


def model_name(request: Request, dataset: Dataset) -> str:
    """The model that the run uses. Text gets another default, since the usual one takes no token ids."""
    return "lstm" if dataset.preprocessor.length and "model" not in request.given else request.settings.model


def optimizer_and_lr(request: Request, dataset: Dataset, model: str, warn: Callable[[str], None]) -> dict[str, Any]:
    """The user's own win over the model's, and those over the target's. Without any, the plain defaults hold."""
    settings, given, target = request.settings, request.given, dataset.target
    # Fingerprints are not standardised, and few of their bits are set. Token ids are not multiplied at all.
    width = 1 if dataset.train.graphs or dataset.preprocessor.vocabulary else math.prod(dataset.input_shape)
    rates, optimizer = target.rates_for(width, model == "linear"), target.optimizer
    if own := FINE_TUNING_RATES[settings.trainable] if request.pretrained else ADAM_MODELS.get(model):
        # Adam's steps do not depend on the scale of the loss, as those of SGD do.
        optimizer, rates = "adam", own | {"sgd": min(own["sgd"], rates.get("sgd", own["sgd"]))}
    parts = classes_of(request.parts)
    if not request.pretrained and any(issubclass(part, LocalMechanism) for part in parts):
        # Clipped gradients take a rate that grows with the batch. Under a squared error, long steps would swing.
        most = 4.0 if target.has_classes else min(4.0, 50 * rates.get("sgd", 0.01))
        optimizer, rates = "sgd", {"adam": 0.003} | rates | {"sgd": min(most, settings.batch_size / 1024)}
    if not rates:
        return {}
    needing_sgd = [part.name for part in parts if part.needs_sgd]
    if "optimizer" in given or settings.momentum:
        optimizer = settings.optimizer
    elif needing_sgd and optimizer != "sgd":
        warn(
            f"{needing_sgd[0]} needs sgd, so it trains with that where other methods take {optimizer}. To compare "
            "them on equal terms, set optimizer = sgd."
        )
        optimizer = "sgd"
    return {"optimizer": optimizer, "lr": given.get("lr", rates["sgd" if optimizer == "sgd" else "adam"])}


def _absolute_paths(settings: Settings) -> dict[str, str]:
    """Each path in the form that holds from any folder. Names stay as they are."""
    paths = {
        key: location
        for key in ("data", "test_data", "proxy_data")
        if (location := getattr(settings, key))
        and location not in NAMED_DATASETS
        and (looks_like_path(location) or os.path.lexists(Path(location).expanduser()))
    }
    if settings.stream and not named(settings.stream):
        paths["stream"] = settings.stream
    return {key: str(Path(location).expanduser().absolute()) for key, location in paths.items()}


def config_of(settings: Settings, stream: Stream, method: Method, scores: tuple[str, ...]) -> dict[str, Any]:
    """The content of config.toml, from which the run can be repeated."""
    # Or whoever repeats the run would send their data to that host or tracker unasked.
    unused = {"address", "tracker"} | ({"epochs"} if settings.local_steps else set())
    # A config cannot hold a user's metric, so it could not be repeated with that as its score.
    unused |= set() if settings.score in (*BY_KEY, *scores) else {"score"}
    unused |= {key for key, value in stream.settings.items() if value is None}
    values, given = settings.model_dump(exclude=unused, exclude_none=True), settings.model_dump(exclude_defaults=True)
    for name, table in ((part.name, settings_of(part)) for part in method.parts):
        # A part may share its name with a setting, as `target` does. If both are set, TOML needs its keys spelt out.
        if name in (*given, "arm", "format"):
            values |= {f"{name}.{key}": value for key, value in table.items()}
        elif table:
            values[name] = table
    return values
