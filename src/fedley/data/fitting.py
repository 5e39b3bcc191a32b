"""Learning a preprocessor and a target from sums. The server sends queries, and each site answers with `Statistics`."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import Refused
from fedley.core.sums import FEWEST, Sums
from fedley.data import limits, tokens
from fedley.data.backbones.tokenizer import LANGUAGE_MODEL
from fedley.data.histograms import WILD, Floats, blocks_of, find_spread, histograms
from fedley.data.labels import natural_order
from fedley.data.preprocessor import LARGEST, Preprocessor
from fedley.data.questions import Question, flag, require_answers
from fedley.data.rows import Features, Rows, taken
from fedley.data.schema import Frozen, Schema
from fedley.data.spellings import Words, merge_spellings, word_key
from fedley.targets import Target, read_target

#: A column is centred before it becomes float32 if its median is this many times its range from 0.
_LARGE_OFFSET = 1000
#: Where training has wild values, they are cut to this many times the range of the others beyond those.
_MARGIN = 2
#: Pictures of floats often run to this, so rounding their range stops here.
_WHITE = 255.0


class Query(Frozen):
    step: Literal["counts", "histograms", "patches", "moments", "labels"]
    #: As far as it is known.
    preprocessor: Preprocessor | None = None
    columns: tuple[int, ...] = ()
    centres: tuple[float, ...] = ()
    widths: tuple[float, ...] = ()
    target: dict[str, Any] | None = None


#: Gives the total of all sites' answers.
Ask = Callable[[Query], Sums]


class Statistics:
    """The sums over the training rows among some rows. At a `real` site, those of very few numbers are withheld too."""

    def __init__(self, rows: Rows, real: bool = False) -> None:
        self._all, self._rows, self._real = rows, rows.training, real
        #: All rows' inputs as the last query had them transformed, and the notes on that.
        self.transformed: NDArray[Any] | None = None
        self.notes: list[str] = []

    def answer(self, query: Query) -> Sums:
        rows = self._rows
        if self._real and len(rows) < FEWEST:
            return {}
        if query.step == "labels":
            return read_target(query.target or {}).statistics(rows.labels)
        if query.step == "histograms":
            every = len(query.columns) == self._numbers.shape[1]
            numbers = self._numbers if every else self._numbers[:, list(query.columns)]
            return histograms(numbers, np.array(query.centres), np.array(query.widths))
        assert query.preprocessor is not None
        if query.step == "patches":
            from fedley.data.backbones.patches import backbone_sums

            assert not isinstance(rows.inputs, Features)
            return backbone_sums(rows.inputs, query.preprocessor.bank, FEWEST * self._real)
        return self._counts(query.preprocessor.data) if query.step == "counts" else self._moments(query.preprocessor)

    @cached_property
    def _numbers(self) -> NDArray[Any]:
        inputs = self._rows.inputs
        if not isinstance(inputs, Features):
            return inputs.reshape(-1, inputs.shape[-1])
        if not self._real:
            return inputs.numbers
        return np.where(np.isfinite(inputs.numbers).sum(axis=0) < FEWEST, np.nan, inputs.numbers)

    def _counts(self, schema: Schema) -> Sums:
        inputs = self._rows.inputs
        if isinstance(inputs, Features):
            return {"rows": len(inputs)} | {str(at): self._common(words) for at, words in enumerate(inputs.words)}
        if schema.inputs == "text":
            persons = self._rows.persons if self._real and not schema.window else None
            return tokens.text_counts(inputs.tolist(), self._rows.owners, schema, persons)
        low, high = inputs.min().item(), inputs.max().item()
        if inputs.dtype.kind == "f":  # each end is one sample's value, and the model's file keeps them
            step = 10.0 ** math.floor(math.log10((high - low or 1) / 10))
            top = _WHITE if high <= _WHITE else math.inf
            low, high = math.floor(low / step) * step, min(math.ceil(high / step) * step, top)
        return {"ends": Counter([str(low), str(high)])}

    def _common(self, words: Words) -> dict[str, int]:
        """The rows of each category, over the owners at which it is not rare. A real site counts persons for that."""
        rows, count = self._rows, len(words.texts)
        pairs, counts = np.unique(rows.owners * count + words.codes, return_counts=True)
        totals = np.bincount(pairs % count, counts * (counts >= FEWEST), count)
        if self._real:
            totals[rows.holders(np.arange(len(rows)), words.codes, count) < FEWEST] = 0
        return {words.texts[code]: int(totals[code]) for code in np.flatnonzero(totals)}

    def _moments(self, fitted: Preprocessor) -> Sums:
        """Each input's count, sum and sum of squares, about its median if it has one. Wild values are left out."""
        self.transformed = transformed(self._all, fitted, self.notes)
        values = taken(self.transformed, np.flatnonzero(~self._all.is_test))
        values = values.reshape(-1, values.shape[-1]) if values.ndim == 3 else values
        centres, lows, highs = _by_input(fitted, values.shape[1])
        count, total, squares = np.zeros((3, values.shape[1]))
        # A sum of very few terms would show them, so those are rounded to powers of two, as a histogram has them.
        usual = fitted.padding or centres.astype(np.float32)
        few = self._real and values.ndim == 2 and (values != usual).sum(axis=0) < FEWEST
        for block in blocks_of(values):
            block = block.reshape(len(block), block.shape[1], -1)
            centred = block - centres[:, None]
            count += block[:, 0].size
            if fitted.lows and (wild := (block <= lows[:, None]) | (block >= highs[:, None])).any():
                centred[wild] = 0
                count -= wild.sum(axis=(0, 2))
            if np.any(few):
                fractions, powers = np.frexp(centred[:, few])
                centred[:, few] = np.ldexp(np.rint(2 * fractions) / 2, powers)
            total += centred.sum(axis=(0, 2))
            squares += np.einsum("ncp,ncp->c", centred, centred)
        return {"count": count, "sum": total, "squares": squares}


def transformed(rows: Rows, fitted: Preprocessor, notes: list[str]) -> NDArray[Any]:
    if rows.whole is not None:
        return transformed(rows.whole, fitted, notes)[rows.whole.places.searchsorted(rows.places)]
    return fitted.transform(rows.inputs, notes, 2 * (rows.labels if rows.target.has_classes else 0) + rows.is_test)


def _by_input(fitted: Preprocessor, width: int) -> tuple[Floats, NDArray[np.float32], NDArray[np.float32]]:
    """Each input's median and limits, after its offset."""
    found = np.repeat([[0.0], [-np.inf], [np.inf]], width, axis=1)
    if fitted.lows:
        places = fitted.is_number if fitted.data.inputs == "table" else slice(None)
        found[:, places] = np.array([fitted.fills, fitted.lows, fitted.highs]) - fitted.offsets
    return found[0], found[1].astype(np.float32), found[2].astype(np.float32)


def learn(schema: Schema, ask: Ask) -> Preprocessor:
    """All of a preprocessor but its mean and std."""
    if schema.generates and not schema.tokenizer:
        raise Refused(
            f"Generation needs a language model, such as --model hf:{LANGUAGE_MODEL}, and a method that tunes it."
        )
    fitted = Preprocessor(data=schema)
    columns = sum(column.width for column in schema.features if column.kind == "number")
    if schema.inputs in ("features", "sequence") and schema.dtype == "float32":
        columns = schema.shape[-1]
    if columns:
        spread = find_spread(
            columns,
            lambda some, centres, widths: ask(
                Query(step="histograms", columns=some.tolist(), centres=centres.tolist(), widths=widths.tolist())
            ),
        )
        offsets = np.where(np.abs(spread.medians) > _LARGE_OFFSET * (spread.highs - spread.lows), spread.medians, 0)
        margins = np.where(spread.wild > 0, _MARGIN, WILD) * (spread.highs - spread.lows)
        lows, highs = (np.clip(ends, -LARGEST, LARGEST) for ends in (spread.lows - margins, spread.highs + margins))
        found = {"fills": spread.medians, "lows": lows, "highs": highs, "offsets": offsets}
        fitted = fitted.but(**{name: tuple(values.tolist()) for name, values in found.items()})

    counting = Query(step="counts", preprocessor=Preprocessor(data=schema))
    if any(column.kind == "category" for column in schema.features):
        return fitted.but(categories=_categories(schema, ask(counting)))
    if schema.inputs == "text" and not schema.backbone:
        length, words = tokens.length_and_words(schema, ask(counting))
        return fitted.but(length=length, words=words)
    if schema.backbone and schema.backbone.is_learnt:
        from fedley.data.backbones.patches import learn_backbone

        def patch_sums(bank: dict[str, Any]) -> Sums:
            return ask(Query(step="patches", preprocessor=Preprocessor(data=schema, bank=bank)))

        assert schema.backbone.pixels
        fitted = fitted.but(bank=learn_backbone(patch_sums, schema.shape, schema.backbone.pixels))
    if schema.inputs in ("image", "sequence", "tokens"):
        ends = [*map(float, ask(counting)["ends"])]
        return fitted.but(range=(min(ends), max(ends)))
    return fitted


def _categories(schema: Schema, totals: Sums) -> tuple[tuple[str, ...], ...]:
    found, questions, rows = [], [], totals["rows"]
    for at, column in enumerate(column for column in schema.features if column.kind == "category"):
        counts: Mapping[str, int] = totals.get(str(at), {})
        sizes = Counter(counts)
        if counts and not column.cased:
            merged = merge_spellings(np.arange(len(counts)), list(counts), column.name, weights=[*counts.values()])
            sizes = Counter(dict(zip(merged.texts, np.bincount(merged.codes, [*counts.values()]), strict=True)))
        if rows >= 20 * FEWEST and 2 * sizes.total() < rows:
            questions.append(
                Question(
                    f"Most rows of {column.name!r} have a category that is in fewer than {FEWEST} training rows of "
                    "their site, or that few persons of a real site have, and so cannot be used",
                    f"Group its values, or give {flag('ignore-columns', column.name)}. To simulate very small sites, "
                    "put them in one table and give --client-column.",
                )
            )
        kept = [name for name, size in sizes.most_common(limits.MAX_CATEGORIES) if size < rows]
        found.append(tuple(sorted(kept, key=lambda text: natural_order(word_key(text)))))
    require_answers(questions)
    return tuple(found)


def with_scaling(fitted: Preprocessor, ask: Ask) -> Preprocessor:
    """The preprocessor with its mean and std."""
    schema = fitted.data
    if schema.inputs == "molecules":  # standardising would blow a fingerprint's rare bits up
        return fitted.but(mean=(0.0,) * schema.shape[0], std=(1.0,) * schema.shape[0])
    if schema.generates:  # sums of its token ids would tell of a site's texts, and nothing uses them
        return fitted.but(mean=(0.0,), std=(1.0,))
    if schema.inputs == "table" and not len(fitted.is_number):
        raise Refused(
            f"There is no column to learn from: each has one value, or only categories that are in fewer than {FEWEST} "
            "training rows. Add rows, or columns of numbers."
        )
    totals = ask(Query(step="moments", preprocessor=fitted))
    shift, squares = (totals[key] / np.maximum(totals["count"], 1) for key in ("sum", "squares"))
    variance = squares - shift**2
    std = np.sqrt(variance * (variance > 1e-13 * squares)).astype(np.float32)
    std[std < np.finfo(np.float32).tiny] = 1
    mean = (_by_input(fitted, len(shift))[0] + shift).astype(np.float32)
    return fitted.but(mean=tuple(mean.tolist()), std=tuple(std.tolist()))


def fit_target(target: Target, ask: Ask) -> Target:
    for _ in range(target.passes):
        target = target.updated(ask(Query(step="labels", target=target.document())))
    return target
