"""Which sites fit together, and each one's place in the run."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from fedley.core.errors import Refused, some_of
from fedley.data.division import counted_fifth
from fedley.data.labels import Coded, check_classes, read_labels
from fedley.data.tables.table import name_key
from fedley.deploy.documents import Agreement, ColumnKind, Description, Draw, Member
from fedley.streams.groups import renumbered

Choice = TypeVar("Choice", bound=Hashable)

#: The one class of a target that has none.
EVERY_SAMPLE = "all"
_REMEDIES = {
    "inputs": "Save its data in the others' form. For pictures, set image_size.",
    "target": "Check its label, or set target.",
    "labels": "Write its labels as the others do.",
}
_HOLDS = {"numbers": "numbers", "words": "words", "unused": "ids, dates or free text"}


def most_common(votes: Iterable[tuple[Choice, Description]]) -> Choice:
    """What most sites have. On a tie, what most rows have."""
    sites, rows = Counter[Choice](), Counter[Choice]()
    for choice, site in votes:
        sites[choice] += 1
        rows[choice] += sum(site.rows)
    return max(sites, key=lambda choice: (sites[choice], rows[choice]))


def common_columns(sites: Sequence[Description]) -> dict[str, ColumnKind] | None:
    """The inputs: each column that over half the sites have, unless it is of no use at most of them."""
    if sites[0].columns is None:
        return None
    names: dict[str, str] = {}
    votes: dict[str, list[tuple[ColumnKind, Description]]] = {}
    for site in sites:
        for column, kind in (site.columns or {}).items():
            votes.setdefault(names.setdefault(name_key(column), column), []).append((kind, site))
    kinds: dict[str, ColumnKind] = {}
    for column, cast in votes.items():
        if 2 * len(cast) > len(sites) and (known := [vote for vote in cast if vote[0] != "empty"]):
            kinds[column] = most_common(known)
    return {column: kind for column, kind in kinds.items() if kind != "unused"}


def check_traits(own: Mapping[str, str], traits: Mapping[str, str]) -> None:
    for key, remedy in _REMEDIES.items():
        if own.get(key) != traits.get(key):
            raise Refused(f"For {key} it has {own.get(key)}, and the run has {traits.get(key)}. {remedy}")


def check_columns(site: Description, columns: Mapping[str, ColumnKind] | None) -> None:
    own = {name_key(column): kind for column, kind in (site.columns or {}).items()}
    if lacking := [column for column in columns or () if name_key(column) not in own]:
        raise Refused(f"It lacks the columns {some_of(lacking, 12)}. Add them; their cells may be empty.")
    for column, kind in (columns or {}).items():
        if (found := own[name_key(column)]) not in (kind, "empty"):
            raise Refused(
                f"Its column {column!r} holds {_HOLDS[found]}, and the others' {_HOLDS[kind]}. Write it alike at "
                "every site, or name it in ignore_columns or categorical_columns."
            )


def common_classes(sites: Sequence[Description], declared: bool) -> list[str]:
    """In the order of a site that has them all, since its file may declare one."""
    if sites[0].target != "multiclass":
        return [EVERY_SAMPLE]
    coded, _ = read_labels([name for site in sites for name in site.outputs], "the labels")
    check_classes(Coded(coded.codes.repeat([count for site in sites for count in site.rows]), coded.names), declared)
    return next((site.outputs for site in sites if set(site.outputs) == set(coded.names)), list(coded.names))


def places_among(classes: Sequence[str], own: Sequence[str]) -> list[int]:
    """The place of each of a party's own classes, however it spells them."""
    codes = read_labels([*classes, *own], "the labels")[0].codes.tolist()
    place_of = {code: place for place, code in enumerate(codes[: len(classes)])}
    place_of_own = [place_of.get(code, -1) for code in codes[len(classes) :]]
    if new := [name for name, place in zip(own, place_of_own, strict=True) if place < 0]:
        raise Refused(
            f"It has classes that the run has not: {some_of(new)}. Spell them as the run does "
            f"({some_of(classes, 10)}), leave their samples out, or start a new run."
        )
    return place_of_own


def seat(sites: Sequence[Description], classes: Sequence[str]) -> list[Member]:
    """Sites without a test split hold out the very rows that a simulation of these sites would."""
    places = [places_among(classes, site.outputs) if site.target == "multiclass" else [0] for site in sites]
    every_class = np.arange(len(classes))

    def by_class(own: list[int], counts: list[int]) -> np.ndarray:
        return np.bincount(own, counts, len(classes)).astype(np.int64)

    rows = [by_class(own, site.rows) for own, site in zip(places, sites, strict=True)]
    undivided = [every_class.repeat(counts) for counts, site in zip(rows, sites, strict=True) if site.tested is None]
    if undivided:
        owners = np.arange(len(undivided)).repeat([*map(len, undivided)])
        fifth = counted_fifth(renumbered(np.concatenate(undivided)), owners)
    members, start = [], 0
    for site, own, counts in zip(sites, places, rows, strict=True):
        draw, test = None, by_class(own, site.tested or [0] * len(own))
        if site.tested is None:
            chosen = fifth[start : start + counts.sum()]
            draw = Draw(start=start, total=len(fifth), chosen=np.packbits(chosen).tobytes().hex())
            test, start = np.bincount(every_class.repeat(counts)[chosen], minlength=len(classes)), start + len(chosen)
        samples = {"train": (counts - test).tolist(), "test": test.tolist()}
        members.append(Member(name=site.name, digest=site.digest, classes=own, draw=draw, **samples))
    return members


def admit(site: Description, agreement: Agreement, round: int) -> None:
    """Add a site that comes late. It takes the columns, classes and scaling as they are."""
    check_traits(site.traits, agreement.traits)
    check_columns(site, agreement.columns)
    if len(agreement.members) == agreement.places:
        raise Refused(f"The run has all of its {agreement.places:,} sites. To include it, start a new run.")
    agreement.members += [
        member.model_copy(update={"joined": round}) for member in seat([site], agreement.format.classes)
    ]
