"""Finding a backbone's files, in a folder or on the Hugging Face Hub, and telling which revision they are."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from fedley.core.errors import Refused, missing_extra

CONFIG = "config.json"
PREPROCESSOR = "preprocessor_config.json"
_WEIGHTS = "model*.safetensors"
#: All that is ever downloaded or read: no code, and no pickle.
_FILES = (CONFIG, PREPROCESSOR, _WEIGHTS, "model.safetensors.index.json")
_HUB_ID = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)


@dataclass(frozen=True)
class Weights:
    #: A hub id, or a folder's full path.
    name: str
    #: The hub's commit, or a digest of the folder's files.
    revision: str
    folder: Path


def local_folder(backbone: str) -> Path | None:
    folder = Path(backbone).expanduser()
    return folder.absolute() if backbone and folder.is_dir() else None


def local_files(backbone: str) -> list[Path]:
    """The files that make up a folder's model. A hub id has none."""
    folder = local_folder(backbone)
    return sorted(file for pattern in _FILES for file in folder.glob(pattern) if file.is_file()) if folder else []


def require_transformers() -> None:
    if find_spec("transformers") is None:
        raise missing_extra("--backbone", "backbones")


def find_weights(backbone: str, revision: str | None = None) -> Weights:
    """`backbone` is a folder, OWNER/NAME or OWNER/NAME@REVISION. `revision` is the one that a run recorded."""
    if folder := local_folder(backbone):
        weights = Weights(str(folder), _digest(local_files(backbone)), folder)
    elif hub_id := _HUB_ID.fullmatch(backbone.removeprefix("hf:")):
        folder = _snapshot(hub_id["name"], revision or hub_id["revision"])
        weights = Weights(hub_id["name"], folder.name, folder)
    else:
        raise Refused(
            f"The backbone {backbone} is neither a folder nor a Hugging Face id. Give a folder that "
            "save_pretrained wrote, or an id such as facebook/dinov2-small."
        )
    if not _is_complete(folder):
        raise Refused(
            f"The backbone {backbone} needs {CONFIG} and model.safetensors. Other weight files could run code "
            "when read: save the model again with save_pretrained, or choose another."
        )
    if revision not in (None, weights.revision):
        raise Refused(f"The backbone {backbone} has changed since the run. Restore its files, or train again.")
    return weights


def _is_complete(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and any(folder.glob(_WEIGHTS))


def _digest(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()[:40]


def _snapshot(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(offline: bool) -> Path:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(_FILES), local_files_only=offline))

    # A copy on this machine wins, so that a new commit on the hub never changes features midway through a study.
    with suppress(OSError, ValueError):
        if _is_complete(folder := fetch(offline=True)):
            return folder
    require_transformers()
    try:
        return fetch(offline=False)
    except Exception as error:  # the Hub's client passes on the errors of whichever HTTP library it uses
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise Refused(
            f"The backbone {name} is not a folder here, and Hugging Face did not give it: {reason}. Check the id "
            "and the network; for a private or gated model, set HF_TOKEN."
        ) from None
