"""Parsing one source of a study's settings (a file, the flags or Python's arguments), to tell lists from values."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import numpy as np

from fedley.core.config import DATA_KEYS, PATH_KEYS, flatten, looks_like_path
from fedley.core.errors import Refused
from fedley.core.settings import FUNCTION_KEYS, Settings
from fedley.studies.settings import MOST_RUNS

_NAMED = ("method", "model", "generator", "target", *FUNCTION_KEYS)
#: One value of these is itself a list.
_COLUMN_LISTS = ("ignore_columns", "categorical_columns", "numeric_columns", "missing", "positive")
#: Stands for `seeds = "auto"`, in the place of their list.
AUTOMATIC_SEEDS = object()


@dataclass(frozen=True)
class Listed:
    """The several values of one setting."""

    values: tuple[Any, ...]
    #: Whether tuning picks one of them, where otherwise each is a setting of the grid.
    tuned: bool = False


def parse_settings(values: Mapping[str, Any], beside: Path | None = None) -> dict[str, Any]:
    """Mark the lists among flat settings. Relative paths are looked for in the folder `beside` first."""
    source: dict[str, Any] = {}
    for key, value in values.items():
        if value is None:
            continue
        table, _, rest = key.partition(".")
        if table in ("vary", "tune"):
            if not rest:
                raise Refused(f"{table} should be a table of settings and their values, such as lr = [0.01, 0.1].")
            lists = flatten({rest: value})
            entries: dict[str, Any] = {name: _listed(name, each, table == "tune") for name, each in lists.items()}
        elif key == "seeds":
            entries = {"seed": _seeds(value)}
        elif key in ("arm", "point"):
            entries = {key: _tables(key, value, beside)}
        else:
            entries = {key: _one_or_several(key, value)}
        for name, entry in entries.items():
            if name in source:
                ways = "seed and seeds" if name == "seed" else "a setting, vary and tune"
                raise Refused(f"{name} is given in more than one of {ways}. Keep one.")
            source[name] = _located(name, entry, beside)
    return source


def plain_value(value: Any) -> Any:
    """A setting's value as tables and study.json show it: a number if it spells one, and code by its name."""
    if isinstance(value, str):
        for kind in (int, float):
            with suppress(ValueError):
                return number if abs(number := kind(value)) < math.inf else value
        return {"true": True, "false": False, "iid": "iid"}.get(value.lower(), value)
    if isinstance(value, bool | int | float):
        return value
    if isinstance(value, os.PathLike):
        return str(value)
    if isinstance(value, list | tuple):
        return [plain_value(each) for each in value]
    names = (getattr(value, attribute, None) for attribute in ("name", "__name__"))
    return next((name for name in names if isinstance(name, str)), type(value).__name__)


def _one_or_several(key: str, value: Any) -> Any:
    if key in DATA_KEYS and not isinstance(value, str):
        # Arrays come as a tuple or a list too.
        is_list = isinstance(value, list | tuple) and all(isinstance(each, str | os.PathLike) for each in value)
    elif key in _COLUMN_LISTS:
        is_list = _is_sequence(value) and any(map(_is_sequence, value))
    else:
        is_list = _is_sequence(value) or (isinstance(value, str) and "," in value and _splits(key, value))
    if not is_list:
        return value
    listed = _listed(key, value, False)
    return listed.values[0] if len(listed.values) == 1 else listed


def _splits(key: str, text: str) -> bool:
    """Whether commas part the values of this setting, and are not text in one."""
    if key in (*DATA_KEYS, "stream"):
        return not os.path.lexists(Path(text).expanduser())
    if (field := Settings.model_fields.get(key)) is None:
        return "." in key and all(isinstance(plain_value(each), int | float) for each in text.split(","))
    kinds = {field.annotation, *get_args(field.annotation)}
    return key in _NAMED or bool(kinds & {int, float}) or any(get_origin(kind) is Literal for kind in kinds)


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _listed(key: str, value: Any, tuned: bool) -> Listed:
    if isinstance(value, str):
        value = [each.strip() for each in value.split(",")]
    elif not _is_sequence(value):
        value = [value]
    if len(value) > MOST_RUNS:
        raise Refused(f"{key} has {len(value):,} values, and a study holds at most {MOST_RUNS:,} runs. Give fewer.")
    values = tuple(each.item() if isinstance(each, np.generic) else each for each in value)
    if not values or any(each is None or (isinstance(each, str) and not each) for each in values):
        raise Refused(f"The list for {key} is empty, or has an empty entry. Write it as A,B,C, with no spaces.")
    return Listed(values, tuned)


def _seeds(value: Any) -> object:
    if isinstance(value, str) and value.lower() == "auto":
        return AUTOMATIC_SEEDS
    if _is_sequence(value):
        return _listed("seeds", value, False)
    count = value.item() if isinstance(value, np.integer) else plain_value(value)
    if type(count) is not int or not 1 <= count <= MOST_RUNS:
        raise Refused(
            f"seeds = {value!r} is not valid: it should be a count from 1 to {MOST_RUNS:,}, such as 3 for the seeds "
            "0, 1 and 2, or auto. To name the seeds, use --seed 4,5,6."
        )
    return Listed(tuple(range(count)))


def _tables(kind: str, tables: Any, beside: Path | None) -> list[dict[str, Any]]:
    if not (isinstance(tables, list | tuple) and all(isinstance(table, Mapping) for table in tables)):
        raise Refused(
            f"{kind.title()}s should be a list of tables: [[{kind}]] in a file, or {kind}s=[{{...}}] in Python."
        )
    return [{key: _located(key, value, beside) for key, value in flatten(one).items()} for one in tables]


def _located(key: str, value: Any, beside: Path | None) -> Any:
    if beside is None or key not in PATH_KEYS:
        return value
    if isinstance(value, Listed):
        return Listed(tuple(_located(key, each, beside) for each in value.values), value.tuned)
    if isinstance(value, str) and looks_like_path(value) and (beside / value).exists():
        return str(beside / value)
    return value
