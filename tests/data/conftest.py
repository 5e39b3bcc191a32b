import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedley.core.data_settings import DataSettings
from fedley.data import load_dataset


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FEDLEY_CACHE", str(folder))
    monkeypatch.delenv("FEDLEY_DATA", raising=False)
    return folder


@pytest.fixture
def uncompiled(monkeypatch):
    """For tests that train, since each has an empty cache and would compile the trainer again."""
    monkeypatch.setenv("FEDLEY_NATIVE", "0")


@pytest.fixture
def load():
    """Load a name, a path or data in memory."""

    def load(data, **settings):
        if isinstance(data, str | Path):
            return load_dataset(DataSettings(data=str(data), **settings))
        return load_dataset(DataSettings(**settings), data)

    return load


@pytest.fixture
def write(tmp_path):
    def write(content, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def picture():
    """The file of a grey picture of one value."""

    def picture(value, dtype=np.uint8, kind="PNG", side=4):
        content = io.BytesIO()
        Image.fromarray(np.full((side, side), value, dtype)).save(content, kind)
        return content.getvalue()

    return picture


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    """The folder of a text encoder with random weights, whose words are a to h, from id 4 on."""
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    folder, words = tmp_path_factory.mktemp("bert"), ["[UNK]", "[CLS]", "[SEP]", "[PAD]", *"abcdefgh", "[MASK]"]
    (folder / "vocab.txt").write_text("\n".join(words))
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=16, pad_token_id=3, **sizes)
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    return folder
