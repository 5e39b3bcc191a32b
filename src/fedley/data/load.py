"""From settings, or data in memory, to a data set."""

import json
from pathlib import Path

import numpy as np

from fedley.core.data_settings import DataSettings
from fedley.core.errors import Refused, unknown_name
from fedley.core.places import data_folder
from fedley.data import labels
from fedley.data.arrays import SPLIT_KEYS, WHOLE_KEYS, dataset_from_arrays, read_npz
from fedley.data.assembly import assemble
from fedley.data.cache import cached
from fedley.data.dataset import Dataset
from fedley.data.division import divide
from fedley.data.official import IDX_FILES, read_idx_set

NAMED_DATASETS = {
    "digits": "1,797 handwritten digits, 8×8 grey; built in.",
    "fashion-mnist": "70,000 pictures of clothing in 10 classes, 28×28 grey.",
    "cifar10": "60,000 photos in 10 classes, 32×32 colour.",
    "cifar100": "60,000 photos in 100 classes, 32×32 colour.",
    "svhn": "99,289 house-number digits, 32×32 colour.",
}
_CLOTHES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"


def load_dataset(settings: DataSettings, given: object | None = None) -> Dataset:
    if isinstance(given, tuple | list) and len(given) in (2, 4):
        keys = WHOLE_KEYS if len(given) == 2 else SPLIT_KEYS
        return dataset_from_arrays("arrays", dict(zip(keys, given, strict=True)))
    if given is not None:
        raise Refused("Give data as (x, y) or (x_train, y_train, x_test, y_test).")
    name = settings.data
    if name == "digits":
        return cached(name, [], _digits)
    if name == "fashion-mnist":
        files = [Path("/usr/share/datasets/fashion-mnist", f"{stem}.gz") for stem in IDX_FILES]
        return cached(name, files, lambda: read_idx_set(name, files, _CLOTHES.split(",")))
    path = (data_folder() or Path()) / name if name in NAMED_DATASETS else Path(name)
    if path.is_dir():
        files = sorted(path.resolve().glob("*.parquet"))
        return cached(str(path.resolve()), files, lambda: _parquet_images(path.name, files))
    if path.is_file():
        return cached(str(path.resolve()), [path], lambda: dataset_from_arrays(path.name, read_npz(path)))
    raise unknown_name("data set", name, NAMED_DATASETS)


def _digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return dataset_from_arrays("digits", {"x": digits.images.astype(np.uint8), "y": digits.target})


def _parquet_images(name: str, files: list[Path]) -> Dataset:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from fedley.data.pictures import Picture, decode_pictures

    parts = [pq.read_table(file) for file in files]
    table = pa.concat_tables(parts)
    is_test = np.repeat([file.name.startswith("test") for file in files], [len(part) for part in parts])
    label = "label" if "label" in table.column_names else "fine_label"
    names = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"][label]["names"]
    decoded = decode_pictures([Picture(name, cell["bytes"].as_py) for cell in table["img"]])
    coded = labels.from_indices(table[label].to_numpy(), names)
    return assemble(name, decoded.inputs, divide(coded, is_test=is_test))
