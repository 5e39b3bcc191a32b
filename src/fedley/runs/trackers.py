"""A run's settings, rounds and final scores, for TensorBoard, MLflow or Weights & Biases.

Where the last two keep them is set in their own ways, such as MLFLOW_TRACKING_URI and WANDB_MODE.
"""

import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from filelock import FileLock

from fedley.core.config import flatten
from fedley.core.display import Display
from fedley.core.errors import RunFailed, first_line, missing_extra
from fedley.core.files import read_if_whole, write_json
from fedley.core.places import cache_folder
from fedley.core.settings import Settings
from fedley.records.run import RUN_FORMAT, TRACKER, Run
from fedley.targets import SCORES

if TYPE_CHECKING:
    from fedley.engine.plan import Plan

_TOTALS = ("epsilon", *SCORES, "bytes_up", "bytes_down", "synthetic_samples", "simulated_seconds")
_OF_A_ROUND = ("loss", "seen_score", *_TOTALS)

Numbers = Mapping[str, float]


class Tracker(Protocol):
    #: Where to look, for the user.
    place: str
    #: The last round that it holds already.
    logged: int

    def log(self, values: Numbers, round: int) -> None: ...

    def close(self, final: Numbers, finished: bool) -> None: ...


class _TensorBoard:
    def __init__(self, plan: "Plan", folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.place, self.logged = str(folder / "tensorboard"), 0
        for stale in Path(self.place).glob("events.out.tfevents.*"):
            stale.unlink()
        self._writer = SummaryWriter(self.place, flush_secs=5)

    def log(self, values: Numbers, round: int) -> None:
        for key, value in values.items():
            self._writer.add_scalar(key, value, round)

    def close(self, final: Numbers, finished: bool) -> None:
        self.log(final, 0)
        self._writer.close()


class _MLflow:
    def __init__(self, plan: "Plan", folder: Path) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self._mlflow, self.place, own = mlflow, mlflow.get_tracking_uri(), _run_id(plan, folder)
        # A study's workers would each make the database and the experiment at once, which MLflow does not survive.
        with FileLock(cache_folder() / "mlflow.lock"):
            found = mlflow.search_runs(filter_string=f"tags.fedley_run = '{own}'", output_format="list")
        # Nested, so that a run which the user has begun is left open.
        run = mlflow.start_run(found[0].info.run_id if found else None, run_name=folder.name, nested=True)
        self._id, self.logged = run.info.run_id, int(run.data.metrics.get("round", 0))
        if not found:
            mlflow.log_params(flatten(plan.config))
            mlflow.set_tag("fedley_run", own)

    def log(self, values: Numbers, round: int) -> None:
        named = {re.sub(r"[^\w./ -]", "_", key): value for key, value in values.items()}
        self._mlflow.log_metrics(named | {"round": round} if round else named, round, run_id=self._id)

    def close(self, final: Numbers, finished: bool) -> None:
        try:
            self.log(final, 0)
        finally:
            self._mlflow.end_run("FINISHED" if finished else "FAILED")


class _WandB:
    def __init__(self, plan: "Plan", folder: Path) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # The run's own numbers only: nothing of the console, the machine or the user's code.
        settings = wandb.Settings(
            silent=True, console="off", disable_git=True, save_code=False, x_disable_meta=True, x_disable_stats=True
        )
        self._run = wandb.init(
            id=_run_id(plan, folder),
            name=folder.name,
            config=flatten(plan.config),
            resume="allow",
            reinit="create_new",
            settings=settings,
        )
        self.place, self.logged = self._run.settings.run_url or self._run.settings.sync_dir, self._run.step - 1

    def log(self, values: Numbers, round: int) -> None:
        self._run.log(dict(values), step=round, commit=True)

    def close(self, final: Numbers, finished: bool) -> None:
        self._run.summary.update(dict(final))
        self._run.finish(exit_code=0 if finished else 1)


#: Each name is also that of its extra and of its module.
_TRACKERS: dict[str, Callable[["Plan", Path], Tracker]] = {
    "tensorboard": _TensorBoard,
    "mlflow": _MLflow,
    "wandb": _WandB,
}


def trackers_of(settings: Settings) -> list[str]:
    return [name for name in _TRACKERS if name == settings.tracker or (name == "tensorboard" and settings.tensorboard)]


def require_trackers(settings: Settings) -> None:
    for name in trackers_of(settings):
        # A folder of logs with the module's name is found too, but has no origin.
        if not getattr(find_spec(name), "origin", None):
            raise missing_extra(f"--tracker {name}" if name == settings.tracker else "--tensorboard", name)


@contextmanager
def tracking(name: str, plan: "Plan", folder: Path, display: Display) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Gives the function to call with each round's record. It first catches up on rounds.jsonl."""
    try:
        tracker = _TRACKERS[name](plan, folder)
    except Exception as error:
        raise RunFailed(
            f"Cannot log to {name}: {first_line(error)}. Mend that or leave the tracker out; the same command then "
            "resumes."
        ) from error
    # An address may hold a password.
    display.say(f"Logging to {name} in {re.sub(r'://.*@', '://', tracker.place)}.")
    failed = False

    @contextmanager
    def training_goes_on() -> Iterator[None]:
        nonlocal failed
        try:
            yield
        except Exception as error:
            if not failed:
                display.warn(f"Logging to {name} stopped: {first_line(error)}. The run's folder has all its results.")
            failed = True

    def log(record: Mapping[str, Any]) -> None:
        if not failed and record["round"] > tracker.logged:
            values = {key: record.get(key) for key in _OF_A_ROUND} | record.get("notes", {})
            with training_goes_on():
                tracker.log(_numbers(values | {"returned": len(record["returned"])}), record["round"])

    summary: Mapping[str, Any] = {}
    finished = False
    try:
        for record in Run(folder).rounds:
            log(record)
        yield log
        summary = run.summary if (run := Run(folder)).ended else {}
        finished = summary.get("status") != "diverged"
    finally:
        final = _numbers({f"final/{key}": summary.get(key) for key in (*_TOTALS, *summary.get("metrics", ()))})
        with training_goes_on():
            tracker.close(final, finished)


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    return {key: float(value) for key, value in values.items() if isinstance(value, int | float)}


def _run_id(plan: "Plan", folder: Path) -> str:
    """The same for a resumed run. An extended one gets another, since MLflow lets no setting change."""
    own = str(read_if_whole(folder / TRACKER, RUN_FORMAT).get("id"))
    if not re.fullmatch("[0-9a-f]{32}", own):
        own = uuid.uuid4().hex
        write_json(folder / TRACKER, {"format": RUN_FORMAT, "id": own})
    return f"{own}-{plan.settings.rounds}"
