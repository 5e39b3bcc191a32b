"""Data as it is given, in files, folders or entries of a mapping, and which of those are trained and tested on."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Generic, TypeVar

from fedley.core.errors import Refused, some_of
from fedley.data import labels
from fedley.data.labels import Categorical
from fedley.data.members import Member, without_wrappers
from fedley.data.split_names import SplitName, may_be_held_out, site_of, splits_of

Content = TypeVar("Content")

#: The first of these that has labels is the test split.
_HELD_OUT: tuple[SplitName, ...] = ("test", "holdout", "validation")


@dataclass(frozen=True)
class Partition(Generic[Content]):
    """Samples that share a split and a site."""

    name: str
    content: Content
    #: None if nothing says which.
    split: SplitName | None = None
    site: str | None = None
    #: Whether it is from `test_data`.
    given_as_test: bool = False


@dataclass(frozen=True)
class Splits(Generic[Content]):
    train: list[Partition[Content]]
    test: list[Partition[Content]]
    notes: list[str]

    @property
    def partitions(self) -> list[Partition[Content]]:
        return self.train + self.test

    @property
    def shares_test(self) -> bool:
        """One test set for all sites belongs to none of them, and is dealt out as if there were no sites."""
        return bool(self.test) and self.train[0].site is not None and self.test[0].site is None

    def site_names(self) -> list[str] | None:
        """One for each partition. A shared test set goes under the first site's name."""
        first = self.train[0].site
        return None if first is None else [partition.site or first for partition in self.partitions]

    def sites(self, sizes: Sequence[int]) -> Categorical | None:
        """The site of each sample, where the partitions have these sizes."""
        if (names := self.site_names()) is None:
            return None
        coded = labels.from_values(names)
        return Categorical(coded.codes.repeat(sizes), coded.names)


def by_path(paths: Sequence[PurePosixPath], contents: Iterable[Content], sites: bool) -> list[Partition[Content]]:
    """A partition for each file, whose split and site its path gives."""
    splits = splits_of(paths)
    names = [site_at(path, split) if sites else None for path, split in zip(paths, splits, strict=True)]
    trained = {site for site, split in zip(names, splits, strict=True) if split in ("train", None)}
    partitions = []
    for path, content, split, site in zip(paths, contents, splits, names, strict=True):
        if split == "validation" and site is not None and site not in trained:  # such as val_de_marne.csv
            split, site = None, site_at(path, None)
        partitions.append(Partition(str(path), content, split, site))
    return partitions


def site_at(path: PurePosixPath, split: SplitName | None) -> str | None:
    file = PurePosixPath(path.name.removesuffix(".gz"))
    return site_of([*path.parts[:-1], file.stem], split)


def as_test_data(partitions: Sequence[Partition[Content]]) -> list[Partition[Content]]:
    """What `test_data` holds. If that has splits itself, only its test split counts."""
    splits = {partition.split for partition in partitions}
    wanted = next((split for split in _HELD_OUT if split in splits), None) if "train" in splits else None
    return [
        replace(partition, name=f"{partition.name} of test_data", split="test", given_as_test=True)
        for partition in partitions
        if wanted in (None, partition.split)
    ]


def training(partitions: Sequence[Partition[Content]]) -> list[Partition[Content]]:
    """Of each site, the partitions named for training, or else those with no split in their names."""
    own = [partition for partition in partitions if not partition.given_as_test]
    sited = [partition for partition in own if partition.site is not None]
    train = [partition for group in _by_site(sited or own).values() for partition in _first_of(group, "train", None)]
    return train or sited or own


def choose(
    partitions: Sequence[Partition[Content]], has_labels: Callable[[Partition[Content]], bool] = lambda _: True
) -> Splits[Content]:
    """Competitions and benchmarks often withhold their test labels, and then the validation split stands in."""
    train = training(partitions)
    trained = set(map(id, train))
    others = [partition for partition in partitions if id(partition) not in trained]
    if test := [partition for partition in others if partition.given_as_test]:
        if unlabelled := [partition.name for partition in test if not has_labels(partition)]:
            raise Refused(f"There are no labels in {some_of(unlabelled)}. Add them, or leave test_data out.")
    else:
        held_out = [partition for partition in others if partition.split in _HELD_OUT and has_labels(partition)]
        sited = [partition for partition in held_out if partition.site is not None]
        shared = _first_of([partition for partition in held_out if partition.site is None], *_HELD_OUT)
        test = [partition for group in _by_site(sited).values() for partition in _first_of(group, *_HELD_OUT)]
        test = min(filter(None, (test, shared)), key=_best_rank, default=[])
    sites = {partition.site for partition in train}
    if extra := [partition for partition in test if partition.site is not None and partition.site not in sites]:
        raise Refused(
            f"{extra[0].name} looks like the test set of a site {extra[0].site!r}, which has no training data (the "
            f"sites are {some_of(sorted(map(str, sites)))}). Name it after its site, or give one test set for all "
            "sites as --test-data."
        )
    tested = set(map(id, test))
    return Splits(train, test, _notes(train, test, [partition for partition in others if id(partition) not in tested]))


def to_predict_on(members: Sequence[Member]) -> tuple[list[Member], list[str]]:
    """The test split's files if there are such, and a note if there was a choice."""
    members = without_wrappers(members)
    chosen = choose(by_path([member.path for member in members], members, sites=False))
    used = [partition.content for partition in chosen.test or chosen.train]
    return used, [f"Using {some_of(member.path for member in used)}."] if len(members) > 1 else []


def _by_site(partitions: Iterable[Partition[Content]]) -> dict[str | None, list[Partition[Content]]]:
    groups = defaultdict(list)
    for partition in partitions:
        groups[partition.site].append(partition)
    # In order of name, so that the order of a mapping has no bearing on a result.
    return {site: groups[site] for site in sorted(groups, key=lambda site: labels.natural_order(site or ""))}


def _first_of(partitions: Sequence[Partition[Content]], *splits: SplitName | None) -> list[Partition[Content]]:
    """The partitions of the first of these splits that has any."""
    return next(filter(None, ([each for each in partitions if each.split == split] for split in splits)), [])


def _best_rank(test: Sequence[Partition[Content]]) -> int:
    return min(_HELD_OUT.index(partition.split) for partition in test)


def _notes(
    train: Sequence[Partition[Content]], test: Sequence[Partition[Content]], unused: Sequence[Partition[Content]]
) -> list[str]:
    def names(partitions: Iterable[Partition[Content]]) -> str:
        return some_of(dict.fromkeys(partition.name for partition in partitions))

    notes, merged = [], len({partition.name for partition in train}) > 1
    if merged and train[0].site is None and any(partition.split != "train" for partition in train):
        notes.append(f"Training files: {names(train)}. If each is a site, add --sites true.")
    doubtful = [partition for partition in train if partition.split != "train" and may_be_held_out(partition.name)]
    if doubtful and merged:
        notes.append(f"Trained on, although named like a test set: {names(doubtful)}. Give a test set as --test-data.")
    # Of x_test or "the test table" there is nothing to say.
    if named := [partition for partition in test if partition.split != "test" or {".", "/"} & set(partition.name)]:
        notes.append(f"{names(named)} {'is' if len({each.name for each in named}) == 1 else 'are'} the test split.")
    if validation := [partition for partition in unused if partition.split in ("validation", "holdout")]:
        notes.append(f"The validation split is left out, so nothing trains or is scored on it: {names(validation)}.")
    if rest := [partition for partition in unused if partition.split not in ("validation", "holdout")]:
        why = "test_data is the test split" if test and test[0].given_as_test else ""
        notes.append(f"Left out, as {why or 'neither the training nor a labelled test split'}: {names(rest)}.")
    return notes
