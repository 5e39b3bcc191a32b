"""The data contract from end to end, as a simulation takes it: read, split, fit the preprocessor, transform."""

from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass, replace
from functools import cached_property, partial

import numpy as np

from fedley.core.data_settings import DataSettings
from fedley.core.errors import Refused
from fedley.core.sums import Sums, sum_of
from fedley.data.assembly import assemble, check_split
from fedley.data.backbones.tokenizer import local_folder, tokenizer_files
from fedley.data.backbones.weights import local_files
from fedley.data.cache import cached
from fedley.data.class_subset import with_fewer_classes
from fedley.data.dataset import Dataset
from fedley.data.fitting import Query, Statistics, fit_target, learn, transformed, with_scaling
from fedley.data.named import NAMED_DATASETS
from fedley.data.preprocessor import Preprocessor
from fedley.data.rows import Rows
from fedley.data.shifts import with_shifts
from fedley.data.sources import Sources
from fedley.data.split import FIRST_FIFTH, Fold, hold_out
from fedley.targets import TARGETS

_DECIDE_THE_SHIFT = {"data", "label", "target", "image_size", "classes", "shift", "rotations", "rotation_step"}


@dataclass(frozen=True)
class Steps:
    """The steps that a migration replaces, to give a stored run the data that it had."""

    release: str
    #: In place of `hold_out`. It has one fold.
    split: Callable[[Rows], Rows]
    #: From the training rows, in place of `fitting.learn`.
    learn: Callable[[Rows], Preprocessor] | None = None


class Loader:
    """The data that `settings` name, which is decoded once however many of its folds are loaded.

    `given` and `given_test` (arrays, tables, Datasets) stand in for paths. `model` is the pretrained model, if any,
    whose tokenizer is used for texts.
    """

    def __init__(
        self,
        settings: DataSettings,
        given: object | None = None,
        given_test: object | None = None,
        model: str | None = None,
        steps: Steps | None = None,
    ) -> None:
        self._settings, self._model, self._steps = settings, model, steps
        self._sources = Sources.of(settings, given, given_test)
        self._datasets: dict[Fold, Dataset] = {}

    def dataset(self, fold: Fold = FIRST_FIFTH) -> Dataset:
        if fold.fold and not fold.folds and not self.dataset().rotates:
            fold = replace(fold, fold=0)
        if fold not in self._datasets:
            first, steps = None if fold == FIRST_FIFTH else self.dataset().digest, self._steps
            key = [steps and [steps.release, steps.learn is None], astuple(fold)]
            made = from_cache(self._sources, self._settings, self._model, key, partial(self._prepared, fold))
            self._datasets[fold] = replace(made, first_digest=first)
        return self._datasets[fold]

    def rows(self, fold: Fold = FIRST_FIFTH) -> Rows:
        """The fold's rows, split but not yet preprocessed."""
        settings = self._settings
        rows = self._first if (fold.folds, fold.fold) == (None, 0) else _held_out(self._read, fold)
        if fold.validation_fold is not None:
            training = replace(rows.only(np.flatnonzero(~rows.is_test)), shared_test=False, held_out=None)
            rows = _held_out(training, Fold(fold=fold.validation_fold))
            rows = replace(rows, held_out=f"for validation, {rows.held_out} of the training rows")
        check_split(rows)
        if settings.classes is not None:
            rows = with_fewer_classes(rows, settings.classes)
        if settings.rotations or settings.shift:
            if settings.data in NAMED_DATASETS:  # so that predicting on that name shifts the test rows alike
                rows = replace(rows, schema=rows.schema.but(split_by=settings.model_dump(include=_DECIDE_THE_SHIFT)))
            return with_shifts(rows, settings)
        if not rows.schema.backbone or (fold == FIRST_FIFTH and not rows.held_out):
            return rows
        # Features are cached in chunks of one class and side, so every fold asks for those of the first.
        whole = replace(self._read, is_test=np.isin(self._read.places, self._first.places[self._first.is_test]))
        if settings.classes is not None:
            whole = whole.only(np.flatnonzero(np.isin(whole.target.outputs, rows.target.outputs)[whole.labels]))
        return replace(rows, whole=whole)

    @cached_property
    def _read(self) -> Rows:
        # Only now, since a data set from the cache needs no reader and their libraries are slow to load.
        from fedley.data.reading import read_rows

        return read_rows(self._sources, self._settings, self._model)

    @cached_property
    def _first(self) -> Rows:
        return (self._steps.split if self._steps else hold_out)(self._read)

    def _prepared(self, fold: Fold) -> Dataset:
        rows, steps = self.rows(fold), self._steps
        statistics, schema = Statistics(rows), rows.schema

        def ask(query: Query) -> Sums:
            return sum_of([statistics.answer(query)])

        fitted = with_scaling(steps.learn(rows.training) if steps and steps.learn else learn(schema, ask), ask)
        if fold != FIRST_FIFTH and (data := self._settings.data) in NAMED_DATASETS:
            # So that predicting on that name finds the run's own test rows.
            fitted = fitted.but(data=schema.but(split_by=(schema.split_by or {"data": data}) | {"fold": asdict(fold)}))
        if (inputs := statistics.transformed) is None:
            inputs = transformed(rows, fitted, statistics.notes)
        dataset = assemble(rows.noting(*statistics.notes), inputs, fitted, fit_target(rows.target, ask))
        rotates = bool(rows.held_out) and rows.times is None and not (steps or fold.folds)
        return replace(dataset, release=steps.release if steps else None, rotates=rotates)


def load_dataset(
    settings: DataSettings, given: object | None = None, given_test: object | None = None, model: str | None = None
) -> Dataset:
    """The data with its own test split, or else its first fifth."""
    return Loader(settings, given, given_test, model).dataset()


def _held_out(rows: Rows, fold: Fold) -> Rows:
    """Very few rows or groups leave some folds empty. A seed then takes the first fifth."""
    if (split := hold_out(rows, fold)).is_test.any() or not fold.fold:
        return split
    if fold.folds:
        raise Refused(f"{rows.name} has too few samples or groups for {fold.folds} folds. Lower --folds.")
    return hold_out(rows)


def from_cache(
    sources: Sources, settings: DataSettings, model: str | None, key: object, make: Callable[[], Dataset]
) -> Dataset:
    """`key` is JSON for whatever else decides the result."""
    # The code of a user's target may change, and the cache would not notice.
    if (on_disk := sources.on_disk) is None or settings.target not in ("auto", *TARGETS):
        return make()
    # A subclass may carry settings, such as the seed, that have no bearing on the data.
    options = settings.model_dump(include=set(DataSettings.model_fields) - {"data", "test_data"})
    backbone = settings.backbone or ""
    place = [[each.name, str(each.root)] for each in on_disk]
    files = [file for each in on_disk for file in each.files] + local_files(backbone) + tokenizer_files(model or "")
    return cached([place, options, str(local_folder(backbone)), model, key], files, make)


def load_like(settings: DataSettings, fitted: Preprocessor) -> Dataset:
    """Other labelled data, preprocessed as a run's own was."""
    rows, notes = Loader(settings).rows(), list[str]()
    return assemble(rows, transformed(rows, fitted, notes), fitted, rows.target)
