"""What a source holds, whatever its form: partitions of one kind, each with its split and its site."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any, Literal

from fedley.core.data_settings import DataSettings
from fedley.core.errors import Refused, some_of
from fedley.data.array_files import read_npy_files, read_npz
from fedley.data.array_keys import SampleArrays, array_partitions
from fedley.data.leaf import leaf_partitions
from fedley.data.members import Member, is_prose, left_out_notes, without_wrappers
from fedley.data.memory import is_table, memory_partitions
from fedley.data.named import TINY_IMAGENET
from fedley.data.partitions import Partition, as_test_data, by_path
from fedley.data.sources import classify, holds_data_files, tables_among
from fedley.data.text.files import text_files
from fedley.data.tiny_imagenet import as_class_folders
from fedley.targets import Segmentation

_CALLED = {
    "table": "a table",
    "arrays": "arrays",
    "pictures": "folders of pictures",
    "texts": "folders of texts",
    "masks": "pictures with masks",
}


@dataclass(frozen=True)
class Contents:
    name: str
    kind: Literal["table", "arrays", "pictures", "texts", "masks"]
    partitions: list[Partition[Any]]
    notes: list[str] = field(default_factory=list)

    @property
    def sites(self) -> set[str]:
        return {partition.site for partition in self.partitions if partition.site is not None}

    def tested_on(self, test: "Contents") -> "Contents":
        if test.kind != self.kind:
            raise Refused(
                f"data is {_CALLED[self.kind]}, but test_data is {_CALLED[test.kind]}. Give both in one form."
            )
        partitions = [
            replace(each, content=each.content.within("test_data")) if isinstance(each.content, SampleArrays) else each
            for each in as_test_data(test.partitions)
        ]
        if not test.sites & self.sites:
            partitions = [replace(each, site=None) for each in partitions]
        return replace(self, partitions=self.partitions + partitions, notes=self.notes + test.notes)


def in_memory(given: object, sites: bool | None) -> Contents:
    partitions = memory_partitions(given, sites)
    tables = [is_table(partition.content.x) for partition in partitions]
    if any(tables) and not all(tables):
        one, other = (partitions[tables.index(value)].name for value in (True, False))
        raise Refused(f"{one} is a table but {other} is not. Give both in one form.")
    return Contents("table", "table", partitions) if any(tables) else Contents("arrays", "arrays", partitions)


def in_files(name: str, members: Sequence[Member], settings: DataSettings, asked: bool | None) -> Contents:
    """`asked` is the setting `sites`."""
    sites = bool(asked)
    if texts := _texts(members, settings, sites):
        from fedley.data.class_folders import folder_partitions

        return Contents(name, "texts", folder_partitions(texts, sites), left_out_notes(members, texts))
    kind, chosen = classify(name, members)
    if kind == "pictures":
        return _pictures(name, members, chosen, settings, sites)
    notes = left_out_notes([member for member in members if not is_prose(member.path.name)], chosen)
    if kind == "leaf":
        return Contents(name, "arrays", leaf_partitions(chosen, asked is not False), notes)
    chosen = without_wrappers(chosen)
    if kind == "arrays":
        return Contents(name, "arrays", _array_files(name, chosen, sites), notes)
    from fedley.data.tables.label_files import with_label_files

    files = by_path([member.path for member in chosen], chosen, sites)
    return Contents(name, "table", with_label_files(files, settings, sites) or files, notes)


def _texts(members: Sequence[Member], settings: DataSettings, sites: bool) -> list[Member]:
    """The files that are each one text, if the source is folders of such. Tables may end in .txt too."""
    if settings.label is not None or settings.text_column is not None or len(files := text_files(members)) < 2:
        return []
    from fedley.data.class_folders import has_class_folders
    from fedley.data.stacking import is_labelled_table

    if settings.inputs != "text":
        # A folder of tables has a few files, such as a site's train.txt and test.txt.
        are_many = len(files) > 3 * len({file.path.parent for file in files})
        if holds_data_files(members) or not (are_many and has_class_folders(files, sites)):
            return []
    return files if 2 * len(files) > len(members) and not is_labelled_table(files[0]) else []


def _array_files(name: str, members: Sequence[Member], sites: bool) -> list[Partition[SampleArrays]]:
    """The .npy files of a folder count as one .npz file that is named after the folder."""
    groups: dict[PurePosixPath, list[Member]] = defaultdict(list)
    for member in members:
        folder = member.path.parent
        groups[member.path if member.suffix == ".npz" else folder.parent / f"{folder.name or name}.*"].append(member)
    files = by_path(list(groups), groups.values(), sites)
    return [each for file in files for each in _arrays(file, alone=len(files) == 1)]


def _arrays(file: Partition[list[Member]], alone: bool) -> list[Partition[SampleArrays]]:
    first, *others = file.content
    if first.suffix == ".npy":
        if not others:
            raise Refused(
                f"{first.path} holds one array, so no labels. Give a folder with x.npy and y.npy, or use "
                "numpy.savez(FILE, x=x, y=y)."
            )
        file = replace(file, name=file.name.removesuffix(".*") + "/")
    partitions = array_partitions(file.name, read_npy_files(file.content) if others else read_npz(first))
    if alone:
        return [replace(each, site=file.site) for each in partitions]
    return [
        Partition(
            file.name if len(partitions) == 1 else f"{each.name} of {file.name}",
            each.content.within(file.name),
            (file.split or each.split) if len(partitions) == 1 else (each.split or file.split),
            file.site,
        )
        for each in partitions
    ]


def _pictures(
    name: str, members: Sequence[Member], pictures: Sequence[Member], settings: DataSettings, sites: bool
) -> Contents:
    from fedley.data.class_folders import folder_partitions, has_class_folders
    from fedley.data.masks import mask_partitions, refuse_masks
    from fedley.data.tables.picture_list import PictureIndex, find_lists, folders_are_labels, listed_pictures

    if arranged := as_class_folders(members):
        return Contents(TINY_IMAGENET, "pictures", folder_partitions(arranged, sites))
    if not settings.label and (paired := mask_partitions(pictures, sites)):
        used = {file.open for each in paired for pair in each.content for file in (pair.picture, pair.mask) if file}
        return Contents(name, "masks", paired, left_out_notes(members, [x for x in pictures if x.open in used]))
    notes = left_out_notes(members, pictures)
    if tables := tables_among(members):
        inside = without_wrappers([*tables, *pictures])
        index = PictureIndex(inside[len(tables) :])
        if lists := find_lists(inside[: len(tables)], index, settings):
            if settings.label or not (has_class_folders(pictures, sites) and folders_are_labels(lists, index)):
                return Contents(name, "table", listed_pictures(lists, index, sites))
            notes.append(
                f"The folders name the classes. To take them from {lists[0].path}, name its column with --label."
            )
        elif settings.label:
            raise Refused(
                f"No column of {some_of(each.path for each in tables)} names the pictures in {name}, such as "
                f"{pictures[0].path}. Add a column of their names, or give the table alone as --data."
            )
    refuse_masks(name, pictures)
    if settings.target == Segmentation.name:
        raise Refused(
            f"{name} has no folders images and masks side by side, whose files have the same names. Add them."
        )
    return Contents(name, "pictures", folder_partitions(pictures, sites), notes)
