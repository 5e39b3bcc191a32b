"""From what `data` and `test_data` name, or data in memory, to rows."""

from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np

from fedley.core.data_settings import NONE, USUAL_BACKBONE_PIXELS, DataSettings
from fedley.core.errors import Refused, some_of
from fedley.data import labels
from fedley.data.array_keys import choose_arrays
from fedley.data.array_rows import array_rows, resized
from fedley.data.backbones.tokenizer import find_tokenizer
from fedley.data.contents import Contents, in_files, in_memory
from fedley.data.identifiers import FILE_NAME
from fedley.data.inputs import require_classes, require_kind, with_array
from fedley.data.members import opened, refusing_unreadable
from fedley.data.named import CLASS_NAMES, DIGITS, SHAKESPEARE, TOY_MOLECULES, noting_subset, read_digits
from fedley.data.official import OfficialSet, read_official
from fedley.data.ogb import find_archive, read_archive
from fedley.data.partitions import training
from fedley.data.rows import Rows, rows_of_classes
from fedley.data.schema import ModelTokenizer, Schema
from fedley.data.sources import Source, Sources
from fedley.data.text.plays import find_play, read_play

_TABLE_SETTINGS = (
    *("label", "text_column", "client_column", "domain_column", "group_column", "time_column", "ignore_columns"),
    *("categorical_columns", "numeric_columns", "decimal_mark", "header", "sheet"),
)
_LABEL_SETTINGS = ("positive", "missing", "event_column")


def read_rows(sources: Sources, settings: DataSettings, model: str | None = None, agreed: Schema | None = None) -> Rows:
    """`model` is the pretrained model, if any, whose tokenizer is used for texts. `agreed` is a deployment's schema."""
    with ExitStack() as stack:
        if isinstance(sources.data, Source):
            stack.enter_context(refusing_unreadable(sources.data.root))
        contents = _contents(sources.data, settings, stack)
        if sources.test is not None:
            if isinstance(contents, Rows):
                raise Refused(f"{contents.name} has an official test split. Leave test_data out.")
            contents = contents.tested_on(_test_contents(sources.test, contents, settings, stack))
        rows = contents if isinstance(contents, Rows) else _decoded(contents, settings, agreed)
    _check_settings(rows, settings)
    rows = noting_subset(rows) if isinstance(sources.data, Source) and sources.data.files else rows
    schema = rows.schema.but(text_length=settings.text_length)
    if (schema.generates and settings.backbone) or (schema.has_masks and (settings.backbone or model)):
        flag = "--backbone" if settings.backbone else "A pretrained --model"
        raise Refused(
            f"{flag} gives one vector for a whole sample, which is not enough for {schema.target}. Leave it out."
        )
    if settings.backbone is not None:
        from fedley.data.backbones.features import find_backbone

        backbone, notes = find_backbone(rows, settings.backbone, settings.backbone_pixels)
        rows, schema = rows.noting(*notes), schema.but(backbone=backbone)
    elif model and schema.inputs == "text":
        own, name, revision = find_tokenizer(model, chat=schema.generates)
        found = ModelTokenizer(model=name, revision=revision, padding=own.padding, size=own.size, limit=own.limit)
        schema = schema.but(tokenizer=found)
    return replace(rows, schema=schema)


def _check_settings(rows: Rows, settings: DataSettings) -> None:
    kind = rows.schema.inputs
    if settings.text_length is not None and kind != "text":
        raise Refused(f"--text-length is for texts, and {rows.name} has none. Leave it out, or give --text-column.")
    if kind in ("text", "table") and (
        settings.image_size or settings.backbone_pixels not in (None, USUAL_BACKBONE_PIXELS)
    ):
        flag = "--image-size" if settings.image_size else "--backbone-pixels"
        raise Refused(
            f"{flag} is for pictures, and {rows.name} has {'texts' if kind == 'text' else 'none'}. Leave it out."
        )
    if settings.sites and not (rows.sites and len(rows.sites.names) > 1):
        raise Refused(
            f"--sites true needs a file or a folder for each site, and {rows.name} has fewer than two. Leave it "
            "out; for a column of sites, give --client-column."
        )


def _contents(data: object, settings: DataSettings, stack: ExitStack, may_have_sites: bool = True) -> Contents | Rows:
    """A published set in its official form is decoded at once."""
    sites = settings.sites if may_have_sites else None
    if not isinstance(data, Source):
        return in_memory(data, sites)
    if data.name == DIGITS and not data.files:
        return replace(in_memory(read_digits(), False), name=DIGITS)
    if data.name == TOY_MOLECULES and not data.files:
        from fedley.data.molecules.toy import toy_table

        notes = ["These molecules and outcomes are made up."]
        return replace(in_memory(toy_table(), False), name=data.name, notes=notes)
    members = stack.enter_context(opened(data.root, data.files))
    if official := read_official(members, settings.label):
        _refuse(data.name, settings, *_TABLE_SETTINGS[1:], *_LABEL_SETTINGS)
        return _official_rows(official.name or data.name, official, settings)
    if archive := find_archive(members):
        return read_archive(data.name, archive, settings)
    if (settings.label is None or data.name == SHAKESPEARE) and (play := find_play(members, settings.encoding)):
        _refuse(data.name, settings, *_TABLE_SETTINGS, *_LABEL_SETTINGS)
        require_classes(data.name, settings.target)
        require_kind(data.name, settings.inputs, "text")
        return read_play(data.name, play, sites is not False, settings.encoding)
    return in_files(data.name, members, settings, sites)


def _test_contents(test: object, data: Contents, settings: DataSettings, stack: ExitStack) -> Contents:
    """It is divided among the sites if it names any of them."""
    if data.sites:
        with suppress(Refused):
            by_site = _contents(test, settings, stack)
            if isinstance(by_site, Contents) and by_site.sites & data.sites:
                return by_site
    whole = _contents(test, settings, stack, may_have_sites=False)
    if isinstance(whole, Rows):
        raise Refused(f"test_data is the published set {whole.name}. Give a table, arrays or pictures like the data's.")
    return whole


def _decoded(contents: Contents, settings: DataSettings, agreed: Schema | None) -> Rows:
    name, partitions = contents.name, contents.partitions
    if contents.sites and settings.client_column is not None:
        raise Refused("data already has sites, so client_column cannot make the clients. Leave it out.")
    if contents.kind != "table":
        _refuse(name, settings, *_TABLE_SETTINGS)
    if contents.kind == "table":
        from fedley.data.stacking import combine_tables
        from fedley.data.table_rows import table_rows

        rows = table_rows(name, combine_tables(partitions, settings), settings, agreed)
    elif contents.kind == "arrays":
        rows = array_rows(name, choose_arrays(partitions), settings)
    elif contents.kind == "masks":
        from fedley.data.mask_rows import folder_mask_rows

        rows = folder_mask_rows(name, partitions, settings)
    else:
        from fedley.data.class_folders import choose_folders, folder_rows

        are_texts = contents.kind == "texts"
        require_classes(name, settings.target)
        require_kind(name, settings.inputs, "text" if are_texts else "image")
        rows = folder_rows(name, choose_folders(partitions), settings, "text" if are_texts else "picture")
    given = labels.from_values(partition.site for partition in training(partitions) if partition.site).names
    if lost := [site for site in given if not rows.sites or site not in rows.sites.names]:
        raise Refused(f"These sites have no sample with a label: {some_of(lost)}. Correct them, or leave them out.")
    return rows.noting(*contents.notes)


def _official_rows(name: str, official: OfficialSet, settings: DataSettings) -> Rows:
    require_classes(name, settings.target)
    require_kind(name, settings.inputs, "image")
    images, values = map(np.concatenate, zip(*official.train, *official.test, strict=True))
    classes = official.classes or CLASS_NAMES.get(name)
    coded = labels.from_indices(values.astype(np.int64), classes) if classes else labels.from_values(values)
    trained = sum(len(part) for part, _ in official.train) or len(values)
    rows = rows_of_classes(name, coded, np.arange(len(values)) >= trained, settings.target)
    return resized(with_array(rows, images, "image"), settings.image_size)


def _refuse(name: str, settings: DataSettings, *keys: str) -> None:
    for key in keys:
        idle = {"group_column": (NONE, FILE_NAME), "time_column": (NONE,)}.get(key, ())
        if getattr(settings, key) not in (DataSettings.model_fields[key].default, *idle):
            raise Refused(
                f"--{key.replace('_', '-')} is for tables, and the data ({name}) has no columns. "
                "Leave it out, or give a table with --data."
            )
