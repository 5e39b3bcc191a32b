"""Prompts and answers, or chat messages, in a table's columns."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedley.core.errors import Refused, some_of
from fedley.data.chat import ASSISTANT, SYSTEM, USER, Conversation, prompt_of
from fedley.data.spellings import name_key
from fedley.data.tables.table import Table
from fedley.data.tables.words import distinct_cells, holds_free_text
from fedley.data.text.vocabulary import cleaned

ANSWER_COLUMNS = ("messages", "conversations", "completion", "response", "output", "answer")
_SYSTEM_COLUMNS = ("system", "system_prompt")
#: In the order in which they are joined.
_PROMPT_COLUMNS = (*_SYSTEM_COLUMNS, "instruction", "prompt", "input", "context", "question")
#: With ShareGPT's and OpenAI's names for them.
_ROLES = {SYSTEM: SYSTEM, "developer": SYSTEM, USER: USER, "human": USER, ASSISTANT: ASSISTANT, "gpt": ASSISTANT}
#: Messages as they come back from a CSV file.
_SPELT_OUT = re.compile(rf"""\s*\[\s*\{{.*["'](role|from)["']: ?["']({"|".join(_ROLES)})["']""", re.DOTALL)
_ROWS_COMPARED = 100


def holds_messages(table: Table, column: str) -> bool:
    kind = table.columns[column].type
    return bool((pa.types.is_list(kind) or pa.types.is_large_list(kind)) and pa.types.is_struct(kind.value_type))


def prompt_columns(table: Table, free: Sequence[str], answer: str) -> list[str]:
    """Those of the `free` columns that have a prompt's usual names. Chat messages may hold the prompt themselves."""
    found = [name for name in map(table.find, _PROMPT_COLUMNS) if name and name in free]
    if any(map(prompt_of, read_conversations(table, [], answer))):
        return [*filter(_is_system, found)]
    if all(map(_is_system, found)):
        raise Refused(f"Name the column of prompts with --text-column. {table.name} has: {some_of(table.columns)}.")
    for name in free:
        # A column that repeats the prompt is mostly the whole sample in some template, with its answer.
        repeats = any(_repeats(table, name, other) for other in found if other != name)
        may_be_prompt = holds_free_text(table, name) or pa.types.is_nested(table.columns[name].type)
        if repeats if name in found else may_be_prompt and not repeats:
            doubt = "repeats another, and may hold the answer too" if repeats else "may be part of the prompt"
            raise Refused(
                f"Column {name!r} of {table.name} {doubt}. Name the prompt's columns in order with --text-column, "
                f"out of {some_of(dict.fromkeys([*found, name]))}."
            )
    return found


def new_prompt_columns(table: Table, trained: Sequence[str], answers: Sequence[str]) -> list[str]:
    """In a table to predict on: the columns that a run was `trained` on, or else its chats or its usual prompts."""
    chats = [name for name in table.columns if holds_messages(table, name)]
    own = [*filter(None, map(table.find, trained)), *(name for name in map(table.find, answers) if name in chats)]
    usual = [name for name in map(table.find, _PROMPT_COLUMNS) if name and name not in map(table.find, answers)]
    plain = [name for name in usual if not any(_repeats(table, name, other) for other in usual if other != name)]
    choices: list[list[Any]] = [own, chats[:1], plain or usual[:1]]
    return next((columns for columns in choices if not all(map(_is_system, columns))), [])


def read_conversations(table: Table, prompts: Sequence[str], answer: str | None = None) -> NDArray[Any]:
    """Each row's messages. The plain texts of its `prompts`, such as an instruction and its input, make one."""
    said: list[list[tuple[str, str]]] = [[] for _ in range(len(table))]
    for column in filter(None, [*prompts, answer]):
        role = ASSISTANT if column == answer else SYSTEM if _is_system(column) else USER
        for row, (messages, cell) in enumerate(zip(said, _cells(table, column), strict=True)):
            if isinstance(cell, list):
                messages += as_conversation(cell, table.place(row))
            elif text := cleaned(cell or "").strip():
                joins = role == USER and messages and messages[-1][0] == USER
                messages.append((role, f"{messages.pop()[1]}\n{text}" if joins else text))
    return np.fromiter(map(tuple, said), object, len(said))


def as_conversation(messages: Iterable[Any], place: str) -> Conversation:
    found = []
    for message in messages:
        fields = message if isinstance(message, dict) else {}
        role, content = (
            fields.get(key) or fields.get(other) for key, other in (("role", "from"), ("content", "value"))
        )
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") for part in content):
            content = "\n".join(str(part["text"]) for part in content)
        if (known := _ROLES.get(str(role).strip().lower())) is None or not isinstance(content, str | None):
            raise Refused(
                f"A message in {place} is {str(message)[:80]}. Give each one a role, which is system, user or "
                "assistant, and a text as its content."
            )
        if fields.get("weight") == 0 or fields.get("tool_calls") or fields.get("function_call"):
            raise Refused(
                f"A message in {place} calls a tool or has a weight of 0, and Fedley learns the text of every answer. "
                "Leave such chats out."
            )
        if text := cleaned(content or "").strip():
            found.append((known, text))
    return tuple(found)


def _is_system(column: str) -> bool:
    return name_key(column) in map(name_key, _SYSTEM_COLUMNS)


def _repeats(table: Table, column: str, other: str) -> bool:
    """Whether its first cells all contain the other column's text."""
    pairs = zip(*(table.columns[name][:_ROWS_COMPARED].to_pylist() for name in (column, other)), strict=True)
    return {part.strip() in str(cell) for cell, part in pairs if isinstance(part, str) and part.strip()} == {True}


def _cells(table: Table, column: str) -> list[Any]:
    if holds_messages(table, column):
        return list(table.columns[column].to_pylist())
    if pa.types.is_nested(kind := table.columns[column].type):
        raise Refused(
            f"Column {column!r} of {table.name} holds {kind}. Give a text in each cell, or a list of messages "
            "with a role and a content."
        )
    codes, distinct = distinct_cells(table, column)
    if _SPELT_OUT.match((texts := distinct.to_pylist())[codes[0]]):
        raise Refused(
            f"Column {column!r} of {table.name} holds chat messages that were turned into text. Save them as lists, "
            "in JSON Lines or Parquet."
        )
    return [texts[code] for code in codes]
