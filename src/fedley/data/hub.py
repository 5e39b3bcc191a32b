"""Data sets on the Hugging Face Hub, named OWNER/NAME[/FOLDER][@REVISION]. Their scripts are never run."""

import hashlib
import logging
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from fedley.core.errors import Refused, first_line, some_of
from fedley.core.files import PARTIAL_SUFFIX
from fedley.core.hub_models import HUB_PREFIX
from fedley.data import limits
from fedley.data.downloads import ATTEMPTS, TIMEOUT_SECONDS, downloaded
from fedley.data.members import PICTURE_LIST, PICTURE_SUFFIXES
from fedley.data.split_names import split_named

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)+", re.ASCII)
_REVISION = re.compile(r"@(refs/(?:convert|pr)/\w+|\w[\w.-]*)", re.ASCII)
#: The first of these kinds that a repository holds is the one that is read.
_FILE_KINDS = ((".parquet",), (".csv", ".tsv", ".csv.gz", ".tsv.gz"), (".zip",), PICTURE_SUFFIXES)

# A warning is the lowest level that is shown unasked, and a long download must not look like a hang.
log = logging.getLogger(__name__)


def download_from_hub(given: str, remedy: str) -> tuple[Path, list[Path]]:
    pinned, hub_id = _REVISION.search(given), _REVISION.sub("", given, count=1)
    if not _HUB_ID.fullmatch(hub_id):
        raise Refused(
            f"{HUB_PREFIX}{given} is not a data set id. Write {HUB_PREFIX}OWNER/NAME, with @REVISION to pin one."
        )
    return downloaded("hf+" + given.replace("/", "+"), partial(_fetch, hub_id, pinned[1] if pinned else None, remedy))


def _fetch(hub_id: str, revision: str | None, remedy: str, folder: Path) -> list[Path]:
    from huggingface_hub import HfApi, hf_hub_url

    owner, name, *inside = hub_id.split("/")
    repository = f"{owner}/{name}"
    try:
        listing = HfApi().dataset_info(repository, revision=revision, files_metadata=True, timeout=TIMEOUT_SECONDS)
        by_name = {file.rfilename: file for file in listing.siblings or ()}
        files = [by_name[name] for name in _data_files(list(by_name), repository, inside)]
        limits.check_unpacked_bytes(sum(file.size or 0 for file in files), hub_id, limits.MAX_UNPACKED_BYTES)
        if wanted := [file for file in files if not _is_whole(folder / file.rfilename, file)]:
            log.warning("Downloading %s from %s", some_of((file.rfilename for file in wanted), 3), repository)
        for file in wanted:
            url = hf_hub_url(repository, file.rfilename, repo_type="dataset", revision=listing.sha)
            _download(url, folder / file.rfilename, file)
    except Refused:
        raise
    except Exception as error:  # the Hub's client passes on the errors of whichever HTTP library it uses
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
            at = f" at the revision {revision}" if revision else ""
            raise Refused(
                f"Hugging Face has no data set {repository}{at} that you may read. "
                "Check the id; for a private or gated one, set HF_TOKEN."
            ) from None
        raise Refused(f"Cannot download {repository} from Hugging Face: {first_line(error)}. {remedy}") from None
    return [folder / file.rfilename for file in files]


def _download(url: str, target: Path, listed: Any) -> None:
    """Goes on from where an earlier run stopped, whereas hf_hub_download would start again."""
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    target.parent.mkdir(parents=True, exist_ok=True)
    begun = target.with_name(f".{target.name}{PARTIAL_SUFFIX}")
    for _ in range(ATTEMPTS):
        with begun.open("ab") as file:
            if (size := file.tell()) < listed.size:
                http_get(url, file, resume_size=size, headers=build_hf_headers(), expected_size=listed.size)
        if _is_whole(begun, listed):
            begun.replace(target)
            return
        begun.unlink()
    raise OSError(f"{listed.rfilename} does not match its checksum")


def _is_whole(file: Path, listed: Any) -> bool:
    from pooch import file_hash

    if not file.is_file():
        return False
    if listed.lfs:
        return bool(file_hash(str(file)) == listed.lfs.sha256)
    content = file.read_bytes()  # a small file, kept in git and named by git's hash
    return bool(hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest() == listed.blob_id)


def _data_files(names: Sequence[str], repository: str, inside: Sequence[str]) -> list[str]:
    paths = [
        path
        for path in map(PurePosixPath, names)
        if path.parts[: len(inside)] == tuple(inside) and not path.is_absolute() and ".." not in path.parts
    ]
    by_kind = [[path for path in paths if path.name.lower().endswith(endings)] for endings in _FILE_KINDS]
    parquet, tables, _, pictures = by_kind
    lists = [path for path in tables if path.name.lower() == PICTURE_LIST]
    found = next(filter(None, by_kind), [])
    if pictures and not parquet and (lists or found is pictures):
        return sorted(map(str, lists + pictures))
    if not found:
        raise Refused(
            f"{'/'.join([repository, *inside])} holds no Parquet, CSV or zip files, and no pictures. "
            "Check the id, or download the data yourself and give its path."
        )
    splits = {path: split_named(*reversed(path.parts[len(inside) :])) for path in found}
    if "train" in splits.values():
        found = [path for path in found if splits[path]]
    versions = {"/".join(part for part in path.parts[:-1] if not split_named(part)) for path in found}
    if "/".join(inside) in versions:
        found = [path for path in found if all(map(split_named, path.parts[len(inside) : -1]))]
    elif len(versions) > 1:
        raise Refused(
            f"{repository} holds several data sets: {some_of(sorted(versions), 10)}. "
            f"Name one, as in {HUB_PREFIX}{repository}/{min(versions)}."
        )
    return sorted(map(str, found))
