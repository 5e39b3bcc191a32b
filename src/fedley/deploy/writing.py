"""From a config to a Flower app's folder."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import tomli_w

from fedley.core.config import CONFIG_FORMAT
from fedley.core.errors import Refused
from fedley.core.files import write_file
from fedley.core.text import printable
from fedley.core.version import VERSION
from fedley.deploy.options import ServerOptions
from fedley.deploy.own_code import portable
from fedley.deploy.rules import check_deploys, deployed_values, needs_proxy
from fedley.records.run import CONFIG
from fedley.runs.recipe import build_method, settings_of
from fedley.runs.request import AT_THE_SITES, IN_MEMORY, read_request

PROJECT, _MODULE = "pyproject.toml", "fedley_app"


@dataclass(frozen=True)
class App:
    folder: Path
    options: ServerOptions
    needs_proxy: bool
    #: What was dropped, by name.
    notes: list[str]


def write_app(values: Mapping[str, Any], folder: Path, sites: int) -> App:
    """`values` are a config's. Nothing is written if any is refused."""
    values = {key: value for key, value in values.items() if value not in (IN_MEMORY, AT_THE_SITES)}
    request = read_request(values)
    check_deploys(method := build_method(request))
    kept, notes = deployed_values(values, request.settings)
    own_files: dict[str, Path] = {}
    # Folders are named in full.
    kept |= request.settings.model_dump(include=kept.keys() & {"model", "backbone"})
    kept["method"] = "+".join(portable(str(part), own_files) for part in request.parts)
    kept |= {key: portable(kept[key], own_files) for key in ("model", "generator") if _names_code(kept.get(key, ""))}
    # As the parts have them, so that a generator's files are named in full and pinned by their digest.
    for part in method.parts:
        kept |= {f"{part.name}.{key}": value for key, value in settings_of(part).items()}

    name = re.sub(r"^[^a-z]+", "", re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower()))[:32].strip("-") or "app"
    options = ServerOptions.read({"out": f"runs/{name}", "sites": sites})
    app = App(folder, options, needs_proxy(method), notes)
    templates = files("fedley.deploy") / "templates"
    readme = jinja2.Template(
        (templates / "README.md.txt").read_text("utf-8"), trim_blocks=True, keep_trailing_newline=True
    )
    contents: dict[str, str | bytes] = {place: source.read_bytes() for place, source in own_files.items()}
    contents[f"{_MODULE}.py"] = (templates / "app.py.txt").read_text("utf-8")
    contents[CONFIG] = tomli_w.dumps({"format": CONFIG_FORMAT, **kept})
    # First, since it marks the folder as one that may be written again.
    contents = {PROJECT: _project(name, options, sorted(contents))} | contents
    # The prefix keeps clear of Flower's own connections, such as local.
    contents["README.md"] = readme.render(
        vars(app), notes=[*map(printable, notes)], name=name, link=f"fedley-{name}", version=VERSION
    )
    _check_replaceable(folder)
    try:
        for place, content in contents.items():
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            write_file(folder / place, content)
    except OSError as error:
        raise Refused(f"Cannot write in the folder {folder}: {error.strerror}. Choose another --out.") from None
    return app


def _names_code(setting: str) -> bool:
    return ":" in setting and not setting.startswith("hf:")


def _project(name: str, options: ServerOptions, bundled: list[str]) -> str:
    app = {
        "publisher": "fedley",
        # Flower would otherwise send every JSON file in the folder to every node.
        "fab-include": [f"/{place}" for place in bundled],
        "components": {"serverapp": f"{_MODULE}:server", "clientapp": f"{_MODULE}:client"},
        "config": {key.replace("_", "-"): value for key, value in options},
    }
    project = {
        "name": name,
        "version": "1.0.0",
        "description": "Written by fedley deploy",
        "license": "LicenseRef-Unstated",
        # Flower may install what is named here from PyPI, where a package called fedley is not ours.
        "dependencies": [],
    }
    return tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})


def _check_replaceable(folder: Path) -> None:
    if not folder.is_dir() or not any(folder.iterdir()):
        return
    try:
        is_app = tomllib.loads((folder / PROJECT).read_text("utf-8"))["tool"]["flwr"]["app"]["publisher"] == "fedley"
    except (OSError, ValueError, KeyError, TypeError):
        is_app = False
    if not is_app:
        raise Refused(f"{folder} holds other files than an app of `fedley deploy`. Choose another --out.")
