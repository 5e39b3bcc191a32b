"""One party's own samples: what it says of them, and what they become once all have agreed. No PyTorch is needed."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import Refused
from fedley.core.files import compact_json
from fedley.core.version import VERSION
from fedley.data.assembly import ENCODING_FORMAT, describe_shape, mean_and_variance
from fedley.data.contents import Contents
from fedley.data.dataset import Dataset, Split
from fedley.data.division import counting_order
from fedley.data.graphs import Graphs
from fedley.data.labels import all_numbers
from fedley.data.load import load_texts, opened_contents
from fedley.data.spellings import Words
from fedley.data.table_dataset import undivided_table
from fedley.data.tables.features import NO_VALUES, ONE_VALUE, Cells, as_float32, encode, stray_refusal, understand
from fedley.data.tables.numbers import NumberReader, Numbers
from fedley.data.tables.roles import Roles, listed
from fedley.data.tables.table import name_key
from fedley.data.tables.words import read_cells, read_words
from fedley.data.text.tokens import token_ids
from fedley.data.text.vocabulary import count_tokens
from fedley.data.truth import Truth
from fedley.deploy.documents import ColumnKind, Description, Measures, Member, Middle, Moments, NumberColumn
from fedley.runs.reading import read_data
from fedley.runs.request import Request
from fedley.streams.strata import Indices
from fedley.targets import Regression

Mask = NDArray[np.bool_]


def read_holding(request: Request) -> "Holding":
    """Of the request's `data` and `test_data`."""
    with opened_contents(request.settings) as contents:
        tables = contents.portions if isinstance(contents, Contents) and contents.kind == "table" else None
        if tables and (read := undivided_table(tables, request.settings)):
            return TableHolding(*read)
    dataset = read_data(request)
    has_own_vocabulary = "tokens" in dataset.encoding.get("tokenizer", {})
    return DecodedHolding(dataset, load_texts(request.settings) if has_own_vocabulary else None)


class Holding(ABC):
    def __init__(self, truth: Truth) -> None:
        self.truth = truth
        #: Each sample's place among its own classes.
        self.labels: Indices = truth.values if truth.kind.has_classes else np.zeros(len(truth.values), np.int64)

    @property
    @abstractmethod
    def digest(self) -> str: ...

    @property
    @abstractmethod
    def own_test(self) -> Mask | None:
        """Its test samples, unless the server is to draw them."""

    @abstractmethod
    def _inputs_described(self) -> tuple[str, dict[str, Any]]:
        """A few words, and fields of the `Description`."""

    @abstractmethod
    def _inputs_measured(self, is_train: Mask, columns: dict[str, ColumnKind]) -> dict[str, Any]:
        """Fields of the `Measures`."""

    @abstractmethod
    def _inputs(self, rows: Indices, encoding: dict[str, Any]) -> dict[str, Any]:
        """Fields of the `Split`."""

    @property
    def traits(self) -> dict[str, str]:
        kind, outputs = self.truth.kind, self.truth.outputs
        labels = ", ".join(map(name_key, outputs))
        if kind.has_classes:
            numbers = all_numbers([name for name in outputs if name.lower() not in ("true", "false")] or ["1"])
            labels = "numbers" if numbers else "words"
        return {"inputs": self._inputs_described()[0], "target": kind.name, "labels": labels}

    def describe(self, name: str) -> Description:
        classes = int(self.labels.max()) + 1
        tested = None if self.own_test is None else np.bincount(self.labels[self.own_test], minlength=classes).tolist()
        return Description(
            name=name,
            version=VERSION,
            digest=self.digest,
            traits=self.traits,
            target=self.truth.kind.name,
            outputs=list(self.truth.outputs),
            rows=np.bincount(self.labels).tolist(),
            tested=tested,
            **self._inputs_described()[1],
        )

    def is_test(self, member: Member) -> Mask:
        if member.digest != self.digest:
            raise Refused("Its data has changed since it joined the run. Restore the data, or start a new run.")
        if (draw := member.draw) is None:
            assert self.own_test is not None
            return self.own_test
        is_test = np.empty(len(self.labels), bool)
        order = counting_order(np.array(member.classes)[self.labels], draw.start, draw.total)
        is_test[order] = np.unpackbits(np.frombuffer(bytes.fromhex(draw.chosen), np.uint8), count=len(order))
        return is_test

    def measure(self, member: Member, columns: dict[str, ColumnKind]) -> Measures:
        is_train = ~self.is_test(member)
        label = moments_of(self.truth.values[is_train]) if self.truth.kind is Regression else None
        return Measures(label=label, **self._inputs_measured(is_train, columns))

    def split(self, rows: Indices, classes: list[int], encoding: dict[str, Any]) -> Split:
        """`classes` has the place of each of its own among the run's."""
        targets = None if self.truth.kind.has_classes else self.truth.values[rows]
        return Split(labels=np.array(classes)[self.labels[rows]], targets=targets, **self._inputs(rows, encoding))


def moments_of(values: NDArray[Any]) -> Moments:
    mean, variance = mean_and_variance(values) if len(values) else np.zeros((2, values.shape[1]))
    return Moments(count=len(values), mean=mean.tolist(), variance=variance.tolist())


class TableHolding(Holding):
    """Columns of numbers and categories, which stay as they are until the sites have agreed on them."""

    def __init__(self, roles: Roles, truth: Truth, encoding: dict[str, Any]) -> None:
        self._roles, self._table, self._whole_truth, self._encoding = roles, roles.table, truth, encoding
        self._rows = roles.complete_rows(truth.labelled, [])
        self._reader = NumberReader(roles.table, roles.settings.decimal_mark)
        super().__init__(truth.take(self._rows))

    @cached_property
    def digest(self) -> str:
        used = [*self._roles.label, *(column for column, kind in self._kinds.items() if kind != "unused")]
        digest = hashlib.sha256(self._roles.is_test.tobytes())
        for column in used:
            digest.update(compact_json([column, read_cells(self._table, column)]).encode())
        return digest.hexdigest()

    @cached_property
    def own_test(self) -> Mask | None:
        given = self._roles.is_test[self._rows]
        if given.all():
            raise Refused("No training sample has a label. Check the training data.")
        if given.any():
            return given
        # Other fifths depend on more than the classes' sizes, which are all that the server is told.
        if self.truth.kind.has_classes and self._roles.group is None:
            return None
        return self._roles.divide(self._whole_truth, self._rows).is_test

    def middle(self, member: Member, bounds: dict[str, tuple[float, float]]) -> dict[str, Middle]:
        found, is_train = {}, ~self.is_test(member)
        for column, (low, high) in bounds.items():
            values = self._numbers(column)[is_train].astype(np.float64)
            distinct, counts = np.unique(values[(low <= values) & (values <= high)], return_counts=True)
            pairs = list(zip(distinct.tolist(), counts.tolist(), strict=True))
            found[column] = Middle(below=int((values < low).sum()), values=pairs)
        return found

    @cached_property
    def _kinds(self) -> dict[str, ColumnKind]:
        table = self._table
        categorical = listed(table, self._roles.settings.categorical_columns, "--categorical-columns")

        def kind(column: str) -> ColumnKind:
            if column in categorical or column in table.declared_classes:
                return "words"
            found = understand(table, column, self._reader, self._rows)
            if isinstance(found, Numbers):
                return "empty" if np.isnan(found.values[self._rows]).all() else "numbers"
            if isinstance(found, Words) or found == ONE_VALUE:
                return "words"
            return "empty" if found == NO_VALUES else "unused"

        return {column: kind(column) for column in table.columns if column not in self._roles.taken}

    def _inputs_described(self) -> tuple[str, dict[str, Any]]:
        words = "a table with a header"
        if numbered := self._encoding.get("no_header"):
            words = f"a table of {numbered['columns']:,} columns with no header"
        encoding = {
            "format": ENCODING_FORMAT,
            "dtype": "float32",
            "sheet": self._roles.settings.sheet,
            **self._encoding,
        }
        return words, {"columns": self._kinds, "encoding": encoding | {"decimal_mark": self._reader.mark}}

    def _inputs_measured(self, is_train: Mask, columns: dict[str, ColumnKind]) -> dict[str, Any]:
        numbers, categories = {}, {}
        for column, kind in columns.items():
            if kind == "numbers":
                values = self._numbers(column)
                known = np.sort(values[is_train & ~np.isnan(values)])
                middle = (float(known[(len(known) - 1) // 2]), float(known[len(known) // 2])) if len(known) else None
                gaps = bool(np.isnan(values).any())
                numbers[column] = NumberColumn(known=moments_of(known[:, None]), middle=middle, has_gaps=gaps)
            else:
                words = self._words(column)
                codes, counts = np.unique(words.codes[is_train], return_counts=True)
                categories[column] = {words.texts[code]: int(count) for code, count in zip(codes, counts, strict=True)}
        return {"numbers": numbers, "categories": categories}

    def _inputs(self, rows: Indices, encoding: dict[str, Any]) -> dict[str, Any]:
        cells: list[Cells] = [
            self._words(feature["column"], rows) if "categories" in feature else self._numbers(feature["column"])[rows]
            for feature in encoding["features"]
        ]
        return {"inputs": encode(encoding["features"], cells, len(rows))[0]}

    def _numbers(self, name: str) -> NDArray[np.float32]:
        column = self._table.require(name, "the run")
        if self._table.columns[column].null_count == len(self._table):
            return np.full(len(self._rows), np.nan, np.float32)
        numbers = self._reader.read(column)
        if len(strays := np.intersect1d(numbers.strays, self._rows)):
            raise stray_refusal(self._table, column, strays[0], "Correct or empty the cell.")
        return as_float32(numbers.values[self._rows], column, [])

    def _words(self, name: str, rows: Indices | slice = slice(None)) -> Words:
        words = read_words(self._table, self._table.require(name, "the run"))
        return replace(words, codes=words.codes[self._rows][rows])


class DecodedHolding(Holding):
    """Any other data, as a run would read it. `texts` is the same samples, where their vocabulary is to be agreed."""

    def __init__(self, dataset: Dataset, texts: Dataset | None) -> None:
        self._dataset, self._texts, target = dataset, texts, dataset.target
        super().__init__(Truth(type(target), target.outputs, np.concatenate([dataset.train.truth, dataset.test.truth])))

    @property
    def digest(self) -> str:
        return self._dataset.digest

    @property
    def own_test(self) -> Mask:
        return np.arange(len(self.labels)) >= len(self._dataset.train)

    def _inputs_described(self) -> tuple[str, dict[str, Any]]:
        dataset, encoding = self._dataset, dict(self._dataset.encoding)
        words = f"{describe_shape(dataset.input_shape)} of {dataset.train.inputs.dtype.name}"
        if tokenizer := encoding.get("tokenizer"):
            words = f"texts of {tokenizer['length']:,} tokens ({tokenizer.get('revision', tokenizer.get('unit'))})"
            encoding["tokenizer"] = {key: value for key, value in tokenizer.items() if key != "tokens"}
        elif "backbone" in encoding:
            words = f"the features of a backbone ({encoding['backbone']['revision']})"
        elif dataset.train.graphs:
            words = "molecules"
        elif divisor := encoding.get("deep_divisor"):
            words += f", divided by {divisor:,}"
        return words, {"shape": list(dataset.input_shape), "encoding": encoding, "pretrained": dataset.pretrained}

    def _inputs_measured(self, is_train: Mask, columns: dict[str, ColumnKind]) -> dict[str, Any]:
        train = self._dataset.train
        found: dict[str, Any] = {} if train.graphs else {"inputs": moments_of(train.inputs)}
        if self._texts is not None:
            tokenizer = self._dataset.encoding["tokenizer"]
            counts = count_tokens(self._texts.train.texts or (), tokenizer["unit"], tokenizer["length"])
            found["words"] = {word: counts[word] for word in tokenizer["tokens"]}
        return found

    def _inputs(self, rows: Indices, encoding: dict[str, Any]) -> dict[str, Any]:
        """The rows are the training split, the test split, or both."""
        dataset = self._texts or self._dataset
        is_test = rows >= len(dataset.train)
        splits = [dataset.train] * bool((~is_test).any()) + [dataset.test] * bool(is_test.any())
        if self._texts is not None:
            return {"inputs": token_ids([text for split in splits for text in split.texts or ()], encoding)[0]}
        inputs = splits[0].inputs if len(splits) == 1 else np.concatenate([split.inputs for split in splits])
        graphs = [split.graphs for split in splits if split.graphs]
        return {"inputs": inputs, "graphs": Graphs.join(graphs) if graphs else None}
