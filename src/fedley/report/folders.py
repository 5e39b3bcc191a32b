"""One study from the folders of several, or of single runs."""

import os
from collections.abc import Sequence
from pathlib import Path

from fedley.core.errors import FedleyError, Refused, cannot_write, some_of
from fedley.core.stream_settings import StreamSettings
from fedley.records.run import CONFIG, IDENTITY, REPORT, ROUNDS, Run
from fedley.records.study import RESULTS, RUNS, STUDIES, STUDY, StudyIndex, StudyList, StudyRun
from fedley.report.comparison import Comparison
from fedley.report.formatting import setting_name
from fedley.report.merging import OTHER_STREAM, merged
from fedley.report.outcomes import read_studies, read_study


def is_run_folder(folder: Path) -> bool:
    return (folder / CONFIG).exists() and (folder / ROUNDS).exists()


def unwritable(path: Path, error: OSError) -> FedleyError:
    return cannot_write(path, error, "Check the folder's permissions.")


def gather(folders: Sequence[Path], out: Path) -> None:
    """Write the index of a study in `out`, whose runs stay where they are."""
    own = [RUNS] if (out / STUDY).exists() else [RESULTS, REPORT, "figures", "tables"]
    if taken := [name for name in (STUDIES, IDENTITY, *own) if (out / name).exists()]:
        raise Refused(f"{out} holds other work ({some_of(taken)}). Give --out a folder of its own.")
    if (listed := StudyList.find((place := out.resolve()).parent)) and place.name in listed.studies:
        raise Refused(f"{out} holds other work (a study of {place.parent}). Give --out a folder of its own.")
    indexes = [index for folder in folders for index in _indexes(folder, out)]
    index = merged(out, indexes)
    _check_streams(index, indexes)
    try:
        out.mkdir(parents=True, exist_ok=True)
        index.save(out)
        record_winners(out)
    except OSError as error:
        raise unwritable(out, error) from None


def record_winners(folder: Path) -> None:
    """Write into a study's index which arm wins at each point, by the rule of its report."""
    study = read_study(folder, "")
    study.index.model_copy(update={"winners": Comparison(study).winners}).save(folder)


def _indexes(folder: Path, out: Path) -> list[StudyIndex]:
    """With the runs' folders as they are reached from `out`, which need not exist yet."""

    def reached(path: Path) -> str:
        return Path(os.path.relpath(path.resolve(), out.resolve())).as_posix()

    if is_run_folder(folder):
        config = Run(folder).config
        arm = str(config["method"])
        entry = StudyRun(arm=arm, seed=config["seed"], point={}, folder=reached(folder))
        return [StudyIndex(arms=[arm], baseline=arm, varied={}, runs=[entry])]
    studies = read_studies(folder)
    for study in studies:
        for entry in study.index.runs:
            entry.folder = entry.folder and reached(folder / study.name / entry.folder)
    return [study.index for study in studies]


def _check_streams(index: StudyIndex, sources: Sequence[StudyIndex]) -> None:
    if OTHER_STREAM in index.varied:
        raise Refused(
            "The folders' runs of one seed and setting are on different streams, so they cannot be paired. Run them "
            "on the same --stream file, or report on each folder alone."
        )
    differing = [key for key in index.varied if key in StreamSettings.model_fields and key not in sources[0].varied]
    arms_at: dict[str, set[str]] = {}
    for entry in index.runs:
        arms_at.setdefault(repr(entry.point), set()).add(entry.arm)
    # The same methods on other streams make a grid. Other methods on other streams were meant to be compared.
    if differing and not set.intersection(*arms_at.values()) and len(index.arms) > max(map(len, arms_at.values())):
        raise Refused(
            f"The folders hold different methods on different streams ({some_of(map(setting_name, differing))} "
            "differs), so their runs cannot be paired. Run the methods with the same settings, or report on each "
            "folder alone."
        )
