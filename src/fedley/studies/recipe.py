"""From names and tables of settings to a method's parts."""

from collections.abc import Mapping
from typing import Any

from fedley.core.errors import Refused, unknown_name
from fedley.core.validation import validated
from fedley.methods import find_part, registered
from fedley.parts.method import Method
from fedley.parts.part import Part
from fedley.studies.request import Request


def build_method(request: Request) -> Method:
    parts = [build_part(entry, request.tables) for entry in request.parts]
    generator = None
    if any(part.uses_generator for part in parts) and not any(part.holds("generate") for part in parts):
        generator = build_part(request.generator, request.tables, "generator")
        if not generator.holds("generate"):
            raise Refused(f"The generator {generator.name} has no `generate` hook. Give it one.")
    method = Method(parts, generator)

    # One config may serve several methods, so it may set a part that this one lacks, but not wrongly.
    used = {part.name for part in method.parts}
    kinds = {name: kind for kind in ("generator", "method") for name in registered(kind)}
    for name in request.tables.keys() - used:
        if name not in kinds:
            raise unknown_name("part", name, used | kinds.keys(), " in the settings")
        build_part(name, request.tables, kinds[name])
    return method


def build_part(entry: object, tables: Mapping[str, Mapping[str, Any]], kind: str = "method") -> Part:
    """`entry` is a name, a reference, a class or a part. The tables win over a part's own values."""
    found = find_part(entry, kind) if isinstance(entry, str) else entry
    if isinstance(found, Part):
        if found.name not in tables:
            return found
        return validated(type(found), {**dict(found), **tables[found.name]}, f"{found.name}.")
    if isinstance(found, type) and issubclass(found, Part):
        followed = tables.get(found.follows or "", {})
        shared = {key: value for key, value in followed.items() if key in found.model_fields}
        return validated(found, {**shared, **tables.get(found.name, {})}, f"{found.name}.")
    raise Refused(f"{found!r} cannot be part of a {kind}. Give a name, or a subclass of fedley.Part.")


def settings_of(part: Part) -> dict[str, Any]:
    """As config.toml holds them."""
    try:
        return part.model_dump(mode="json", exclude_none=True)
    except ValueError as error:
        raise Refused(
            f"The settings of {part.name} cannot be written down ({error}). A part's fields are numbers, text "
            "and lists of them; anything else belongs in `server.state` or `client.state`."
        ) from None
