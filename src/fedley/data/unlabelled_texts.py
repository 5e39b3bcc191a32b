"""New data for a run on texts."""

import os
from pathlib import Path
from typing import Any

from fedley.core.errors import Refused
from fedley.data.members import opened
from fedley.data.memory import is_table, is_torch_dataset, samples_of
from fedley.data.sources import classify, locate, locate_path
from fedley.data.text.unlabelled import NewTexts, texts_in_frame, texts_in_list, texts_in_tables


def find_texts(given: object, encoding: dict[str, Any]) -> NewTexts:
    if is_table(given):
        return texts_in_frame(given, encoding)
    if is_torch_dataset(given):
        given = [sample[0] if isinstance(sample, tuple | list) else sample for sample in samples_of(given)]
    if not isinstance(given, str | os.PathLike):
        return texts_in_list(given, encoding)
    source = locate(given) if isinstance(given, str) else locate_path(Path(given))
    with opened(source.root, source.files) as members:
        kind, chosen = classify(source.name, members)
        if kind != "table":
            raise Refused(f"The run takes texts, and {source.name} holds none. Give a table or text files.")
        return texts_in_tables(chosen, encoding)
