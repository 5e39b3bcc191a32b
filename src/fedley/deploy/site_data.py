"""One party's own data, taken through the same steps as in a simulation. No PyTorch is needed."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from functools import cached_property
from itertools import compress

import numpy as np

from fedley.core.errors import Refused, some_of
from fedley.core.hub_models import files_digest
from fedley.core.sums import FEWEST, Sums
from fedley.core.version import VERSION
from fedley.data.assembly import content_digest, split_of
from fedley.data.dataset import Dataset, Split
from fedley.data.fitting import Query, Statistics, transformed
from fedley.data.inputs import describe_shape
from fedley.data.labels import Categorical
from fedley.data.load import from_cache
from fedley.data.questions import Unanswered
from fedley.data.reading import read_rows
from fedley.data.rows import Rows
from fedley.data.schema import Schema
from fedley.data.sources import Sources
from fedley.data.spellings import matching, name_key
from fedley.data.split import Fold, hold_out
from fedley.deploy.messages import CHANGED, Counts, Description, Format, Member
from fedley.deploy.wire import SafeRefusal
from fedley.records import migrations
from fedley.runs.population import model_needs_other_reading
from fedley.runs.request import Request
from fedley.streams.strata import Indices
from fedley.targets import find_target, read_target
from fedley.targets.segmentation import OUTSIDE, UNLABELLED, pixel_counts

#: In a site's `consent`, it lets the site name a class that few of its persons have.
RARE_CLASSES = "rare-classes"


class SiteData:
    """The request's `data` and `test_data`."""

    def __init__(self, request: Request, name: str) -> None:
        self._request, self._name = request, name
        self._settings, self._model = request.data_settings, request.pretrained
        self._sources, self._fold = Sources.of(self._settings), Fold.of(request.settings)

    @cached_property
    def digest(self) -> str:
        return files_digest(file for source in self._sources.on_disk or () for file in source.files)

    def describe(self, log: Callable[[Refused], None]) -> Description:
        """The questions go to the site's own `log` too, since only there may they quote its cells."""
        known = Description.model_construct(name=self._name, version=VERSION, digest=self.digest)
        try:
            rows = read_rows(self._sources, self._settings, self._model)
        except Unanswered as open_:
            log(open_)
            return known.model_copy(update={"questions": [(x.finding, x.remedy) for x in open_.questions]})
        if rows.schema.could_be and model_needs_other_reading(self._request, rows.schema, rows.target):
            rows = self._read(rows.schema.but(inputs=rows.schema.could_be))
        return known.model_copy(update={"data": rows.schema, "contents": rows.contents})

    def count(self, schema: Schema, known: Sequence[str], names_rare: bool) -> Counts:
        """Count the samples. A rare class is named only if it is `known` already, and then in that spelling."""
        rows = self._split(schema, known)
        own, has_classes = rows.target.outputs, rows.target.has_classes
        names, sent, withheld = list(own), np.ones(len(own), bool), 0
        # The classes of the setting positive are no cell's.
        if outputs_are_values(schema, own) and not (names_rare or self._settings.positive):
            places = places_among(schema, own, known)
            holds = pixel_counts(rows.labels) if schema.has_masks else rows.labels == 1
            having, codes = (np.arange(len(rows)), rows.labels) if has_classes else np.nonzero(holds)
            names = [name if place < 0 else known[place] for name, place in zip(own, places, strict=True)]
            sent = (rows.holders(having, codes, len(own)) >= FEWEST) | (places >= 0)
            sent[0] |= schema.has_masks and own[0] == "0"  # the background, which --missing 0 leaves empty
            withheld = int((~sent[codes]).sum())
        train, test = (
            np.bincount(rows.labels[side], minlength=len(own))[sent].tolist() if has_classes else [int(side.sum())]
            for side in (~rows.is_test, rows.is_test)
        )
        return Counts(outputs=[*compress(names, sent)], train=train, test=test, withheld=withheld)

    def sums(self, schema: Schema, query: Query, member: Member, outputs: Sequence[str]) -> Sums:
        return Statistics(_aligned(self._split(schema, outputs, member), outputs), real=True).answer(query)

    def dataset(self, form: Format, member: Member) -> Dataset:
        """The site's samples as the run has them. It is cached, since every message starts a new process."""

        def make() -> Dataset:
            dataset = _transformed(self._split(form.preprocessor.data, form.target["outputs"], member), form)
            counts = [
                np.bincount(x.labels, minlength=len(form.classes)).tolist() for x in (dataset.train, dataset.test)
            ]
            if counts != [member.train, member.test]:
                raise SafeRefusal(CHANGED)
            return dataset

        key = [form.model_dump(mode="json"), member.model_dump(mode="json"), astuple(self._fold)]
        return from_cache(self._sources, self._settings, self._model, key, make)

    def whole(self, form: Format) -> Split:
        """All its samples, for the server's own proxy or test set."""
        rows = self._read(form.preprocessor.data)
        check_form(rows.schema, form_of(form.preprocessor.data))
        check_outputs(rows.schema, rows.target.outputs, form.target["outputs"])
        return _transformed(replace(rows, is_test=np.zeros(len(rows), bool), sites=None), form).train

    def _read(self, schema: Schema) -> Rows:
        inputs = (
            schema.inputs if schema.inputs in ("features", "image", "sequence", "tokens") else self._settings.inputs
        )
        settings = self._request.with_values(target=schema.target, inputs=inputs).data_settings
        return read_rows(self._sources, settings, self._model, schema)

    def _split(self, schema: Schema, outputs: Sequence[str], member: Member | None = None) -> Rows:
        if member and member.digest not in ("", self.digest):
            raise SafeRefusal(CHANGED)
        if member and member.split is not None:
            with suppress(Refused):  # each site found its own groups
                own = read_rows(self._sources, self._settings, self._model).schema.columns
                schema = schema.but(columns=(*schema.columns, *(x for x in own if x.role == "group")))
            rows = replace(self._read(schema), sites=None)
            return migrations.site_split(
                rows, member.split, places_among(schema, rows.target.outputs, outputs).tolist()
            )
        rows = self._read(schema)
        sites = Categorical(np.zeros(len(rows), np.int64), (self._name,))
        rows = hold_out(replace(rows, sites=sites, shared_test=False), self._fold)
        # The sums behind the scores of so few samples would show their labels. Classes are counted in any case.
        return rows.training if not rows.target.has_classes and rows.is_test.sum() < FEWEST else rows


def form_of(schema: Schema) -> str:
    """What must be alike at all sites, in words."""
    if model := (None if schema.backbone and schema.backbone.is_learnt else schema.backbone) or schema.tokenizer:
        return f"{schema.inputs} for a pretrained model ({model.revision})"
    if schema.inputs in ("text", "molecules", "table"):
        return schema.inputs if schema.has_header else f"a table of {len(schema.columns):,} columns with no header"
    return f"{describe_shape(schema.shape)} of {schema.dtype}" + f", divided by {schema.divisor}" * bool(schema.divisor)


def check_form(schema: Schema, usual: str) -> Schema:
    if (own := form_of(schema)) != usual:
        raise Refused(
            f"It has {own}, and the run has {usual}. Save its data in the others' form. For pictures, set image_size."
        )
    return schema


def outputs_are_values(schema: Schema, outputs: Sequence[str]) -> bool:
    """Whether the outputs are classes, or labels that one column's cells list. Others are named after columns."""
    columns = [*map(name_key, schema.named("label"))]
    listed = schema.target == "multilabel" and len(columns) == 1 and [*map(name_key, outputs)] != columns
    return listed or schema.has_masks or find_target(schema.target).has_classes


def places_among(schema: Schema, own: Sequence[str], known: Sequence[str]) -> Indices:
    """The place of each of a party's own classes or outputs among the run's, however it spells them, or -1."""
    if not outputs_are_values(schema, own):
        own, known = ([""], [""]) if len(own) == len(known) == 1 else ([*map(name_key, own)], [*map(name_key, known)])
    return np.array(matching(own, known), np.int64)


def check_outputs(schema: Schema, own: Sequence[str], known: Sequence[str]) -> None:
    if new := [*compress(own, places_among(schema, own, known) < 0)]:
        raise Refused(
            f"It has labels that the run has not: {some_of(new)}. Spell them as the run does ({some_of(known, 10)}), "
            "leave their samples out, or start a new run."
        )
    if len(own) < len(known) and not outputs_are_values(schema, own):
        raise Refused(f"It has {len(own):,} of the run's {len(known):,} labels. Add the others.")


def _aligned(rows: Rows, outputs: Sequence[str]) -> Rows:
    """The rows with the run's classes or outputs. Rows or pixels of any other class are left out."""
    places = places_among(rows.schema, rows.target.outputs, outputs)
    if rows.target.has_classes:
        rows = replace(rows, labels=places[rows.labels]).take(np.flatnonzero(places[rows.labels] >= 0))
    elif rows.schema.has_masks:
        known = np.arange(OUTSIDE + 1, dtype=np.uint8)
        known[: len(places)] = np.where(places < 0, UNLABELLED, places)
        rows = replace(rows, labels=known[rows.labels])
    elif len(places) == rows.labels.shape[1]:
        labels = np.zeros((len(rows), len(outputs)), rows.labels.dtype)
        labels[:, places[places >= 0]] = rows.labels[:, places >= 0]
        rows = replace(rows, labels=labels)
    return replace(rows, target=replace(rows.target, outputs=tuple(outputs)))


def _transformed(rows: Rows, form: Format) -> Dataset:
    target = read_target(form.target)
    rows = _aligned(rows, target.outputs)
    inputs = transformed(rows, form.preprocessor, [])
    classes = rows.labels if target.has_classes else np.zeros(len(rows), np.int64)
    train, test = (split_of(rows, inputs, classes, tested) for tested in (False, True))
    digest = content_digest(train, test, form.classes, None, None, target)
    return Dataset(rows.name, train, test, tuple(form.classes), target, digest, form.preprocessor)
