"""The forms in which Python callers hand over data, told apart without importing torch or pandas."""

from collections.abc import Iterable, Mapping
from typing import Any

from fedley.core.errors import Refused
from fedley.data.arrays import SPLIT_KEYS, WHOLE_KEYS


def is_table(value: object) -> bool:
    """Whether it is a data frame or an Arrow table."""
    return hasattr(type(value), "columns") and hasattr(value, "shape")


def is_torch_dataset(value: object) -> bool:
    return any(
        kind.__module__ == "torch.utils.data.dataset" and kind.__name__ == "Dataset" for kind in type(value).__mro__
    )


def as_named_arrays(given: object) -> dict[str, Any]:
    """Inputs and labels under the keys of an .npz file."""
    if isinstance(given, Mapping):
        return {str(key).lower(): given[key] for key in given}
    if is_torch_dataset(given):
        return dict(zip(WHOLE_KEYS, _inputs_and_labels(given), strict=True))
    if isinstance(given, tuple | list) and len(given) == 4:
        return dict(zip(SPLIT_KEYS, given, strict=True))
    if isinstance(given, tuple | list) and len(given) == 2:
        if all(map(is_torch_dataset, given)):
            given = [_inputs_and_labels(part) for part in given]
        if all(map(_is_inputs_and_labels, given)):
            return dict(zip(SPLIT_KEYS, (*given[0], *given[1]), strict=True))
        return dict(zip(WHOLE_KEYS, given, strict=True))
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
    return inputs, labels
