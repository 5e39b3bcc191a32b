"""The run's settings that a method's parts or the target give defaults for, or that a part has no use for."""

from dataclasses import replace
from typing import Any

from fedley.core.errors import unknown_name
from fedley.core.settings import Settings
from fedley.core.stream_settings import STREAM_SHAPE
from fedley.methods import METHODS, WITH_DEFAULTS, find_part
from fedley.runs.request import Request
from fedley.targets import Target


def with_part_defaults(request: Request) -> Request:
    """The request as its parts take it. Applying this again changes nothing."""
    # A part's module loads PyTorch, which most runs put off until their data is read.
    entries = (one for one in request.parts if not isinstance(one, str) or one in WITH_DEFAULTS or one not in METHODS)
    defaults: dict[str, Any] = {}
    unused: dict[str, str] = {}
    for part in (find_part(entry) if isinstance(entry, str) else entry for entry in entries):
        defaults |= getattr(part, "run_defaults", {})
        unused |= {key: getattr(part, "name", "") for key in getattr(part, "unused_settings", ())}
    if not (defaults or unused):
        return request
    for key in sorted({*defaults, *unused} - Settings.model_fields.keys()):
        raise unknown_name("setting", key, Settings.model_fields, f" in {request.settings.method}")
    if request.settings.stream:
        defaults = {key: value for key, value in defaults.items() if key not in STREAM_SHAPE}

    given = request.given
    fixed = {key: defaults.get(key, Settings.model_fields[key].default) for key in unused}
    settled = request.with_values(**defaults | given | fixed)
    return replace(
        settled,
        model=request.model if settled.settings.model == request.settings.model else settled.settings.model,
        functions={key: function for key, function in request.functions.items() if key not in unused},
        unused=unused,
        overruled=request.overruled | {key for key, value in fixed.items() if given.get(key, value) != value},
    )


def with_target_defaults(request: Request, target: Target) -> Request:
    return request.with_values(**target.defaults | request.given) if target.defaults else request
