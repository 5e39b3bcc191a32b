"""What a report says of differential privacy: the guarantee, and what lies outside it."""

from collections.abc import Iterator
from decimal import ROUND_CEILING, Context

from fedley.core.text import counted
from fedley.report.blocks import Axis, Block, Bullets, Paragraph
from fedley.report.by_arm import Cells, table_by_arm
from fedley.report.comparison import ArmResults, Comparison, Setting
from fedley.report.scores import Summary
from fedley.report.sections.costs import trade_off

_COVERED = (
    "The guarantee covers the global model’s shared weights after every round. It bounds what they tell of all the "
    "data of any one client. It trusts the server, which sees each update before the noise. It does not cover these:"
)
_COVERED_AT_CLIENTS = (
    "The guarantee for a person covers every update that a client sends, and so every model. It bounds what they tell "
    "of any one person’s training rows at that client, and needs no trust in the server. It does not cover these:"
)
_OUTSIDE_AT_CLIENTS = (
    "How many rows each client has, which rows are held out, and how long training takes.",
    "The test rows, whose scores have no noise.",
    "A person’s rows at a second client, or rows that are not grouped as one person’s. Each spends privacy again.",
)
_SEED = (
    "The seed. The release that trained this drew the noise and the cohorts from it, and the config and the model’s "
    "file both hold it. Train again before you share the model."
)
_ALWAYS_OUTSIDE = (
    "What was worked out from the pooled data before training, which is taken to be public: the means and deviations "
    "that standardise inputs and labels, the classes, the sites’ names, and any categories, fill values or vocabulary.",
    "All else in the run’s folder and in this report, such as traffic, class counts, scores and checkpoints. None of "
    "it has noise.",
    "Other runs on the same data, tuning included. Each spends privacy of its own, which is not added here.",
)
_OUTSIDE_IF_ASSUMED = {
    "proxy_data": "The server’s proxy samples, which are taken to be public.",
    "generator": "What the generator was made from, which is taken to be public.",
    "pretrained": "What the pretrained weights were trained on, which is taken to be public.",
}
_PERSONAL = "Each client’s personal model, which learns its data without noise, and any model file that holds it."


def privacy(comparison: Comparison) -> Iterator[Block]:
    """The guarantee of each method that has one, and what lies outside it."""
    private = [summary for summary in comparison.summaries if summary.get("epsilon") is not None]
    if comparison.single:
        yield Paragraph(guarantee(comparison.single.summary))
    elif private:
        note = " The runs differ in δ or in whom they protect, so an equal ε is not an equal guarantee: see the table."
        differ = len({(summary.get("delta"), _is_for_persons(summary)) for summary in private}) > 1
        yield trade_off(comparison, "privacy", Axis("epsilon", "Privacy loss ε", is_amount=True), note * differ)
        caption = "The differential privacy of one run. Methods that are not listed give no guarantee."
        yield table_by_arm(comparison, "privacy", _weakest, caption)
    if private:
        assumed = {key for summary in private for key in summary["assumes"]}
        of_clients = [summary for summary in private if not _is_for_persons(summary)]
        seeded = any("seeded_rounds" not in each["privacy"] and "deployment" not in each for each in of_clients)
        outside = [_SEED] if seeded else []
        outside += [*_ALWAYS_OUTSIDE, *(text for key, text in _OUTSIDE_IF_ASSUMED.items() if key in assumed)]
        if of_clients:
            yield Paragraph(_COVERED)
            yield Bullets(outside + [_PERSONAL] * any(summary["personal"] for summary in of_clients))
        if len(of_clients) < len(private):
            yield Paragraph(_COVERED_AT_CLIENTS)
            yield Bullets([*_OUTSIDE_AT_CLIENTS, *(text for text in outside if text != _SEED)])


def _is_for_persons(summary: Summary) -> bool:
    return bool(summary.get("privacy", {}).get("unit") == "person")


def guarantee(summary: Summary) -> str:
    """A run's guarantee in words, which are empty if it sought none."""
    if not (privacy := summary.get("privacy")):
        return ""
    if privacy["noise"] and (seeded := privacy.get("seeded_rounds")):
        return f"None. An earlier release trained {counted(seeded, 'round')}, with noise from the seed."
    if summary["epsilon"] is None:
        clipped = "Gradients" if _is_for_persons(summary) else "Updates"
        return f"None. {clipped} were clipped to {privacy['clip']:g}, and no noise was added."
    spent = f"ε = {_rounded_up(summary['epsilon'])} at δ = {summary['delta']:g}"
    noised = f"clipped to {privacy['clip']:g}, and the noise was {privacy['noise']:g} times that."
    if _is_for_persons(summary):
        rows = f"the rows that share a {column}" if (column := privacy["group_column"]) else "one row"
        return (
            f"{spent} for each person, taken to be {rows}. At the client with the largest ε, each of "
            f"{counted(privacy['steps'], 'step')} took a person with probability up to {privacy['sampling']:.3g}, "
            f"gradients were {noised}"
        )
    return (
        f"{spent} for each client, over {counted(summary['total_rounds'], 'round')}. Each of "
        f"{counted(privacy['clients'], 'client')} was asked with probability {privacy['sampling']:g}, updates were "
        f"{noised}"
    )


def _weakest(_: Setting, arm: ArmResults) -> Cells:
    """The guarantee of the arm's run with the largest ε."""
    if not (private := [one.summary for one in arm.finished if one.summary.get("epsilon") is not None]):
        return {}
    summary = max(private, key=lambda one: one["epsilon"])
    return {
        "ε": _rounded_up(summary["epsilon"]),
        "δ": f"{summary['delta']:g}",
        "Protects": "a person" if _is_for_persons(summary) else "a client",
        "Noise multiplier": f"{summary['privacy']['noise']:g}",
        "Clip": f"{summary['privacy']['clip']:g}",
        "Chance of being drawn": f"{summary['privacy']['sampling']:g}",
        "Rounds": f"{summary['total_rounds']:,}",
    }


def _rounded_up(epsilon: float) -> str:
    """Rounding down would claim more than was shown."""
    return f"{float(Context(3, ROUND_CEILING).create_decimal(repr(epsilon))):g}"
