"""A paper's studies at one scale, and then its claims."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedley.core.errors import Refused, unknown_name
from fedley.records.study import Claims
from fedley.report.outcomes import read_studies
from fedley.studies.claims.judging import check_claims, judge
from fedley.studies.claims.preset import SCALES, Preset
from fedley.studies.experiment import Experiment
from fedley.studies.parsing import parse_settings


def reproduction(path: Path, scale: str, out: Path | None, execution: Mapping[str, Any]) -> Experiment:
    """`execution` holds settings that change no result, such as `workers`."""
    if scale not in SCALES:
        raise unknown_name("scale", scale, SCALES)
    preset = Preset(path)
    if scale not in preset.scales:
        raise Refused(f"{path} has no {scale} scale. Add a table such as [{scale}.study.main], or choose another.")
    check_claims(preset)
    folder = (out or Path("runs", f"{path.stem}-{scale}")).expanduser()
    grids = preset.grids(scale, parse_settings(execution))

    def write_claims() -> None:
        studies = {study.name: study for study in read_studies(folder)}
        Claims(
            scale=scale,
            departures=preset.departures(scale),
            published_settings=preset.scales[scale].published,
            assumed_settings=preset.scales[scale].assumed,
            claims=[judge(preset, claim, scale, grids, studies) for claim in preset.claims],
        ).save(folder)

    return Experiment(folder, grids, path.stem, preset.title, conclude=write_claims)
