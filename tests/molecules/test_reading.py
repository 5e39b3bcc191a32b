import gzip
import re
import subprocess
import sys
import zipfile
from importlib.metadata import version

import numpy as np
import pandas as pd
import pytest
import torch

from fedley import Refused
from fedley.core.graph_features import ATOM_FEATURES, BOND_FEATURES
from fedley.data.molecules import parsing
from fedley.data.molecules.chemistry import parse
from fedley.targets.ranking import MISSING
from fedley.training.graph_batch import GraphBatch

#: A chain of n carbons, so that a graph's size tells its row.
CHAINS = [("C" * size, size % 2, "" if size % 3 == 0 else int(size > 5)) for size in range(1, 11)]
PLAIN = ["smiles,odd,long", *(",".join(map(str, row)) for row in CHAINS)]
UNUSUAL = [
    *("C", "[Na+].[Cl-]", "[H][H]", "[CH2]C", "*C", "[Og]", "[Fe+6]", "[13CH4]", "N#Cc1ccc[nH]1", "FS(F)(F)(F)(F)F"),
    *(
        "C[C@H](N)C(=O)O",
        "C[C@@H](N)C(=O)O",
        "C/C=C/C",
        "C/C=C\\C",
        "N->[Pt]",
        "Cl[Pt@SP1](Cl)(Br)I",
        "[O-][N+](=O)C=C",
    ),
]


def by_size(data):
    """Atoms → outcomes, over both splits."""
    splits = data.train, data.test
    sizes = np.concatenate([np.diff(split.graphs.atom_starts) for split in splits])
    return dict(zip(sizes.tolist(), np.concatenate([split.targets for split in splits]).tolist(), strict=True))


def test_each_graph_keeps_its_outcomes_and_gaps_from_the_file_and_from_the_cache(load, write, monkeypatch):
    path, expected = write(*PLAIN), {len(text): [MISSING if long == "" else long, odd] for text, odd, long in CHAINS}
    first = load(path)
    monkeypatch.setattr("fedley.data.molecules.parsing.parse_all", None)
    for data in (first, load(path)):
        assert data.target.outputs == ("long", "odd")
        assert by_size(data) == expected
        assert isinstance(data.train.graphs.atoms, np.memmap)


def respelt(one, zero, gap):
    cells = {1: one, 0: zero, "": gap}
    return [PLAIN[0], *(f"{text},{cells[odd]},{cells[long]}" for text, odd, long in CHAINS)]


@pytest.mark.parametrize(
    "lines",
    [
        respelt("1.0", "0.0", "nan"),
        respelt("Active", "inactive", "NA"),
        respelt("TRUE", "FALSE", "#N/A"),
        [line.replace(",", ";").replace(".", ",") for line in respelt("1.0", "0.0", "")],
        ["\ufeffCanonical SMILES,odd,long\r", *(f" {line}\r" for line in PLAIN[1:])],
        [",".join(reversed(line.split(","))) for line in PLAIN],
        ["Screen of March", "", *PLAIN, ",,", "Total,5,3"],
        [f"{line}," for line in PLAIN],
    ],
)
def test_a_table_as_people_save_it_is_the_plain_one(load, write, lines):
    assert load(write(*lines, name="saved.csv")).digest == load(write(*PLAIN)).digest


def test_every_file_form_is_the_plain_table(load, write, tmp_path):
    plain = write(*PLAIN)
    frame = pd.read_csv(plain)
    (tmp_path / "m.csv.gz").write_bytes(gzip.compress(plain.read_bytes()))
    frame.to_csv(tmp_path / "m.tsv", sep="\t", index=False)
    frame.to_parquet(tmp_path / "m.parquet")
    frame.to_excel(tmp_path / "m.xlsx", index=False)
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        archive.write(plain, plain.name)
    assert [load(data).digest for data in (frame, *tmp_path.glob("m.*"))] == [load(plain).digest] * 6


def test_ids_and_amounts_are_named_as_left_out(load, write):
    lines = [f"TOX{row},{row},aspirin {row},{row / 7},{line}" for row, line in enumerate(PLAIN[1:])]
    data = load(write(f"mol_id,CID,Name,logP,{PLAIN[0]}", *lines))
    assert data.target.outputs == ("long", "odd")
    assert "Left out: mol_id, CID, Name (ids); logP (not binary)." in data.notes


def test_marks_of_a_split_and_empty_columns_are_no_assays(load, write):
    data = load(write(f"is_test,comment,{PLAIN[0]}", *(f"{row % 2},,{line}" for row, line in enumerate(PLAIN[1:]))))
    assert data.target.outputs == ("long", "odd")
    assert any("is_test (marks of a split" in note and "comment (no values)" in note for note in data.notes)


def test_of_several_smiles_columns_the_user_picks_one(load, write):
    path = write("scaffold_smiles,smiles_std,odd,long", *(f"c1ccccc1,{line}" for line in PLAIN[1:]), name="two.csv")
    with pytest.raises(Refused, match="several columns of SMILES: scaffold_smiles, smiles_std"):
        load(path)
    data = load(path, ignore_columns="scaffold_smiles")
    assert data.digest == load(write(*PLAIN)).digest
    assert "SMILES: smiles_std." in data.notes


def test_smiles_under_another_name_are_pointed_out(load, write):
    lines = [f"{'C' * size}(=O)O,{size % 2},{size % 3},C{size}" for size in range(1, 31)]
    notes = load(write("mol,y,z,well", *lines)).notes
    assert any("mol (SMILES, it seems: name the column smiles" in note and "well (free text" in note for note in notes)


def test_a_bad_cell_in_the_test_file_is_refused(load, write):
    write("smiles,y", *(f"{text},{odd}" for text, odd, _ in CHAINS), name="set/train.csv")
    with pytest.raises(Refused, match=r"'unsure' in line 4 of test\.csv"):
        load(write("smiles,y", "CO,1", "CN,0", "CF,unsure", name="set/test.csv").parent)


def test_given_test_outcomes_have_no_bearing_on_the_training_classes(load, write):
    def classes(outcomes):
        write(*PLAIN, name=f"{outcomes}/train.csv")
        test = [f"{'C' * size}O,{outcomes}" for size in range(1, 9)]
        return load(write(PLAIN[0], *test, name=f"{outcomes}/test.csv").parent).train.labels.tolist()

    assert classes("1,0") == classes("0,1")


def test_label_picks_assays_and_rows_without_any_are_counted(load, write):
    data = load(write(*PLAIN), label="long")
    assert (data.target.outputs, sorted(by_size(data))) == (("long",), [1, 2, 4, 5, 7, 8, 10])
    assert any("3 rows with no label, from line 4" in note for note in data.notes)


def test_invalid_smiles_are_named_by_row_and_shift_no_label(load, write):
    data = load(write("smiles,y", "CCO,1", "C1CC,0", "C(C)(C)(C)(C)C,0", "c1ccccc1,1", "CC,0", "CCCC ol,0", ",1"))
    assert by_size(data) == {3: [1], 6: [1], 2: [0]}
    (note,) = [note for note in data.notes if "invalid" in note]
    assert re.findall(r"row (\d), line (\d)", note) == [("2", "3"), ("3", "4"), ("6", "7"), ("7", "8")]
    assert "valence" in note
    release = re.search(r"RDKit (\d+)\.(\d+)\.(\d+)", " ".join(data.notes)).groups()
    assert ".".join(str(int(part)) for part in release) == version("rdkit")


def test_a_given_test_split_is_kept(load, write):
    write(*PLAIN[:8], name="set/train.csv")
    data = load(write(PLAIN[0], *PLAIN[8:], name="set/test.csv").parent)
    assert (np.diff(data.test.graphs.atom_starts).tolist(), data.held_out) == ([8, 9, 10], ())


@pytest.mark.parametrize(
    ("lines", "settings", "message"),
    [
        ([*PLAIN, "CO,2,1"], {}, r"'odd' has something else \('2' in line 12"),
        ([*PLAIN, "CO,maybe,1"], {"label": "odd"}, "leave it out of --label"),
        ([PLAIN[0], "CO,maybe,", *PLAIN[1:]], {}, "'odd' has.*'maybe' in line 2"),
        (["smiles,logP,mass", "C,0.3,16", "CC,1.7,30"], {}, "--label.*has logP, mass"),
        (["smiles,y", "water,1", "salt,0"], {}, "no valid SMILES.*row 1"),
        (["smiles,y", "CCO,1", "C1CC,0", "C(C)(C)(C)(C)C,0", "c1ccccc1,1"], {}, "both a 1 and a 0.*row 2.*row 3"),
        (PLAIN, {"label": "od"}, "Did you mean 'odd'"),
        (PLAIN, {"classes": 2}, "--classes does not apply"),
        (PLAIN, {"image_size": 8}, "--image-size does not apply"),
    ],
)
def test_a_table_that_cannot_be_learnt_from_is_refused(load, write, lines, settings, message):
    with pytest.raises(Refused, match=message):
        load(write(*lines), **settings)


def test_without_rdkit_the_extra_is_named_before_any_download(load, write, monkeypatch):
    monkeypatch.setattr("fedley.core.errors.find_spec", lambda name: None)
    for data in (write(*PLAIN), "molpcba"):
        with pytest.raises(Refused, match=r"\[molecules\]"):
            load(data)


def assert_graphs_are_ogb_s(ogb, smiles):
    found = parse(smiles)
    batch = GraphBatch.of(found.graphs, torch.device("cpu"))
    for at, row in enumerate(found.valid):
        ours, theirs = batch[at : at + 1], ogb("utils.mol").smiles2graph(smiles[row])
        pairs = (ours.x, "node_feat"), (ours.edge_index, "edge_index"), (ours.edge_attr, "edge_feat")
        assert all(np.array_equal(tensor, theirs[key]) for tensor, key in pairs), smiles[row]
    return len(batch)


def test_graphs_are_those_of_ogb_s_package(ogb):
    features = ogb("utils.features")
    assert [*ATOM_FEATURES, *BOND_FEATURES] == features.get_atom_feature_dims() + features.get_bond_feature_dims()
    assert assert_graphs_are_ogb_s(ogb, UNUSUAL) == len(UNUSUAL)


@pytest.mark.slow
def test_graphs_of_real_molecules_are_those_of_ogb_s_package(ogb, shared_data):
    smiles = pd.read_csv(shared_data / "molecules" / "tox21.csv.gz")["smiles"][::4].tolist()
    assert assert_graphs_are_ogb_s(ogb, smiles) > 1990


def test_fingerprints_are_morgan_s_of_radius_two():
    from rdkit import Chem
    from rdkit.Chem.rdFingerprintGenerator import GetMorganGenerator

    aspirin = "CC(=O)Oc1ccccc1C(=O)O"
    expected = GetMorganGenerator(radius=2, fpSize=1024).GetFingerprint(Chem.MolFromSmiles(aspirin)).GetOnBits()
    assert np.flatnonzero(np.unpackbits(parse([aspirin]).fingerprints)).tolist() == list(expected)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_batches_and_processes_change_nothing(monkeypatch, workers):
    smiles = ["?", *UNUSUAL[:9], *["C1"] * 12, *UNUSUAL[9:], "("]
    monkeypatch.setattr(parsing, "FEWEST_SHARED", 2)
    monkeypatch.setattr(parsing, "MOST_AT_ONCE", 8)
    found, expected = parsing.parse_all(smiles, workers), parse(smiles)
    assert (found.faults, found.scaffolds) == (expected.faults, expected.scaffolds)
    assert np.array_equal(found.fingerprints, expected.fingerprints)
    assert all(np.array_equal(array, vars(expected.graphs)[name]) for name, array in vars(found.graphs).items())


def test_another_fold_takes_the_molecules_from_the_cache(monkeypatch):
    monkeypatch.setattr(parsing, "FEWEST_SHARED", 2)
    expected = parsing.parse_cached(smiles := ["?", *UNUSUAL], 1)
    monkeypatch.setattr(parsing, "parse_all", None)
    found = parsing.parse_cached(smiles)
    assert (found.faults, found.scaffolds, found.parser) == (expected.faults, expected.scaffolds, expected.parser)
    assert np.array_equal(found.fingerprints, expected.fingerprints)
    assert all(np.array_equal(array, vars(expected.graphs)[name]) for name, array in vars(found.graphs).items())


@pytest.mark.slow
def test_a_run_never_imports_ogb_and_a_cached_one_needs_no_rdkit(tmp_path, load, write):
    """Importing ogb would contact PyPI."""
    load(path := write(*PLAIN))
    script = f"""
import sys
sys.modules["outdated"] = None
import fedley
fedley.run(data={str(path)!r}, model="gin", clients=1, rounds=1, workers=1, out="run")
assert not {{"ogb", "rdkit"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
