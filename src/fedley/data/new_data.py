"""New data to predict on. It is read as the run's schema says, and nothing is inferred."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedley.core.data_settings import DataSettings
from fedley.core.errors import Refused, some_of
from fedley.core.text import counted
from fedley.data.array_files import read_npy, read_npz
from fedley.data.array_keys import key_to_predict_on
from fedley.data.arrays import as_inputs, as_numbers, as_pictures, holds_pictures
from fedley.data.chat import asked, prompt_of
from fedley.data.graphs import Graphs
from fedley.data.inputs import describe_shape
from fedley.data.leaf import leaf_partitions
from fedley.data.load import Loader
from fedley.data.masks import is_mask
from fedley.data.members import Member, left_out_notes, opened
from fedley.data.memory import are_records, as_table, is_table, is_torch_dataset, samples_of
from fedley.data.molecules.columns import SMILES, fault_notes, find_smiles, read_smiles
from fedley.data.molecules.parsing import parse_all
from fedley.data.named import NAMED_DATASETS
from fedley.data.official import read_official
from fedley.data.ogb import find_archive
from fedley.data.partitions import choose, to_predict_on
from fedley.data.pictures import Picture, decode_pictures, resize_arrays
from fedley.data.preprocessor import Preprocessor
from fedley.data.rows import Inputs
from fedley.data.schema import Schema
from fedley.data.sources import Source, classify, holds_data_files, locate, locate_path
from fedley.data.split import Fold
from fedley.data.tables.arrow import read_frame
from fedley.data.tables.cells import Cells
from fedley.data.tables.conversations import as_conversation, new_prompt_columns, read_conversations
from fedley.data.tables.files import read_tables
from fedley.data.tables.numbers import is_text
from fedley.data.tables.picture_column import find_picture_column, pictures_in
from fedley.data.tables.table import Table
from fedley.data.tables.text_columns import read_texts
from fedley.data.tables.words import holds_free_text
from fedley.data.text.files import read_files, text_files
from fedley.data.text.lists import as_texts, holds_texts
from fedley.data.text.plays import find_play

# New inputs this many times larger or smaller than the run's are likely in other units.
_SCALE_FACTOR = 10
_WANTED = {
    "text": "texts. Give a table, text files or a list of strings",
    "molecules": "molecules. Give a table with a column smiles that holds text, or a list of SMILES",
}


@dataclass(frozen=True)
class NewData:
    inputs: Any
    #: For each input, its row number from 1, or its file's relative name.
    names: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)
    graphs: Graphs | None = None
    smiles: tuple[str, ...] | None = None
    #: For segmentation, the height and width at which each picture was given.
    sizes: Sequence[tuple[int, ...]] = ()

    def noting(self, notes: Sequence[str]) -> "NewData":
        return replace(self, notes=[*notes, *self.notes])


def read_new_data(given: object, fitted: Preprocessor, encoding: str | None = None) -> NewData:
    """Its inputs are in the form of the run's `Split.inputs`. `encoding` is that of text files.

    For generation they are conversations instead, and for segmentation a list of pictures.
    """
    found, schema = _Reader(fitted.data, encoding).read(given), fitted.data
    names = tuple(found.names or map(str, range(1, len(found.inputs) + 1)))
    notes = list(found.notes)
    if schema.generates:
        said = [asked(x) if isinstance(x, str) else prompt_of(x) for x in found.inputs]
        if empty := [name for name, prompt in zip(names, said, strict=True) if not prompt]:
            raise Refused(f"These samples have no prompt: {some_of(empty)}. Give each one, or leave them out.")
        return replace(found, inputs=said, names=names)
    if schema.inputs == "text":
        if empty := [name for name, text in zip(names, found.inputs, strict=True) if not text.strip()]:
            notes.append(f"These samples have no text, so their predictions mean nothing: {some_of(empty)}.")
    elif fitted.range and schema.inputs != "tokens":
        arrays = found.inputs if schema.has_masks else [found.inputs]
        (low, high), new = fitted.range, (min(x.min().item() for x in arrays), max(x.max().item() for x in arrays))
        sizes = sorted(max(map(abs, ends)) for ends in (fitted.range, new))
        if sizes[1] > _SCALE_FACTOR * sizes[0]:
            notes.append(
                f"These values run from {new[0]:g} to {new[1]:g}, but the run's ran from {low:g} to {high:g}. "
                "Scale them alike, or the predictions will be poor."
            )
    inputs = found.inputs if schema.has_masks else fitted.transform(found.inputs, notes)
    return replace(found, inputs=inputs, names=names, notes=notes)


@dataclass(frozen=True)
class _Reader:
    schema: Schema
    encoding: str | None

    def read(self, given: Any) -> NewData:
        if isinstance(given, str) and given in NAMED_DATASETS:
            return self._test_split(given)
        if isinstance(given, str | os.PathLike):
            source = self._located(given)
            with opened(source.root, source.files) as members:
                return self._files(source, members)
        if self.schema.generates and are_records(given) and given[0].keys() & {"role", "from"}:  # one chat
            given = [given]
        if is_table(given := as_table(given)):
            return self._table(read_frame(given, "the table"))
        if isinstance(given, Mapping):
            arrays = {str(key).lower(): given[key] for key in given}
            key, notes = key_to_predict_on(arrays)
            return self.read(arrays[key]).noting(notes)
        if is_torch_dataset(given):
            given = [sample[0] if isinstance(sample, tuple | list) else sample for sample in samples_of(given)]
        if self.schema.generates and isinstance(given, list) and given and isinstance(given[0], list):
            return NewData([as_conversation(each, f"x[{at}]") for at, each in enumerate(given)])
        if self.schema.inputs == "text":
            return NewData(np.array(as_texts(given, "x"), object))
        if self.schema.inputs == "molecules" and holds_texts(given):
            return self._table(read_frame(pa.table({SMILES: as_texts(given, "x")}), "the list"))
        given = [given] if holds_pictures([given]) else given
        return self._pictures(as_pictures(given, "x"), ()) if holds_pictures(given) else self._array(given, "x")

    def _unlike(self, name: str, holds: str) -> Refused:
        schema = self.schema
        columns = f"a table. Give one with the columns {some_of(schema.named('input'), 12)}"
        arrays = f"{describe_shape(schema.shape or (0,))}. Give data like the run's, one sample a row"
        wanted = _WANTED.get(schema.inputs, columns if schema.inputs == "table" else arrays)
        return Refused(f"{name} holds {holds}, but the run takes {wanted}.")

    def _located(self, given: str | os.PathLike[str]) -> Source:
        try:
            return locate(given) if isinstance(given, str) else locate_path(Path(given))
        except Refused as refusal:
            if self.schema.inputs == "text" and isinstance(given, str) and " " in given:
                raise Refused(f"{refusal} To predict on that text itself, put it in a list or a file.") from None
            raise

    def _test_split(self, data: str) -> NewData:
        """Of the run's own data, it is the split that the run was scored on."""
        own, kept = dict(self.schema.split_by or {}), self.schema.classes
        own = own if own.get("data") == data else {"data": data}
        fold = Fold(**own.pop("fold", {}))
        rows = Loader(DataSettings(**own)).rows(fold)
        rows, which = rows.take(np.flatnonzero(rows.is_test)), ""
        places = np.arange(len(rows))
        if kept and set(kept) <= set(rows.target.outputs):
            places, which = (
                places[np.isin(rows.target.outputs, kept)[rows.labels]],
                f", in the run's {len(kept):,} classes",
            )
        rows = rows.take(places)
        if rows.schema.inputs in _WANTED and rows.schema.inputs != self.schema.inputs:
            raise self._unlike(data, rows.schema.inputs)
        found = (
            NewData(rows.inputs, graphs=rows.graphs)
            if rows.schema.inputs in _WANTED
            else self._array(rows.inputs, data)
        )
        return replace(found, names=[*map(str, places + 1)]).noting([f"Using the test split of {rows.name}{which}."])

    def _files(self, source: Source, members: Sequence[Member]) -> NewData:
        if official := read_official(members):
            return self._array(np.concatenate([images for images, _ in official.test or official.train]), source.name)
        texts = text_files(members) if self.schema.inputs == "text" and not holds_data_files(members) else []
        if find_archive(members) or (self.schema.window and find_play(texts, self.encoding)):
            return self._test_split(str(source.root))
        if texts and not self._is_table(texts[0]):
            return self._text_files(source, members, texts)
        kind, chosen = classify(source.name, members)
        if kind == "pictures":
            chosen = [each for each in chosen if not (self.schema.has_masks and is_mask(each.path))] or chosen
            pictures = [Picture(str(member.path), member.read) for member in chosen]
            return self._pictures(pictures, [each.name for each in pictures]).noting(left_out_notes(members, chosen))
        if kind == "leaf":
            users = choose(leaf_partitions(chosen, sites=False))
            used = users.test or users.train
            inputs = np.concatenate([self._array(each.content.x, each.content.x_name).inputs for each in used])
            return NewData(inputs, (), [f"Using {some_of(dict.fromkeys(each.name for each in used))}, user by user."])
        chosen, notes = to_predict_on(chosen)
        if kind == "table":
            return self._table(self._read_table(chosen)).noting(notes)
        if len(chosen) > 1:
            raise Refused(f"{source.name} holds several array files ({some_of(x.path for x in chosen)}). Give one.")
        if chosen[0].suffix != ".npy":
            return self.read(read_npz(chosen[0])).noting(notes)
        with chosen[0].open() as file:
            return self.read(read_npy(file, source.name))

    def _text_files(self, source: Source, members: Sequence[Member], files: Sequence[Member]) -> NewData:
        notes: list[str] = []
        texts = read_files(files, notes, self.encoding)
        if len(files) > 1 or source.root.is_dir() or self.schema.text_files or self.schema.window:
            return NewData(
                np.array(texts, object), [str(x.path) for x in files], notes + left_out_notes(members, files)
            )
        if not (lines := {str(number): line for number, line in enumerate(texts[0].split("\n"), 1) if line.strip()}):
            raise self._unlike(source.name, "nothing")
        notes.append(f"Each line of {source.name} is read as a text.")
        return NewData(np.array([*lines.values()], object), [*lines], notes)

    def _is_table(self, file: Member) -> bool:
        """Whether a file that is named like a text is a table like the run's."""
        if not (columns := self.schema.text_columns):
            return False
        try:
            table = self._read_table([file])
        except Refused:
            return "\t" in read_files([file], [], self.encoding)[0].partition("\n")[0]
        return all(map(table.find, columns)) and (table.has_header or table.delimiter == self.schema.delimiter)

    def _read_table(self, members: Sequence[Member]) -> Table:
        schema = self.schema
        expected = schema.named("input") + {"text": ["text"], "molecules": [SMILES]}.get(schema.inputs, [])
        table = read_tables(
            members, expected, None, schema.sheet, schema.has_header if expected else "auto", self.encoding
        )
        if schema.has_header or table.has_header:
            return table
        # Without the label, the columns after it have moved.
        every = [column.name for column in schema.columns]
        names = (
            [name for name in every if name not in schema.named("label")] if len(table.columns) < len(every) else every
        )
        if len(table.columns) != len(names):
            raise Refused(
                f"{table.name} has {counted(len(table.columns), 'column')}, and the run's data had {len(every):,} with "
                f"the label ({some_of(schema.named('label'))}) and no header. Give the same columns, with or without "
                "the label."
            )
        renamed = dict(zip(table.columns, names, strict=True))
        with_point = frozenset(renamed[name] for name in table.written_with_point)
        return replace(table, columns={renamed[x]: table.columns[x] for x in renamed}, written_with_point=with_point)

    def _table(self, table: Table) -> NewData:
        schema, names, wanted = self.schema, [*map(str, table.numbers)], self.schema.named("input")
        if schema.inputs == "molecules":
            return self._molecules(table)
        if schema.inputs == "text":
            return replace(self._texts(table), names=names).noting(table.notes)
        if len(schema.shape) > 1:
            if not (column := find_picture_column(table, [*filter(None, map(table.find, wanted))] or table.columns)):
                raise self._unlike(table.name, "no pictures")
            return self._pictures(pictures_in(table, column, range(len(table))), names)
        cells, inputs = Cells(table, schema.missing, usual_mark=schema.decimal_mark), None
        if schema.inputs != "table":  # arrays, whose features have no names
            columns = [column for column in table.columns if column not in table.index]
            if len(columns) != schema.shape[0]:
                raise self._unlike(table.name, counted(len(columns), "column"))
            numbers = np.stack([cells.strict_numbers(column)[0] for column in columns], axis=1)
            if (gaps := np.isnan(numbers).any(axis=1)).any():
                raise Refused(f"There is a gap in {table.place(int(gaps.argmax()))}, and the run had none. Fill it.")
            inputs = as_inputs(numbers, table.name, schema.inputs)
        elif lacking := [name for name in wanted if not table.find(name)]:
            raise Refused(
                f"{table.name} lacks columns that the run was trained on: {some_of(lacking, 12)}. "
                "Add them under those names; their cells may be empty."
            )
        found: Inputs = cells.features(schema.features) if inputs is None else inputs
        return NewData(found, names, [*table.notes, *cells.reader.notes, *cells.notes])

    def _texts(self, table: Table) -> NewData:
        wanted, answers, notes = self.schema.text_columns or ("text",), self.schema.named("label"), list[str]()
        columns = [found for column in wanted if (found := table.find(column))]
        if self.schema.generates and (own := new_prompt_columns(table, self.schema.text_columns, answers)):
            notes = [f"The prompts are taken from {some_of(own)}."] * (tuple(own) != wanted)
            return NewData(read_conversations(table, own), (), notes)
        if len(columns) < len(wanted):
            words = [column for column, cells in table.columns.items() if is_text(cells.type)]
            columns = words if len(table.columns) == 1 else [x for x in words if holds_free_text(table, x)]
            if len(columns) != 1 or len(wanted) > 1 or (self.schema.generates and columns == answers):
                raise Refused(
                    f"The run reads texts from {some_of(wanted)}, and {table.name} has the columns "
                    f"{some_of(table.columns)}. Name the columns of texts as the run does."
                )
            notes.append(f"The texts are taken from the column {columns[0][:60]!r}.")
        texts = read_conversations(table, columns) if self.schema.generates else read_texts(table, columns)
        return NewData(np.asarray(texts, object), (), notes)

    def _molecules(self, table: Table) -> NewData:
        column = table.find(self.schema.named("input")[0]) or find_smiles(table)
        if column is None or not is_text(table.columns[column].type):
            raise self._unlike(table.name, f"the columns {some_of(table.columns, 12)}")
        parsed = parse_all(smiles := read_smiles(table, column, rows := np.arange(len(table))))
        invalid, valid = fault_notes(table, rows, smiles, parsed), parsed.valid.tolist()
        if not valid:
            raise Refused(f"Column {column!r} holds no valid SMILES. Correct them. {invalid[0]}")
        names, kept = [str(table.numbers[row]) for row in valid], tuple(smiles[row] for row in valid)
        return NewData(np.unpackbits(parsed.fingerprints, axis=1), names, [*table.notes, *invalid], parsed.graphs, kept)

    def _pictures(self, pictures: Sequence[Picture], names: Sequence[str]) -> NewData:
        schema = self.schema
        if schema.inputs != "image" or schema.shape[0] not in (1, 3):
            raise self._unlike("The new data", "pictures")
        divisor = schema.divisor or (1 if schema.dtype == "float32" else None)
        if schema.has_masks:
            each = [
                decode_pictures([x], shape=schema.shape, divisor=divisor, whole=not schema.resized) for x in pictures
            ]
            return NewData([x.inputs[0] for x in each], names, sizes=[x.sizes[0] for x in each])
        decoded = decode_pictures(pictures, shape=schema.shape, divisor=divisor)
        return NewData(decoded.inputs, [names[at] if names else str(at + 1) for at in decoded.kept], decoded.notes)

    def _array(self, samples: Any, what: str) -> NewData:
        schema, shape = self.schema, self.schema.shape
        if schema.inputs in _WANTED:
            raise self._unlike(what, "arrays")
        array: NDArray[Any] = as_numbers(samples, what)
        if schema.inputs == "table":  # its columns are those that the run used, in their first order
            columns = schema.named("input")
            if array.shape[1:] != (len(columns),) or any(each.kind != "number" for each in schema.features):
                raise self._unlike(what, "arrays")
            return self._table(read_frame(pa.table(list(array.T), names=columns), what))
        inputs = as_inputs(array, what, schema.inputs, shape)
        if schema.has_masks:
            if inputs.ndim != 4 or inputs.shape[1] != shape[0]:
                channels = counted(shape[0], "channel")
                raise Refused(f"{what} has shape {array.shape}. Give pictures of {channels}, one sample a row.")
            sizes, fits = [inputs.shape[2:]] * len(inputs), not schema.resized or inputs.shape[1:] == shape
            return NewData(inputs if fits else resize_arrays(inputs, shape=shape).inputs, sizes=sizes)
        if inputs.shape[1:] == shape:
            return NewData(inputs)
        if schema.pictures and inputs.ndim == 4 and inputs.dtype == np.uint8:
            found = resize_arrays(inputs, shape=shape)
            return NewData(found.inputs, (), found.notes)
        if inputs.shape[1:] == (math.prod(shape),) and len(shape) == 3 and shape[0] == 1:  # grey images, a row each
            return NewData(inputs.reshape(-1, *shape))
        raise self._unlike(what, describe_shape(inputs.shape[1:]))
