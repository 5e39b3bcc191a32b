"""The contract that every method keeps, for your own parts as for Fedley's.

def test_my_part():
    fedley.testing.check_contract(["fedprox", MyPart()])
"""

import atexit
import contextlib
import copy
import itertools
import os
import re
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

from fedley.core.config import gather
from fedley.core.display import Display
from fedley.core.errors import Refused
from fedley.data import Dataset
from fedley.engine.secret import FEWEST_CHARACTERS, SECRET_VARIABLE
from fedley.executors.pool import Pool, first_ended
from fedley.records.run import MODEL, Run
from fedley.runs.population import populate
from fedley.runs.progress import OnRound
from fedley.runs.request import read_request
from fedley.runs.run import execute

__all__ = ["check_contract"]

#: Small, and as awkward as a stream gets: empty clients, dropout, and every client on a task of its own.
_AWKWARD = {
    "data": "digits",
    "model": "mlp",
    "clients": 8,
    "alpha": 0.1,
    "tasks": 3,
    "rho": 1,
    "participation": 0.7,
    "dropout": 0.25,
    "rounds": 2,
    "device": "cpu",
}
_TIMES = re.compile("(?!simulated).*_seconds")
_WHERE_STATE_GOES = (
    "Keep what must last in client.state or server.state, never on the part or in a global, and draw random "
    "numbers from client.rng() or server.rng()."
)


def check_contract(method: object, **settings: Any) -> None:
    """Raise `AssertionError` unless the method gives the same bits however it is run. It takes a few seconds.

    On a stream with empty clients, dropout and ρ = 1, two workers must equal one, and a run that is stopped
    after every round and resumed in another process must equal an unbroken one. `method` and `settings` are as
    for `fedley.run`.
    """
    values = _AWKWARD | settings | {"method": method}
    if values["tasks"] == 1:
        values["rho"] = 0
    dataset = populate(read_request(gather(None, values))).dataset
    with tempfile.TemporaryDirectory(prefix="fedley-contract-") as scratch:
        unbroken = _run(values, dataset, Path(scratch, "one"))
        with _two_workers() as pool:
            shared = _run(values, dataset, Path(scratch, "two"), pool=pool)
            if pool.size < 2:
                raise AssertionError("The method or the model cannot be sent to a worker. The warning above says why.")
        _require_same(unbroken, shared, "Two workers and one")
        with _two_workers() as pool:
            resumed = _with_stops(values, dataset, Path(scratch, "resumed"), pool)
        _require_same(unbroken, resumed, "A resumed run and an unbroken one")


def _run(
    values: dict[str, Any], dataset: Dataset, out: Path, on_round: OnRound | None = None, pool: Pool | None = None
) -> Run:
    # A resumed run gets a fresh part, as it would in a new process.
    fresh = values | {"method": copy.deepcopy(values["method"]), "workers": 1}
    request = read_request(gather(None, fresh))
    # Private runs are equal only if they share a secret. These are thrown away, so it need not be hidden.
    with mock.patch.dict(os.environ, {SECRET_VARIABLE: "0" * FEWEST_CHARACTERS}):
        return execute(request, out, Display(quiet=True), on_round, pool, populate(request, dataset), charts=False)


@cache
def _kept_pool() -> Pool:
    """Kept for the next check, since starting a worker takes longer than a check does."""
    pool = Pool(2)
    atexit.register(pool.close)
    return pool


@contextlib.contextmanager
def _two_workers() -> Iterator[Pool]:
    """After an error the worker may be dead or still at work, so the next check gets another."""
    try:
        yield _kept_pool()
    except BaseException:
        _kept_pool().close()
        _kept_pool.cache_clear()
        raise


class _Stop(BaseException):
    pass


def _with_stops(values: dict[str, Any], dataset: Dataset, out: Path, pool: Pool) -> Run:
    """Two processes take turns, so that nothing but the checkpoint can carry a round over to the next."""
    for round in itertools.count(1):
        arguments = round, values | {"checkpoint_every": 1}, dataset, out
        try:
            ended = first_ended([pool.submit(_up_to, *arguments)]).result() if round % 2 else _up_to(*arguments)
        except Refused as error:
            raise AssertionError(
                f"The run cannot be resumed in another process ({error}) {_WHERE_STATE_GOES}"
            ) from None
        if ended:
            break
    return Run(out)


def _up_to(round: int, values: dict[str, Any], dataset: Dataset, out: Path) -> bool:
    """Whether the run has ended."""

    def stop(record: dict[str, Any]) -> None:
        if record["round"] >= round:
            raise _Stop

    with contextlib.suppress(_Stop):
        _run(values, dataset, out, stop)
        return True
    return False


def _require_same(expected: Run, found: Run, pair: str) -> None:
    places = [
        f"round {ours['round']}'s {key}"
        for ours, theirs in zip(expected.rounds, found.rounds, strict=True)
        for key in ours | theirs
        if ours.get(key) != theirs.get(key)
    ]
    places += [key for key, value in expected.summary.items() if not _TIMES.match(key) and value != found.summary[key]]
    if (expected.folder / MODEL).read_bytes() != (found.folder / MODEL).read_bytes():
        places.append("the final model")
    if places:
        raise AssertionError(f"{pair} differ, first in {places[0]}. {_WHERE_STATE_GOES}")
