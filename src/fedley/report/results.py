"""A row a run, and results.csv."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedley.core.text import spreadsheet_text
from fedley.report.formatting import one_line, setting_value
from fedley.report.outcomes import Outcome, Study, read_studies
from fedley.report.scores import SCORES
from fedley.targets import TARGETS

# Named, not recognised by type, because a diverged run has null in their place.
_NOT_SCALAR = {
    *(key for kind in TARGETS.values() for key in kind.details),
    *("round_seconds", "part_seconds", "part_round_seconds", "data_notes", "assumes", "task_aware", "proxy"),
    *("bad_clients", "privacy", "protocol", "versions", "intervals", "calibration"),
    *("constant_scores", "best_constant_scores", "per_client_constant"),
}
_RENAMED = {"method": "recipe", "score": "metrics.score"}


def study_rows(folder: str | Path) -> list[dict[str, Any]]:
    """A row for each run of the latest command, all with the same keys; what a run lacks is None."""
    return rows_of(read_studies(Path(folder), with_earlier=False))


def rows_of(studies: Sequence[Study]) -> list[dict[str, Any]]:
    rows = [_row(study, outcome) for study in studies for outcome in study.outcomes]
    leading = [
        *(["study"] if any(study.name for study in studies) else []),
        "method",
        "seed",
        "fold",
        *(key for study in studies for key in study.index.varied),
        *(key for study in studies for tuned in study.index.tuned for key in tuned.chosen),
        "status",
        *(score.key for score in SCORES),
        "score",
        "ranked_on",
    ]
    trailing = ["version", "reason", "folder"]
    others = [key for row in rows for key in row if key not in trailing]
    columns = list(dict.fromkeys([*leading, *others, *trailing]))
    return [{column: row.get(column) for column in columns} for row in rows]


def results_csv(rows: Sequence[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, rows[0] if rows else ("method", "seed", "status")))
    writer.writerows(map(_cell, row.values()) for row in rows)
    return text.getvalue()


def _row(study: Study, outcome: Outcome) -> dict[str, Any]:
    entry, summary, ranked_on = outcome.entry, outcome.summary, study.ranked_on(outcome).key
    row = {
        _RENAMED.get(key, key): value
        for key, value in summary.items()
        if key != "format" and key not in _NOT_SCALAR and not isinstance(value, list | dict)
    }
    for table in ("task_aware", "proxy", "privacy", "protocol"):
        row |= {f"{table}.{key}": value for key, value in (summary.get(table) or {}).items()}
    for tuned in study.index.tuned:
        if tuned.is_for(entry):
            row |= tuned.chosen
    return {
        **row,
        **entry.point,
        **({"study": study.name} if study.name else {}),
        "method": entry.arm,
        "seed": entry.seed,
        "fold": entry.fold,
        "status": outcome.status,
        "score": summary.get(ranked_on) if outcome.status == "finished" else None,
        "ranked_on": ranked_on,
        "version": outcome.version,
        "reason": outcome.reason,
        "folder": study.folder_of(outcome),
    }


def _cell(value: Any) -> Any:
    """The value, such that no spreadsheet runs it as a formula."""
    if value is None or isinstance(value, int | float):
        return value
    return spreadsheet_text(one_line(setting_value(value)))
