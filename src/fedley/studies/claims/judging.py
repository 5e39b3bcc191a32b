"""From a preset's claims to their verdicts."""

from collections.abc import Mapping
from functools import partial

from fedley.core.config import flatten
from fedley.core.errors import Refused
from fedley.core.text import counted
from fedley.records.study import ClaimResult, Verdict
from fedley.report.formatting import one_line, settings_text
from fedley.report.outcomes import Study
from fedley.report.statistics import RISK
from fedley.studies.claims.evidence import Evidence, load_function
from fedley.studies.claims.preset import Claim, Preset, blaming, study_name
from fedley.studies.claims.quantities import NotTested
from fedley.studies.claims.rules import FUNCTIONS, evaluate
from fedley.studies.grid import Grid


def check_claims(preset: Preset) -> None:
    """Try each rule out at each scale, so that a mistyped name is refused and never passes for `not tested`."""
    for name in [*preset.measures, *preset.points]:
        if name in (*FUNCTIONS, "arms", "others", "rounds_to", "values") or not name.isidentifier():
            raise Refused(f"{preset.path}: a measure or point cannot be called {name!r}. Give it another name.")
    for measure in preset.measures.values():
        if measure.function:
            load_function(preset, measure.function)
    grids = {scale: preset.grids(scale) for scale in preset.scales}
    for claim in preset.claims:
        with blaming(f"{preset.path}, the claim “{one_line(claim.claim, 60)}”"):
            if claim.rule is None:
                if not claim.note:
                    raise Refused("It has no rule. Give it one, or a note that says why it cannot be tested.")
                continue
            lacks = {}
            for scale in grids:
                try:
                    evaluate(claim.rule, Evidence(preset, claim, grids[scale], None).names())
                except NotTested as reason:
                    lacks[scale] = reason
            for scale in lacks.keys() & set(claim.scales or ()):
                raise Refused(f"The {scale} scale cannot test it. {lacks[scale]} Correct the rule or its scales.")
            if lacks and len(lacks) == len(grids):
                raise Refused(f"No scale can test it. {list(lacks.values())[-1]} Correct the rule.")


def judge(
    preset: Preset, claim: Claim, scale: str, grids: Mapping[str, Grid], studies: Mapping[str, Study]
) -> ClaimResult:
    result = partial(ClaimResult, claim=claim.claim, published=claim.published, rule=_in_full(claim), unit=claim.unit)
    if claim.rule is None:
        return result(measured=None, interval=None, verdict="not tested", note=claim.note)
    try:
        condition = evaluate(claim.rule, Evidence(preset, claim, grids, studies).names())
    except NotTested as reason:
        return result(measured=None, interval=None, verdict="not tested", note=f"{reason} {claim.note}".strip())

    decisive = condition.decisive()
    notes, seeds = [f"Measured: {decisive.text}."], len(decisive.quantity.by_seed)
    outcomes = studies[name].outcomes if (name := study_name(claim.study or "")) in studies else []
    if generators := sorted({outcome.summary.get("generator") or "" for outcome in outcomes} - {""}):
        notes.append(f"Generator: {', '.join(generators)}.")
    verdict: Verdict = "unclear"
    if claim.scales is not None and scale not in claim.scales:
        verdict = "not tested"
        notes.append(f"The {scale} scale is no test of it.")
    elif condition.shown(True, RISK):
        verdict = "held"
    elif condition.shown(False, RISK):
        verdict = "not held"
    elif decisive.lost:
        notes.append(f"It is undefined on {counted(decisive.lost, 'seed')} of {seeds}.")
    elif seeds == 1:
        notes.append("One seed gives no interval.")
    elif decisive.shown(True, RISK) or decisive.shown(False, RISK):
        notes.append("Alone it would decide, but it was picked from several comparisons.")
    mean, note = decisive.estimate.mean if decisive.estimate else None, " ".join([*notes, claim.note]).strip()
    return result(measured=mean, interval=decisive.interval(RISK), verdict=verdict, note=note)


def _in_full(claim: Claim) -> str:
    if claim.rule is None:
        return ""
    at = claim.at if isinstance(claim.at, str) else settings_text(flatten(claim.at))
    return " ".join(claim.rule.split()) + f" in {claim.study}" * bool(claim.study) + f" at {at}" * bool(at)
