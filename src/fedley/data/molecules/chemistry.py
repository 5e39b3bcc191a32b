"""What RDKit makes of a SMILES: a graph with OGB's features, a Morgan fingerprint and a Bemis-Murcko scaffold."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from rdkit import Chem, rdBase
from rdkit.Chem import rdFingerprintGenerator
from rdkit.Chem.Scaffolds import MurckoScaffold

from fedley.core.graph_features import ATOM_FEATURES, BOND_FEATURES
from fedley.data import limits
from fedley.data.graphs import Graphs, starts_of
from fedley.data.molecules.parsed import FINGERPRINT_BITS, FINGERPRINT_RADIUS, Parsed


def _numbers(kinds: Any, names: str) -> list[int]:
    return [int(kinds.names[name]) for name in names.split()]


# Each feature's values in the order of their codes. Any other value gets the feature's last code.
_ATOM_VALUES = (
    range(1, 119),
    _numbers(Chem.ChiralType, "CHI_UNSPECIFIED CHI_TETRAHEDRAL_CW CHI_TETRAHEDRAL_CCW CHI_OTHER"),
    range(11),
    range(-5, 6),
    range(9),
    range(5),
    _numbers(Chem.HybridizationType, "SP SP2 SP3 SP3D SP3D2"),
    range(2),
    range(2),
)
_BOND_VALUES = (
    _numbers(Chem.BondType, "SINGLE DOUBLE TRIPLE AROMATIC"),
    _numbers(Chem.BondStereo, "STEREONONE STEREOZ STEREOE STEREOCIS STEREOTRANS"),
    range(2),
)
# RDKit would stop at the first other character, and take what came before for the whole molecule.
_PLAIN = re.compile(r"[!-~]+( \|[ -~]*\|)?")


def parse(smiles: Sequence[str]) -> Parsed:
    morgan = rdFingerprintGenerator.GetMorganGenerator(radius=FINGERPRINT_RADIUS, fpSize=FINGERPRINT_BITS)
    atoms: list[int] = []
    bonds: list[int] = []
    atom_counts, bond_counts, fingerprints, scaffolds, faults = [], [], [], [], {}
    with rdBase.BlockLogs():
        for place, text in enumerate(smiles):
            try:
                molecule = _molecule(text)
                described = _atoms(molecule), _bonds(molecule), morgan.GetFingerprintAsNumPy(molecule)
                scaffolds.append(_scaffold(molecule))
            except (ValueError, RuntimeError) as error:
                faults[place] = str(error).strip().partition("\n")[0]
                continue
            atoms += described[0]
            bonds += described[1]
            fingerprints.append(described[2])
            atom_counts.append(molecule.GetNumAtoms())
            bond_counts.append(molecule.GetNumBonds())
    by_bond = np.array(bonds, np.int64).reshape(-1, 2 + len(BOND_FEATURES))
    graphs = Graphs(
        _coded(np.array(atoms, np.int64).reshape(-1, len(ATOM_FEATURES)), _ATOM_VALUES, ATOM_FEATURES),
        _coded(by_bond[:, 2:], _BOND_VALUES, BOND_FEATURES),
        by_bond[:, :2].astype(np.uint16),
        starts_of(atom_counts),
        starts_of(bond_counts),
    )
    bits = np.packbits(np.array(fingerprints, np.uint8).reshape(-1, FINGERPRINT_BITS), axis=1)
    return Parsed(graphs, bits, scaffolds, faults, f"RDKit {rdBase.rdkitVersion}")


def _molecule(text: str) -> Any:
    if not text:
        raise ValueError("empty")
    if len(text) > limits.MAX_SMILES_LENGTH:
        raise ValueError(f"over the limit of {limits.MAX_SMILES_LENGTH:,} characters")
    if not _PLAIN.fullmatch(text):
        raise ValueError("a space or a character that is not ASCII")
    if (molecule := Chem.MolFromSmiles(text)) is not None:
        return molecule
    if (unchecked := Chem.MolFromSmiles(text, sanitize=False)) is not None:
        Chem.SanitizeMol(unchecked)  # raises the reason
    raise ValueError("not SMILES syntax")


def _atoms(molecule: Any) -> list[int]:
    values: list[int] = []
    # By index, which is faster than RDKit's iterators.
    for atom in map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms())):
        values += (
            atom.GetAtomicNum(),
            int(atom.GetChiralTag()),
            atom.GetTotalDegree(),
            atom.GetFormalCharge(),
            atom.GetTotalNumHs(),
            atom.GetNumRadicalElectrons(),
            int(atom.GetHybridization()),
            atom.GetIsAromatic(),
            atom.IsInRing(),
        )
    return values


def _bonds(molecule: Any) -> list[int]:
    values: list[int] = []
    for bond in map(molecule.GetBondWithIdx, range(molecule.GetNumBonds())):
        values += (
            bond.GetBeginAtomIdx(),
            bond.GetEndAtomIdx(),
            int(bond.GetBondType()),
            int(bond.GetStereo()),
            bond.GetIsConjugated(),
        )
    return values


def _scaffold(molecule: Any) -> str:
    """Stereoisomers share one, and so do all molecules without a ring. It strips the molecule's stereochemistry."""
    Chem.RemoveStereochemistry(molecule)
    return str(Chem.MolToSmiles(MurckoScaffold.GetScaffoldForMol(molecule), isomericSmiles=False))


def _coded(values: np.ndarray, known: Sequence[Sequence[int]], sizes: Sequence[int]) -> np.ndarray:
    codes = np.empty(values.shape, np.uint8)
    for feature, (listed, size) in enumerate(zip(known, sizes, strict=True)):
        distinct, places = np.unique(values[:, feature], return_inverse=True)
        table = [listed.index(value) if value in listed else size - 1 for value in distinct.tolist()]
        codes[:, feature] = np.array(table, np.uint8)[places]
    return codes
