"""The settings as typed keyword arguments, so that editors complete and check them. A test holds them to `Settings`."""

import inspect
from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Generic, Literal, TypeVar

from typing_extensions import TypedDict

from fedley.core.settings import Settings

#: What every setting takes beside its own type: None for "not given", and in a study a list of values.
Also = TypeVar("Also")
Function = TypeVar("Function", bound=Callable[..., Any])
_Path = str | PathLike[str]


# The extra items are the parts' tables, such as fedprox={"mu": 0.1}.
class Keywords(TypedDict, Generic[Also], total=False, extra_items=Any):  # type: ignore[call-arg]
    data: object
    test_data: object
    sites: bool | Also
    label: str | Sequence[str] | Also
    target: str | type | Also
    positive: object
    event_column: str | Also
    inputs: Literal["auto", "features", "image", "sequence", "tokens", "text"] | Also
    text_column: str | Sequence[str] | Also
    text_length: int | Also
    client_column: str | Also
    domain_column: str | Also
    group_column: str | Literal[False] | Also
    time_column: str | Literal[False] | Also
    missing: object
    numeric_columns: str | Sequence[str] | Also
    ignore_columns: str | Sequence[str] | Also
    categorical_columns: str | Sequence[str] | Also
    decimal_mark: Literal["point", "comma"] | Also
    header: Literal["auto"] | bool | Also
    encoding: str | Also
    sheet: str | Also
    image_size: int | Also
    classes: int | Also
    shift: Literal["auto", "rotation", "colour", "blur", "noise"] | Also
    rotations: int | Also
    rotation_step: float | Also
    backbone: _Path | Also
    backbone_pixels: int | Also
    seed: int | Also
    stream_seed: int | Also
    stream: _Path | Also
    folds: int | Literal["site"] | Also
    fold: int | str | Also
    clients: int | Also
    alpha: float | Literal["iid"] | Also
    skew: Literal["label", "quantity", "domain"] | Also
    classes_per_client: int | Also
    tasks: int | Also
    stages: int | Also
    rho: float | Also
    reserve: float | Also
    min_samples: int | Also
    model: _Path | Callable[..., Any] | Also
    trainable: Literal["all", "head", "lora"] | Also
    lora_rank: int | Also
    norm: Literal["batch", "group"] | Also
    method: object
    generator: object
    memory: int | Also
    rounds: int | Also
    epochs: int | Also
    local_steps: int | Also
    batch_size: int | Also
    full_batches: bool | Also
    lr: float | Also
    lr_schedule: Literal["constant", "cosine"] | Also
    lr_decay: float | Also
    loss: str | Callable[..., Any] | Also
    optimizer: str | Callable[..., Any] | Also
    momentum: float | Also
    weight_decay: float | Also
    clip_norm: float | Also
    augment: str | Callable[..., Any] | Also
    trainer: Literal["auto", "eager", "stacked", "compiled"] | Also
    precision: Literal["float32", "tf32", "bfloat16"] | Also
    eval_every: int | Also
    score: str | Also
    score_on: Literal["test", "validation"] | Also
    validation_fold: int | Also
    participation: float | Also
    dropout: float | Also
    outage: float | Also
    outage_length: float | Also
    stragglers: float | Also
    noisy_clients: float | Also
    label_noise: float | Also
    rogue_clients: float | Also
    rogue_scale: float | Also
    link_speed: float | Also
    compute_speed: float | Also
    speed_spread: float | Also
    deadline: float | Also
    proxy_size: int | Also
    proxy_alpha: float | Also
    proxy_brightness: float | Also
    proxy_data: _Path | Also
    workers: int | Also
    device: str | Also
    engine: Literal["local", "ray"] | Also
    address: str | Also
    gpu_share: float | Also
    checkpoint_every: int | Also
    tracker: Literal["tensorboard", "mlflow", "wandb"] | Also


class StudyKeywords(Keywords[Sequence[Any] | None], total=False):
    baseline: str | None
    target_score: float | None
    max_seeds: int | None
    margin: float | None
    tune_seeds: int | None


def with_settings(function: Function) -> Function:
    """List the settings in the function's signature too, which is what notebooks and `help()` go by."""
    signature = inspect.signature(function)
    *own, rest = signature.parameters.values()
    settings = [
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=field.default, annotation=field.annotation)
        for name, field in Settings.model_fields.items()
    ]
    function.__signature__ = signature.replace(parameters=[*own, *settings, rest])  # type: ignore[attr-defined]
    return function
