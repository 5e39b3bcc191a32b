"""Taking charge of a run folder without harming what is in it."""

import errno
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import tomli_w
from filelock import FileLock, Timeout

from fedley.core.config import CONFIG_FORMAT
from fedley.core.errors import NO_ROOM, FedleyError, Refused, RunFailed, cannot_write, first_line, some_of
from fedley.core.files import PARTIAL_SUFFIX, read_if_whole, read_json, write_file, write_json
from fedley.core.version import VERSION, gives_same_results
from fedley.records import migrations
from fedley.records.identity import Identity
from fedley.records.run import (
    ADAPTER,
    CHECKPOINT,
    CLIENTS,
    COEFFICIENTS,
    CONFIG,
    EXAMPLE_PICTURES,
    EXAMPLES,
    IDENTITY,
    MODEL,
    PERSONAL,
    REPLICATES,
    REPORT,
    ROUNDS,
    RUN_FORMAT,
    SCHEMA,
    SPLIT,
    STREAM,
    SUMMARY,
    TRACKER,
)
from fedley.records.study import STUDY

if TYPE_CHECKING:
    from fedley.engine.plan import Plan

LOCK = ".lock"
_OWN_NAMES = (
    CONFIG,
    STREAM,
    SCHEMA,
    SPLIT,
    ROUNDS,
    SUMMARY,
    REPLICATES,
    CLIENTS,
    COEFFICIENTS,
    EXAMPLES,
    EXAMPLE_PICTURES,
    MODEL,
    PERSONAL,
    REPORT,
    CHECKPOINT,
    STUDY,
)
_NO_MEMORY = re.compile("can't allocate memory|not enough memory|out of memory")

Status = Literal["new", "unfinished", "shorter", "ended"]


def default_folder(plan: "Plan") -> Path:
    """The folder under runs/ that is named after the run. A shorter run than the one there goes beside it."""
    data, method, identity = Path(plan.dataset.name).stem, plan.method.name, plan.identity
    name, rounds = re.sub(r"[^\w+.-]+", "-", f"{data}-{method}-{identity.short_digest}"), identity.settings["rounds"]
    # `run_status` names any damage.
    with suppress(Refused, KeyError, TypeError):
        if read_json(Path("runs", name, IDENTITY), RUN_FORMAT)["settings"]["rounds"] > rounds:
            name += f"-{rounds}-rounds"
    return Path("runs", name)


class Occupied(Refused):
    """The folder holds something else than this run. The arguments are the cause and the remedy."""

    def __str__(self) -> str:
        return " ".join(self.args)


def run_status(folder: Path, identity: Identity) -> Status:
    """How far the folder has come with this run. Refuses one that holds anything else. Writes nothing."""
    # In this order, since another shard may be beginning the run, and writes its identity first.
    names = (*_OWN_NAMES, ADAPTER) if identity.settings.get("trainable") == "lora" else _OWN_NAMES
    taken = [name for name in names if (folder / name).exists()]
    if not (folder / IDENTITY).exists():
        if taken:
            raise Occupied(f"{folder} is not a run's folder, yet it has {some_of(taken)}.", "Choose another --out.")
        return "new"
    stored = read_json(folder / IDENTITY, RUN_FORMAT)
    if version := other_results(folder):
        raise Occupied(
            f"{folder} holds a run of Fedley {version}, whose results may not be those of this version, {VERSION}.",
            "Choose another --out to train it again, or install that version to go on with it.",
        )
    try:
        differences = identity.differences(stored)
        more_rounds = identity.settings["rounds"] > stored["settings"]["rounds"]
    except (AttributeError, KeyError, TypeError):
        raise Refused(f"{folder / IDENTITY} is damaged. Restore it, or choose another --out.") from None
    if differences.keys() == {"rounds"}:
        if more_rounds and identity.extensible:
            return "shorter"
        differences["rounds"] += ", and rounds can only be added, to a run of one task with a constant lr_schedule"
        if part := identity.budgeted:
            differences["rounds"] += (
                f" and no {part}.epsilon, which its rounds have spent (with {part}.noise it can go on)"
            )
    if "data_digest" in differences and migrations.has_earlier_split(stored):
        version = stored.get("split") or migrations.release_of(stored)
        raise Occupied(
            f"{folder} holds a run of Fedley {version}, and the data's content differs. If you have not changed the "
            "data, that release misread it, as CHANGELOG.md explains. A finished run still reports and predicts.",
            f"Choose another --out to train it again, or install {version} to go on with it.",
        )
    if differences:
        raise Occupied(
            f"{folder} holds another run: {some_of(differences.values(), 3)}.",
            "Choose another --out, or go back to what made that run to resume it. --overwrite replaces it.",
        )
    return "ended" if (folder / SUMMARY).exists() else "unfinished"


def other_results(folder: Path) -> str | None:
    """A version that worked in the folder, and whose results this one may not give."""
    return next((version for version in _versions(folder) if not gives_same_results(version)), None)


def reuse_warnings(folder: Path, identity: Identity) -> Iterator[str]:
    """What to know before the folder's run is kept or resumed."""
    if run_status(folder, identity) == "new":
        return
    stored = read_json(folder / IDENTITY, RUN_FORMAT)
    changed = some_of(migrations.changed_parts(stored))
    for version in _versions(folder):
        if version != VERSION and changed:
            yield f"Keeping results of Fedley {version}, in which {changed} leaked more. Train again in another --out."
        elif version != VERSION:
            yield f"Keeping results of Fedley {version}, which this version, {VERSION}, gives too."
    if migrations.has_unchecked_code(stored):
        yield migrations.UNCHECKED_CODE


def _versions(folder: Path) -> list[str]:
    identity, summary = (read_if_whole(folder / name, RUN_FORMAT) for name in (IDENTITY, SUMMARY))
    first = migrations.release_of(identity)
    versions = summary.get("versions", {"fedley": first})
    last = versions.get("fedley") if isinstance(versions, dict) else None
    return sorted({str(version or "(version unknown)") for version in (first, last)})


def lost_identity(folder: Path) -> bool:
    """Whether it holds files of a run, but no longer says of which."""
    has_files = any((folder / name).exists() for name in (IDENTITY, *_OWN_NAMES))
    return has_files and "settings" not in read_if_whole(folder / IDENTITY, RUN_FORMAT)


def exports_adapters(folder: Path) -> bool:
    """Whether the folder's run does. Otherwise an `adapter` in it is the user's."""
    return bool(read_if_whole(folder / IDENTITY, RUN_FORMAT).get("settings", {}).get("trainable") == "lora")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system lets go of the lock when its process ends, however it ends. Without `flock`, there is no lock."""
    # A lock that is only a file would outlast a job killed on another node, and so forbid resuming it.
    lock = FileLock(folder / LOCK, timeout=0, fallback_to_soft=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise Refused(f"Another process is working in {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise cannot_write(f"in the folder {folder}", error, "Choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def explaining_shortage(folder: Path) -> Iterator[None]:
    """Turn a lack of disk space or memory into an error with a remedy."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            raise RunFailed(
                f"There is no room to write in {folder} ({error.strerror}). Free some space; the same "
                "command then resumes from the last checkpoint."
            ) from None
        raise
    except (MemoryError, RuntimeError) as error:
        # PyTorch's allocator for the CPU has no exception class of its own.
        if isinstance(error, FedleyError) or not (isinstance(error, MemoryError) or _NO_MEMORY.search(str(error))):
            raise
        raise RunFailed(
            f"Memory ran out ({first_line(error)}). With more memory or fewer --workers, the same command resumes. "
            "Otherwise lower participation or batch_size, or take a smaller model."
        ) from error


def clear(folder: Path) -> None:
    """Delete a run's own files, and no others. The identity goes last, so that a kill leaves a run's folder."""
    if (folder / IDENTITY).exists():
        with locked(folder):
            (folder / SUMMARY).unlink(missing_ok=True)
            names = (*_OWN_NAMES, *[ADAPTER] * exports_adapters(folder), "tensorboard", TRACKER, IDENTITY)
            for path in (folder / name for name in names):
                if path.is_dir():
                    shutil.rmtree(path)
                path.unlink(missing_ok=True)


def begin(folder: Path, plan: "Plan") -> None:
    """In an order that leaves the folder fit to resume wherever a kill falls."""
    for path in (
        folder / SUMMARY,
        folder / REPLICATES,
        folder / CLIENTS,
        folder / EXAMPLES,
        folder / MODEL,
        folder / PERSONAL,
        folder / REPORT,
        *folder.glob(f".*{PARTIAL_SUFFIX}"),
        *(folder.glob(f"{ADAPTER}/**/adapter_*") if plan.settings.trainable == "lora" else ()),
    ):
        path.unlink(missing_ok=True)
    stored = read_json(folder / IDENTITY, RUN_FORMAT) if (folder / IDENTITY).exists() else None
    write_json(folder / IDENTITY, {"format": RUN_FORMAT, **plan.identity.document(stored)}, durable=True)
    describe(folder, plan)


def describe(folder: Path, plan: "Plan") -> None:
    """Write the files that follow from the plan alone."""
    write_file(folder / CONFIG, tomli_w.dumps({"format": CONFIG_FORMAT, **plan.config}))
    plan.stream.save(folder / STREAM)
    write_json(folder / SCHEMA, {"format": RUN_FORMAT, **plan.dataset.preprocessor.model_dump(mode="json")})
    write_json(folder / SPLIT, {"format": RUN_FORMAT, "held_out": plan.dataset.held_out})
