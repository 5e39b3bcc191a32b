"""The section that shows a few test samples with the model's answers or masks."""

import base64
from collections.abc import Iterator

from fedley.records.run import EXAMPLE_PICTURES
from fedley.report.blocks import Block, Picture
from fedley.report.comparison import Comparison
from fedley.report.table import ReportTable

_LONGEST = 400


def examples(comparison: Comparison) -> Iterator[Block]:
    if not (comparison.single and (run := comparison.single.run) and run.examples):
        return
    if "prompt" in run.examples[0]:
        rows = [[_shortened(text) for text in each.values()] for each in run.examples]
        caption = "Each client’s first test samples, with the greedy answers before and after training."
        yield ReportTable([key.title() for key in run.examples[0]], rows, caption)
    elif (path := run.folder / EXAMPLE_PICTURES).is_file():
        clients = ", ".join(each["client"] for each in run.examples)
        caption = (
            f"The clients’ first test pictures, with the true masks and then the model’s. From the left: {clients}."
        )
        yield Picture(base64.b64encode(path.read_bytes()).decode(), caption)


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} … {text[-_LONGEST // 2 :]}"
