"""What `data` names: where its files are, and which reader they are for."""

import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from fedley.core.data_settings import DataSettings
from fedley.core.errors import Refused, some_of, unknown_name
from fedley.core.hub_models import HUB_PREFIX
from fedley.data.hub import download_from_hub
from fedley.data.members import PICTURE_LIST, PICTURE_SUFFIXES, Member, files_under, is_prose, refusing_unreadable
from fedley.data.named import DIGITS, MOLECULE_SETS, NAMED_DATASETS, TOY_MOLECULES, find_published, require_rdkit

Kind = Literal["pictures", "table", "arrays", "leaf"]

_SUFFIXES: dict[Kind, set[str]] = {
    "arrays": {".npz", ".npy"},
    "table": {".csv", ".tsv", ".xlsx", ".xlsm", ".parquet", ".pq", ".jsonl", ".ndjson"},
    "pictures": set(PICTURE_SUFFIXES),
}
#: Endings that many things have, and which count only where a source holds none of the above.
_OTHER_SUFFIXES: dict[Kind, set[str]] = {
    "table": {".txt", ".tab", ".dat", ".data", ".psv", ".train", ".test", ".val", ".valid", ".validation", ".dev"},
    "leaf": {".json"},
}
#: More text files than this beside pictures are their captions or annotations.
_MOST_LISTS = 10
_LEAF_START = re.compile(rb'(?s)[^[{]*\{.*("(users|num_samples|hierarchies)"\s*:\s*\[|"user_data"\s*:\s*\{)')


@dataclass(frozen=True)
class Source:
    name: str
    root: Path
    files: list[Path]


@dataclass(frozen=True)
class Sources:
    """Each is a `Source`, or data in memory."""

    data: object
    test: object | None

    @staticmethod
    def of(settings: DataSettings, given: object | None = None, given_test: object | None = None) -> "Sources":
        """`given` and `given_test` stand in for the paths that the settings name."""
        if given is None and settings.data in MOLECULE_SETS:
            require_rdkit()  # before any download
        test = given_test if given_test is not None or settings.test_data is None else locate(settings.test_data)
        if given is not None:
            return Sources(given, test)
        if settings.data in (DIGITS, TOY_MOLECULES):
            return Sources(Source(settings.data, Path(), []), test)
        return Sources(_apart(locate(settings.data), test), test)

    @property
    def on_disk(self) -> list[Source] | None:
        """Both sources, unless one is in memory."""
        given = [each for each in (self.data, self.test) if each is not None]
        found = [each for each in given if isinstance(each, Source)]
        return found if len(found) == len(given) else None


def _apart(source: Source, test: object) -> Source:
    """The source less the files of `test_data`, which may lie in its folder."""
    if not isinstance(test, Source):
        return source
    tested = {file.resolve() for file in test.files}
    files = [file for file in source.files if file.resolve() not in tested]
    if source.files and not files:
        raise Refused(
            f"test_data holds all of {source.name}, which leaves nothing to train on. Give a separate test set."
        )
    return replace(source, files=files)


def locate(data: str) -> Source:
    if data in NAMED_DATASETS:
        with refusing_unreadable(Path(data)):
            return Source(data, *find_published(data))
    if data.startswith(HUB_PREFIX):
        remedy = "Try again, or download the files yourself and give their folder."
        return Source(data, *download_from_hub(data.removeprefix(HUB_PREFIX), remedy))
    if "://" in data or not data.strip() or "\0" in data:
        raise Refused(f"{data!r} is not a name, a path or {HUB_PREFIX}OWNER/NAME. Give the path of a local copy.")
    return locate_path(Path(data))


def locate_path(path: Path) -> Source:
    with refusing_unreadable(path):
        full = Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111
        if not full.exists():
            raise _not_found(path, full.parent)
        if not full.is_dir() and not full.is_file():
            raise Refused(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file.")
        return Source(full.name, full, files_under(full))


def _not_found(path: Path, parent: Path) -> Refused:
    if len(path.parts) == 1 and not path.suffix:
        return unknown_name("data set", path.name, NAMED_DATASETS, " (nor is it a file or folder here)")
    neighbours = [entry.name for entry in parent.iterdir()] if parent.is_dir() else []
    nearest = difflib.get_close_matches(path.name, neighbours, n=1)
    remedy = f"Did you mean {path.with_name(nearest[0])}?" if nearest else "Check the path."
    return Refused(f"There is no file or folder {path}. {remedy}")


def holds_data_files(members: Sequence[Member]) -> bool:
    """Whether any has an ending that only tables, arrays or pictures have."""
    return any(member.suffix in suffixes for member in members for suffixes in _SUFFIXES.values())


def tables_among(members: Sequence[Member]) -> list[Member]:
    """The files that could be a table of labels for the pictures beside them."""
    sure = [member for member in members if member.suffix in _SUFFIXES["table"]]
    others = [member for member in members if member.suffix in (".txt", ".json") and not is_prose(member.path.name)]
    return sure or (others if len(others) <= _MOST_LISTS else [])


def classify(name: str, members: Sequence[Member]) -> tuple[Kind, list[Member]]:
    """The kind of file that the source has most of, and those files."""
    if len(members) == 1 and members[0].suffix in (*_OTHER_SUFFIXES["table"], ""):
        return "table", list(members)
    not_prose = [member for member in members if not is_prose(member.path.name)]
    for suffixes, among in ((_SUFFIXES, members), (_OTHER_SUFFIXES, not_prose)):
        by_kind = {kind: [member for member in among if member.suffix in suffixes[kind]] for kind in suffixes}
        if by_kind.get("pictures"):
            by_kind["table"] = [member for member in by_kind["table"] if member.path.name.lower() != PICTURE_LIST]
        if by_kind[kind := max(by_kind, key=lambda kind: len(by_kind[kind]))]:
            chosen = by_kind[kind]
            return "table" if kind == "leaf" and not any(map(_is_leaf, chosen)) else kind, chosen
    found = f" ({some_of((member.path for member in members), 3)})" if members else ""
    raise Refused(
        f"{name} holds no data that Fedley reads{found}. Give a table (.csv, .tsv, .txt, .data, .xlsx, .parquet, "
        ".json, .jsonl), an .npz file, LEAF's JSON, or a folder or zip of pictures or text files."
    )


def _is_leaf(member: Member) -> bool:
    start = member.read()[:4096].replace(b"\0", b"")
    return bool(_LEAF_START.match(start))
