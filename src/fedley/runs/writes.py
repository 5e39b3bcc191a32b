"""What a function of the user's writes to, such as a log or a cache. A change there is no edit of the code.

A write through another name, as after `log = LOG`, is not seen, so the next call counts as an edit.
"""

import dis
import re
from collections.abc import Iterator
from contextlib import suppress
from inspect import getattr_static
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fedley.core.imports import is_installed_file

#: An object's id, with one of its attributes or keys, or with None for all of it.
Place = tuple[int, object]

_NOTES = ("__doc__", "__firstlineno__")
_LINK = re.compile(r"(LOAD|STORE|DELETE|BINARY)_(GLOBAL|DEREF|FAST\w*|ATTR|METHOD|SUBSCR|SLICE)")
_MUTATOR = re.compile(r"add(_\w+)?|append\w*|clear|discard|extend|insert|pop\w*|put|remove|setdefault|update|write\w*")


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of inner functions and classes, less their docstrings and line numbers."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "NOP"]
    notes = {at for at, step in enumerate(steps) if step.opname == "STORE_NAME" and step.argval in _NOTES}
    for step in (step for at, step in enumerate(steps) if not notes & {at, at + 1}):
        value = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval  # dis hides keywords
        yield from instructions(value) if isinstance(value, CodeType) else [step._replace(argval=value)]


def written_places(function: FunctionType, instance: object = None, depth: int = 3) -> Iterator[Place]:
    """Follows each chain such as `CFG.log["loss"].append`, also into the user's methods that it calls."""
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    for (first, *keys), is_global, stores in _chains(code):
        with suppress(Exception):  # the user's objects may raise anything when looked at
            if first in ("type", *code.co_varnames[:1]) and instance is not None and code.co_name != "__init__":
                yield from _follow(instance, keys, stores, depth)
            elif is_global:
                yield from _follow(function.__globals__, [first, *keys], stores, depth)
            elif first in cells:
                yield from _follow(cells[first], ["cell_contents", *keys], stores, depth)


def _follow(value: Any, keys: list[Any], stores: bool, depth: int) -> Iterator[Place]:
    value, (key, *rest) = vars(value) if isinstance(value, ModuleType) else value, keys
    is_entry = isinstance(value, dict) and key in value
    method = None if is_entry else getattr_static(type(value), str(key), None)
    if isinstance(method, FunctionType) and not is_installed_file(str(method.__globals__.get("__file__"))):
        yield from written_places(method, value, depth - 1) if depth else ()
    elif callable(method):
        # An array's `add` makes a new one, and `add_` does not.
        if re.fullmatch(r"[a-z]\w*_" if hasattr(value, "dtype") else _MUTATOR, key):
            yield id(value), None
    elif rest and (is_entry or hasattr(value, str(key))):
        yield from _follow(value[key] if is_entry else getattr(value, key), rest, stores, depth)
    elif stores or (rest and _MUTATOR.fullmatch(str(rest[-1]))):
        yield id(value), None if key == "cell_contents" else key


def _chains(code: CodeType) -> Iterator[tuple[list[Any], bool, bool]]:
    """Each chain's names and keys (None unless text), whether it starts at a global, and whether it is assigned to."""
    chains: dict[object, dict[object, object]] = {}
    from_global, stored, key = set(), set(), None
    for step in instructions(code):
        # The links of a chain start at one place in the source, and end at different ones.
        line, end_line, column, end_column = step.positions or (None,) * 4
        if _LINK.fullmatch(step.opname):
            link = key if step.opname.endswith("SUBSCR") else step.argval
            chains.setdefault((line, column), {}).setdefault((end_line, end_column), link)
            from_global |= {(line, column)} if step.opname.endswith("GLOBAL") else set()
            stored |= {(line, column)} if step.opname.startswith(("STORE", "DELETE")) else set()
        if step.opname != "COPY":
            key = step.argval if step.opname == "LOAD_CONST" and isinstance(step.argval, str) else None
    return ((list(links.values()), start in from_global, start in stored) for start, links in chains.items())
