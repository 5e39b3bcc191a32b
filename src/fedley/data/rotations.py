"""Domains made by turning pictures."""

from dataclasses import replace

import numpy as np

from fedley.core.errors import Refused
from fedley.core.randomness import frozen_rng
from fedley.data.assembly import describe_domains, describe_shape, reassemble
from fedley.data.dataset import Dataset, Split


def with_rotations(dataset: Dataset, count: int, step: float) -> Dataset:
    """Each sample goes to one domain and keeps its row, so no picture is met at two angles."""
    if len(dataset.input_shape) != 3:
        raise Refused(
            f"--rotations is for pictures, and {dataset.name} has {describe_shape(dataset.input_shape)}. "
            "For a table, name a column with --domain-column."
        )
    if count > (fewest := min(len(dataset.train), len(dataset.test))):
        raise Refused(f"rotations = {count}, but a split of {dataset.name} has only {fewest} samples. Lower it.")
    angles = [step * turn for turn in range(count)]
    names = tuple(f"{round(angle, 2):g}°" for angle in angles)
    black = 0 if dataset.encoding.get("pictures") else dataset.encoding["range"][0]
    train, test = (_turned(split, angles, black) for split in (dataset.train, dataset.test))
    notes = (*dataset.notes, describe_domains(names))
    return reassemble(replace(dataset, domains=names), train, test, notes=notes)


def _turned(split: Split, angles: list[float], black: float) -> Split:
    from scipy.ndimage import rotate

    # Dealt like cards, so that domains differ by one sample at most, in each class and in all.
    order = np.lexsort((frozen_rng("rotations").permutation(len(split)), split.labels))
    domains = np.empty(len(split), np.int64)
    domains[order] = np.arange(len(split)) % len(angles)
    inputs = np.array(split.inputs)
    for domain, angle in enumerate(angles[1:], 1):
        rows = domains == domain
        inputs[rows] = rotate(inputs[rows], angle, (2, 3), reshape=False, order=1, mode="grid-constant", cval=black)
    return replace(split, inputs=inputs, domains=domains)
