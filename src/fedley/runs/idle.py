"""Settings that change nothing without another, and so would pass for a condition that was tested."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedley.methods import registered
from fedley.runs.part_defaults import with_part_defaults, with_target_defaults
from fedley.runs.request import Request
from fedley.targets import Target

#: Setting → those of which it needs one.
_NEEDS = {
    "label_noise": ("noisy_clients",),
    "outage_length": ("outage",),
    "rogue_scale": ("rogue_clients",),
    "speed_spread": ("link_speed", "compute_speed"),
}


def idle_warnings(requests: Sequence[Request], target: Target) -> Iterator[str]:
    """Warn of each setting that bears on none of these runs."""
    from fedley.runs.recipe import tables_read

    for key, lack in idle_settings(requests, target).items():
        yield no_effect(key, lack)
    read = {name for request in requests for name in tables_read(request, idle_generator=False)}
    tables = {name: table for request in requests for name, table in request.tables.items() if name not in read}
    for name, table in tables.items():
        lack = "a method that draws from the generator" if name in registered("generator") else "the part"
        yield no_effect(f"{name}.{next(iter(table))}", f"{lack} {name}")


def idle_settings(requests: Sequence[Request], target: Target) -> dict[str, str]:
    """Each setting that is off its default to no effect in any of these runs, with what it lacks."""
    idle: dict[str, str] = {}
    bearing: set[str] = set()
    for request in map(with_part_defaults, requests):
        lacking = _lacking(dict(with_target_defaults(request, target).settings))
        changed = request.settings.model_dump(exclude_defaults=True).keys() - request.unused.keys()
        idle |= {key: f"another method than {request.unused[key]}" for key in sorted(request.overruled)}
        idle |= {key: lack for key, lack in lacking.items() if key in changed}
        bearing |= changed - lacking.keys()
    return {key: lack for key, lack in idle.items() if key not in bearing}


def no_effect(key: str, lack: str) -> str:
    return f"{key} has no effect without {lack}."


def _lacking(settings: Mapping[str, Any]) -> dict[str, str]:
    lacking = {key: " or ".join(needed) for key, needed in _NEEDS.items() if not any(map(settings.get, needed))}
    lacking |= {} if settings["score_on"] == "validation" else {"validation_fold": "score_on = validation"}
    lacking |= {} if settings["trainable"] == "lora" else {"lora_rank": "trainable = lora"}
    return lacking | (
        {} if settings["model"].startswith(("resnet", "unet")) else {"norm": "a ResNet or unet as the model"}
    )
