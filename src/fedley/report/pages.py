"""Writing the report.html of a run or a study. A study also gets results.csv, fedley.bib, figures/ and tables/."""

import base64
import logging
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from markupsafe import Markup

from fedley.core.files import write_file
from fedley.core.text import counted
from fedley.records.run import REPORT, Run
from fedley.records.study import RESULTS, Claims, StudyList
from fedley.report import findings
from fedley.report.blocks import Block, Bullets, Folded, Paragraph, Plot, has_content
from fedley.report.citations import REFERENCES, bibtex
from fedley.report.comparison import Comparison
from fedley.report.folders import unwritable
from fedley.report.outcomes import read_run, read_studies
from fedley.report.results import results_csv, rows_of
from fedley.report.sections import SECTIONS
from fedley.report.sections.claims import verdicts
from fedley.report.sections.results import opening, scores_table
from fedley.report.style import MOST_SERIES, PAGE_WIDTH, Style, series_styles
from fedley.report.table import ReportTable
from fedley.report.table_files import latex, markdown
from fedley.report.template import Figure, Section, blocks_html, exported_files, page_html

log = logging.getLogger(__name__)

_MOST_ROWS_UNFOLDED, _MOST_ROWS_IN_A_NOTEBOOK = 30, 60
#: To an inch, so that a figure as wide as a paper's page fills the 920 pixels of a report's.
_PIXELS = 920 / PAGE_WIDTH
_TWO_ABREAST = Style(width=0.49 * PAGE_WIDTH)
_WITHOUT_FIGURES = "This page has no figures, to save time. To draw them, run fedley report DIR on its folder."
_METHOD = [
    "A seed fixes the test rows, the stream, the initial weights and the cohorts for every method alike, so "
    "differences are paired. Intervals join the spread between seeds with a jackknife over the test rows, or their "
    "groups, as Obuchowski and Rockette do. They are cut to the score’s range, and one run gives none.",
    "A leader wins when its 95% interval against every rival lies above zero. Otherwise, since it is picked among k "
    "methods, it is clearly ahead of one rival only at the level 1 − 0.05 / (k − 1). Each setting is judged alone, so "
    "of many settings a few may look clear by chance.",
    "Where seeds were added until the result was clear, the results were looked at up to L times. Each 0.05 above is "
    "then divided by L, so that the intervals and the verdict hold wherever the study stopped.",
    "Intervals speak of more data from the same source. They cover the luck of the training rows only in part.",
    f"{REFERENCES}, beside this page, has BibTeX for the published methods and data that were used.",
]


def write_run_report(run: Run, *, charts: bool = True) -> Path:
    """Write the page of a finished, diverged or unfinished run, as a study of one.

    Figures take longer than a tiny run does, so whoever makes many runs leaves them out.
    """
    comparison = Comparison(read_run(run))
    sections = _Exports(_TWO_ABREAST, None, draws=charts).sections(comparison)
    sections.insert(1, Section("", [] if charts else [Paragraph(_WITHOUT_FIGURES, "caption")]))
    subtitle = f"Model {run.config.get('model', 'unnamed')}, seed {run.config.get('seed', 0)}"
    subtitle += f"; {comparison.stream.shape}" if comparison.stream else ""
    return _write(run.folder, page_html(findings.title([comparison]), subtitle, sections), {})


def write_study_report(folder: str | Path, style: Style | None = None) -> Path:
    """Report on a study, or on a folder of studies and claims, and return the page."""
    folder, style = Path(folder), style or Style()
    studies, claims = read_studies(folder), Claims.find(folder)
    values = [str(value) for study in studies for each in study.index.varied.values() for value in each]
    style.check([arm for study in studies for arm in study.index.arms], values)
    comparisons = [Comparison(study) for study in studies]
    files: dict[str, str | bytes] = {RESULTS: results_csv(rows_of(studies))}
    files[REFERENCES] = bibtex(one.run for study in studies for one in study.outcomes if one.run)

    sections = [Section("", [*map(_Exports(style, files).table, verdicts(claims))])] if claims else []
    if len(comparisons) > 1:
        headlines = Bullets([f"{one.study.name}: {findings.headline(one)}" for one in comparisons])
        sections.append(Section("The studies in brief", [headlines]))
    runs = sum(len(study.outcomes) for study in studies)
    subtitle = f"{counted(len(studies), 'study', 'studies')}, {counted(runs, 'run')}"
    for comparison, prefix in zip(comparisons, _prefixes([study.name for study in studies]), strict=True):
        if prefix:
            sections.append(Section(comparison.study.name, [Paragraph(findings.extent(comparison), "caption")]))
        else:
            subtitle = findings.extent(comparison)
        sections += _Exports(style, files, prefix).sections(comparison)
    if scores := dict.fromkeys(score for comparison in comparisons for score in comparison.scores):
        meanings = " ".join(f"{score.title}: {score.meaning}." for score in scores)
        sections.append(Section("How to read this", [Bullets([meanings, *_METHOD])]))
    listed = StudyList.find(folder)
    title = (listed and listed.title) or findings.title(comparisons, has_claims=bool(claims))
    return _write(folder, page_html(title, subtitle, sections), files)


def study_html(folder: Path) -> str:
    """A study as a notebook shows it: the findings and the scores, in the notebook's own style."""
    comparison = Comparison(read_studies(folder, with_earlier=False)[0])
    table = replace(scores_table(comparison, brief=True).head(_MOST_ROWS_IN_A_NOTEBOOK), name="")
    blocks = [*filter(has_content, opening(comparison)), table, Paragraph(f"The whole report is in {folder}.")]
    # Jupyter would otherwise take two $ in users' labels for mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{blocks_html(blocks)}</div>'


@dataclass
class _Exports:
    """Readies blocks for the page, and collects the files that hold its tables and figures too."""

    style: Style
    #: None for a run, whose folder gets only the page.
    files: dict[str, str | bytes] | None
    #: The start of the files' names, for one study of several.
    prefix: str = ""
    draws: bool = True
    #: The methods that figures show, and a sentence on what they leave out.
    methods: tuple[Sequence[str], str] = ((), "")

    def sections(self, comparison: Comparison) -> list[Section]:
        found, self.methods = [], _drawn_methods(comparison, self.style.highlight)
        for title, section in SECTIONS.items():
            blocks: list[Block | Figure] = []
            for block in filter(has_content, section(comparison)):
                blocks += self.plots(block) if isinstance(block, Plot) else [self.table(block)]
            found.append(Section(title, blocks, 3 if self.prefix else 2))
        return found

    def table(self, table: Block) -> Block:
        """Export a table, and fold it if it is long. Other blocks pass unchanged."""
        if not isinstance(table, ReportTable):
            return table
        title = f"The {table.name or 'full'} table ({len(table.rows):,} rows)"
        if table.name and self.files is not None:
            table = replace(table, name=self.prefix + table.name)
            self.files[f"tables/{table.name}.md"] = markdown(table)
            self.files[f"tables/{table.name}.tex"] = latex(table, maths=self.style.maths)
        else:
            table = replace(table, name="")
        return Folded(title, table) if len(table.rows) > _MOST_ROWS_UNFOLDED else table

    def plots(self, plot: Plot) -> list[Figure]:
        """The plot as a figure, unless the page has none."""
        if not self.draws:
            return []
        # Only here, since it loads matplotlib.
        from fedley.report.plotting import drawn, house_style, rendered

        methods, note = self.methods
        with house_style(self.style):
            figure, left_out = drawn(plot, series_styles(methods, self.style.highlight))
            svg, *exported = rendered(figure, ["svg"] if self.files is None else ["svg", "png", "pdf"])
        name = "" if self.files is None else self.prefix + plot.name
        if self.files is not None:
            contents = zip(("png", "pdf", "csv"), (*exported, results_csv(plot.data).encode()), strict=True)
            self.files.update({f"figures/{name}.{suffix}": content for suffix, content in contents})
        caption, pixels = plot.caption + left_out + note * ("method" in plot.data[0]), figure.get_figwidth() * _PIXELS
        return [Figure(Markup(base64.b64encode(svg).decode()), round(pixels), caption, name)]


def _drawn_methods(comparison: Comparison, highlight: str | None) -> tuple[list[str], str]:
    """The baseline and as many of the best arms as can be told apart, and a note on what figures leave out."""
    baseline, best = comparison.index.baseline, comparison.best_arms()
    kept = sorted(best, key=lambda label: label not in (baseline, highlight))[:MOST_SERIES]
    note = f" Of {len(best)} methods, the baseline and the best are shown." if len(kept) < len(best) else ""
    if len(comparison.plotted) < sum(any(arm.shown for arm in one.arms) for one in comparison.settings):
        note += " Settings that have another score are left out."
    return [label for label in dict.fromkeys([baseline, *comparison.index.arms]) if label in kept], note


def _write(folder: Path, page: str, files: Mapping[str, str | bytes]) -> Path:
    try:
        if files:
            _export(folder, files)
        write_file(folder / REPORT, page)
    except OSError as error:
        raise unwritable(folder / REPORT, error) from None
    return folder / REPORT


def _export(folder: Path, files: Mapping[str, str | bytes]) -> None:
    earlier = exported_files(folder / REPORT)
    # What the last report exported and this one does not would otherwise pass for current.
    for stale in earlier - files.keys():
        (folder / stale).unlink(missing_ok=True)
    for name, content in files.items():
        path, new = folder / name, content.encode() if isinstance(content, str) else content
        path.parent.mkdir(exist_ok=True)
        if name not in {*earlier, RESULTS} and path.is_file() and (old := path.read_bytes()) != new:
            write_file(kept := path.with_stem(f"{path.stem}-kept-{zlib.crc32(old):08x}"), old)
            log.warning("The report writes its own %s, so the file that was there is now %s.", name, kept)
        write_file(path, new)


def _prefixes(names: Sequence[str]) -> list[str]:
    """For each study, a start for its files' names that is safe in a path and in LaTeX, and is its alone."""
    slugs = [re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:60] for name in names]
    return [
        "" if not name else f"{slug}-" if slug and slugs.count(slug) == 1 else f"{slug or 'study'}_{number}-"
        for number, (name, slug) in enumerate(zip(names, slugs, strict=True), 1)
    ]
