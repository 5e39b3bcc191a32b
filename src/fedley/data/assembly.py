"""From rows that are split to a data set, with its digest and its summary for the user."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import Refused, some_of
from fedley.core.files import compact_json
from fedley.core.sums import FEWEST
from fedley.core.text import counted
from fedley.data import limits
from fedley.data.copies import count_leaked
from fedley.data.dataset import Dataset, Split
from fedley.data.inputs import describe_shape
from fedley.data.labels import Categorical, case_notes
from fedley.data.preprocessor import Preprocessor
from fedley.data.rows import Rows, taken
from fedley.streams.groups import parted_groups
from fedley.targets import Target


def check_split(rows: Rows) -> None:
    """Refuse rows that leave nothing to learn or to score."""
    target, is_test = rows.target, rows.is_test
    if is_test.all():
        raise Refused("No training sample has a label. Check the training data.")
    if target.has_classes and len(target.outputs) < 2:
        raise Refused(
            f"Every sample has the label {target.outputs[0]!r}, and two classes are the least. Check the data, and "
            "--label or --positive."
        )
    target.check(rows.labels)
    if not is_test.any():
        raise Refused(f"There are too few samples for a training and a test split ({len(rows):,}). Give more.")
    for kind, coded, most in (("sites", rows.sites, limits.MAX_SITES), ("domains", rows.domains, limits.MAX_DOMAINS)):
        if coded and len(coded.names) > most:
            raise Refused(f"There are {len(coded.names):,} {kind}; the limit is {most:,}. Check their column.")
    needed = {"domains": rows.domains}
    if target.has_classes:
        trained = np.bincount(rows.labels[~is_test], minlength=len(target.outputs)) > 0
        needed["classes"] = rows.classes if trained.sum() < 2 or not trained[rows.labels[is_test]].any() else None
    for kind, coded in needed.items():
        if coded and (untrained := _absent(coded, ~is_test)):
            raise Refused(
                f"The test split has {kind} that the training split lacks: {some_of(untrained)}. "
                "Spell them alike in both, or remove them from the test split."
            )


def split_of(rows: Rows, inputs: NDArray[Any], classes: NDArray[np.int64], tested: bool) -> Split:
    """The training or the test samples. `inputs` and `classes` are those of all rows."""
    own = np.flatnonzero(rows.is_test == tested)
    sites, domains, groups = (each.codes[own] if each else None for each in (rows.sites, rows.domains, rows.groups))
    return Split(
        np.ascontiguousarray(taken(inputs, own)),
        classes[own],
        None if tested and rows.shared_test else sites,
        domains,
        None if rows.target.has_classes else rows.labels[own],
        rows.graphs.take(own) if rows.graphs else None,
        None if rows.scaffolds is None else rows.scaffolds[own],
        groups,
    )


def assemble(rows: Rows, inputs: NDArray[Any], fitted: Preprocessor, target: Target) -> Dataset:
    """`inputs` are the rows' own, transformed."""
    classes, pretrained = rows.classes, None
    train, test = (split_of(rows, inputs, classes.codes, tested) for tested in (False, True))
    sites, domains = (each.names if each else None for each in (rows.sites, rows.domains))
    if fitted.data.backbone and not fitted.bank:
        from fedley.data.backbones.features import describe_backbone

        pretrained = describe_backbone(fitted.data.backbone, inputs.shape[1])
    return Dataset(
        name=rows.name,
        train=train,
        test=test,
        classes=classes.names,
        target=target,
        digest=content_digest(train, test, classes.names, sites, domains, target),
        preprocessor=fitted,
        sites=sites,
        domains=domains,
        notes=(*_summary(rows, fitted, target), *rows.notes, *filter(None, [pretrained]), *_split_notes(rows, target)),
        pretrained=pretrained,
        held_out=tuple(rows.places[rows.is_test].tolist()) if rows.held_out else (),
        scaffold_tree=rows.scaffold_tree,
        group_column=rows.group_column,
        warnings=tuple(_warnings(rows)),
    )


def content_digest(
    train: Split,
    test: Split,
    classes: Sequence[str],
    sites: Sequence[str] | None,
    domains: Sequence[str] | None,
    target: Target,
) -> str:
    outputs = None if target.has_classes else target.outputs
    digest = hashlib.sha256(compact_json([classes, sites, *filter(None, [domains, outputs])]).encode())
    for split in (train, test):
        for array in split.arrays().values():
            digest.update(compact_json([array.dtype.name, array.shape]).encode())
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _summary(rows: Rows, fitted: Preprocessor, target: Target) -> Iterator[str]:
    schema, tested = fitted.data, int(rows.is_test.sum())
    inputs = {"text": ", each a text", "molecules": ""}.get(schema.inputs)
    if schema.inputs == "tokens":
        inputs = f", sequences of {counted(schema.shape[0], 'token id')}"
    if schema.has_masks and not schema.resized:
        inputs = f", pictures that train in crops of {schema.shape[1]}×{schema.shape[2]}"
    inputs = f", {describe_shape(schema.shape or fitted.input_shape)}" if inputs is None else inputs
    noun, origin = "molecules" if rows.graphs else "samples", f" ({rows.held_out})" * bool(rows.held_out)
    yield f"{len(rows) - tested:,} training and {tested:,} test {noun}{origin}{inputs}."
    yield target.describe(rows.labels)
    for noun, coded in (("site", rows.sites), ("domain", rows.domains)):
        if coded:
            yield f"{counted(len(coded.names), noun)}: {some_of(coded.names, 10)}."
            yield from case_notes(coded.names, f"{noun.title()}s")
    named = [column.name for column in schema.features if column.kind == "category"]
    if idle := [name for name, kept in zip(named, fitted.categories, strict=True) if not kept]:
        yield f"Left out: {some_of(idle, 12)} (one value, or none in {FEWEST} training rows)."
    if fitted.length:
        source = f"a vocabulary of {len(fitted.words):,} {'characters' if schema.window else 'words'}"
        source = f"the tokenizer of {schema.tokenizer.model.rpartition('/')[2]}" if schema.tokenizer else source
        yield f"Texts become up to {fitted.length:,} token ids, by {source}."


def _split_notes(rows: Rows, target: Target) -> Iterator[str]:
    if rows.shared_test and rows.held_out:
        yield "The site that is left out is no client, and the global model is scored on it."
    elif rows.shared_test:
        yield "The sites share one test set, so none has a score of its own."
    elif rows.sites and (untested := _absent(rows.sites, rows.is_test)):
        yield f"Sites with no test sample, and so no score: {some_of(untested)}."
    yield from target.notes(rows.labels[rows.is_test])
    if not rows.held_out and (leaked := count_leaked(rows)):
        yield (
            f"Test samples that also occur in training, with the same inputs and label: {leaked:,} of "
            f"{rows.is_test.sum():,}. If they are copies, the scores are too high."
        )


def _warnings(rows: Rows) -> Iterator[str]:
    if rows.groups and (shared := parted_groups(rows.groups.codes, rows.is_test.astype(int))):
        yield (
            f"The {'' if rows.held_out else 'given '}test split shares {counted(shared, 'value')} of "
            f"{rows.group_column} with training, so the scores may be higher than on new ones."
        )
    if rows.target.has_classes and (new := _absent(rows.classes, ~rows.is_test)):
        count = np.isin(rows.target.outputs, new)[rows.labels].sum()
        yield (
            f"Classes that only the test split has: {some_of(new)}. They cannot be learnt, so their "
            f"{counted(int(count), 'sample')} will count as errors. If that is a slip, spell them as in training."
        )


def _absent(coded: Categorical, among: NDArray[np.bool_]) -> list[str]:
    return list(compress(coded.names, np.bincount(coded.codes[among], minlength=len(coded.names)) == 0))
