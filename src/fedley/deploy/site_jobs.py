"""The engine's jobs, as a site runs them on its own samples and its own state."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from fedley.deploy.ledger import fit_within_budget
from fedley.deploy.messages import Terms
from fedley.deploy.options import SiteOptions
from fedley.deploy.outliers import is_huge
from fedley.deploy.plans import site_plan
from fedley.deploy.replies import TurnReply, frozen_size
from fedley.deploy.scores import ScoreReply, site_sums
from fedley.deploy.site_data import SiteData
from fedley.deploy.site_masks import UNMASKED, site_masks
from fedley.deploy.site_states import SiteStates
from fedley.deploy.wire import SafeRefusal
from fedley.engine import jobs
from fedley.engine.federation import Federation
from fedley.engine.masking import update_terms
from fedley.engine.messages import Broadcast, TurnInput, TurnResult
from fedley.engine.plan import Plan
from fedley.engine.prediction import Query, predict
from fedley.engine.turn import Turn, TurnGroup
from fedley.executors.pool import Pool
from fedley.parts.state import State
from fedley.records.run import CHECKPOINT, MODEL
from fedley.runs.fine_tuning import export_adapters
from fedley.runs.model_file import save_model
from fedley.runs.request import Request
from fedley.runs.results import client_memory
from fedley.training.hardware import training_precision, worker_conditions
from fedley.updates.weights import RunningMean, Weights

#: A turn's result, more entries for its reply, and what is to be masked.
_Work = tuple[TurnResult, dict[str, Any], dict[str, Any] | None]


def run_job(asked: dict[str, Any], request: Request, data: SiteData, options: SiteOptions) -> dict[str, Any]:
    terms = Terms(**asked["terms"])
    plan = site_plan(request, data.dataset(terms.format, terms.member), terms)
    states, masks = SiteStates(folder := options.folder(terms.run)), site_masks(request, options, terms.run)
    weights = Weights(*(vector.to(plan.device) for vector in asked["broadcast"]["weights"]))
    broadcast = Broadcast(**asked["broadcast"] | {"weights": weights, "secret": None})
    given = TurnInput(**asked["given"] | {"states": states.load(asked["state"])})
    with worker_conditions():
        own = plan.runtime.network.weights()
        if [*map(len, own)] != [*map(len, weights)] or not np.isclose(frozen_size(plan), asked["frozen"], 1e-6, 0):
            raise SafeRefusal("Its model is not the server's. Install the same versions of PyTorch and of the model.")
        if asked["step"] == "score":
            return _score(plan, Query(broadcast, asked["with_tasks"], True), given, asked["constant"], folder)
        if asked["step"] == "train":
            result, more, summed = _train(plan, broadcast, given, masks is not None, options, terms.run)
        else:
            result, more, summed = _hook(plan, (broadcast, *asked["hook"]), given, masks is not None, "mask" in asked)
    masked = masks.mask(asked, summed) if masks and summed is not None else {}
    if result.states and result.fault is None:
        more["state"] = states.save(given.states | result.states, broadcast.round, asked["state"])
    return dict(TurnReply.of(result, **more)) | masked


def _hook(plan: Plan, shared: Any, given: TurnInput, masks: bool, is_total: bool) -> _Work:
    if masks and is_total:
        (result,), sums = jobs.sum_hook(plan, shared, [given])
        return result, {}, sums if result.weight else None
    (result,) = jobs.run_hook(plan, shared, [given])
    # Such a part runs without the site's consent only because it is masked.
    if masks and plan.method.part(shared[1]).made_of_sums and any(result.messages.values()):
        raise SafeRefusal(UNMASKED)
    return result, {}, None


@torch.no_grad()
def _train(plan: Plan, broadcast: Broadcast, given: TurnInput, masks: bool, options: SiteOptions, run: str) -> _Work:
    group = TurnGroup(plan.runtime, broadcast)
    with training_precision(plan.device, plan.settings.precision), Turn(group, given) as turn:
        fit_within_budget(turn, options, run)
        result, sent = jobs.send_update(turn)
        if sent is None or result.fault:
            return result, {}, None
        if masks:  # the site then weighs and checks its own update
            result = jobs.receive_update(turn, result, sent, own := RunningMean())
            if (change := jobs.as_change(plan, broadcast, own).mean) is None:
                return result, {}, None
            if is_huge(broadcast.weights, change, group.config.lr * result.steps):
                return replace(result, loss=None, messages={}, states={}), {"huge": True}, None
            return result, {}, update_terms(plan, broadcast, result, change)
        network = turn.model()
        update: dict[str, Any] = {
            name: network.layout.shared_part(vector, name) for name, vector in network.weights()._asdict().items()
        }
        if sent.encoded is not None:
            update["parameters"] = sent.encoded
        return result, {"update": update, "pull": turn.pull}, None


def _score(plan: Plan, query: Query, given: TurnInput, constant: np.ndarray, folder: Path) -> dict[str, Any]:
    dataset, rows = plan.dataset, np.arange(len(plan.scored))
    outputs: np.ndarray | None = np.zeros((0, len(constant)), np.float32)
    if len(rows):
        outputs = predict(plan, query, (rows, given if plan.method.personal else None))
    if outputs is None:
        return {"diverged": True}
    is_final = query.broadcast.round == plan.settings.rounds * plan.stream.stages
    sums = site_sums(dataset.target, dataset.train.y_true, dataset.test.y_true, outputs, constant, is_final)
    memory = _save_model(plan, query.broadcast, given, folder)
    return dict(ScoreReply(samples=len(rows), trainer=plan.runtime.trainer.name, **sums, **memory))


def _save_model(plan: Plan, broadcast: Broadcast, given: TurnInput, folder: Path) -> dict[str, Any]:
    """Save the model file of a run whose one client is this site. Returns the size of what the site keeps."""
    with Pool(1) as pool, TemporaryDirectory(dir=folder) as scratch:
        pool.bind(plan, print)
        (Path(scratch) / CHECKPOINT).mkdir()
        federation = Federation(plan, pool, Path(scratch))
        federation.round = broadcast.round
        federation.enter_stage(broadcast.stage)
        federation.model.load(broadcast.weights)
        federation.states |= {name: State(values, plan.device) for name, values in broadcast.server_states.items()}
        for name, values in given.states.items():
            federation.store.put(given.client, name, values)
        save_model(folder / MODEL, federation)
        export_adapters(folder, plan.spec.module)
        return client_memory(federation)
