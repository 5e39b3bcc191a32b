"""What a source holds, whatever its form: portions of one kind, each with its split and its site."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from fedley.core.data_settings import DataSettings
from fedley.core.errors import Refused
from fedley.data.array_files import read_npz
from fedley.data.array_keys import SampleArrays, array_portions
from fedley.data.leaf import leaf_portions
from fedley.data.members import PICTURE_LIST, Member, is_prose, left_out_notes, without_wrappers
from fedley.data.memory import is_table, memory_portions
from fedley.data.named import TINY_IMAGENET
from fedley.data.portions import Portion, as_test_data, by_path
from fedley.data.sources import classify, holds_data_files
from fedley.data.text.files import text_files
from fedley.data.tiny_imagenet import as_class_folders

_CALLED = {"table": "a table", "arrays": "arrays", "pictures": "folders of pictures", "texts": "folders of texts"}


@dataclass(frozen=True)
class Contents:
    name: str
    kind: Literal["table", "arrays", "pictures", "texts"]
    portions: list[Portion[Any]]
    notes: list[str] = field(default_factory=list)

    @property
    def sites(self) -> set[str]:
        return {portion.site for portion in self.portions if portion.site is not None}

    def tested_on(self, test: "Contents") -> "Contents":
        if test.kind != self.kind:
            raise Refused(
                f"data is {_CALLED[self.kind]}, but test_data is {_CALLED[test.kind]}. Give both in one form."
            )
        portions = [
            replace(each, content=each.content.within("test_data")) if isinstance(each.content, SampleArrays) else each
            for each in as_test_data(test.portions)
        ]
        if not test.sites & self.sites:
            portions = [replace(each, site=None) for each in portions]
        return replace(self, portions=self.portions + portions, notes=self.notes + test.notes)


def in_memory(given: object, sites: bool | None) -> Contents:
    portions = memory_portions(given, sites)
    tables = [is_table(portion.content.x) for portion in portions]
    if any(tables) and not all(tables):
        one, other = (portions[tables.index(value)].name for value in (True, False))
        raise Refused(f"{one} is a table but {other} is not. Give both in one form.")
    return Contents("table", "table", portions) if any(tables) else Contents("arrays", "arrays", portions)


def in_files(name: str, members: Sequence[Member], settings: DataSettings) -> Contents:
    if texts := _texts(members, settings):
        from fedley.data.class_folders import folder_portions

        return Contents(name, "texts", folder_portions(texts, bool(settings.sites)), left_out_notes(members, texts))
    kind, chosen = classify(name, members)
    if kind == "pictures":
        return _pictures(name, members, chosen, settings)
    notes = left_out_notes([member for member in members if not is_prose(member.path.name)], chosen)
    if kind == "leaf":
        return Contents(name, "arrays", leaf_portions(chosen, settings.sites is not False), notes)
    chosen = without_wrappers(chosen)
    files = by_path([member.path for member in chosen], chosen, bool(settings.sites))
    if kind == "table":
        return Contents(name, "table", files, notes)
    return Contents(name, "arrays", [each for file in files for each in _arrays(file, alone=len(files) == 1)], notes)


def _texts(members: Sequence[Member], settings: DataSettings) -> list[Member]:
    """The files that are each one text, if the source is folders of such. Tables may end in .txt too."""
    if settings.label is not None or settings.text_column is not None or len(files := text_files(members)) < 2:
        return []
    from fedley.data.class_folders import has_class_folders
    from fedley.data.table_dataset import is_labelled_table

    if settings.inputs != "text":
        # A folder of tables has a few files, such as a site's train.txt and test.txt.
        are_many = len(files) > 3 * len({file.path.parent for file in files})
        if holds_data_files(members) or not (are_many and has_class_folders(files, bool(settings.sites))):
            return []
    return files if 2 * len(files) > len(members) and not is_labelled_table(files[0]) else []


def _arrays(file: Portion[Member], alone: bool) -> list[Portion[SampleArrays]]:
    if file.content.suffix == ".npy":
        raise Refused(f"{file.name} holds one array, so no labels. Use numpy.savez(FILE, x=x, y=y).")
    portions = array_portions(file.name, read_npz(file.content))
    if alone:
        return [replace(each, site=file.site) for each in portions]
    return [
        Portion(
            file.name if len(portions) == 1 else f"{each.name} of {file.name}",
            each.content.within(file.name),
            (file.split or each.split) if len(portions) == 1 else (each.split or file.split),
            file.site,
        )
        for each in portions
    ]


def _pictures(name: str, members: Sequence[Member], pictures: Sequence[Member], settings: DataSettings) -> Contents:
    from fedley.data.class_folders import folder_portions, has_class_folders

    if arranged := as_class_folders(members):
        return Contents(TINY_IMAGENET, "pictures", folder_portions(arranged, bool(settings.sites)))
    notes = left_out_notes(members, pictures)
    lists = [member for member in members if member.path.name.lower() == PICTURE_LIST]
    if lists and (settings.label or not has_class_folders(pictures, bool(settings.sites))):
        from fedley.data.tables.picture_list import listed_pictures

        inside = without_wrappers([*lists, *pictures])
        return Contents(
            name, "table", listed_pictures(inside[: len(lists)], inside[len(lists) :], bool(settings.sites))
        )
    if lists:
        notes.append(f"The folders name the classes. To take them from {PICTURE_LIST}, name its column with --label.")
    return Contents(name, "pictures", folder_portions(pictures, bool(settings.sites)), notes)
