"""Named groups of values in one safetensors file: tensors and arrays as tensors, the rest as JSON."""

import errno
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from fedley.core.errors import Damaged
from fedley.parts.state import Values

#: One key only, because safetensors writes several in no fixed order.
METADATA = "fedley"
_TENSOR, _ARRAY = ["tensor"], ["array"]


def save_groups(path: Path, groups: Mapping[str, Values], header: Mapping[str, Any] | None = None) -> None:
    """A value is stored as GROUP/KEY, or as KEY if its group is called ""."""
    tensors = {}
    index: dict[str, Values] = {}
    for group, values in groups.items():
        index[group] = {}
        for key, value in values.items():
            if isinstance(value, torch.Tensor | np.ndarray):
                tensor = torch.tensor(value) if isinstance(value, np.ndarray) else value.cpu()
                # safetensors refuses views of one storage, such as tied weights.
                whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
                tensors[_name(group, key)] = tensor if whole else tensor.clone(memory_format=torch.contiguous_format)
                value = _ARRAY if isinstance(value, np.ndarray) else _TENSOR
            index[group][key] = value
    # safetensors writes through a private file, which would keep others on a shared disk out.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, {METADATA: json.dumps({**(header or {}), "groups": index}, sort_keys=True)})
    except SafetensorError as error:
        # safetensors keeps only the text of the system's error.
        found = re.search(r"os error (\d+)", str(error))
        code = int(found[1]) if found else errno.EIO
        raise OSError(code, os.strerror(code), str(path)) from error
    path.chmod(mode)


def load_groups(path: Path, names: Iterable[str] | None = None) -> tuple[dict[str, Values], dict[str, Any]]:
    """The groups named, or all, and the file's header."""
    try:
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()[METADATA])
            index = header.pop("groups")
            groups = {group: dict(index[group]) for group in (index if names is None else names)}
            for group, values in groups.items():
                for key, kind in values.items():
                    if isinstance(kind, list):
                        # The copy has PyTorch's alignment, and lets go of the file.
                        tensor = file.get_tensor(_name(group, key)).clone()
                        values[key] = tensor.numpy() if kind == _ARRAY else tensor
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{path} is missing or damaged ({error}). Restore it, or run again in a new folder.") from None
    return groups, header


def _name(group: str, key: str) -> str:
    return f"{group}/{key}" if group else key
