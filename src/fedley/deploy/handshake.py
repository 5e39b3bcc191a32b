"""The messages before round 1, by which the server settles a schema, the classes and a preprocessor with the sites."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import mode
from typing import Any

import numpy as np

from fedley.core.errors import Refused, some_of
from fedley.core.sums import FEWEST, Sums, checked, sum_of
from fedley.data.fitting import Query, fit_target, learn, with_scaling
from fedley.data.labels import from_values
from fedley.data.mask_rows import check_classes
from fedley.data.mismatches import column_questions, label_questions
from fedley.data.questions import Question, flag, require_answers
from fedley.data.schema import NO_VALUES, Column, Schema
from fedley.data.spellings import merge_spellings, name_key
from fedley.deploy.masked_sites import MaskedSites
from fedley.deploy.messages import Agreement, Counts, Description, Format, Member
from fedley.deploy.site_data import RARE_CLASSES, check_form, check_outputs, form_of, outputs_are_values, places_among
from fedley.deploy.site_manager import SiteManager
from fedley.deploy.site_masks import PLAIN_QUERY
from fedley.targets import TARGETS, find_target

#: If more than this share of the samples is of classes that no site may name, the server asks.
_MOST_WITHHELD = 0.05
_SENT = {
    "histograms": "a histogram of each column of numbers",
    "counts": f"the size of each category or word that {FEWEST} of its samples have, or its inputs' range",
    "patches": f"sums of its pixels, and of {FEWEST} or more small patches of its pictures",
    "moments": "each input's count, sum and sum of squares",
    "labels": "sums of its labels",
}


def agree(manager: SiteManager, places: int, run: str, target: str, masks: MaskedSites | None) -> Agreement:
    """Settle the run's data with the sites that have described themselves. `target` is that setting."""
    schema = _agreed_schema(manager, target)
    kind = find_target(schema.target)
    counts = _count(manager, [*manager.described], schema, [])
    outputs = _common_outputs(counts, schema)
    # A class that is rare at one site may have been named by another.
    counts |= _count(manager, [name for name, own in counts.items() if own.withheld], schema, outputs)
    members = _members(manager, counts, schema, outputs)
    withheld = {name: counts[name].withheld for name in members if counts[name].withheld}
    if sum(withheld.values()) > _MOST_WITHHELD * sum(sum(each.train + each.test) for each in members.values()):
        raise Refused(
            f"{sum(withheld.values()):,} samples have a label that fewer than {FEWEST} persons of any site have, so "
            f'no site names it. Merge such labels, or have the sites that may name them add consent="{RARE_CLASSES}".'
        )
    if kind.has_classes and target == "auto":
        sizes = {name: zip(outputs, np.add(x.train, x.test).tolist(), strict=True) for name, x in members.items()}
        require_answers(label_questions({name: {c: n for c, n in own if n} for name, own in sizes.items()}))
    if (kind.has_classes or kind.per_pixel) and len(outputs) < 2:
        raise Refused(f"The sites name only the class {outputs[0]!r}, and two are the least. Check label and positive.")
    if not any(sum(each.test) for each in members.values()):
        raise Refused("No site has enough test samples to send scores. Add samples, or give the sites test-data.")

    steps = dict[str, None]()

    def ask(query: Query) -> Sums:
        steps[query.step] = None
        request = {"step": "sums", "run": run, "schema": schema, "query": query, "outputs": outputs}
        requests = {name: request | {"member": members[name]} for name in _in_order([*manager.described])}
        if masks and query.step != PLAIN_QUERY:
            return _masked_total(manager, masks, requests, exact=query.step != "histograms")
        return _total(manager, requests)

    fitted, fitted_target = with_scaling(learn(schema, ask), ask), fit_target(kind(tuple(outputs)), ask)
    notes = schema.describe() if schema.columns else []
    if where := some_of(f"{count:,} at {name}" for name, count in withheld.items()):
        notes.append(f"Labels that no site has for {FEWEST} persons are left out. Samples that have one: {where}.")
    described = "its columns' names and kinds" if schema.columns else "its inputs' shape"
    sent = (_SENT[step] + ", masked" * bool(masks and step != PLAIN_QUERY) for step in steps)
    return Agreement(
        run=run,
        places=max(places, len(manager.described)),
        format=Format(
            classes=outputs if kind.has_classes else ["all"], target=fitted_target.document(), preprocessor=fitted
        ),
        members=[member for name, member in members.items() if name in manager.described],
        exchange=[
            ("Describe", f"its name, a digest of its files, and {described}"),
            ("Count", f"the labels that {FEWEST} of its samples have, and its samples of each of the run's classes"),
            ("Sums", "; ".join(sent) or "nothing"),
        ],
        notes=notes,
    )


def admit(manager: SiteManager, name: str, agreement: Agreement, round: int) -> None:
    """Add a site that comes late. It takes the schema, the classes and the preprocessor as they are."""
    site, schema = manager.described[name], agreement.format.preprocessor.data
    if len(agreement.members) == agreement.places:
        raise Refused(f"The run has all of its {agreement.places:,} sites. To include it, start a new run.")
    require_answers(_own_questions(site))
    assert site.data is not None
    check_form(site.data, form_of(schema))
    used: Any = {x.name: "numbers" if x.kind == "number" else "either" for x in schema.columns if x.role == "input"}
    own = {column: content for column, content in site.contents.items() if name_key(column) in map(name_key, used)}
    require_answers(column_questions({"the run": used, name: own}))
    outputs = agreement.format.target["outputs"]
    if counts := _count(manager, [name], schema, outputs):
        agreement.members.append(_member(site, counts[name], schema, outputs).model_copy(update={"joined": round}))


def _agreed_schema(manager: SiteManager, target: str) -> Schema:
    """Ask the questions that a simulation of the same files would, and turn away a site with data of another form."""
    sites = {name: manager.described[name] for name in _in_order([*manager.described])}
    require_answers(question for site in sites.values() for question in _own_questions(site))
    schemas = {name: site.data for name, site in sites.items() if site.data}
    usual = mode(map(form_of, schemas.values()))
    schemas = manager.keeping(schemas, lambda _, own: check_form(own, usual))
    require_answers(column_questions({name: sites[name].contents for name in schemas}))
    if target == "auto":
        # A small site may take an amount's few values for classes.
        votes = Counter(schema.target for schema in schemas.values() if schema.target in TARGETS)
        target = max(votes, key=lambda name: (not TARGETS[name].has_classes, votes[name]))
    return next(iter(schemas.values())).but(columns=_common_columns([*schemas.values()]), target=target)


def _in_order(names: Sequence[str]) -> list[str]:
    """The sites in the order in which a simulation numbers them."""
    return [names[place] for place in from_values(names).codes.argsort(kind="stable")]


def _own_questions(site: Description) -> Iterator[Question]:
    return (Question(f"At {site.name}: {finding}", remedy) for finding, remedy in site.questions)


def _common_columns(schemas: Sequence[Schema]) -> tuple[Column, ...]:
    """One reading of each column, where each site has made its own from fewer rows."""
    found, columns, questions = dict[str, list[Column]](), [], []
    for column in (column for schema in schemas for column in schema.columns):
        found.setdefault(name_key(column.name), []).append(column)
    for own in (found[name_key(column.name)] for column in schemas[0].columns):
        name, known = own[0].name, [each for each in own if each.reason != NO_VALUES] or own
        inputs = [each for each in known if each.role == "input"]
        if named := [each for each in known if each.role not in ("input", "unused")]:
            column = named[0]
        elif 2 * len(inputs) < len(known):
            column = next(each for each in known if each.role == "unused")
        else:
            if len(forms := sorted({each.form for each in inputs if each.form})) > 1:
                remedy = f"Write it alike everywhere, or give {flag('ignore-columns', name)}."
                questions.append(Question(f"Column {name!r} holds numbers in several units or forms", remedy, forms))
            # A site with a few values in a unit takes them for categories, and one with a 2b does so with digits.
            column = max(inputs, key=lambda each: (bool(each.form), each.kind == "category"))
            column = column.but(cased=any(each.cased for each in inputs))
        columns.append(column.but(name=name))
    require_answers(questions)
    return tuple(columns)


def _count(manager: SiteManager, names: Sequence[str], schema: Schema, known: Sequence[str]) -> dict[str, Counts]:
    def read(_: str, reply: dict[str, Any]) -> Counts:
        counts = Counts.model_validate(reply)
        classes = len(counts.outputs) if find_target(schema.target).has_classes else 1
        if not len(counts.train) == len(counts.test) == classes:
            raise Refused("Its counts are not those of its classes.")
        return counts

    request = {"step": "count", "schema": schema, "outputs": known}
    return manager.ask_or_turn_away(dict.fromkeys(_in_order(names), request), read)


def _common_outputs(counts: Mapping[str, Counts], schema: Schema) -> list[str]:
    """The run's classes, or else the names of its outputs."""
    own = [each.outputs for each in counts.values()]
    if not any(outputs_are_values(schema, names) for names in own):
        return [*mode(map(tuple, own))]
    texts = list(dict.fromkeys(name for names in own for name in names))
    if schema.has_masks:
        check_classes(texts)
        return sorted(texts, key=lambda name: (len(name), name))  # by value, with colours after greys
    if texts and find_target(schema.target).has_classes:
        codes = np.array([texts.index(name) for names in own for name in names])
        sites = np.arange(len(own)).repeat([*map(len, own)])
        weights = np.bincount(codes, np.concatenate([np.add(x.train, x.test) for x in counts.values()])).tolist()
        # Two spellings differ if a site has told them apart.
        texts = merge_spellings(codes, texts, "", lambda a, b: bool(np.isin(sites[a], sites[b]).any()), weights).texts
    names = from_values(texts).names
    # A site that has them all may declare their order.
    return next((each for each in own if set(each) == set(names)), list(names))


def _members(
    manager: SiteManager, counts: Mapping[str, Counts], schema: Schema, outputs: Sequence[str]
) -> dict[str, Member]:
    if not outputs:
        raise Refused(f'No site has {FEWEST} samples of any label. Add some, or give consent="{RARE_CLASSES}".')
    remaining = {name: own for name, own in counts.items() if name in manager.described}
    return manager.keeping(remaining, lambda name, own: _member(manager.described[name], own, schema, outputs))


def _member(site: Description, counts: Counts, schema: Schema, outputs: Sequence[str]) -> Member:
    check_outputs(schema, counts.outputs, outputs)
    if sum(counts.train) < FEWEST:
        raise Refused(f"It has fewer than {FEWEST} training samples, which its updates would reveal. Add samples.")
    train, test = counts.train, counts.test
    if find_target(schema.target).has_classes:
        places = places_among(schema, counts.outputs, outputs)
        train, test = (np.bincount(places, each, len(outputs)).astype(int).tolist() for each in (train, test))
    return Member(name=site.name, digest=site.digest, train=train, test=test)


def _total(manager: SiteManager, requests: dict[str, dict[str, Any]]) -> Sums:
    """Add the sites' sums. Those of the commonest shapes show what the others' should be."""
    replies = manager.ask_or_turn_away(requests, _own_sums)
    shapes = [{key: np.shape(value) for key, value in sums.items()} for sums in replies.values()]
    like = [*replies.values()][shapes.index(max(shapes, key=shapes.count))]
    return sum_of(manager.keeping(replies, lambda _, sums: checked(sums, like)).values())


def _masked_total(manager: SiteManager, masks: MaskedSites, requests: dict[str, dict[str, Any]], exact: bool) -> Sums:
    def read(name: str, reply: dict[str, Any]) -> Sums:
        if not reply["masked"] or not all(isinstance(each, Mapping) for each in reply["sums"].values()):
            raise Refused("Its sums are not masked.")
        return _own_sums(name, reply)

    named, causes = masks.exchange(requests, read, sums := dict[str, Any](), exact)
    for name, cause in causes.items():
        manager.turn_away(name, cause)
    return sum_of(manager.keeping(named, lambda _, own: own).values()) | sums


def _own_sums(_: str, reply: dict[str, Any]) -> Sums:
    return checked(reply["sums"], reply["sums"])
