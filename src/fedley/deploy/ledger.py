"""What a site has spent of its persons' privacy. It keeps the account itself, so no request can undo it.

A run has one file, with its plan and the last round that was trained. The noise of a round comes from a secret that is
drawn for that round and then forgotten.
"""

import hashlib
import json
import math
import secrets
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedley.core.files import replacing
from fedley.deploy.options import SiteOptions
from fedley.deploy.wire import SafeRefusal
from fedley.engine.tensor_files import load_groups, save_groups
from fedley.engine.turn import Turn


def fit_within_budget(turn: Turn, options: SiteOptions, run: str) -> None:
    """Train, if the plan has room for it. The last round may be asked for again, and gets the same model."""
    if (part := turn.method.local_mechanism) is None:
        turn.fit()
        return
    spending = turn.spending(part)
    last = spending.rounds * len(spending.stages)
    if not 1 <= turn.round <= last or turn.stage != (turn.round - 1) // spending.rounds:
        raise SafeRefusal(f"Its privacy budget has no round {turn.round} in stage {turn.stage}.")
    # One stage with a given noise can be extended.
    plan = json.dumps(asdict(spending) | ({"rounds": None} if last == spending.rounds else {}))
    entry: dict[str, Any] = {"plan": plan, "epsilon": part.epsilon_after(spending, last), "delta": part.delta}
    path = options.folder("privacy") / f"{hashlib.sha256(run.encode()).hexdigest()[:32]}.safetensors"
    with FileLock(path.with_name(".lock")):
        kept, before = load_groups(path) if path.exists() else ({}, entry | {"round": 0})
        if before["plan"] != plan or before["round"] > turn.round:
            raise SafeRefusal(
                f"It has spent the privacy of {before['round']} rounds of this run, and can neither repeat them "
                "nor change their plan. Start a new run."
            )
        if before["round"] == turn.round:
            turn.prepare()
            turn.model().parameters.copy_(kept["model"]["parameters"])
            return
        _check_budget(options, path, entry)
        turn.secret = secrets.token_bytes(32)
        turn.fit()
        with replacing(path, durable=True) as scratch:
            save_groups(scratch, {"model": {"parameters": turn.model().parameters}}, entry | {"round": turn.round})


def _check_budget(options: SiteOptions, own: Path, entry: dict[str, Any]) -> None:
    """A run takes all of its plan from the budget as it begins. The ε and the δ of several runs add up."""
    if options.epsilon is None:
        return
    others = [load_groups(path, [])[1] for path in own.parent.glob("*.safetensors") if path != own]
    for key, limit in (("epsilon", options.epsilon), ("delta", options.delta)):
        if entry[key] > (left := max(0, limit - math.fsum(each[key] for each in others))) * (1 + 1e-9):
            raise SafeRefusal(
                f"The run needs {key} = {entry[key]:.3g}, and {left:.3g} is left of the {key} in its node config. "
                f"Lower dp-sgd.{key}, or have its owner raise that."
            )
