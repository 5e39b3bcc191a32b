"""Prompts and answers, or chat messages, in a table's columns."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedley.core.errors import Refused, some_of
from fedley.data.chat import ASSISTANT, USER, Conversation, prompt_of
from fedley.data.tables.table import Table
from fedley.data.text.vocabulary import cleaned

ANSWER_COLUMNS = ("messages", "conversations", "completion", "response", "output", "answer")
#: In the order in which they are joined.
_PROMPT_COLUMNS = ("prompt", "instruction", "input", "context", "question")
#: With ShareGPT's names for them.
_ROLES = {"system": "system", USER: USER, "human": USER, ASSISTANT: ASSISTANT, "gpt": ASSISTANT}


def holds_messages(table: Table, column: str) -> bool:
    kind = table.columns[column].type
    return bool((pa.types.is_list(kind) or pa.types.is_large_list(kind)) and pa.types.is_struct(kind.value_type))


def usual_prompts(table: Table) -> list[str]:
    return [*filter(None, map(table.find, _PROMPT_COLUMNS))]


def prompt_columns(table: Table, free: Sequence[str], answer: str) -> list[str]:
    """Those of the `free` columns that have a prompt's usual names. Chat messages may hold the prompt themselves."""
    if holds_messages(table, answer) and any(map(prompt_of, read_conversations(table, [], answer))):
        return []
    if not (found := [name for name in usual_prompts(table) if name in free]):
        raise Refused(f"Name the column of prompts with --text-column. {table.name} has: {some_of(table.columns)}.")
    return found


def read_conversations(table: Table, prompts: Sequence[str], answer: str | None = None) -> NDArray[Any]:
    """Each row's messages. The plain texts of its `prompts`, such as an instruction and its input, make one."""
    said: list[list[tuple[str, str]]] = [[] for _ in range(len(table))]
    for column in filter(None, [*prompts, answer]):
        role = ASSISTANT if column == answer else USER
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
        if (known := _ROLES.get(str(role).strip().lower())) is None or not isinstance(content, str | None):
            raise Refused(
                f"A message in {place} is {str(message)[:80]}. Give each one a role, which is system, user or "
                "assistant, and a text as its content."
            )
        if text := cleaned(content or "").strip():
            found.append((known, text))
    return tuple(found)


def _cells(table: Table, column: str) -> list[Any]:
    cells = table.columns[column]
    try:
        return list((cells if holds_messages(table, column) else cells.cast(pa.large_string())).to_pylist())
    except pa.ArrowException:
        raise Refused(
            f"Column {column!r} of {table.name} holds {cells.type}. Give a text in each cell, or a list of messages "
            "with a role and a content."
        ) from None
