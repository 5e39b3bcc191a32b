"""Conversations as token ids, by a language model's chat template. A token of an answer is kept as ~id."""

import os
import re
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np

from fedley.core.errors import Refused, first_line

#: Messages, each a role and a text.
Conversation = tuple[tuple[str, str], ...]
SYSTEM, USER, ASSISTANT = "system", "user", "assistant"

#: For a model that has no template.
_PLAIN = (
    "{{ bos_token or '' }}{% for each in messages %}"
    "{{ each.content }}{{ eos_token if each.role == 'assistant' else '\n' }}{% endfor %}"
)
#: These mark an answer's ends, and where a text is tokenised in two pieces. `cleaned` takes them out of users' texts.
_START, _END, _BREAK = "\u200b", "\ufeff", "\0"
#: A template may move or drop an answer's reasoning, so the start is marked again after each of its tags.
_MAY_START = re.compile(r"^|</?think>\s*")
#: Some templates state the day, which would give a run other data tomorrow.
_DAY = date(2026, 1, 1)


class Chat:
    def __init__(self, tokenizer: Any, name: str) -> None:
        """`tokenizer` is one of transformers'."""
        if not tokenizer.is_fast:
            raise Refused(f"The tokenizer of {name} does not tell where its tokens lie in a text. Use another model.")
        self._own, self._name = tokenizer, name
        special = {id_: each.content for id_, each in tokenizer.added_tokens_decoder.items() if each.special}
        self._special = [*special]
        self._spelt = re.compile(f"(?={'|'.join(map(re.escape, special.values()))}).")

    def ids(self, conversation: Conversation, length: int) -> tuple[list[int], bool]:
        """The ids, and whether they were cut. A long prompt loses its start, and keeps half the length at least."""
        ids, answer = self._tokenised(conversation)
        start = max(0, min(len(ids) - length, answer - length // 2))
        return self.last(ids[: start + length], length), len(ids) > length

    def last(self, ids: list[int], count: int) -> list[int]:
        """The last ids. They keep the one that starts every text, without which some models fail."""
        first, *rest = ids[-count:]
        return [ids[0] if ids[0] == self._own.bos_token_id else max(first, ~first), *rest]

    def prompt(self, conversation: Conversation) -> list[int]:
        """The ids after which the model is to answer, just as it has them in training."""
        return split_answer(self._tokenised((*conversation, (ASSISTANT, "Yes")))[0])[0]

    @cached_property
    def stop(self) -> int:
        """The id that ends an answer."""
        return ~self._tokenised(((USER, "?"), (ASSISTANT, "Yes")))[0][-1]

    def text(self, ids: Sequence[int]) -> str:
        return str(self._own.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)).strip()

    def prompt_text(self, ids: list[int]) -> str:
        """A prompt without what the template puts around every one."""
        prompts: Any = [ids, self.prompt(asked("?")), self.prompt(asked("Yes"))]
        before, after = (len(os.path.commonprefix([x[::step] for x in prompts])) for step in (1, -1))  # noqa: RUF071
        return self.text(ids[before : len(ids) - after])

    def _tokenised(self, conversation: Conversation) -> tuple[list[int], int]:
        """The ids up to the end of the last answer, and where that answer starts."""
        # A space before an answer is part of it, whether or not it joins the first word's token.
        pieces = re.split(f"( ?{_START}[^{_END}]*){_END}", self._rendered(conversation))
        if _END in "".join(pieces):
            raise Refused(f"The chat template of {self._name} rewrites the start of an answer. Use another model.")
        pieces = [piece.replace(_START, "") for piece in pieces]
        bounds = np.cumsum([len(piece.replace(_BREAK, "")) for piece in pieces[:-1]]).reshape(-1, 2)
        texts, as_they_are = "".join(pieces).split(_BREAK), {"add_special_tokens": False, "split_special_tokens": False}
        found = self._own(texts, return_offsets_mapping=True, verbose=False, **as_they_are)
        starts = np.cumsum([0, *map(len, texts)])
        ids = np.array([each for own in found["input_ids"] for each in own])
        ends = np.array([at + end for at, own in zip(starts, found["offset_mapping"], strict=False) for _, end in own])
        specials = np.flatnonzero(np.isin(ids, self._special))
        if not len(bounds) or not len(specials) or ends[specials[-1]] <= bounds[-1, 1]:
            raise Refused(f"The chat template of {self._name} ends no answer with a special token. Use another model.")
        for (start, stop), following in zip(bounds, [*bounds[1:, 0], ends[-1]], strict=True):
            # The special token after an answer is part of it, so that the model learns to stop.
            first, last = ends.searchsorted(start, "right"), specials[ends[specials].searchsorted(stop, "right")]
            last = last if ends[last] <= following else ends.searchsorted(stop)
            ids[first : last + 1] = ~np.maximum(ids[first : last + 1], ~ids[first : last + 1])
        return ids[: last + 1].tolist(), int(first)

    def _rendered(self, conversation: Conversation) -> str:
        # A text that spells a special token stays text.
        texts = ((role, self._spelt.sub(lambda found: found[0] + _BREAK, text)) for role, text in conversation)
        messages = [
            {"role": role, "content": _MAY_START.sub(rf"\g<0>{_START}", text) + _END if role == ASSISTANT else text}
            for role, text in texts
        ]
        template = None if self._own.chat_template else _PLAIN
        try:
            return str(
                self._own.apply_chat_template(
                    messages, chat_template=template, tokenize=False, strftime_now=_DAY.strftime
                )
            )
        except Exception as error:  # a template may raise anything
            raise Refused(
                f"The chat template of {self._name} does not take messages from "
                f"{', '.join(role for role, _ in conversation[:8])} ({first_line(error)}). Order them as it asks."
            ) from None


def asked(text: str) -> Conversation:
    """A plain prompt as messages. An empty one has none."""
    return ((USER, text.strip()),) if text.strip() else ()


def answered(conversation: Conversation) -> Conversation:
    """The messages up to the last answer."""
    ends = [at + 1 for at, (role, _) in enumerate(conversation) if role == ASSISTANT]
    return conversation[: max(ends, default=0)]


def prompt_of(conversation: Conversation) -> Conversation:
    """The messages up to the user's last."""
    ends = [at + 1 for at, (role, _) in enumerate(conversation) if role == USER]
    return conversation[: max(ends, default=0)]


def split_answer(ids: Sequence[int]) -> tuple[list[int], list[int]]:
    """The plain ids of all before the last answer, and those of that answer."""
    stop = max(at for at, each in enumerate(ids) if each < 0) + 1
    start = max(at for at in range(stop) if ids[at] >= 0) + 1
    plain = [max(each, ~each) for each in ids[:stop]]
    return plain[:start], plain[start:]
