"""The forms in which Python callers hand over data, told apart without importing torch or pandas."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from fedley.core.errors import Refused
from fedley.core.randomness import keyed_rng
from fedley.data.array_keys import SampleArrays, array_partitions, key_meaning
from fedley.data.arrays import as_array, label_names
from fedley.data.partitions import Partition
from fedley.data.split_names import SplitName, site_of, split_named
from fedley.data.tables.json_records import table_of

_SPLIT_KEYS = ("x_train", "y_train", "x_test", "y_test")
_READ_AGAIN = 200


def is_table(value: object) -> bool:
    """Whether it is a data frame or an Arrow table."""
    return hasattr(type(value), "columns") and hasattr(value, "shape")


def are_records(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(row, Mapping) for row in value)


def as_table(value: Any) -> Any:
    """A list with a dict for each row becomes a table, and anything else stays as it is."""
    return table_of(value) if are_records(value) else value


def is_torch_dataset(value: object) -> bool:
    return any(
        kind.__module__ == "torch.utils.data.dataset" and kind.__name__ == "Dataset" for kind in type(value).__mro__
    )


def memory_partitions(given: object, sites: bool | None) -> list[Partition[SampleArrays]]:
    """A mapping whose keys name neither arrays nor splits holds sites, unless `sites` is false."""
    if isinstance(given, Mapping) and given:
        entries = {str(key): value for key, value in given.items()}
        if len(entries) < len(given):
            raise Refused("Two keys of data are the same as text, such as 1 and '1'. Give each site its own name.")
        if sites or (sites is None and all(map(_is_site, entries, entries.values()))):
            return [partition for site, value in entries.items() for partition in _of_site(site, value)]
    elif sites:
        raise Refused(
            'With sites, data is a mapping from names to each site\'s data, as in {"north": (x, y), "south": (x, y)}. '
            "For a table with a column of sites, give client_column."
        )
    return _partitions(given)


def _is_site(key: str, value: object) -> bool:
    is_data = isinstance(value, tuple | list | Mapping) or is_table(value) or is_torch_dataset(value)
    return is_data and not key_meaning(key) and not _split_alone(key)


def _split_alone(key: str) -> SplitName | None:
    split = split_named(key)
    return None if site_of([key], split) else split


def _of_site(site: str, given: object) -> list[Partition[SampleArrays]]:
    if not site.strip():
        raise Refused("A site's name is empty. Give each site a name.")
    try:
        partitions = _partitions(given)
    except Refused as refusal:
        raise Refused(f"Site {site}: {refusal}") from None
    return [_within(site, replace(partition, site=site)) for partition in partitions]


def _within(place: str, partition: Partition[SampleArrays]) -> Partition[SampleArrays]:
    return replace(partition, name=f"{partition.name} of {place}", content=partition.content.within(place))


def _partitions(given: object) -> list[Partition[SampleArrays]]:
    if isinstance(given, Mapping) and given and all(_split_alone(str(key)) for key in given):
        return [
            _within(key, replace(partition, split=_split_alone(key)))
            for key in given
            for partition in _partitions(given[key])
        ]
    given = as_table(given)
    parts = [*map(as_table, given)] if isinstance(given, tuple | list) and len(given) in (1, 2) else [given]
    if all(map(is_table, parts)) and (len(parts) == 1 or not _is_label_of(*parts)):
        splits: dict[str, SplitName | None] = {"the training table": "train", "the test table": "test"}
        splits = splits if len(parts) == 2 else {"the table": None}
        return [
            Partition(name, SampleArrays(frame, None, name, name), split)
            for frame, (name, split) in zip(parts, splits.items(), strict=True)
        ]
    return array_partitions("The data", _named_arrays(given))


def _is_label_of(inputs: Any, other: Any) -> bool:
    """A second table is the labels, not the test split, if it has one column, or the same rows under other names."""
    first, second = ({name.casefold() for name in label_names(table) or ()} for table in (inputs, other))
    return bool(other.shape[1] == 1 or (other.shape[0] == inputs.shape[0] and first.isdisjoint(second)))


def _named_arrays(given: object) -> Mapping[str, Any]:
    """Inputs and labels under the keys of an .npz file."""
    if isinstance(given, Mapping):
        return {str(key): given[key] for key in given}
    if is_torch_dataset(given):
        return dict(zip("xy", _inputs_and_labels(given), strict=True))
    if isinstance(given, tuple | list) and len(given) == 4:
        return dict(zip(_SPLIT_KEYS, given, strict=True))
    if isinstance(given, tuple | list) and len(given) == 2:
        if all(map(is_torch_dataset, given)):
            given = [_inputs_and_labels(part) for part in given]
        if all(map(_is_inputs_and_labels, given)):
            return dict(zip(_SPLIT_KEYS, (*given[0], *given[1]), strict=True))
        return dict(zip("xy", given, strict=True))
    raise Refused(
        f"Cannot read data from this {type(given).__name__}. Give (x, y), "
        "(x_train, y_train, x_test, y_test), a DataFrame, or a torch Dataset of (input, label) pairs."
    )


def samples_of(dataset: Any) -> Iterable[Any]:
    # Plain iteration would never end on a Dataset whose __getitem__ raises no IndexError.
    if hasattr(dataset, "__iter__"):
        return (sample for sample in dataset)
    if not hasattr(dataset, "__len__"):
        raise Refused(f"{type(dataset).__name__} has no length. Give it a __len__ method.")
    return (dataset[index] for index in range(len(dataset)))


def _is_inputs_and_labels(part: object) -> bool:
    return (
        isinstance(part, tuple | list)
        and len(part) == 2
        and all(isinstance(half, tuple | list) or len(getattr(half, "shape", ())) for half in part)
    )


def _inputs_and_labels(dataset: Any) -> tuple[list[Any], list[Any]]:
    inputs, labels = [], []
    for index, sample in enumerate(samples_of(dataset)):
        if not isinstance(sample, tuple | list) or len(sample) != 2:
            raise Refused(f"Sample {index} of the Dataset is not a pair. Make it return (input, label).")
        inputs.append(sample[0])
        labels.append(sample[1])
    _refuse_augmenting(dataset, list(zip(inputs, labels, strict=True)))
    return inputs, labels


def _refuse_augmenting(dataset: Any, samples: list[tuple[Any, Any]]) -> None:
    """A Dataset is read once, so what it draws at random would stay the same in every epoch."""

    def content(sample: Any) -> tuple[object, ...]:
        arrays = (as_array(half, "the Dataset") for half in sample)
        # The bytes of an array of objects are their addresses.
        return tuple(repr(each.tolist()) if each.dtype.kind == "O" else each.tobytes() for each in arrays)

    if hasattr(dataset, "__iter__"):  # it may shuffle, or be spent
        known = {hash(content(sample)) for sample in samples}
        same = all(hash(content(sample)) in known for sample in islice(dataset, _READ_AGAIN))
    else:
        # A fixed stride could miss a whole class.
        again = keyed_rng("read again").permutation(len(samples))[:_READ_AGAIN].tolist()
        same = all(content(dataset[index]) == content(samples[index]) for index in again)
    if not same:
        raise Refused(
            f"{type(dataset).__name__} gives another input or label each time that a sample is read, as a random "
            "augmentation does, and Fedley reads each sample once. Take the augmentation out of the Dataset, and pass "
            "it as augment=, a function that is applied to every training batch."
        )
