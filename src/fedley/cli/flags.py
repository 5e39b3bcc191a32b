"""A flag for each setting. Values stay text, so that a flag, a file and Python share one validation."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from fedley.core.config import merge, read_assignments, read_config

Command = TypeVar("Command", bound=Callable[..., None])

_METAVARS: dict[object, str] = {int: "N", int | None: "N", float: "X", float | None: "X"}

Config = Annotated[Path | None, typer.Argument(metavar="[CONFIG.toml]", help="A file of settings. Flags win over it.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any setting, a part's too: fedeas.beta=8. May be repeated."),
]


def with_flags(model: type[BaseModel]) -> Callable[[Command], Command]:
    """Give a command that takes `**flags` an option for each of the model's fields."""

    def add(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        parameters = own + [_option(name, field) for name, field in model.model_fields.items()]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return add


def given_values(config: Path | None, assignments: list[str] | None, flags: dict[str, Any]) -> dict[str, Any]:
    return merge({} if config is None else read_config(config), flags, read_assignments(assignments or []))


def _option(name: str, field: FieldInfo) -> inspect.Parameter:
    flag = name.replace("_", "-")
    annotation: Any
    if field.annotation is bool:
        annotation = Annotated[bool | None, typer.Option(f"--{flag}/--no-{flag}", help=field.description)]
    else:
        default = "" if field.default is None else f"  [default: {field.default}]"
        metavar = _METAVARS.get(field.annotation, "TEXT")
        help_text = f"{field.description}{default}"
        annotation = Annotated[str | None, typer.Option(f"--{flag}", metavar=metavar, help=help_text)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
