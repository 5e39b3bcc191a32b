"""`fedley report`."""

from pathlib import Path
from typing import Annotated

import typer

from fedley.cli.output import point_to, show
from fedley.core.errors import Refused


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="A run's or a study's folder, or several.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A folder for one report on them all.")] = None,
    highlight: Annotated[str | None, typer.Option(metavar="ARM", help="The arm to draw heavier than the rest.")] = None,
    width: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Of the figures: page (7 inches), column (3.3) or inches.")
    ] = None,
    maths: Annotated[bool, typer.Option("--maths", help="Set what stands between two $ in labels as maths.")] = False,
) -> None:
    """Rebuild a report from a folder's files, or make one from several folders."""
    from fedley.records.run import Run
    from fedley.report.folders import gather, is_run_folder
    from fedley.report.outcomes import is_study_folder
    from fedley.report.pages import write_run_report, write_study_report
    from fedley.report.style import Style, inches
    from fedley.report.terminal import run_table, study_view

    style = Style(inches(width or "page"), maths, highlight)
    for folder in folders:
        if not (is_run_folder(folder) or is_study_folder(folder)):
            raise Refused(f"{folder} holds neither a run nor a study. Name the --out folder of run, compare or demo.")
    if out is not None:
        gather(folders, out)
    elif len(folders) > 1:
        raise Refused("A report on several folders needs one of its own. Add --out DIR.")
    folder = out or folders[0]
    if is_run_folder(folder):
        if style != Style():
            raise Refused("--highlight, --width and --maths are for a study's figures. Add --out DIR to make one.")
        page = write_run_report(Run(folder))
        show(run_table(Run(folder)))
    else:
        page = write_study_report(folder, style)
        show(study_view(folder))
    point_to("Report", page)
