"""Domains made by turning, tinting or blurring pictures, or by adding noise. The first domain is the data as it was."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.core.data_settings import DataSettings
from fedley.core.errors import Refused
from fedley.core.randomness import frozen_rng
from fedley.data.histograms import blocks_of
from fedley.data.inputs import describe_shape, with_array
from fedley.data.labels import Categorical
from fedley.data.rows import Features, Rows

_STRENGTHS = ("no", "light", "medium", "strong")
#: The red, green and blue that black and white become. Grey pictures take the red.
_TINTS = {
    "plain": [(0.0, 0.0, 0.0), (1.0, 1.0, 1.0)],
    "warm": [(0.5, 0.1, 0.0), (1.0, 0.8, 0.5)],
    "cold": [(0.0, 0.1, 0.5), (0.5, 0.8, 1.0)],
    "faded": [(0.3, 0.3, 0.3), (0.7, 0.7, 0.7)],
}

#: Gives some samples as they are in the domain with this number.
Shift = Callable[[NDArray[Any], int], NDArray[Any]]


def with_shifts(rows: Rows, settings: DataSettings) -> Rows:
    """Each sample goes to one domain and keeps its row, so none is met in two forms."""
    kind, count = _kind(rows, settings), settings.rotations or len(_STRENGTHS)
    step = settings.rotation_step or 180 / count
    # Alone, `rotations` makes tasks, and a person may be in several. Clients get whole groups, so those need a domain.
    domains = _deal(rows, count, rows.persons if settings.shift else None)
    given = rows.inputs.numbers if isinstance(rows.inputs, Features) else rows.inputs
    if rows.schema.inputs == "image":
        inputs, shift = np.array(given), _of_pictures(rows, given[~rows.is_test], kind, step)
    else:
        inputs, shift = given.astype(np.result_type(given, np.float32)), _of_numbers(given[~rows.is_test])
    for domain in range(1, count):
        own = np.flatnonzero(domains == domain)
        inputs[own] = np.concatenate([shift(block, domain) for block in blocks_of(inputs[own])])

    names = {"rotation": [f"{round(step * turn, 2):g}°" for turn in range(count)], "colour": list(_TINTS)}
    rows = replace(rows, domains=Categorical(domains, tuple(names.get(kind) or (f"{x} {kind}" for x in _STRENGTHS))))
    if isinstance(rows.inputs, Features):
        return replace(rows, inputs=replace(rows.inputs, numbers=inputs))
    return (
        replace(rows, inputs=inputs) if rows.schema.inputs == "image" else with_array(rows, inputs, rows.schema.inputs)
    )


def _kind(rows: Rows, settings: DataSettings) -> str:
    """The shift that the settings ask for, if these rows can take it."""
    schema, has_masks = rows.schema, rows.schema.has_masks
    usual = "noise" if schema.inputs != "image" else "colour" if has_masks else "rotation"
    kind = "rotation" if settings.rotations else usual if settings.shift in (None, "auto") else str(settings.shift)
    flag = "--rotations" if settings.rotations else f"--shift {kind}"
    if kind == "rotation" and has_masks:
        raise Refused(f"{flag} would turn the pictures and not their masks. Use --shift colour, blur or noise.")
    if kind != "noise" and schema.inputs != "image":
        holds = describe_shape(schema.shape) if schema.shape else "a table's columns or texts"
        raise Refused(
            f"{flag} is for pictures, and {rows.name} has {holds}. For numbers, use --shift noise. For a table, name "
            "a column with --domain-column."
        )
    if schema.inputs not in ("image", "features", "sequence") and all(x.kind != "number" for x in schema.features):
        raise Refused(
            f"{rows.name} has no pictures or numbers to shift, so no domains can be made up. Name a column of real "
            "ones with --domain-column, or leave out --shift and --skew domain."
        )
    return kind


def _deal(rows: Rows, count: int, groups: NDArray[np.int64] | None) -> NDArray[np.int64]:
    """Deal rows or groups like cards, so that domains differ by one at most, in each class and in all."""
    units, classes = np.arange(len(rows)) if groups is None else groups, rows.classes.codes
    domains = np.empty(len(rows), np.int64)
    for split in (np.flatnonzero(~rows.is_test), np.flatnonzero(rows.is_test)):
        _, first, of_row = np.unique(units[split], return_index=True, return_inverse=True)
        if len(first) < count:
            raise Refused(
                f"A split of {rows.name} has only {len(first)} {'samples' if groups is None else 'groups'}, too few "
                f"for {count} domains. Give more data, or fewer --rotations."
            )
        order = np.lexsort((frozen_rng("rotations").permutation(len(first)), classes[split[first]]))
        domains[split] = np.argsort(order)[of_row] % count
    return domains


def _of_pictures(rows: Rows, training: NDArray[Any], kind: str, step: float) -> Shift:
    from scipy.ndimage import gaussian_filter, rotate

    black, white = 0.0 if rows.schema.pictures else float(training.min()), float(training.max())
    channels, side, rng = training.shape[1], min(training.shape[2:]), frozen_rng("noise")

    def shift(pictures: NDArray[Any], domain: int) -> NDArray[Any]:
        if kind == "rotation":
            turned = rotate(pictures, step * domain, (2, 3), reshape=False, order=1, mode="grid-constant", cval=black)
            return np.asarray(turned)
        values = (pictures - np.float32(black)) / (white - black or 1)
        if kind == "colour":
            low, high = (np.resize(end, (channels, 1, 1)) for end in [*_TINTS.values()][domain])
            values = low + (high - low) * values
        elif kind == "blur":
            values = gaussian_filter(values, domain * side**0.5 / 8, axes=(2, 3))
        else:
            values = np.clip(values + rng.normal(0, 0.1 * domain, values.shape), 0, 1)
        values = black + (white - black) * values
        return np.asarray(values if pictures.dtype.kind == "f" else values.round(), pictures.dtype)

    return shift


def _of_numbers(training: NDArray[Any]) -> Shift:
    """Noise of up to each input's own standard deviation. Gaps stay gaps."""
    spread = np.ma.masked_invalid(training.reshape(-1, training.shape[-1])).std(axis=0, dtype=float).filled(0)
    rng = frozen_rng("noise")
    return lambda numbers, domain: numbers + rng.normal(0, spread * domain / 3, numbers.shape)
