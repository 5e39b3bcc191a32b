from collections import defaultdict

import numpy as np
import pytest
from rich.console import Console

import fedley
from fedley import Refused
from fedley.data.molecules.chemistry import parse
from fedley.data.molecules.domains import scaffold_domains
from fedley.data.molecules.scaffolds import arrange
from fedley.data.molecules.toy import toy_table
from fedley.report.terminal import stream_view

TOY = {"data": "toy-molecules", "clients": 4, "reserve": 0}


def test_a_scaffold_is_the_rings_and_their_linkers():
    smiles = ["CCO", "CC(=O)Oc1ccccc1C(=O)O", "C1=CC=CC=C1N", "Clc1ccccc1CCC1CC1", "C1C[C@@H]2CCO[C@@H]2C1"]
    found = parse([*smiles, smiles[-1].replace("@@", "@", 1)]).scaffolds
    assert found[:4] == ["", "c1ccccc1", "c1ccccc1", "c1ccc(CCC2CC2)cc1"]
    assert found[4] == found[5]


def test_no_scaffold_spans_two_domains_and_finer_ones_lie_within_coarser_ones(load):
    data, again = load("toy-molecules"), parse(toy_table()["smiles"].to_pylist())
    scaffold_of = dict(zip(map(bytes, again.fingerprints), again.scaffolds, strict=True))
    bits = np.packbits(np.concatenate([data.train.inputs, data.test.inputs]), axis=1)
    coarser = np.zeros(len(bits), int)
    for count in range(2, 17):
        of_train, of_test = scaffold_domains(data, count)
        domains, found = np.concatenate([of_train, of_test]), defaultdict(set)
        for row, domain in zip(bits, domains, strict=True):
            found[scaffold_of[bytes(row)]].add(domain)
        assert [len(each) for each in found.values()] == [1] * 16
        assert np.bincount(of_test) / np.bincount(domains) == pytest.approx([0.2] * count, abs=0.03)
        assert len(set(zip(domains, coarser, strict=True))) == count
        coarser = domains
    with pytest.raises(Refused, match="16 domains at most: it has 16 scaffolds"):
        scaffold_domains(data, 17)


def test_like_scaffolds_share_a_domain():
    families = ["c1ccccc1", "c1ccc2ccccc2c1", "c1ccccc1-c1ccccc1"], ["C1CCCC1", "C1CCCCC1", "C1CCCCCC1"]
    found = parse(["C" * size + ring for family in families for ring in family for size in range(1, 5)])
    places, tree = arrange(found.scaffolds, found.fingerprints)
    assert (places < tree["cuts"][0]).reshape(2, -1).sum(axis=1).tolist() in ([12, 0], [0, 12])


def test_under_a_scaffold_split_every_domain_has_molecules_of_both_splits():
    found = parse(toy_table()["smiles"].to_pylist())
    is_test = np.isin(found.scaffolds, sorted(set(found.scaffolds))[::3])
    places, tree = arrange(found.scaffolds, found.fingerprints, is_test)
    domains = np.searchsorted(sorted(tree["cuts"]), places, side="right")
    assert set(domains[is_test]) == set(domains[~is_test]) == set(range(len(tree["cuts"]) + 1))
    assert len(tree["cuts"]) >= 3


def test_alpha_deals_molecules_and_rho_orders_domains_and_neither_moves_a_domain():
    even, skewed, mixed = (
        fedley.stream(**TOY, tasks=4, alpha=alpha, rho=rho) for alpha, rho in ((100, 0), (0.05, 0), (100, 1))
    )
    assert even.domains.of_row.tolist() == skewed.domains.of_row.tolist() == mixed.domains.of_row.tolist()
    assert even.owners.tolist() == mixed.owners.tolist()
    assert even.orders.tolist() == skewed.orders.tolist() != mixed.orders.tolist()
    largest_share = [stream.held.max(axis=0).sum() / stream.held.sum() for stream in (even, skewed)]
    assert largest_share[0] < 0.35 < 0.75 < largest_share[1]


def test_the_stream_shows_each_domain_s_size_and_how_far_it_differs(capsys, load):
    stream, bits = fedley.stream(**TOY, tasks=3), load("toy-molecules").train.inputs.astype(float)
    own, facts = stream.domains.of_row == 0, stream.document()["domain_facts"]
    tanimoto = bits @ bits.T / (1024 - (1 - bits) @ (1 - bits).T)
    size = own.sum()
    assert facts[0]["train"] == size
    assert facts[0]["similarity_within"] == pytest.approx(
        (tanimoto[own][:, own].sum() - size) / size / (size - 1), 1e-3
    )
    assert facts[0]["similarity_between"] == pytest.approx(tanimoto[own][:, ~own].mean(), 1e-3)
    assert all(fact["similarity_within"] > fact["similarity_between"] for fact in facts)

    Console(width=120).print(stream_view(stream.document()))
    shown = " ".join(capsys.readouterr().out.split())
    assert f"D0 {size} {facts[0]['test']} {facts[0]['scaffolds']} " in shown
    assert f"{facts[0]['similarity_within']:.2f} {facts[0]['similarity_between']:.2f} {facts[0]['commonest']}" in shown


def test_a_saved_stream_brings_its_domains(train, tmp_path):
    first = train(**TOY, tasks=3, model="linear")
    again = train(data="toy-molecules", stream=first.folder / "stream.json", model="linear")
    assert again.summary["task_scores"] == first.summary["task_scores"]


def test_columns_of_sites_and_domains_replace_the_simulated_ones():
    table = toy_table().to_pandas()
    table = table.assign(lab=[f"lab {row % 2}" for row in table.index], year=2000 + table.index % 3)
    stream = fedley.stream(data=table, client_column="lab", domain_column="year")
    assert (stream.sites, stream.domains.names, stream.assays) == (("lab 0", "lab 1"), ("2000", "2001", "2002"), 4)
