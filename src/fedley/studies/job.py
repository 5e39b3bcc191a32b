"""One run of a study, as it is sent to wherever it trains."""

import contextlib
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedley.core.display import Display
from fedley.core.errors import Diverged, FedleyError
from fedley.data.dataset import Dataset
from fedley.records.identity import Identity
from fedley.runs.population import populate
from fedley.runs.request import Request
from fedley.runs.run import train

if TYPE_CHECKING:
    from fedley.engine.executor import Executor
    from fedley.engine.plan import Plan

ERROR_LOG = "error.txt"


@dataclass(frozen=True)
class Cost:
    """A rough measure of a run, by which runs are ordered and given cores."""

    #: On one core.
    seconds: float
    #: The workers that the run could keep busy.
    useful_cores: int
    #: Whether its generator is a costly one, whose time is not in `seconds`.
    draws: bool


@dataclass(frozen=True, eq=False)
class Job:
    """One run of a study, with all that a worker needs to train it."""

    #: Such as "fedlbw, α = 0.1, seed 0".
    title: str
    request: Request
    dataset: Dataset
    identity: Identity
    #: The content of its config.toml.
    config: dict[str, Any]
    folder: Path
    cost: Cost
    on_gpu: bool
    personal: bool
    metric_digests: dict[str, str]
    #: A CUDA device for each run like it that can go on at once.
    gpus: Sequence[int]

    @property
    def seed(self) -> int:
        return self.request.settings.seed

    @property
    def fold(self) -> int | str | None:
        return self.request.settings.fold


@dataclass(frozen=True)
class JobResult:
    """How a run ended."""

    #: Why the run has no summary. One that diverged has a summary.
    error: str | None = None
    warnings: tuple[str, ...] = ()


class OtherCode(Exception):
    """A worker's import of the user's modules is not the code that the study was planned with."""


def run_job(
    job: Job, executor: "Executor", progress: Display | None = None, after_round: Callable[[], None] | None = None
) -> JobResult:
    """Train or resume a run, so that a fault ends this run alone. Only the study's own process gives `progress`."""
    display = _CollectedWarnings()
    if progress:
        display.on_generation = lambda text: progress.say(f"{job.title}: {text}")
    try:
        plan = _plan_of(job, in_worker=progress is None)
        (job.folder / ERROR_LOG).unlink(missing_ok=True)
        train(plan, job.folder, executor, display, after_round and (lambda _: after_round()), job.request.metrics)
    except OtherCode:
        raise
    except Diverged:
        return JobResult()
    except FedleyError as error:
        return JobResult(str(error))
    except (Exception, SystemExit) as error:
        reason = f"{type(error).__name__}: {error}"
        with contextlib.suppress(OSError):
            (job.folder / ERROR_LOG).write_text(traceback.format_exc(), encoding="utf-8", errors="replace")
            reason += f"; its traceback is in {ERROR_LOG}"
        return JobResult(reason)
    return JobResult(None, tuple(display.warnings))


def _plan_of(job: Job, *, in_worker: bool) -> "Plan":
    """Make the plan of a job again, with its own first weights."""
    from fedley.runs.planning import make_plan
    from fedley.runs.results import metric_digests

    plan = make_plan(job.request, populate(job.request, job.dataset))
    code = plan.identity.digests["code_digest"], metric_digests(job.request.metrics)
    if in_worker and code != (job.identity.digests["code_digest"], job.metric_digests):
        raise OtherCode
    # An earlier run in this process may have changed a variable of the user's.
    digests = plan.identity.digests | {"code_digest": job.identity.digests["code_digest"]}
    # The plan has shown the warnings already.
    return replace(plan, identity=replace(plan.identity, digests=digests), warnings=())


class _CollectedWarnings(Display):
    """A display that shows nothing, and keeps the warnings."""

    def __init__(self) -> None:
        super().__init__(quiet=True)
        self.warnings: list[str] = []

    def warn(self, text: str) -> None:
        self.warnings.append(text)
