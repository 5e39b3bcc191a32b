"""Each round's numbers, for TensorBoard."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedley.core.errors import missing_extra
from fedley.records.run import Run
from fedley.targets import SCORES

FOLDER = "tensorboard"
_SCALARS = ("epsilon", "loss", *SCORES, "seen_score", "bytes_up", "bytes_down", "synthetic_samples")


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise missing_extra("--tensorboard", "tensorboard")


@contextmanager
def logging_rounds(folder: Path) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Starts again from rounds.jsonl, so that a resumed run shows each round once."""
    from torch.utils.tensorboard import SummaryWriter

    for stale in (folder / FOLDER).glob("events.out.tfevents.*"):
        stale.unlink()
    with SummaryWriter(str(folder / FOLDER), flush_secs=5) as writer:

        def log(record: Mapping[str, Any]) -> None:
            values = {key: record.get(key) for key in _SCALARS} | record.get("notes", {})
            for key, value in (values | {"returned": len(record["returned"])}).items():
                if isinstance(value, int | float):
                    writer.add_scalar(key, value, record["round"])

        for record in Run(folder).rounds:
            log(record)
        yield log
