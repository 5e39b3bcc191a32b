"""Readers: named data sets, tables, pictures and arrays, each decoded into a `Dataset`."""

from fedley.data.dataset import Dataset, Split, Unlabelled
from fedley.data.load import NAMED_DATASETS, load_dataset

__all__ = ["NAMED_DATASETS", "Dataset", "Split", "Unlabelled", "load_dataset"]
