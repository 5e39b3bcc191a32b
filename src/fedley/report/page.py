"""A self-contained HTML page, made of a few kinds of block."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup

from fedley.core.errors import FedleyError, cannot_write
from fedley.core.files import write_file
from fedley.core.version import VERSION
from fedley.report.citations import REFERENCES
from fedley.report.table import ReportTable, Strong
from fedley.report.wording import one_line

_TEMPLATES = Path(__file__).parent / "templates"
_EXPORTED = re.compile(r'<span class="files">((?:figures|tables)/[\w-]+)(\.\w+(?:, \.\w+)+)</span>')


@dataclass(frozen=True)
class Paragraph:
    text: str
    #: `lead` for the answer, `notice` for what the reader must not miss.
    style: str = ""


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Tiles:
    """Headline numbers, each as (name, value, meaning)."""

    items: Sequence[tuple[str, str, str]]


@dataclass(frozen=True)
class Figure:
    drawing: Markup
    caption: str
    #: The stem of the files under `figures/`, if there are any.
    name: str = ""
    #: Whether it needs the page's whole width.
    wide: bool = True


@dataclass(frozen=True)
class Folded:
    """Blocks that stay closed on screen until they are asked for."""

    title: str
    blocks: Sequence["Block"]


Block = Paragraph | Bullets | Tiles | Figure | ReportTable | Folded


@dataclass(frozen=True)
class Section:
    """A heading with its blocks. It is left out if it has none."""

    title: str
    blocks: Sequence[Block]
    #: 2, or 3 inside one study of several.
    level: int = 2


def write_page(path: Path, title: str, subtitle: str, sections: Sequence[Section]) -> Path:
    shown = [section for section in sections if section.blocks]
    html = _template().render(title=title, subtitle=subtitle, sections=shown, version=VERSION)
    try:
        write_file(path, html)
    except OSError as error:
        raise unwritable(path, error) from None
    return path


def exported_files(page: Path) -> set[str]:
    """The files that an earlier page names as its own."""
    html = page.read_text(encoding="utf-8", errors="replace") if page.is_file() else ""
    names = {stem + suffix for stem, suffixes in _EXPORTED.findall(html) for suffix in suffixes.split(", ")}
    return names | {REFERENCES} if REFERENCES in html else names


def unwritable(path: Path, error: OSError) -> FedleyError:
    return cannot_write(path, error, "Check the folder's permissions.")


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else one_line(value),
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    environment.tests["strong"] = lambda cell: isinstance(cell, Strong)
    stylesheet = Markup((_TEMPLATES / "page.css").read_text(encoding="utf-8"))
    source = (_TEMPLATES / "page.html").read_text(encoding="utf-8")
    return environment.from_string(source, globals={"stylesheet": stylesheet})
