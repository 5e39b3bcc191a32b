import importlib
import sys

import pytest

from fedley.core.data_settings import DataSettings
from fedley.data import downloads, load_dataset


@pytest.fixture(autouse=True)
def _no_downloads(monkeypatch):
    monkeypatch.setattr(downloads, "_download", lambda urls, *_: pytest.fail(f"would download {urls}"))


@pytest.fixture
def load():
    def load(data, **settings):
        if isinstance(data, str) or hasattr(data, "is_file"):
            return load_dataset(DataSettings(data=str(data), **settings))
        return load_dataset(DataSettings(**settings), data)

    return load


@pytest.fixture
def write(tmp_path):
    def write(*lines, name="molecules.csv"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        return path

    return write


@pytest.fixture
def ogb(monkeypatch):
    """Imports a module of OGB's package, which would ask PyPI for its latest version if it could import `outdated`."""
    monkeypatch.setitem(sys.modules, "outdated", None)
    monkeypatch.setenv("OUTDATED_IGNORE", "1")  # OGB sets it, and this undoes that
    assert importlib.import_module("ogb.version").check_outdated is None
    return lambda name: importlib.import_module(f"ogb.{name}")
