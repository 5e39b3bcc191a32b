"""Downloads, from a server on loopback."""

import gzip
import hashlib
import io
import json
import os
import struct
import subprocess
import sys
import zipfile
from dataclasses import replace

import pandas as pd
import pytest

from fedley.core.errors import Refused
from fedley.data import named
from fedley.data.official import IDX_FILES

IMAGES = gzip.compress(struct.pack(">4I", 0x803, 4, 2, 2) + bytes(range(16)))
LABELS = gzip.compress(struct.pack(">2I", 0x801, 4) + bytes([0, 9, 0, 9]))
FIRST = f"/good/{IDX_FILES[0]}.gz"


@pytest.fixture
def mirror(server, monkeypatch):
    contents = [IMAGES, LABELS] * 2
    server.bodies = {f"/good/{name}.gz": [body] for name, body in zip(IDX_FILES, contents, strict=True)}
    monkeypatch.setattr(named, "SYSTEM_FOLDERS", ())
    known, mirrors = named._NAMED["fashion-mnist"], (f"{server.url}/gone/", f"{server.url}/good/")
    files = {file: f"md5:{hashlib.md5(body).hexdigest()}" for file, body in zip(known.files, contents, strict=True)}
    monkeypatch.setitem(named._NAMED, "fashion-mnist", replace(known, mirrors=mirrors, files=files))
    return server


def test_a_broken_download_is_redone_and_a_whole_one_is_kept(load, mirror, cache):
    mirror.bodies[FIRST] = [IMAGES[:20], IMAGES]
    data = load("fashion-mnist")
    assert (data.classes, data.train.inputs[1].tolist()) == (
        ("T-shirt/top", "Ankle boot"),
        [[[4, 5], [6, 7]]],
    )
    assert mirror.requests.count(FIRST) == 2

    mirror.requests.clear()
    load("fashion-mnist")
    assert not mirror.requests

    next(cache.rglob(f"{IDX_FILES[0]}.gz")).write_bytes(b"damaged")
    assert load("fashion-mnist").digest == data.digest
    assert [path for path in mirror.requests if "good" in path] == [FIRST]


def test_a_download_that_stays_broken_is_refused_and_not_kept(load, mirror, cache):
    mirror.bodies[FIRST] = [b"<html>Sign in to the network</html>"]
    with pytest.raises(Refused, match=r"checksum.*FEDLEY_DATA"):
        load("fashion-mnist")
    assert not list(cache.rglob("*ubyte*"))


def test_files_already_in_the_cache_are_found_without_a_receipt(load, mirror, cache):
    folder = cache / "downloads" / "fashion-mnist"
    folder.mkdir(parents=True)
    for name, body in zip(IDX_FILES, [IMAGES, LABELS] * 2, strict=True):
        (folder / f"{name}.gz").write_bytes(body)
    assert len(load("fashion-mnist").train) == 4
    assert not mirror.requests


def test_a_file_that_no_mirror_has_is_refused_with_the_cause(load, mirror):
    del mirror.bodies[FIRST]
    with pytest.raises(Refused, match=r"Cannot download http.*ubyte\.gz: 404.*FEDLEY_DATA"):
        load("fashion-mnist")


def test_a_terminal_shows_progress(load, mirror, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    load("fashion-mnist")
    assert "100%" in capsys.readouterr().err


def test_a_download_needs_no_writable_cache(load, mirror, write, monkeypatch):
    monkeypatch.setenv("FEDLEY_CACHE", str(write("", "a-file") / "cache"))
    assert len(load("fashion-mnist").train) == 4


def publish(server, repository, files, revision=None):
    commit, listed = ("d" if revision else "c") * 40, []
    for name, body in files.items():
        sha256 = hashlib.sha256(body).hexdigest()
        entry = {
            "rfilename": name,
            "size": len(body),
            "blobId": hashlib.sha1(b"blob %d\0%b" % (len(body), body)).hexdigest(),
        }
        if name.endswith(".parquet"):
            entry["lfs"] = {"size": len(body), "sha256": sha256, "pointerSize": 130}
        listed.append(entry)
        path = f"/datasets/{repository}/resolve/{commit}/{name}"
        server.bodies[path], server.headers[path] = [body], {"X-Repo-Commit": commit, "ETag": f'"{sha256}"'}
    listing = {"id": repository, "sha": commit, "siblings": listed}
    server.bodies[f"/api/datasets/{repository}" + (f"/revision/{revision}" if revision else "")] = [
        json.dumps(listing).encode()
    ]


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, body in files.items():
            archive.writestr(name, body)
    return content.getvalue()


@pytest.mark.slow
def test_hugging_face(server, tmp_path, picture):
    frame = pd.DataFrame({"size": [1.5, 2.5] * 5, "label": ["a", "b"] * 5})
    body = frame.to_parquet()
    names = [
        "small/train-0.parquet",
        "small/test-0.parquet",
        "small/extra-0.parquet",
        "large/train-0.parquet",
    ]
    publish(server, "ours/trees", dict.fromkeys(names, body))
    publish(server, "ours/plain", {"README.md": b"", "rows.csv": frame.to_csv(index=False).encode()})
    publish(server, "ours/script", {"script.py": b""})
    (train,) = [path for path in server.bodies if path.endswith(names[0])]
    server.bodies[train] = [body[::-1], body]
    publish(server, "ours/plain", {"rows.csv": pd.concat([frame] * 2).to_csv(index=False).encode()}, "v1")
    pets = {f"{kind}/{index}.png": picture(index) for kind in ("cat", "dog") for index in range(3)}
    publish(server, "ours/zips", {"data/train.zip": zipped(pets), "data/test.zip": zipped({"dog/9.png": picture(9)})})
    rows = "file_name,label\n" + "".join(f"{index}.png,{index % 2}\n" for index in range(10))
    publish(server, "ours/listed", {"metadata.csv": rows.encode()} | {f"{at}.png": picture(at) for at in range(10)})
    # The first run gets only a part. Large files come from another address.
    publish(server, "ours/cut", {"rows.parquet": body})
    server.headers[f"/datasets/ours/cut/resolve/{'c' * 40}/rows.parquet"] = {"Location": f"{server.url}/stored"}
    server.bodies["/stored"] = [body[:500], body]

    # The Hub's client fixes its address on import, so only a new process is sure to use this server.
    code = """
import sys
from fedley.core.data_settings import DataSettings
from fedley.data import load_dataset
for name in sys.argv[1:]:
    try:
        data = load_dataset(DataSettings(data="hf:ours/" + name))
        print(len(data.train), len(data.test))
    except ValueError as error:
        print(error)
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [
        sys.executable,
        "-c",
        code,
        "trees/small",
        "trees/small",
        "plain",
        "trees",
        "script",
        "none",
        "..",
        *("plain@v1", "plain@v2", "zips", "listed", "cut", "cut"),
    ]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert lines[:3] == ["10 10", "10 10", "8 2"]
    assert "several data sets: large, small" in lines[3]
    assert "no Parquet, CSV or zip files" in lines[4]
    assert "no data set ours/none" in lines[5]
    assert "not a data set id" in lines[6]
    assert lines[7] == "16 4"
    assert "no data set ours/plain at the revision v2" in lines[8]
    assert lines[9:11] == ["6 1", "8 2"]
    assert lines[11].startswith("Cannot download ours/cut")
    assert lines[12] == "8 2"
    assert [path for path in server.requests if path.startswith("/stored")] == ["/stored", "/stored from 500"]
    assert server.requests.count(train) == 2
    assert not any("extra" in path or "large" in path for path in server.requests)
