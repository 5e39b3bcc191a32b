"""How reports spell scores, settings and users' names."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fedley.core.text import printable
from fedley.records.study import NAMED_POINT

NO_VALUE = "–"

_ASSUMPTIONS = {"task_id": "Task id at test time", "pretrained": "Pretrained weights"}
_SYMBOLS = {"alpha": "α", "rho": "ρ"}


def one_line(text: object, limit: int | None = None) -> str:
    """A user's text with nothing in it that could break a line, a terminal or an encoder."""
    line = printable(str(text)).replace("\n", " ").replace("\t", " ")
    line = line.encode(errors="backslashreplace").decode()
    if limit is None or len(line) <= limit:
        return line
    # Long names, such as paths and recipes, tend to differ at their end.
    tail = (limit - 1) // 2
    return f"{line[: limit - 1 - tail]}…{line[len(line) - tail :]}"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def listed(items: Sequence[str], limit: int = 4, conjunction: str = "and") -> str:
    """`a`, `a and b`, `a, b and c`, or the first few and how many more."""
    shown = [*items[: limit - 1], f"{len(items) - limit + 1:,} more"] if len(items) > limit else list(items)
    return f" {conjunction} ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def decimals(value: float | None, places: int = 1, *, signed: bool = False) -> str:
    if value is None:
        return NO_VALUE
    form = f".{places}f" if abs(value) < 1e15 else ".1e"
    return f"{value:{'+' if signed else ''}z{form}}".replace("-", "−")


def percent(fraction: float | None) -> str:
    return NO_VALUE if fraction is None else f"{decimals(100 * fraction)}%"


def assumption_name(key: str) -> str:
    return _ASSUMPTIONS.get(key) or capitalised(key.replace("_", " "))


def setting_name(key: str) -> str:
    return _SYMBOLS.get(key, key)


def setting_value(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return f"{value:.12g}"
    return json.dumps(value, ensure_ascii=False, default=str)


def settings_text(settings: Mapping[str, Any]) -> str:
    named = {key: "" if key == NAMED_POINT else f"{setting_name(key)} = " for key in settings}
    return ", ".join(named[key] + setting_value(value) for key, value in settings.items())
