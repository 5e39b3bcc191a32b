"""The sections on the scores of single clients, classes and labels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from fedley.report.blocks import Axis, Block, Plot, Row, score_axis
from fedley.report.by_arm import Cells, data_by_arm, table_by_arm
from fedley.report.comparison import ArmResults, Comparison, Setting
from fedley.report.outcomes import Outcome
from fedley.report.scores import DICE, POOLED_AP, Score
from fedley.report.statistics import estimate, evenly_spaced
from fedley.report.table import ReportTable

_MOST_POINTS = 60
_MOST_SITE_COLUMNS = 8


def spread(comparison: Comparison) -> Iterator[Block]:
    """The clients' scores from worst to best, and for a single run also those of its classes or labels."""
    basic, stream = comparison.plotted[0].basic, comparison.stream
    yield _ranked(comparison, "clients", "per_client", replace(basic, name="score") if basic.percent else basic)
    if stream and comparison.single:
        yield _ranked(comparison, "classes", "per_class", basic if basic == DICE else replace(basic, name="recall"))
        yield _ranked(comparison, f"{stream.output}s", "per_assay", POOLED_AP)
        yield client_table(comparison)
    elif stream and stream.sites and len(stream.sites) <= _MOST_SITE_COLUMNS:
        caption = f"{basic.axis} at each site, as the mean over the seeds. In brackets is its best constant answer’s."
        yield table_by_arm(comparison, "sites", partial(_at_sites, stream.sites), caption)


def client_table(comparison: Comparison) -> ReportTable:
    """A single run's clients, worst first, each beside its best constant answer."""
    (outcome,), score, stream = comparison.study.outcomes, comparison.plotted[0].basic, comparison.stream
    scores, constants = _named(outcome, "per_client"), _named(outcome, "per_client_constant")
    worst_first = sorted((name for name in scores if name in constants), key=lambda name: score.sign * scores[name])
    found = ((str(name), scores[name], constants[name]) for name in worst_first)
    rows = [[name, *map(score.number, (own, best)), score.number(own - best, signed=True)] for name, own, best in found]
    header = ["Site" if stream and stream.sites else "Client", score.axis, "Best constant answer", "Difference"]
    caption = "The best constant answer is the one answer that would score most on that client’s data."
    return ReportTable(header, rows, caption, (1, 2, 3)).head(_MOST_POINTS)


def gains(comparison: Comparison) -> Iterator[Block]:
    """How much better each client scores than with the method `local`, which trains alone."""
    data, score = data_by_arm(comparison, _gains), comparison.plotted[0].basic
    counting = "A site counts once, with its mean over the seeds, and a simulated client once for each seed."
    caption = f"Each client’s gain over training alone; right of the line it is better off. {counting}"
    x = score_axis(score, "gain", f"Gain in {score.name}" + " (points)" * score.percent)
    y = Axis("train_samples", "Training samples", is_shared=True)
    if all(isinstance(row["client"], str) for row in data):
        y = Axis("client", is_shared=True)
    yield Plot("client-gains", caption, data, x, y, "points", guides={row["setting"]: [0] for row in data})
    caption = f"How much better each client scores than when it trains alone, in points for a percentage. {counting}"
    yield table_by_arm(comparison, "client-gains", _gain_cells, caption)


def _at_sites(sites: Sequence[str], setting: Setting, arm: ArmResults) -> Cells:
    def mean(key: str, site: str) -> str:
        found = estimate(_named(outcome, key).get(site) for outcome in arm.finished)
        return setting.basic.number(found.mean) if found else ""

    means = {site: (mean("per_client", site), mean("per_client_constant", site)) for site in sites}
    return {site: f"{own} ({constant})" if own and constant else own for site, (own, constant) in means.items()}


def _gain_cells(setting: Setting, arm: ArmResults) -> Cells:
    if not (own := [row["gain"] for row in _gains(setting, arm)]):
        return {}
    counts = {"Better off": sum(gain > 0 for gain in own), "Worse off": sum(gain < 0 for gain in own)}
    sizes = {"Mean gain": fmean(own), "Least": min(own), "Most": max(own)}
    cells = {title: f"{count:,} of {len(own):,}" for title, count in counts.items()}
    return cells | {title: setting.basic.number(size, signed=True) for title, size in sizes.items()}


def _named(outcome: Outcome, key: str) -> dict[str | int, float]:
    """The defined scores in a summary's list or table, by name. A simulated client has its number for a name."""
    values = outcome.summary.get(key) or {}
    if isinstance(values, list):
        sites = outcome.run and outcome.run.stream.get("sites")
        values = dict(zip(sites or range(len(values)), values, strict=False))
    return {name: value for name, value in values.items() if value is not None}


def _ranked(comparison: Comparison, members: str, key: str, score: Score) -> Plot:
    def rows(_: Setting, arm: ArmResults) -> Iterator[Row]:
        seeds = [sorted(_named(one, key).items(), key=lambda pair: score.sign * pair[1]) for one in arm.shown]
        # Seeds may differ in how many members have a score, so each is read at the same shares of its list.
        count = min(*map(len, seeds), _MOST_POINTS)
        picks = ([seed[at] for at in evenly_spaced(len(seed), count)] for seed in seeds)
        for place, picked in enumerate(zip(*picks, strict=True) if count > 1 else ()):
            name = {"name": str(picked[0][0])} if comparison.single else {}
            yield {**name, "percentile": 100 * place / (count - 1), "mean": fmean(value for _, value in picked)}

    data, subject = data_by_arm(comparison, rows), f"{score.title} of the {members}"
    if not (comparison.single and data):
        caption = f"{subject}, from the worst to the best, as the mean over the seeds at each rank."
        runs = (run for arm in comparison.plotted[0].arms for run in arm.finished if len(comparison.plotted) == 1)
        if constant := estimate(value for run in runs for value in _named(run, f"{key}_constant").values()):
            caption += f" Each one’s best constant answer would score {score.text(constant.mean)} on average."
        return Plot(members, caption, data, Axis("percentile", f"Percentile of the {members}"), score_axis(score))
    low, high = (f"{score.text(row['mean'])} at “{row['name']}”" for row in (data[0], data[-1]))
    caption = f"{subject} runs from {low} to {high}."
    caption += f" At most {_MOST_POINTS} are shown." * (len(data) == _MOST_POINTS)
    return Plot(members, caption, data, Axis("name", f"{members.title()}, worst first"), score_axis(score), "bars")


def _gains(setting: Setting, arm: ArmResults) -> list[Row]:
    """A row for each client that has a score both in this arm and alone, on the same stream."""
    recipes = {one.label: str(one.finished[0].summary.get("method")).split("+") for one in setting.scored}
    candidates = (one for one in setting.scored if "local" in recipes[one.label])
    if (local := min(candidates, key=lambda one: len(recipes[one.label]), default=arm)) is arm:
        return []
    alone = {(one.key, one.summary["stream_digest"]): _named(one, "per_client") for one in local.finished}
    found = defaultdict(list)
    for outcome, run in zip(arm.shown, arm.runs, strict=True):
        before = alone.get((outcome.key, outcome.summary["stream_digest"]), {})
        sites, counts = run.stream.get("sites"), run.stream["counts"]
        sizes = dict(zip(sites or range(len(counts)), map(sum, counts), strict=True))
        for client, score in _named(outcome, "per_client").items():
            if client in before:
                # A site is the same in every seed, but each seed makes its own simulated clients.
                gain = setting.basic.sign * (score - before[client])
                found[client, None if sites else outcome.key].append((sizes[client], gain))
    return [
        {"client": client, "seed": key and key[0], "train_samples": own[0][0], "gain": fmean(x for _, x in own)}
        for (client, key), own in found.items()
    ]
