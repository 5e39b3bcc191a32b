"""Building a stream from settings."""

from typing import Any

import numpy as np

from fedley.core.errors import Refused
from fedley.core.randomness import frozen_rng
from fedley.core.stream_settings import STREAM_SHAPE, StreamSettings
from fedley.streams.by_site import reserve_by_site
from fedley.streams.groups import stratum_of_groups
from fedley.streams.orders import Tasks, draw_orders
from fedley.streams.partition import client_counts, few_class_counts, reserve_counts
from fedley.streams.strata import Domains, Indices, rows_by_class, strata_of
from fedley.streams.stream import RESERVE, Stream

MOST_CELLS = 100_000_000


def build_stream(
    settings: StreamSettings,
    labels: Indices,
    classes: tuple[str, ...],
    sites: tuple[str, ...] | None = None,
    site_of_row: Indices | None = None,
    domains: Domains | None = None,
    reserve_by_class: bool = True,
    groups: Indices | None = None,
    pooled: bool = False,
) -> Stream:
    """Tasks, owners and orders each have draws of their own, so changing one setting leaves the others' be.

    With `groups`, which count from 0, those are dealt out in place of rows. Each site gives the reserve its own
    share, unless that is drawn from the `pooled` rows.
    """
    seed = settings.seed if settings.stream_seed is None else settings.stream_seed
    if sites and settings.skew == "domain":
        raise Refused("skew = domain makes simulated clients differ, but these are the data's own sites. Leave it out.")
    clients = len(sites) if sites else settings.clients
    tasks = _tasks(settings, seed, len(classes), None if settings.skew == "domain" else domains)
    stages = _stages(settings, len(tasks))
    _check_size(clients, len(classes), domains, stages)

    of_row = strata_of(labels, len(classes), domains.of_row if domains else None)
    of_unit = of_row if groups is None else stratum_of_groups(groups, of_row)
    strata = rows_by_class(of_unit, len(classes) * (len(domains.names) if domains else 1))
    sizes = np.array([len(units) for units in strata])
    reserved = reserve_counts(sizes, settings.reserve, len(classes) if reserve_by_class else None, groups is not None)
    left, fewest = sizes - reserved, settings.min_samples
    dealt = {
        stratum: frozen_rng(seed, "samples", stratum).permutation(strata[stratum])[reserved[stratum] :]
        for stratum in np.flatnonzero(sizes).tolist()
    }

    def owners_by(counts: Indices) -> Indices:
        owners = np.full(len(of_unit), RESERVE, np.int64)
        for stratum, units in dealt.items():
            owners[units] = np.repeat(np.arange(len(counts)), counts[:, stratum])
        return owners if groups is None else owners[groups]

    def samples(counts: Indices) -> Indices:
        if groups is None:
            return np.asarray(counts.sum(axis=1))
        return np.bincount(owners_by(counts) - RESERVE, minlength=len(counts) + 1)[1:]

    if site_of_row is None and (each := settings.classes_per_client):
        class_sets = (tuple(range(len(classes))),) if domains else tasks
        owners = owners_by(few_class_counts(seed, left, clients, class_sets, each, fewest, samples))
    elif site_of_row is None:
        by_domain = left.reshape(-1, len(classes))
        owners = owners_by(client_counts(seed, by_domain, clients, settings.alpha, settings.skew, fewest, samples))
    elif sites and not pooled:
        classes_of_row = labels if reserve_by_class else None
        held = reserve_by_site(seed, settings.reserve, sites, site_of_row, classes_of_row, groups)
        owners = np.where(held, RESERVE, site_of_row)
    else:
        owners = np.where(owners_by(left[None]) == RESERVE, RESERVE, site_of_row)

    shape = recorded_shape(settings, clients, len(tasks), stages, bool(sites))
    orders = draw_orders(seed, clients, len(tasks), settings.rho, stages)
    return Stream({"seed": seed, **shape}, classes, tasks, orders, labels, owners, sites, domains, groups=groups)


def recorded_shape(settings: StreamSettings, clients: int, tasks: int, stages: int, has_sites: bool) -> dict[str, Any]:
    """What a stream was built from, with None for each setting that did not apply."""
    shape = {key: getattr(settings, key) for key in STREAM_SHAPE}
    shape |= {"clients": clients, "tasks": tasks, "stages": stages if stages > tasks else None}
    if has_sites:
        return shape | dict.fromkeys(("alpha", "skew", "classes_per_client", "min_samples"))
    return shape | dict.fromkeys(("alpha", "skew") if settings.classes_per_client else ())


def _tasks(settings: StreamSettings, seed: int, classes: int, domains: Domains | None) -> Tasks:
    members, kind = (len(domains.names), "domains") if domains else (classes, "classes")
    if settings.tasks > members:
        raise Refused(f"{members} {kind} cannot form {settings.tasks} tasks. Lower tasks.")
    order, count = frozen_rng(seed, "tasks").permutation(members), settings.tasks
    if domains and domains.ordered:
        order, count = np.arange(members), count if "tasks" in settings.model_fields_set else members
    return tuple(tuple(sorted(block.tolist())) for block in np.array_split(order, count))


def _stages(settings: StreamSettings, tasks: int) -> int:
    stages = settings.stages or tasks
    if stages < tasks:
        raise Refused(f"stages = {stages} is too few for each client to meet all {tasks} tasks. Raise it.")
    if tasks == 1 < stages:
        raise Refused(f"stages = {stages} makes tasks recur, but there is only one. Raise tasks, or rounds instead.")
    return stages


def _check_size(clients: int, classes: int, domains: Domains | None, stages: int) -> None:
    widths = {f"{classes:,} classes": classes, f"{stages:,} stages": stages}
    if domains:
        widths[f"{classes:,} classes × {len(domains.names):,} domains"] = classes * len(domains.names)
    for words, width in widths.items():
        if clients * width > MOST_CELLS:
            raise Refused(f"{clients:,} clients × {words} is over the limit of {MOST_CELLS:,}. Lower clients.")
