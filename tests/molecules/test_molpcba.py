"""OGB's archive, on a mock that OGB's own loader accepts. The real one has not been read."""

import gzip
import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from fedley import Refused
from fedley.data import downloads, named
from fedley.targets.ranking import MISSING
from fedley.training.graph_batch import GraphBatch

SMILES = [f"{'C' * size}{ring}" for ring in ("c1ccccc1", "C1CCNC1", "c1ccsc1", "O") for size in (1, 2, 3)]
SPLITS = {"train": [9, 10, 11, 0, 1, 2], "valid": [3, 4, 5], "test": [6, 7, 8]}
DOWNLOAD = downloads._download


@pytest.fixture
def meta(ogb):
    """OGB's record of the data set."""
    master = Path(ogb("version").__file__).parent / "graphproppred" / "master.csv"
    return dict(pd.read_csv(master, index_col=0, keep_default_na=False)["ogbg-molpcba"])


@pytest.fixture
def folder(tmp_path, ogb, meta):
    root, graphs = tmp_path / "unpacked" / meta["download_name"], [*map(ogb("utils.mol").smiles2graph, SMILES)]
    labels = pd.DataFrame(np.random.default_rng(0).choice([0, 1, np.nan], (len(SMILES), int(meta["num tasks"]))))
    labels.columns = [f"PCBA-{1000 + column}" for column in labels]
    files = {
        "raw/graph-label": labels,
        "raw/node-feat": np.concatenate([graph["node_feat"] for graph in graphs]),
        "raw/edge": np.concatenate([graph["edge_index"].T[::2] for graph in graphs]),
        "raw/edge-feat": np.concatenate([graph["edge_feat"][::2] for graph in graphs]),
        "raw/num-node-list": [graph["num_nodes"] for graph in graphs],
        "raw/num-edge-list": [len(graph["edge_feat"]) // 2 for graph in graphs],
        "mapping/mol": labels.assign(smiles=SMILES, mol_id=[f"CID{row}" for row in labels.index]),
    } | {f"split/{meta['split']}/{name}": rows for name, rows in SPLITS.items()}
    for name, content in files.items():
        (path := root / f"{name}.csv.gz").parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(content).to_csv(path, index=False, header=name == "mapping/mol")
    (root / "processed").mkdir()
    (root / "mapping" / "README.md").write_text("A mock.")
    (root / f"RELEASE_v{meta['version']}.txt").write_text("A mock.")
    return root


def zipped(folder, into):
    return Path(shutil.make_archive(into / folder.name, "zip", folder.parent, folder.name))


@pytest.mark.slow
def test_the_splits_hold_what_ogb_s_own_loader_finds(load, folder, ogb, meta, monkeypatch):
    module = ogb("graphproppred.dataset")
    monkeypatch.setattr(module, "decide_download", lambda url: pytest.fail(f"would download {url}"))
    theirs, ours = module.GraphPropPredDataset("ogbg-molpcba", meta_dict=meta | {"dir_path": str(folder)}), load(folder)
    for name, split in (("train", ours.train), ("test", ours.test)):
        rows, batch = sorted(theirs.get_idx_split()[name]), GraphBatch.of(split.graphs, torch.device("cpu"))
        assert np.array_equal(split.targets, np.nan_to_num(theirs.labels[rows], nan=MISSING))
        for at, row in enumerate(rows):
            graph = batch[at : at + 1]
            pairs = (graph.x, "node_feat"), (graph.edge_index, "edge_index"), (graph.edge_attr, "edge_feat")
            assert all(np.array_equal(tensor, theirs.graphs[row][key]) for tensor, key in pairs)


def test_the_name_fetches_ogb_s_address_and_reads_its_split(load, folder, meta, server, tmp_path, monkeypatch):
    known, archive = named._NAMED["molpcba"], zipped(folder, tmp_path)
    [file] = known.files
    assert meta["url"] in [mirror + file for mirror in known.mirrors]
    assert "unverified" in known.description

    server.bodies[f"/{file}"] = [archive.read_bytes()]
    checksum = f"sha256:{hashlib.sha256(archive.read_bytes()).hexdigest()}"
    local = replace(known, mirrors=(f"{server.url}/",), files={file: checksum})
    monkeypatch.setitem(named._NAMED, "molpcba", local)
    monkeypatch.setattr(named, "SYSTEM_FOLDERS", ())
    monkeypatch.setattr(downloads, "_download", DOWNLOAD)
    monkeypatch.setenv("FEDLEY_CACHE", str(tmp_path / "cache"))
    data = load("molpcba")
    assert (len(data.target.outputs), data.held_out) == (128, ())
    assert [np.diff(split.graphs.atom_starts).tolist() for split in (data.train, data.test)] == [
        [7, 8, 9, 2, 3, 4],
        [6, 7, 8],
    ]
    assert {"OGB's scaffold split. Its 3 validation molecules are left out.", "Left out: mol_id (ids)."} < {*data.notes}
    assert load(folder).digest == data.digest


@pytest.mark.parametrize(
    ("rows", "message"),
    [(None, "lacks .*test.csv.gz"), ("6 7", "each row"), ("6 7 8 0", "each row"), ("6 7 8 12", "the table lacks")],
)
def test_a_damaged_split_is_refused(load, folder, rows, message):
    (path := folder / "split" / "scaffold" / "test.csv.gz").unlink()
    if rows:
        path.write_bytes(gzip.compress(rows.replace(" ", "\n").encode()))
    with pytest.raises(Refused, match=message):
        load(folder)
