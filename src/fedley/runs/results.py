"""What a run leaves once its rounds are over: the model, clients.csv and summary.json."""

import csv
import io
import platform
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from fedley.core.files import read_json, write_file, write_json
from fedley.core.settings import PROXY_KEYS
from fedley.core.text import spreadsheet_text
from fedley.core.version import VERSION
from fedley.engine.checkpoint import History
from fedley.engine.federation import Federation
from fedley.engine.loop import RoundLoop
from fedley.engine.messages import LOCAL_TENSORS, SENT_MODEL
from fedley.engine.plan import Plan
from fedley.engine.totals import Totals
from fedley.parts.state import total_size
from fedley.records import migrations
from fedley.records.run import CLIENTS, COEFFICIENTS, MODEL, RUN_FORMAT, SUMMARY, Run
from fedley.report.scores import score_entries
from fedley.runs.damage import damaged_files
from fedley.runs.examples import write_examples
from fedley.runs.fine_tuning import export_adapters
from fedley.runs.fingerprint import function_digest
from fedley.runs.folder import run_status
from fedley.runs.model_file import save_model
from fedley.runs.proxy_distance import describe_proxy
from fedley.runs.uncertainty import calibration, own_score, write_replicates
from fedley.targets import SCORES
from fedley.targets.scoring import DERIVED, Evaluation, Metric, StageResult, with_nulls

#: The names that a user's metric cannot take.
SUMMARY_KEYS = {
    *SCORES,
    *Totals.__dataclass_fields__,
    *"""format status reason method generator total_rounds target task_aware constant_scores metrics train_samples
    own_scores best_constant_scores per_client_constant intervals calibration coefficients
    test_samples memory_samples memory_bytes drift proxy bad_clients train_seconds eval_seconds checkpoint_seconds
    round_seconds part_seconds part_round_seconds data data_digest data_notes stream_digest assumes protocol personal
    trainer trainer_reason versions epsilon delta privacy""".split(),  # noqa: SIM905
}
#: These have no noise and could tell who was asked, so they are null in a private run's summary.
COHORT_COSTS = (
    *("samples_trained", "synthetic_samples", "simulated_seconds", "memory_samples", "memory_bytes", "drift"),
    *("round_seconds", "part_round_seconds"),
)


def is_complete(folder: Path, plan: Plan, metrics: Mapping[str, Metric]) -> bool:
    """Whether the folder holds this run with nothing left to do."""
    ended = run_status(folder, plan.identity) == "ended"
    return ended and not damaged_files(folder) and has_scores(folder, plan, metrics)


def has_scores(folder: Path, plan: Plan, metrics: Mapping[str, Metric]) -> bool:
    """A finished run that lacks its score or one of these metrics is scored again, from its last checkpoint."""
    summary, score = migrations.summary(read_json(folder / SUMMARY, RUN_FORMAT)), plan.settings.score
    has_metrics = metric_digests(metrics).items() <= summary.get("metrics", {}).items()
    return bool(summary["status"] == "diverged" or (has_metrics and (score in summary or score not in SCORES)))


def write_results(
    folder: Path,
    federation: Federation,
    loop: RoundLoop,
    divergence: str | None,
    metrics: Mapping[str, Metric],
    warn: Callable[[str], None],
    known_at_sites: Mapping[str, Any] | None = None,
) -> None:
    """The summary comes last, since it marks the run as ended. `known_at_sites` replaces or adds to its entries."""
    plan, rounds, scores = federation.plan, Run(folder).rounds, dict.fromkeys((*SCORES, *metrics))
    scores |= dict.fromkeys(plan.dataset.target.scores)
    scores |= dict.fromkeys(("task_aware", "constant_scores", "best_constant_scores", "per_client_constant"))
    scores |= dict.fromkeys(("intervals", "calibration", "coefficients"))
    if divergence is None and (last := loop.evaluation):
        with federation.scored():
            # Personal models have no noise, and show who was asked.
            save_model(folder / MODEL, federation, personal_apart=plan.method.mechanism is not None)
        export_adapters(folder, plan.spec.module)
        write_examples(folder, plan, last)
        scores |= _final_scores(plan, last, loop.history.stages) | (constants := _constants(plan, last))
        write_file(folder / CLIENTS, _clients_table(plan, last, constants["per_client_constant"], rounds))
        labels = plan.scoring.holdout.labels[last.rows]
        scores |= {name: own_score(each, plan.dataset.target, labels, last.outputs) for name, each in metrics.items()}
        scores["intervals"] = write_replicates(folder, plan, last, scores, metrics)
        scores["calibration"] = calibration(plan, last)
        if part := plan.method.holder("coefficients"):
            fitted = part.coefficients(federation.states[part.name])
            write_file(folder / COEFFICIENTS, fitted.csv())
            scores["coefficients"] = fitted.model_dump()
            for warning in fitted.warnings:
                warn(warning)
        if loop.aware_evaluation:
            aware = _final_scores(plan, loop.aware_evaluation, loop.history.aware_stages)
            scores["task_aware"] = {key: aware.get(key) for key in plan.dataset.target.scores}
        if not any(record["returned"] for record in rounds):
            warn("No update was accepted in any round, so the scores are those of the untrained model.")
    summary = summarise(federation, loop.history, rounds, divergence, scores | {"metrics": metric_digests(metrics)})
    withheld = dict.fromkeys(COHORT_COSTS if plan.method.mechanism else ())
    write_json(folder / SUMMARY, summary | dict(known_at_sites or {}) | withheld, durable=True)


def summarise(
    federation: Federation,
    history: History,
    rounds: list[dict[str, Any]],
    divergence: str | None,
    scores: dict[str, Any],
) -> dict[str, Any]:
    plan = federation.plan
    dataset, assumes = plan.dataset, plan.method.assumptions()
    if sentences := [*filter(None, [dataset.pretrained, plan.spec.pretrained, assumes.get("pretrained")])]:
        assumes["pretrained"] = " ".join(sentences)
    drifts = [record["drift"] for record in rounds if record["drift"] is not None]
    trainer, slower_since = plan.runtime.choice
    privacy = federation.guarantee() or {}
    spent = {key: privacy.pop(key, None) for key in ("epsilon", "delta")}
    return {
        "format": RUN_FORMAT,
        "status": "diverged" if divergence else "finished",
        "reason": divergence,
        "method": plan.method.name,
        "generator": getattr(plan.method.holder("generate"), "name", None),
        "total_rounds": federation.round,
        **score_entries(dataset.target),
        **scores,
        "train_samples": len(dataset.train),
        "test_samples": len(plan.scored),
        **asdict(federation.totals),
        **({} if plan.data.conditions.has_clock else {"simulated_seconds": None}),
        **client_memory(federation),
        **spent,
        "privacy": privacy or None,
        "drift": fmean(drifts) if drifts else None,
        "proxy": describe_proxy(plan) if any(getattr(plan.settings, key) is not None for key in PROXY_KEYS) else None,
        "bad_clients": {"noisy": sorted(plan.data.conditions.noisy), "rogue": sorted(plan.data.conditions.rogue)},
        "train_seconds": round(sum(history.round_seconds), 6),
        "eval_seconds": round(history.eval_seconds, 6),
        "checkpoint_seconds": round(history.checkpoint_seconds, 6),
        "round_seconds": [round(seconds, 6) for seconds in history.round_seconds],
        **_part_seconds(history),
        "data": dataset.name,
        "data_digest": dataset.source_digest,
        "data_notes": dataset.notes + dataset.warnings,
        "stream_digest": plan.stream.digest,
        "assumes": assumes,
        "protocol": {
            "metric": dataset.target.scores[0],
            "score_on": plan.settings.score_on,
            "task_id": "task_id" in assumes,
            "pretrained": "pretrained" in assumes,
        },
        "personal": plan.personal,
        "trainer": trainer.name,
        "trainer_reason": slower_since,
        "versions": {
            "fedley": VERSION,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
        },
    }


def metric_digests(metrics: Mapping[str, Metric]) -> dict[str, str]:
    return {name: function_digest(function) for name, function in metrics.items()}


def _final_scores(plan: Plan, last: Evaluation, stages: list[StageResult]) -> dict[str, Any]:
    scores = last.scores | last.details | plan.scoring.over_stages(stages)
    return {key: value for key, value in scores.items() if key in SCORES or key in plan.dataset.target.scores}


def constant_scores(plan: Plan) -> dict[str, float | None]:
    """The scores of a model that ignores its inputs, and gives the answer that suits the training data best."""
    return _of_constant(plan, plan.scoring.constant(np.asarray(plan.dataset.train.y_true)))


def _of_constant(plan: Plan, evaluation: Evaluation) -> dict[str, float | None]:
    scores = evaluation.scores | plan.scoring.over_stages([evaluation.result] * plan.stream.stages)
    return {key: scores[key] for key in (*plan.dataset.target.scores, *DERIVED) if key in scores}


def _constants(plan: Plan, last: Evaluation) -> dict[str, Any]:
    """The scores of the constant answers that suit the training data, the test data and each client best."""
    scoring = plan.scoring
    common = scoring.constant(np.asarray(plan.dataset.train.y_true))
    is_scored = [score is not None for score in last.details["per_client"]]
    return {
        "constant_scores": _of_constant(plan, common),
        "best_constant_scores": _of_constant(plan, scoring.constant(scoring.holdout.labels)) if last.answers else None,
        "per_client_constant": with_nulls(np.where(is_scored, scoring.client_constants(common), np.nan)),
    }


def _clients_table(plan: Plan, last: Evaluation, constants: list[float | None], rounds: list[dict[str, Any]]) -> str:
    text, stream = io.StringIO(), plan.stream
    writer = csv.writer(text, lineterminator="\n")
    # These methods favour some clients, and the reader should see which. A private one must not tell whom it asked.
    favours = (plan.method.holder("select") or plan.method.asynchronous) and not plan.method.mechanism
    counted = ("selected", "returned") if favours else ()
    writer.writerow(["client", "train_samples", "test_samples", "score", *counted, "constant_score"])
    names = map(spreadsheet_text, stream.sites) if stream.sites else range(stream.clients)
    columns = stream.counts.sum(axis=1).tolist(), last.client_samples.tolist(), last.details["per_client"]
    tallies = [Counter(client for record in rounds for client in record[key]) for key in counted]
    times = ([tally[client] for client in range(stream.clients)] for tally in tallies)
    writer.writerows(zip(names, *columns, *times, constants, strict=True))
    return text.getvalue()


def client_memory(federation: Federation) -> dict[str, float]:
    """What a client with data keeps in the end, on average."""
    plan = federation.plan
    samples = size = 0
    for name, state in federation.store.everything():
        if name == SENT_MODEL:
            continue
        samples += 0 if name == LOCAL_TENSORS else plan.method.part(name).kept(state)
        size += total_size(state)
    size += round(samples * plan.data.train.sample_bytes)
    clients = int(plan.stream.counts.any(axis=1).sum())
    return {"memory_samples": samples / clients, "memory_bytes": size / clients}


def _part_seconds(history: History) -> dict[str, dict[str, dict[str, Any]]]:
    totals: dict[str, dict[str, Any]] = {}
    by_round: dict[str, dict[str, Any]] = {}
    for key, seconds in sorted(history.part_seconds.items()):
        part, _, name = key.partition(".")
        totals.setdefault(part, {})[name] = round(sum(seconds), 6)
        padding = [0.0] * (len(history.round_seconds) - len(seconds))
        by_round.setdefault(part, {})[name] = [round(each, 6) for each in seconds] + padding
    return {"part_seconds": totals, "part_round_seconds": by_round}
