"""Files that each hold one text."""

import re
from collections.abc import Sequence
from statistics import median_low

from fedley.core.decoding import decode
from fedley.core.errors import some_of
from fedley.data import limits
from fedley.data.members import Member, is_prose
from fedley.data.text.samples import cleaned

_SUFFIX = re.compile(r"(\.(txt|text|md|eml|\d+))?")


def text_files(members: Sequence[Member]) -> list[Member]:
    """A file may be called notes.txt in a class's folder, but above the classes that is a read-me."""
    found = [member for member in members if _SUFFIX.fullmatch(member.suffix)]
    depth = median_low(len(member.path.parts) for member in found) if found else 0
    return [
        member
        for member in found
        if not member.path.name.lower().startswith("readme")
        and not (is_prose(member.path.name) and len(member.path.parts) < depth)
    ]


def read_files(members: Sequence[Member], notes: list[str]) -> list[str]:
    texts, western, size = [], [], 0
    for member in members:
        content = member.read()
        limits.check_input_bytes(size := size + len(content), "The texts", "Use fewer or shorter ones.")
        text, encoding = decode(content, member.path)
        texts.append(cleaned(text))
        if not encoding.startswith(("ascii", "utf")):
            western.append(member.path)
    if western:
        notes.append(f"Not UTF-8, and so read as Western European: {some_of(western, 3)}.")
    return texts
