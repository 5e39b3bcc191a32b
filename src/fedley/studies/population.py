"""The data and its stream, with the settings that turn out to describe them. None of it needs PyTorch."""

from dataclasses import dataclass
from pathlib import Path

from fedley.core.errors import Refused
from fedley.core.settings import STREAM_SHAPE, Settings
from fedley.data import Dataset, load_dataset
from fedley.streams.build import build_stream, load_stream
from fedley.streams.stream import Stream
from fedley.studies.request import Request, absolute


@dataclass(frozen=True)
class Population:
    settings: Settings
    dataset: Dataset
    stream: Stream
    warnings: tuple[str, ...]


def populate(request: Request, dataset: Dataset | None = None) -> Population:
    """`dataset` spares reading the request's data again."""
    settings = request.settings
    dataset = dataset or load_dataset(settings, request.data)
    given = settings.model_dump(include=settings.model_fields_set)
    labels, warnings = dataset.train.labels, []
    paths = {"data": absolute(settings.data) if request.data is None else settings.data}
    if settings.stream is None:
        stream = build_stream(settings, labels, dataset.classes, dataset.sites, dataset.train.sites)
        replaced = [key for key in STREAM_SHAPE if key in given and given[key] != stream.settings[key]]
        if replaced:
            warnings.append(f"Ignoring {' and '.join(replaced)}: the client column decides who holds what.")
    else:
        path = Path(settings.stream).expanduser()
        stream = load_stream(path, labels, dataset.classes)
        paths["stream"] = str(path.absolute())
        _check_saved(stream, dataset, given, path)

    shape = {key: stream.settings[key] for key in STREAM_SHAPE if stream.settings[key] is not None}
    settings = settings.model_copy(update=shape | paths)
    if settings.rho and settings.tasks == 1:
        warnings.append("rho has no effect with one task.")
    elif 0 < settings.rho <= 1 / (settings.tasks + 1):
        warnings.append(
            f"With {settings.tasks} tasks, a rho of 1/{settings.tasks + 1} or less changes no client's order."
        )
    return Population(settings, dataset, stream, tuple(warnings))


def _check_saved(stream: Stream, dataset: Dataset, given: dict[str, object], path: Path) -> None:
    for key, saved in {**stream.settings, "stream_seed": stream.settings["seed"]}.items():
        if key != "seed" and given.get(key, saved) != saved:
            raise Refused(
                f"{key} = {given[key]} is given, but the stream {path} was built with {saved}. Leave {key} "
                "out, or build another stream."
            )
    if stream.sites != dataset.sites:
        raise Refused(
            f"The stream {path} and the data do not have the same sites. Give the --client-column that it was "
            "built with, if any."
        )
