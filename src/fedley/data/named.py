"""The data sets that Fedley knows by name, and where each is found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import Refused, require_extra
from fedley.core.places import data_folder
from fedley.core.text import NOT_COMPARABLE
from fedley.data.downloads import download_checksummed
from fedley.data.hub import download_from_hub
from fedley.data.members import files_under
from fedley.data.official import IDX_FILES
from fedley.data.rows import Rows

DIGITS = "digits"
FASHION_MNIST = "fashion-mnist"
TINY_IMAGENET = "tinyimagenet"
TOY_MOLECULES = "toy-molecules"
SHAKESPEARE = "shakespeare"

SYSTEM_FOLDERS = (Path("/usr/share/datasets"), Path("/usr/local/share/datasets"))
#: The idx files hold numbers only.
CLASS_NAMES = {
    FASHION_MNIST: (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    )
}


@dataclass(frozen=True)
class _Named:
    description: str
    #: The training and test samples of the full set, where scores on it are published.
    sizes: tuple[int, int] | None = None
    hub_id: str | None = None
    #: Without a hub id, its files by their checksums, and where those are downloaded from, if anywhere.
    files: Mapping[str, str] = field(default_factory=dict)
    mirrors: tuple[str, ...] = ()


#: As its authors publish them, in the order of `IDX_FILES`.
_FASHION_MNIST_MD5 = (
    "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "25c81989df183df01b3e8a0aad5dffbe",
    "bef4ecab320f06d8554ea6380940ec79",
    "bb300cfdad3c16e7a12a480ee83cd310",
)
_GITHUB = "https://raw.githubusercontent.com"
_OGB = "snap.stanford.edu/ogb/data/graphproppred/csv_mol_download/"
_NAMED = {
    DIGITS: _Named("1,797 handwritten digits, 10 classes, 8×8 grey; built in."),
    FASHION_MNIST: _Named(
        "70,000 pictures of clothing, 10 classes, 28×28 grey.",
        (60_000, 10_000),
        files={f"{file}.gz": f"md5:{md5}" for file, md5 in zip(IDX_FILES, _FASHION_MNIST_MD5, strict=True)},
        mirrors=(
            f"{_GITHUB}/zalandoresearch/fashion-mnist/master/data/fashion/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ),
    ),
    "cifar10": _Named("60,000 photos, 10 classes, 32×32 colour.", (50_000, 10_000), "uoft-cs/cifar10"),
    "cifar100": _Named("60,000 photos, 100 classes, 32×32 colour.", (50_000, 10_000), "uoft-cs/cifar100"),
    "svhn": _Named(
        "99,289 house-number digits, 10 classes, 32×32 colour.", (73_257, 26_032), "ufldl-stanford/svhn/cropped_digits"
    ),
    TINY_IMAGENET: _Named(
        "110,000 photos from ImageNet, 200 classes, 64×64 colour.",
        (100_000, 10_000),
        files={"tiny-imagenet-200.zip": "md5:90528d7ca1a48142e341f4ef8d21d0de"},
        mirrors=("https://cs231n.stanford.edu/", "http://cs231n.stanford.edu/"),
    ),
    SHAKESPEARE: _Named(
        "Lines from Shakespeare's plays, 99 speakers as clients; the label is the next character.",
        files={"input.txt": "sha256:86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"},
        mirrors=(f"{_GITHUB}/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/",),
    ),
    TOY_MOLECULES: _Named("A few hundred made-up molecules, 4 made-up assays; built in, for trying things out."),
    "molpcba": _Named(
        "437,929 molecules, 128 PubChem assays, with OGB's scaffold split. The download is unverified.",
        # As TensorFlow Datasets records it. OGB publishes no checksum.
        files={"pcba.zip": "sha256:0bb12da2f3ec8b0bb80564114a6174fad2df6a3a0d3c19470b3a27813a7d4e53"},
        mirrors=(f"https://{_OGB}", f"http://{_OGB}"),
    ),
    "pcba-subset": _Named(
        "Meta-MolNet's 21,835 PCBA molecules, 128 assays; from a local copy only.", files={"pcba_subset.csv.gz": ""}
    ),
    "tox21": _Named(
        "8,014 molecules, 12 toxicity assays, as in MoleculeNet. The download is unverified.",
        files={"tox21.csv.gz": "sha256:48b34e4e59a2bae6f95734cd206c1869ab355f50a5e50bb7371a21f861d5e297"},
        mirrors=(f"{_GITHUB}/deepchem/deepchem/fbe3b911a94a6eb8c84c1a9e7ac67a472c49ea80/datasets/",),
    ),
}
MOLECULE_SETS = (TOY_MOLECULES, "molpcba", "pcba-subset", "tox21")
NAMED_DATASETS: Mapping[str, str] = MappingProxyType({name: known.description for name, known in _NAMED.items()})


def require_rdkit() -> None:
    require_extra("Reading SMILES", "molecules", "rdkit")


def read_digits() -> dict[str, NDArray[np.uint8]]:
    # Importing scikit-learn takes seconds, far longer than reading the file that its load_digits reads.
    package = find_spec("sklearn")
    assert package and package.origin  # noqa: PT018
    rows = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", delimiter=",").astype(np.uint8)
    return {"images": rows[:, :-1].reshape(-1, 8, 8), "labels": rows[:, -1]}


def find_published(name: str) -> tuple[Path, list[Path]]:
    """The data set's folder and files, which are downloaded if they are nowhere on this machine."""
    for parent in filter(None, (data_folder(), *SYSTEM_FOLDERS)):
        if (folder := (parent / name).absolute()).is_dir() and (files := files_under(folder)):
            return folder, files
    known = _NAMED[name]
    if name in MOLECULE_SETS:  # each is one file, so they may share a folder
        own = f"molecules/{min(known.files)}"
        if (data := data_folder()) and (file := (data / own).absolute()).is_file():
            return file, [file]
        if not known.mirrors:
            raise Refused(
                f"{name} is not on this machine, and has no download. Save it as {own} in the folder that "
                "FEDLEY_DATA names; docs/molecules.md says where it is from."
            )
    remedy = f"Try again, or put its files in a folder {name} and set FEDLEY_DATA to that folder's parent."
    if known.hub_id:
        return download_from_hub(known.hub_id, remedy)
    return download_checksummed(name, known.mirrors, known.files, remedy)


def noting_subset(rows: Rows) -> Rows:
    """Say so if a data set bears a published name without its size."""
    full = _NAMED[rows.name].sizes if rows.name in _NAMED else None
    train, test = int((~rows.is_test).sum()), int(rows.is_test.sum())
    if full is None or (train, test) == full:
        return rows
    all_train, all_test = full
    if train <= all_train and test <= all_test:
        sizes = (
            f"A subset of {rows.name}: {train:,} of the full set's {all_train:,} training samples and {test:,} of its "
            f"{all_test:,} test samples."
        )
    else:
        sizes = f"Not the published {rows.name}, which has {all_train:,} training and {all_test:,} test samples."
    return rows.noting(f"{sizes} {NOT_COMPARABLE}")
