"""The exchange by which sites agree on columns, classes and scaling before round 1, as the server leads it."""

import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import Refused, some_of
from fedley.data import limits
from fedley.data.assembly import scaling_of
from fedley.data.labels import from_values, natural_order
from fedley.data.spellings import merge_spellings, word_key
from fedley.data.tables.features import Feature
from fedley.data.tables.table import name_key
from fedley.data.text.vocabulary import vocabulary_from
from fedley.deploy import membership
from fedley.deploy.documents import (
    Agreement,
    ColumnKind,
    Description,
    Format,
    Measures,
    Member,
    Middle,
    Moments,
    NumberColumn,
)
from fedley.deploy.options import ServerOptions
from fedley.deploy.roster import Roster

Floats = NDArray[np.float64]


def agree(roster: Roster, options: ServerOptions, run: str, declared_classes: bool) -> Agreement:
    """Of the sites that have described themselves. One that does not fit is turned away."""
    _turn_away_ids(roster, declared_classes)
    sites, columns = _fitting(roster, options)
    classes = membership.common_classes(sites, declared_classes)
    site_of = {site.name: site for site in sites}
    members = {member.name: member for member in membership.seat(sites, classes)}
    first = sites[0]

    def read_measures(name: str, reply: dict[str, Any]) -> Measures:
        return _checked(Measures.model_validate(reply), site_of[name], members[name], columns or {})

    requests = {name: {"step": "measure", "member": each, "columns": columns or {}} for name, each in members.items()}
    measured, causes = roster.exchange(requests, read_measures)
    for name, cause in causes.items():
        roster.turn_away(name, cause)
        del members[name]
    measures = [measured[name] for name in members]

    exchange, encoding, shape = _exchange(first, measures[0]), dict(first.encoding), first.shape
    if columns is None:
        mean, variance = _of_inputs([site_of[name] for name in members], measures, encoding)
    else:
        fills = _fills(roster, members, measures, options.exact_medians, exchange)
        encoding["features"], mean, variance = _features(columns, fills, measures, members)
        encoding["shape"] = shape = [len(mean)]
    target: dict[str, Any] = {
        "name": first.target,
        "outputs": classes if first.target == "multiclass" else first.outputs,
    }
    if labels := [each.label for each in measures if each.label]:
        centre, spread = pooled(labels)
        target |= {"mean": float(centre[0]), "std": float(spread[0]) ** 0.5 or 1.0}
    scaling = dict(zip(("mean", "std"), (each.tolist() for each in scaling_of(mean, variance)), strict=True))
    used = {name_key(feature["column"]) for feature in encoding.get("features", ())}
    unused = dict.fromkeys(column for site in sites for column in site.columns or () if name_key(column) not in used)
    return Agreement(
        run=f"{run}-{secrets.token_hex(4)}",
        places=max(options.sites, len(members)),
        traits=first.traits,
        columns=columns,
        format=Format(
            classes=classes, target=target, shape=shape, encoding=encoding, pretrained=first.pretrained, **scaling
        ),
        members=list(members.values()),
        exchange=exchange,
        notes=[f"Left out, as too few sites have them or they are of no use: {some_of(unused, 12)}."] * bool(unused),
    )


def pooled(parts: Sequence[Moments]) -> tuple[Floats, Floats]:
    """The mean and variance of all their samples together."""
    counts, means = [each.count for each in parts], np.array([each.mean for each in parts])
    mean = np.average(means, 0, counts)
    return mean, np.average(np.array([each.variance for each in parts]) + np.square(means - mean), 0, counts)


def _turn_away_ids(roster: Roster, declared: bool) -> None:
    """Sites whose labels cannot be classes, if they spoil those of all. A small site may well have few of each."""
    sites = [site for site in roster.described.values() if site.target == "multiclass"]

    def cause(among: list[Description]) -> str | None:
        try:
            membership.common_classes(among, declared)
        except Refused as refusal:
            return str(refusal)
        return None

    # The worst first, so that no more are turned away than need be.
    sites.sort(key=lambda site: len(site.outputs))
    while len(sites) > 1 and len(sites[-1].outputs) > 1 and cause(sites) and (own := cause(sites[-1:])):
        roster.turn_away(sites.pop().name, own)


def _fitting(roster: Roster, options: ServerOptions) -> tuple[list[Description], dict[str, ColumnKind] | None]:
    """The sites that are like most, in the order that a simulation numbers them, and their columns."""
    order = from_values(names := sorted(roster.described)).codes.argsort(kind="stable")
    sites = [roster.described[names[place]] for place in order]
    traits = dict(membership.most_common((tuple(site.traits.items()), site) for site in sites))
    columns = membership.common_columns([site for site in sites if site.traits == traits])
    for site in sites:
        try:
            membership.check_traits(site.traits, traits)
            membership.check_columns(site, columns)
            roster.misfits.pop(site.name, None)
        except Refused as refusal:
            roster.turn_away(site.name, str(refusal))
    if len(sites := [site for site in sites if site.name in roster.described]) < options.fewest:
        causes = " ".join(f"{name}: {cause}" for name, cause in sorted(roster.misfits.items())[:5])
        raise Refused(f"Too few sites fit together ({len(sites)}), as min-replies is {options.fewest}. {causes}")
    return sites, columns


def _checked(found: Measures, site: Description, member: Member, columns: Mapping[str, ColumnKind]) -> Measures:
    """Refuses measures that are not those asked for."""
    rows, shape = sum(member.train), site.shape
    kinds = dict.fromkeys(found.numbers, "numbers") | dict.fromkeys(found.categories, "words")
    # Each of the moments that are due, and its width. A sequence's channels come last.
    due = [(each.known, 1) for each in found.numbers.values()]
    due += [(found.label, 1)] if site.target == "regression" else []  # type: ignore[list-item]
    if site.columns is None and "smiles_column" not in site.encoding:
        due += [(found.inputs, shape[len(shape) == 2])]  # type: ignore[list-item]
    if not (
        kinds == columns
        and all(each and len(each.mean) == len(each.variance) == width and each.count <= rows for each, width in due)
        and (found.label is not None) == (site.target == "regression")
        and all(bool(each.middle) == bool(each.known.count) for each in found.numbers.values())
        and all(sum(counts.values()) == rows for counts in found.categories.values())
    ):
        raise Refused("Its measures are not those of the agreed columns and rows.")
    return found


def _exchange(site: Description, measures: Measures) -> list[tuple[str, str]]:
    described = [
        "its name, and a digest of its data",
        "its columns' names and kinds" if site.columns is not None else "its inputs' shape and range",
        "its classes, and the size of each" if site.target == "multiclass" else "its labels' names, and its size",
    ]
    measured = {
        "the count, mean, variance and two middle values of each column of numbers": measures.numbers,
        "each category's name and size": measures.categories,
        "the mean and variance of each channel or feature": measures.inputs,
        "the label's mean and variance": measures.label,
        "each word that it has more than once, and how often": measures.words,
    }
    sent = [words for words, value in measured.items() if value]
    return [("Describe", "; ".join(described)), ("Measure", "; ".join(sent) or "nothing")]


def _of_inputs(
    sites: Sequence[Description], measures: Sequence[Measures], encoding: dict[str, Any]
) -> tuple[Floats, Floats]:
    """The mean and variance of inputs that are no table's columns. It completes `encoding` too."""
    ranges = [site.encoding["range"] for site in sites]
    encoding["range"] = [min(low for low, _ in ranges), max(high for _, high in ranges)]
    if words := sum((Counter(each.words) for each in measures), Counter[str]()):
        encoding["tokenizer"] = vocabulary_from(words, encoding["tokenizer"]["unit"], encoding["tokenizer"]["length"])
        encoding["range"] = [0, encoding["tokenizer"]["size"] - 1]
    if "smiles_column" in encoding:  # fingerprints are not standardised
        return np.zeros(sites[0].shape), np.ones(sites[0].shape)
    return pooled([each.inputs for each in measures if each.inputs])


def _fills(
    roster: Roster,
    members: Mapping[str, Member],
    measures: Sequence[Measures],
    exact: bool,
    exchange: list[tuple[str, str]],
) -> dict[str, float]:
    """The median of each column of numbers. It is that of the sites' medians, unless there are gaps to fill."""
    fills, bounds, totals = {}, {}, {}
    for column in measures[0].numbers:
        own: list[NumberColumn] = [each.numbers[column] for each in measures]
        if middles := [(value, each.known.count) for each in own for value in each.middle or ()]:
            fills[column] = _median(middles, 0, 2 * (total := sum(each.known.count for each in own)))
            if exact and any(each.has_gaps for each in own) and min(middles)[0] < max(middles)[0]:
                bounds[column], totals[column] = (min(middles)[0], max(middles)[0]), total
    if not bounds:
        return fills

    def read(name: str, reply: dict[str, Any]) -> dict[str, Middle]:
        return {column: Middle.model_validate(reply[column]) for column in bounds}

    # The median of all rows lies between the lowest and the highest of the sites' own.
    requests = {name: {"step": "middle", "member": member, "bounds": bounds} for name, member in members.items()}
    replies, causes = roster.exchange(requests, read)
    sent = f"for {some_of(bounds, 30)}: each value between the lowest and the highest of the sites' medians, how often"
    exchange.append(("Find medians", f"{sent} it occurs, and how many values lie below"))
    for column in () if causes else bounds:
        values = [pair for reply in replies.values() for pair in reply[column].values]
        below = sum(reply[column].below for reply in replies.values())
        if values:
            fills[column] = float(np.clip(_median(values, below, totals[column]), *bounds[column]))
    return fills


def _median(values: Sequence[tuple[float, int]], below: int, total: int) -> float:
    """Of `total` numbers, given how many lie `below` those that come with their counts."""
    ranked, counts = np.array(sorted(values)).T
    places = (below + counts.cumsum()).searchsorted([(total - 1) // 2, total // 2], "right")
    return float(ranked.take(places, mode="clip").mean())


def _features(
    columns: Mapping[str, ColumnKind],
    fills: Mapping[str, float],
    measures: Sequence[Measures],
    members: Mapping[str, Member],
) -> tuple[list[Feature], Floats, Floats]:
    """As `learn_features` has them for all rows together, with the mean and variance of each input."""
    features, moments, rows = [], [], sum(sum(member.train) for member in members.values())
    for position, column in sorted(enumerate(columns), key=lambda pair: natural_order(name_key(pair[1]))):
        if column in fills:
            known = [each.numbers[column].known for each in measures]
            gaps, fill = rows - sum(each.count for each in known), float(np.float32(fills[column]))
            moments.append(pooled([*known, Moments.model_construct(count=gaps, mean=[fill], variance=[0])]))
            features.append({"column": column, "position": position, "fill": fills[column]})
        elif columns[column] == "words" and len(sizes := _categories(column, measures)) > 1:
            shares = np.array(list(sizes.values())) / rows
            moments.append((shares, shares * (1 - shares)))
            features.append({"column": column, "position": position, "categories": list(sizes)})
    if not features:
        raise Refused("The sites share no column to learn from. Give their columns the same names.")
    mean, variance = map(np.concatenate, zip(*moments, strict=True))
    return features, mean, variance


def _categories(column: str, measures: Sequence[Measures]) -> dict[str, int]:
    """The rows in each, however the sites spell it."""
    texts, counts = zip(*(pair for each in measures for pair in each.categories[column].items()), strict=True)
    words = merge_spellings(np.arange(len(texts)), texts, repr(column))
    if len(words.texts) > limits.MAX_CATEGORIES:
        raise Refused(
            f"Column {column!r} has {len(words.texts):,} categories over all sites; the limit is "
            f"{limits.MAX_CATEGORIES:,}. Group them, or name the column in ignore_columns."
        )
    sizes = dict(zip(words.texts, np.bincount(words.codes, counts).astype(int).tolist(), strict=True))
    return {text: sizes[text] for text in sorted(sizes, key=lambda text: natural_order(word_key(text)))}
