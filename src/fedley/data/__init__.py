"""Readers: named data sets, tables, pictures and arrays, each decoded into a `Dataset`."""

from fedley.data.dataset import Dataset, Split, Unlabelled
from fedley.data.load import load_dataset
from fedley.data.named import NAMED_DATASETS
from fedley.data.unlabelled import read_unlabelled

__all__ = ["NAMED_DATASETS", "Dataset", "Split", "Unlabelled", "load_dataset", "read_unlabelled"]
