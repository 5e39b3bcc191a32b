"""Reading a run folder."""

import html
import json
import tomllib
from functools import cached_property
from pathlib import Path
from typing import Any

from fedley.core.config import CONFIG_FORMAT
from fedley.core.errors import Damaged, Refused
from fedley.core.files import check_format, read_json

RUN_FORMAT = 1

CONFIG = "config.toml"
STREAM = "stream.json"
SCHEMA = "schema.json"
SPLIT = "split.json"
ROUNDS = "rounds.jsonl"
SUMMARY = "summary.json"
REPLICATES = "replicates.json"
MODEL = "model.safetensors"
PERSONAL = "personal.safetensors"
CLIENTS = "clients.csv"
COEFFICIENTS = "coefficients.csv"
EXAMPLES, EXAMPLE_PICTURES = "examples.json", "examples.png"
REPORT = "report.html"
IDENTITY = "identity.json"
CHECKPOINT = "checkpoint"
ADAPTER = "adapter"
TRACKER = "tracker.json"


class Run:
    """A run, as its folder holds it. Each file is read when first asked for."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        if not (self.folder / CONFIG).is_file():
            raise Refused(f"{folder} is not a run folder: it has no {CONFIG}. Name the --out folder of a run.")

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def _repr_html_(self) -> str:
        """For notebooks: the summary's numbers."""
        summary = self.summary if self.ended else {"method": self.config.get("method"), "status": "unfinished"}
        rows = "".join(
            f"<tr><th>{html.escape(key)}</th><td>{value:{'.4g' if type(value) is float else ','}}</td></tr>"
            for key, value in summary.items()
            if type(value) in (int, float) and key != "format" and (value or not key.endswith(("_seconds", "_samples")))
        )
        title = html.escape(f"{summary['method']}, {summary['status']}, in {self.folder}")
        return f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{title}</b></p><table>{rows}</table></div>'

    @property
    def ended(self) -> bool:
        """Whether the run finished or diverged; `summary["status"]` says which."""
        return (self.folder / SUMMARY).is_file()

    @cached_property
    def config(self) -> dict[str, Any]:
        """Every setting, with a table for each part."""
        try:
            config = tomllib.loads((self.folder / CONFIG).read_text(encoding="utf-8"))
        except ValueError as error:
            raise Damaged(f"{self.folder / CONFIG} is damaged ({error}). Restore it from a copy.") from None
        check_format(config.get("format", CONFIG_FORMAT), CONFIG_FORMAT, self.folder / CONFIG)
        return config

    @cached_property
    def summary(self) -> dict[str, Any]:
        if not self.ended:
            raise Refused(f"The run in {self.folder} has not finished. Repeat its command to resume it.")
        return read_json(self.folder / SUMMARY, RUN_FORMAT)

    @cached_property
    def replicates(self) -> dict[str, Any]:
        """The final scores without each block of the test rows. It is empty if the run has none."""
        path = self.folder / REPLICATES
        return read_json(path, RUN_FORMAT) if path.is_file() else {}

    @cached_property
    def examples(self) -> list[dict[str, str]]:
        """For generation and segmentation, the few test samples that the report shows."""
        path = self.folder / EXAMPLES
        return list(read_json(path, RUN_FORMAT)["examples"]) if path.is_file() else []

    @cached_property
    def stream(self) -> dict[str, Any]:
        """What stream.json holds, as a dict. `fedley.stream(**run.config)` gives it as a `Stream`."""
        return read_json(self.folder / STREAM, RUN_FORMAT)

    @cached_property
    def rounds(self) -> list[dict[str, Any]]:
        """A record for each round that has ended."""
        _ = self.config  # its format is theirs too
        path = self.folder / ROUNDS
        # What follows the last line break is a line that a kill cut short.
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise Damaged(f"{path} is damaged ({error}). Restore it from a copy.") from None
