"""How a paper's claims and their verdicts are shown."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from fedley.core.text import counted
from fedley.records.study import ClaimResult, Claims, Verdict
from fedley.report.blocks import Block, Bullets, Paragraph
from fedley.report.formatting import NO_VALUE, listed
from fedley.report.scores import ACCURACY
from fedley.report.table import ReportTable, Strong


def verdicts(claims: Claims, *, brief: bool = False) -> Iterator[Block]:
    """The `brief` form, for the terminal, leaves out the rules, the settings and the claims without a measurement."""
    yield Paragraph(_headline(claims), "lead")
    shown = [one for one in claims.claims if not (brief and one.verdict == "not tested" and one.measured is None)]
    yield _table(shown, claims.scale, brief)
    if left_out := len(claims.claims) - len(shown):
        yield Paragraph(f"The report lists {counted(left_out, 'claim')} that this scale does not measure.", "caption")
    if claims.departures:
        yield Paragraph("Where this departs from the paper:")
        yield Bullets(claims.departures)
    settings = {"Settings as published": claims.published_settings, "Settings assumed": claims.assumed_settings}
    yield from (Paragraph(f"{kind}: {', '.join(keys)}.") for kind, keys in settings.items() if keys and not brief)


def _headline(claims: Claims) -> str:
    counts = Counter(claim.verdict for claim in claims.claims)
    verdicts = [f"{counts[verdict]} {verdict}" for verdict in get_args(Verdict) if counts[verdict]]
    tally = f": {listed(verdicts)}" if verdicts else ""
    return f"{counted(len(claims.claims), 'claim')} at the {claims.scale} scale{tally}."


def _table(claims: list[ClaimResult], scale: str, brief: bool) -> ReportTable:
    header = ["Claim", "Published", "Measured (interval)", "Verdict"]
    rows = [[one.claim, one.published, _measured(one), Strong(one.verdict)] for one in claims]
    if brief:
        return ReportTable(header, rows)
    for row, claim in zip(rows, claims, strict=True):
        row.append(" ".join(filter(None, [claim.rule and f"{claim.rule.rstrip('.')}.", claim.note])))
    caption = f"The paper’s claims at the {scale} scale, each with the rule that gave its verdict."
    return ReportTable([*header, "Rule"], rows, caption, (2,), range(1, len(rows)), "claims")


def _measured(claim: ClaimResult) -> str:
    if not claim.unit:
        ends = ", ".join(map(_significant, claim.interval or ()))
        return _significant(claim.measured) + f" ({ends})" * bool(ends)
    signed = claim.unit == "points"
    unit = "" if claim.measured is None else " points" if signed else claim.unit
    ends = f" {ACCURACY.ends(claim.interval, signed=signed)}" if claim.interval else ""
    return ACCURACY.within(claim.measured, claim.interval).number(claim.measured, signed=signed) + unit + ends


def _significant(value: float | None) -> str:
    """Claims come in any unit, so their numbers are shown as they are stored."""
    if value is None:
        return NO_VALUE
    return (f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}").replace("-", "−")
