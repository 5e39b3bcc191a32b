"""The sections on how the scores change over the rounds and the tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from fedley.records.run import Run
from fedley.report.blocks import Axis, Block, Folded, Plot, Row, score_axis
from fedley.report.by_arm import data_by_arm, joined
from fedley.report.comparison import ArmResults, Comparison, Setting
from fedley.report.formatting import percent
from fedley.report.outcomes import public_rounds
from fedley.report.scores import is_continual
from fedley.report.statistics import estimate, evenly_spaced
from fedley.report.table import ReportTable

ROUND = Axis("round", "Round")
_MOST_POINTS = 500
_MOST_STAGES_MARKED = 20


def learning(comparison: Comparison) -> Iterator[Plot]:
    """The score by round, and a single run's loss. The losses of different methods do not compare."""
    yield score_curves(comparison, "curves")
    if comparison.single and comparison.single.run and public_rounds(comparison.single.run):
        yield _curves(comparison, "loss", "The mean local loss of the accepted clients", Axis("loss", "Training loss"))


def tasks(comparison: Comparison) -> Iterator[Block]:
    """The score on each task after each stage, and on the tasks seen so far."""
    score, stream = comparison.plotted[0].basic, comparison.stream

    def rows(setting: Setting, arm: ArmResults) -> Iterator[Row]:
        if all(is_continual(outcome.summary) for outcome in arm.shown):
            means = np.array([outcome.summary["task_scores"] for outcome in arm.shown], dtype=float).mean(axis=0).T
            title = "" if comparison.single else joined(arm.label, setting.label)
            for (task, stage), mean in np.ndenumerate(means):
                name = stream.task_name(task) if stream and comparison.single else str(task)
                value = None if np.isnan(mean) else float(mean)
                yield {"panel": title, "task": name, "stage": str(stage), "mean": value}

    if not (data := data_by_arm(comparison, rows)):
        return
    yield _curves(comparison, "tasks-seen", f"{score.title} on the tasks seen so far", score_axis(score, "seen_score"))
    caption = f"{score.axis} on each task after each stage. A row that fades is forgotten."
    caption += " These are means over the seeds." * (comparison.seed_count > 1)
    yield Plot("tasks", caption, data, Axis("stage", "After stage"), Axis("task", "Task"), score_axis(score))
    if stream and comparison.single:
        if labels := (summary := comparison.single.summary).get("task_assays"):
            by_task = enumerate(zip(summary["task_scores"][-1], summary["task_chance"], labels, strict=True))
            cells = [[stream.task_name(at), percent(ap), percent(rate), f"{n:,}"] for at, (ap, rate, n) in by_task]
            header = ["Task", "Final AP", "Chance", f"{stream.output.title()}s scored"]
            caption = f"A task scores each {stream.output} of which its {stream.sample}s have both outcomes."
            yield ReportTable(header, cells, caption, (1, 2, 3))
        yield Folded("What each task holds", stream.task_table(30))


def score_curves(comparison: Comparison, name: str, x: Axis = ROUND) -> Plot:
    """The score against an entry of the rounds. One that some runs' rounds lack gives way to the basic score."""
    first, *others = comparison.plotted
    score = first.followed if all(one.followed == first.followed for one in others) else first.basic
    return _curves(comparison, name, f"{score.title} on held-out samples", score_axis(score, score.key), x)


def curve_points(runs: Sequence[Run], key: str, along: str = "round") -> Iterator[Row]:
    """The mean of a round's entry or note over the runs, in each round in which all have it. One point is no curve."""
    seeds = []
    for run in runs:
        rounds = run.rounds if along == "round" else public_rounds(run)
        records = (record | record.get("notes", {}) for record in rounds)
        seeds.append({one["round"]: one for one in records if one.get(key) is not None and one.get(along)})
    shared = sorted(set.intersection(*map(set, seeds)))
    for at in evenly_spaced(len(shared), _MOST_POINTS) if len(shared) > 1 else ():
        place, value = (estimate(seed[shared[at]][entry] for seed in seeds) for entry in (along, key))
        if place and value:
            yield {along: place.mean, "mean": value.mean, "sd": value.sd}


def _curves(comparison: Comparison, name: str, subject: str, y: Axis, x: Axis = ROUND) -> Plot:
    ends = {setting.label: _stage_ends(setting) for setting in comparison.plotted if x is ROUND}
    caption = f"{subject}, by {x.title.lower().removesuffix(' (s)')}"
    caption += ": the mean over runs, in a band of one standard deviation." if comparison.repeats > 1 else "."
    caption += " Dotted lines end stages." * any(ends.values())
    data = data_by_arm(comparison, lambda _, arm: curve_points(arm.runs, y.key, x.key))
    return Plot(name, caption, data, x, replace(y, key="mean"), guides=ends)


def _stage_ends(setting: Setting) -> tuple[int, ...]:
    """The rounds that end a stage, if the arms agree on them and they are few enough to mark."""
    firsts = (arm.runs[0].rounds for arm in setting.arms if arm.runs)
    ends = {tuple(one["round"] for one, then in pairwise(rounds) if one["stage"] != then["stage"]) for rounds in firsts}
    return ends.pop() if len(ends) == 1 and len(min(ends)) <= _MOST_STAGES_MARKED else ()
