"""Where Fedley looks for data and keeps its cache."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("FEDLEY_CACHE") or platformdirs.user_cache_path("fedley")).expanduser()


def data_folder() -> Path | None:
    folder = os.environ.get("FEDLEY_DATA")
    return Path(folder).expanduser() if folder else None
