"""Our own tokenizer: the words, or the characters, of the training texts."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from fedley.core.errors import Refused

PADDING, UNKNOWN = 0, 1
MOST_WORDS = 20_000
#: Punctuation, symbols, and the scripts of Chinese and Japanese, which put no space between words.
_ALONE = "!-/:-@\\[-`{-~¡-¿×÷\u060c\u061f\u0964\u2010-\u2bff\u3001-\u9fff\uff01-\uff65\U0001f000-\U0003ffff"
# Not \w, which leaves out the vowel signs of Indian scripts.
_WORD = re.compile(rf"[^\s{_ALONE}]+|\S")
_PLAIN = str.maketrans(dict(zip("\u2018\u2019\u201c\u201d\u2013\u2014\u2026", [*"''\"\"-", "--", "..."], strict=True)))


def learn_vocabulary(texts: Iterable[str], length: int, next_character: bool) -> dict[str, Any]:
    unit = "character" if next_character else "word"
    return vocabulary_from(count_tokens(texts, unit, length), unit, length)


def count_tokens(texts: Iterable[str], unit: str, length: int) -> Counter[str]:
    return Counter(token for text in texts for token in _tokens(text, unit, length)[:length])


def vocabulary_from(counts: Counter[str], unit: str, length: int) -> dict[str, Any]:
    """A word that occurs once counts as unknown, which is how the model comes to learn that id."""
    commonest = sorted(counts, key=lambda token: (-counts[token], token))[:MOST_WORDS]
    if not (tokens := [token for token in commonest if counts[token] > 1]):
        raise Refused(
            "No word occurs twice in the training texts, so a vocabulary has nothing to learn from. Check that they "
            "are texts, or give a pretrained --backbone."
        )
    return {"length": length, "padding": PADDING, "size": len(tokens) + 2, "unit": unit, "tokens": tokens}


def vocabulary_ids(texts: Iterable[str], tokenizer: dict[str, Any]) -> Iterator[tuple[list[int], bool]]:
    """Each text's ids, and whether it was cut."""
    id_of, length = {token: index for index, token in enumerate(tokenizer["tokens"], 2)}, tokenizer["length"]
    for text in texts:
        tokens = _tokens(text, tokenizer["unit"], length)
        yield [id_of.get(token, UNKNOWN) for token in tokens[:length]], len(tokens) > length


def _tokens(text: str, unit: str, length: int) -> Sequence[str]:
    """The first words, with one more if there are more. Of characters, the last ones say most about the next."""
    if unit == "character":
        return text[-length:]
    return [word[0].casefold() for word in islice(_WORD.finditer(text.translate(_PLAIN)), length + 1)]
