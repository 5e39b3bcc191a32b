"""BibTeX for the methods and data that runs used. An entry's `keywords` name what it is cited for."""

import re
from collections.abc import Iterable
from pathlib import Path

from fedley.records.run import Run
from fedley.report.scores import is_continual

#: Not references.bib, which a paper in the same folder may have already.
REFERENCES = "fedley.bib"


def bibtex(runs: Iterable[Run]) -> str:
    used = {name for run in runs for name in _used(run)}
    entries = (Path(__file__).parent / "templates" / "references.bib").read_text(encoding="utf-8").split("\n\n")
    return "\n".join(f"{entry.strip()}\n" for entry in entries if used & _keywords(entry))


def _used(run: Run) -> list[str]:
    summary = run.summary
    names = [*summary.get("method", "").split("+"), f"data:{summary.get('data')}", run.config.get("trainable", "")]
    return names + ["hero"] * is_continual(summary)


def _keywords(entry: str) -> set[str]:
    return set(re.findall(r"keywords = \{(.*)\}", entry)[0].split(", "))
