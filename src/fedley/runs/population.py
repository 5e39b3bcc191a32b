"""A request's data, and the stream that says which client holds what."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from fedley.core.data_settings import NONE
from fedley.core.errors import Refused, unknown_name
from fedley.core.stream_settings import STREAM_SHAPE, StreamSettings
from fedley.data import Dataset
from fedley.data.inputs import overruled_note
from fedley.data.load import Loader, Steps
from fedley.data.molecules.domains import describe_domains, scaffold_domains
from fedley.data.schema import Schema
from fedley.data.split import FIRST_FIFTH, Fold
from fedley.models import MODELS, SEQUENCE_MODELS, ModelFunction, find_model
from fedley.records import migrations
from fedley.runs.part_defaults import with_part_defaults
from fedley.runs.request import Request
from fedley.streams.build import build_stream
from fedley.streams.groups import parted_groups, renumbered
from fedley.streams.released import Released, find_released, released_name, released_streams
from fedley.streams.saved import SavedStream
from fedley.streams.strata import Domains
from fedley.streams.stream import Stream
from fedley.targets import Target


@dataclass(frozen=True)
class Population:
    dataset: Dataset
    stream: Stream
    warnings: tuple[str, ...]


#: Kept by a caller with many runs, so that each source is decoded once.
Loaders = dict[object, Loader]


def populate(request: Request, dataset: Dataset | None = None, loaders: Loaders | None = None) -> Population:
    """Read the data and build or load its stream. `dataset` is the request's data, if that has been read already."""
    request = with_part_defaults(request)
    settings, given, reading = request.settings, request.given, request.reading
    steps, fold = reading.steps if reading else None, Fold.of(settings)
    shape: StreamSettings = settings
    if halved := fold.validation_fold is not None and reading is not None and reading.halves_reserve:
        fold = replace(fold, validation_fold=None)
    # Before the data is read, which may mean a download.
    source = None if settings.stream is None else _find(settings.stream, given.get("stream_seed", settings.seed))
    if isinstance(source, SavedStream):
        # A stream was built on its own split and domains, with its own groups or with none.
        steps = steps or migrations.stream_steps(source.document)
        fold = replace(fold, folds=source.folds, fold=source.fold)
        group_column = settings.group_column or str(source.document.get("group_column") or NONE)
        request = request.with_values(group_column=group_column, skew=source.settings.skew)
    elif source:
        fold, request = replace(fold, fold=0), request.with_values(skew="label")
    dataset = dataset or read_data(request, fold, steps, loaders)
    if settings.proxy_data and not dataset.related:
        requests = [request]
        if dataset.domains and settings.domain_column is None:
            requests.append(request.with_values(skew="label", shift=None, rotations=None, rotation_step=None))
        _, *others = product(requests, dict.fromkeys([fold, replace(fold, validation_fold=None)]))
        dataset = replace(dataset, related=[read_data(own, part, steps, loaders) for own, part in others])
    if source and fold.validation_fold is not None:
        # The stream deals out the validation rows too, so the others are dealt by the settings that it was built from.
        shape, source = source.settings, None
    groups = None if dataset.train.groups is None else renumbered(dataset.train.groups)
    labels, target = dataset.train.labels, dataset.target
    domains = _domains_of(dataset, len(source.domains) if isinstance(source, SavedStream) else shape.tasks)
    if source is None:
        # Other targets' classes only sort the samples, and a reserve equal by class could be nearly all positives.
        stream = build_stream(
            shape,
            labels,
            dataset.classes,
            dataset.sites,
            dataset.train.sites,
            domains,
            target.has_classes,
            groups,
            bool(dataset.release),
        )
    elif isinstance(source, Released):
        stream = _build_released(source, dataset)
        _check_agreement(stream, dataset, given, source.name)
    else:
        stream = source.bind(labels, dataset.classes, domains)
        _check_agreement(stream, dataset, given, str(source.path))
        if groups is not None and parted_groups(groups, stream.owners) and not stream.sites:
            raise Refused(
                f"The stream {source.path} parts rows that share a {dataset.group_column}. Leave --group-column out, "
                "or build a new stream."
            )

    stream = replace(stream, target=target.name, assays=target.assays, own_scores=target.own_scores())
    stream = replace(stream, name=released_name(stream.digest, dataset.name))
    stream = replace(stream, molecules=dataset.train.graphs is not None)
    stream = replace(stream, groups=groups, group_column=dataset.group_column, split=dataset.release)
    stream = replace(stream, fold=(fold.folds, fold.fold if fold.folds or dataset.rotates else 0))
    if halved:
        dataset, stream = migrations.scored_on_reserve(dataset, stream)
    kept = [migrations.KEPT_SPLIT] if reading else []
    return Population(dataset, stream, (*dataset.warnings, *_warnings(stream, given), *kept))


def as_stored(
    request: Request, earlier: migrations.Earlier, loaders: Loaders, folder_of: Callable[[Request], Path] | None = None
) -> Request:
    """The request, with an earlier release's reading of the data if it goes on with one of the `earlier` runs."""

    def adjusted(reading: migrations.Reading | None) -> Request:
        return replace(request.with_values(**reading.assumed | request.given), reading=reading) if reading else request

    def read(reading: migrations.Reading | None) -> Dataset:
        return populate(adjusted(reading).with_values(score_on="test"), None, loaders).dataset

    if request.settings.folds or not earlier:
        return request
    return adjusted(migrations.stored_reading(earlier, read, folder_of and (lambda each: folder_of(adjusted(each)))))


def read_data(
    request: Request, fold: Fold = FIRST_FIFTH, steps: Steps | None = None, loaders: Loaders | None = None
) -> Dataset:
    """Where the arrays could be read in two ways, a model that takes only one of them settles it."""
    known = {} if loaders is None else loaders

    def load(request: Request) -> Dataset:
        settings, given = request.data_settings, (request.data, request.test_data)
        if request.settings.skew == "domain" and settings.domain_column is None:
            settings = settings.model_copy(update={"shift": settings.shift or "auto"})
        if (key := (settings.model_dump_json(), *map(id, given), request.pretrained, steps)) not in known:
            known[key] = Loader(settings, *given, request.pretrained, steps)
        return known[key].dataset(fold)

    schema = (dataset := load(request)).preprocessor.data
    if not (schema.could_be and model_needs_other_reading(request, schema, dataset.target)):
        return dataset
    other = load(request.with_values(inputs=schema.could_be))
    return replace(other, notes=(*other.notes, overruled_note(schema.could_be)))


def model_needs_other_reading(request: Request, schema: Schema, target: Target) -> bool:
    """Whether the model takes what the arrays `could_be`, and not what they were taken for."""
    name, kind = request.settings.model, schema.could_be
    if request.pretrained:
        return kind == "image"
    if name in MODELS:
        return (name == "cnn" or name.startswith("resnet")) if kind == "image" else name in SEQUENCE_MODELS
    model = find_model(request.model) if isinstance(request.model, str) else request.model
    if kind == "tokens" and _has_embedding(model, schema.shape, target):
        return True
    shape = (1, *schema.shape) if kind == "image" else schema.shape[-2:]
    return not _fits(model, schema.shape, target, None) and _fits(model, shape, target, 2 if kind == "tokens" else None)


def _has_embedding(model: ModelFunction, shape: tuple[int, ...], target: Target) -> bool:
    from torch import nn

    from fedley.training.hardware import own_randomness

    try:
        with own_randomness():
            layers = list(model(shape, len(target.outputs)).modules())
    except Exception:  # planning builds it again, and words the refusal
        return False
    return any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers)


def _fits(model: ModelFunction, shape: tuple[int, ...], target: Target, vocabulary: int | None) -> bool:
    from fedley.training.model_spec import build_model

    try:
        build_model(model, shape, len(target.outputs), 0, target.has_classes, vocabulary)
    except Refused:
        return False
    return True


def _find(name: str, seed: int) -> Released | SavedStream:
    path = Path(name).expanduser()
    if released := find_released(name, seed):
        return released
    if not path.exists() and path.name == name and path.suffix != ".json":
        families = {each.family for each in released_streams()}
        raise unknown_name("stream", name, families, ", which is neither a file nor in `fedley list streams`")
    return SavedStream(path)


def _domains_of(dataset: Dataset, tasks: int) -> Domains | None:
    """The data's own, or else one of its scaffolds for each task."""
    if dataset.domains and dataset.train.domains is not None:
        return Domains(dataset.domains, dataset.train.domains, dataset.test.domains)
    if dataset.scaffold_tree is None or tasks < 2:
        return None
    of_train, of_test = scaffold_domains(dataset, tasks)
    names = tuple(f"D{number}" for number in range(tasks))
    return Domains(names, of_train, of_test, ordered=False, facts=describe_domains(dataset, of_train, of_test))


def _build_released(released: Released, dataset: Dataset) -> Stream:
    sizes, data = np.bincount(dataset.train.labels), released.data["data"]
    if dataset.name != data or tuple(sizes) != released.class_sizes or dataset.sites or dataset.domains:
        flags = " ".join(f"--{key} {released.shape[key]:g}" for key in ("clients", "tasks", "alpha", "rho"))
        extent = " to ".join(f"{size:,}" for size in sorted({sizes.min(), sizes.max()}))
        besides = ", with sites" if dataset.sites else ", with domains" if dataset.domains else ""
        raise Refused(
            f"{released.name} is for the published {data}: {len(released.class_sizes)} classes of "
            f"{released.class_sizes[0]:,} training samples. This data is {dataset.name}: {len(sizes):,} classes of "
            f"{extent}{besides}. Give the full {data}, or for a stream of that shape on this data, {flags}."
        )
    stream = build_stream(released.settings, dataset.train.labels, dataset.classes)
    if stream.digest != released.digest:
        raise Refused(
            f"This machine does not draw {released.name} as it was released. Save it on another with `fedley "
            "stream`, and give that file."
        )
    return stream


def _contradicted(stream: Stream, given: dict[str, Any]) -> dict[str, Any]:
    """The stream's own value of each setting that was given otherwise."""
    own = {key: stream.settings[key] for key in STREAM_SHAPE}
    own |= {"stages": stream.stages, "stream_seed": stream.settings["seed"]}
    return {key: value for key, value in own.items() if given.get(key, value) != value}


def _check_agreement(stream: Stream, dataset: Dataset, given: dict[str, Any], name: str) -> None:
    for key, own in _contradicted(stream, given).items():
        raise Refused(
            f"{key} = {given[key]} is given, but the stream {name} was built "
            f"{'without it' if own is None else f'with {own}'}. Leave {key} out, or use another stream."
        )
    if stream.sites != dataset.sites:
        raise Refused(
            f"The stream {name} and the data do not have the same sites. Give the --client-column or --sites that it "
            "was built with, if any."
        )


def _warnings(stream: Stream, given: dict[str, Any]) -> Iterator[str]:
    if replaced := _contradicted(stream, given):
        decider = "the client column" if "client_column" in given else "each sample's site"
        decider = decider if stream.sites else "classes_per_client"
        yield f"Ignoring {' and '.join(replaced)}: {decider} decides who holds what."
    if stream.groups is not None and not stream.sites:
        if empty := np.count_nonzero(~stream.counts.any(axis=1)) if stream.groups.max() < stream.clients else 0:
            yield f"There are too few values of {stream.group_column} for every client to get one: {empty:,} get none."
        if stream.settings["classes_per_client"] and parted_groups(stream.groups, stream.labels):
            yield f"Some values of {stream.group_column} have several classes, so clients exceed classes_per_client."
    if (asked := given.get("reserve", 0)) > 0.1:
        held = len(stream.reserve_indices()) / len(stream.labels)
        if asked > 1.05 * held:
            yield f"reserve = {asked:g} is cut to {held:.2g}, since no class gives more than a tenth."
    tasks, rho = len(stream.tasks), stream.settings["rho"]
    if rho and tasks == 1:
        yield "rho has no effect with one task."
    elif 0 < rho <= 1 / (tasks + 1):
        yield f"With {tasks} tasks, a rho of 1/{tasks + 1} or less changes no client's order."
