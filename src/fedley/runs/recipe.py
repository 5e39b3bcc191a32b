"""From names and tables of settings to a method's parts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedley.core.errors import Refused, unknown_name
from fedley.core.validation import validated
from fedley.data import Dataset
from fedley.methods import find_part, registered
from fedley.models import GINS
from fedley.parts.method import Method
from fedley.parts.part import Part
from fedley.parts.recipe import Recipe
from fedley.runs.population import Population
from fedley.runs.request import Request


def build_method(request: Request, population: Population | None = None) -> Method:
    parts = [build_part(entry, request.tables) for entry in request.parts]
    ingredients, generator = _ingredients(parts, request, population), None
    if _needs_generator(classes_of([*parts, *ingredients])):
        generator = build_part(request.generator, request.tables, "generator")
        if not generator.holds("generate"):
            raise Refused(f"The generator {generator.name} has no `generate` hook. Give it one.")
    try:
        method = Method(parts, generator, ingredients)
    except Refused as refusal:
        if not ingredients:
            raise
        name = next(part.name for part in parts if isinstance(part, Recipe))
        raise Refused(
            f"{refusal} {name} stands for {'+'.join(part.name for part in ingredients)} here; leave some out with "
            f"--set {name}.without=NAME+NAME."
        ) from None

    # One config may serve several methods, so it may set a part that this one lacks, but not wrongly.
    used = {part.name for part in method.parts}
    kinds = {name: kind for kind in ("generator", "method") for name in registered(kind)}
    for name in request.tables.keys() - used:
        if name in kinds:
            build_part(name, request.tables, kinds[name])
        elif name not in tables_read(request):
            raise unknown_name("part", name, used | kinds.keys(), " in the settings")
    return method


def _ingredients(parts: Sequence[Part], request: Request, population: Population | None) -> list[Part]:
    """The parts that recipes stand for, less any that the method names itself or that the data rules out."""
    tasks, found = len(population.stream.tasks) if population else request.settings.tasks, {}
    for recipe in (part for part in parts if isinstance(part, Recipe)):
        for name, settings in recipe.ingredients(has_tasks=tasks > 1).items():
            part = build_part(name, {name: settings | request.tables.get(name, {})})
            if all(name != other.name for other in parts) and (
                population is None or _suits(part, request, population.dataset)
            ):
                found[name] = part
    return list(found.values())


def _suits(part: Part, request: Request, dataset: Dataset) -> bool:
    if part.uses_generator and (dataset.preprocessor.vocabulary or request.settings.model in GINS):
        return False
    return dataset.target.has_classes or not (part.needs_one_class or part.uses_generator)


def classes_of(entries: Iterable[object], kind: str = "method") -> list[type[Part]]:
    """The classes of these names, references, classes or parts. `build_part` refuses whatever else is among them."""
    found = (find_part(entry, kind) if isinstance(entry, str) else entry for entry in entries)
    classes = (each if isinstance(each, type) else type(each) for each in found)
    return [each for each in classes if issubclass(each, Part)]


def tables_read(request: Request, *, idle_generator: bool = True) -> set[str]:
    """The names under which the request's parts take settings. A request names a generator even if none is needed."""
    parts = classes_of(request.parts)
    parts += classes_of(name for part in parts if issubclass(part, Recipe) for name in part.names())
    if idle_generator or _needs_generator(parts):
        parts += classes_of([request.generator], "generator")
    return {name for part in parts for name in (part.name, part.follows) if name}


def _needs_generator(parts: Sequence[type[Part]]) -> bool:
    """Whether some of these parts draws synthetic samples, and none makes them."""
    return any(part.uses_generator for part in parts) and all(part.generate is Part.generate for part in parts)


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
    """A part's settings, as config.toml holds them."""
    for key, field in type(part).model_fields.items():
        # TOML has no null, so the run would pass for one with the default.
        if getattr(part, key) is None and field.default is not None:
            raise Refused(
                f"{part.name}.{key} is None, which a config can hold only by leaving it out. Make None the field's "
                "default, or let a value such as 0 stand for it."
            )
    try:
        return part.model_dump(mode="json", exclude_none=True)
    except ValueError as error:
        raise Refused(
            f"The settings of {part.name} cannot be written down ({error}). A part's fields are numbers, text "
            "and lists of them; anything else belongs in `server.state` or `client.state`."
        ) from None
