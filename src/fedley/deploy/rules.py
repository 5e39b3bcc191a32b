"""What only makes sense in a simulation: the parts that are refused, and the settings that are refused or dropped."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedley.core.errors import Refused, unknown_name
from fedley.core.masks import MOST_CLIENTS
from fedley.core.settings import PROXY_KEYS, Settings
from fedley.core.stream_settings import BY_SITE
from fedley.core.text import counted
from fedley.data.split import Fold
from fedley.deploy.site_masks import SECURE, fewest_masked
from fedley.deploy.wire import SafeRefusal
from fedley.methods.secure import Secure
from fedley.parts.asynchronous import Asynchronous
from fedley.parts.method import Method
from fedley.parts.part import Part
from fedley.report.scores import BY_KEY
from fedley.runs.part_defaults import with_part_defaults
from fedley.runs.recipe import build_part
from fedley.runs.request import Request
from fedley.simulation.schedule import choose_schedule
from fedley.targets import find_target

#: Why each group of settings is dropped.
DROPPED = {
    "each site holds its own data": ("stream", "alpha", "skew", "classes_per_client", "min_samples"),
    "no site gives samples to the server, whose proxy is a file of its own": ("reserve", *PROXY_KEYS),
    "sites are scored on their test rows": ("score_on", "validation_fold"),
    "real sites fail, err and lag by themselves": (
        *("dropout", "outage", "outage_length", "stragglers", "noisy_clients", "label_noise", "rogue_clients"),
        *("rogue_scale", "link_speed", "compute_speed", "speed_spread", "deadline"),
    ),
    "Flower runs the jobs, and every round is saved": ("workers", "engine", "address", "gpu_share", "checkpoint_every"),
    "each site names its own in its node config": ("data", "test_data", "device"),
}
UNMASKED_RUN = "Secure aggregation is off, so the server sees what each site sends: {}."
#: Of two sites, each could work out the other's update from the new model.
_MASKED_FROM = 3
REFUSED = {
    "shift": "makes up domains by changing the inputs",
    "rotations": "makes up domains by turning the pictures",
    "domain_column": "makes tasks of domains, which real sites cannot agree on yet",
    "classes": "picks some classes by looking at all the data",
}


def obstacle(part: Part) -> str | None:
    """The reason why a part cannot run at real sites. A message puts the part's name before it."""
    assumed = part.assumptions()
    if part.pools:
        return "trains on all sites' data in one place"
    if isinstance(part, Asynchronous):
        return "orders the updates by a simulated clock"
    if "leak" in assumed:
        return "may have seen the sites' data"
    if part.holds("generate") and "proxy_data" in assumed:
        return "hands the server's real samples to the sites"
    return None


def check_deploys(method: Method) -> None:
    for part in method.parts:
        if reason := obstacle(part):
            why = f" ({leak})" if (leak := part.assumptions().get("leak")) else ""
            kind = "generator" if part.holds("generate") else "method"
            raise Refused(f"{part.name} is for simulations only: it {reason}{why}. Choose another {kind}.")


def why_unmasked(request: Request, method: Method, sites: int) -> str | None:
    """The reason why a deployment does not mask. One that asks for masks and cannot have them is refused."""
    secure = build_part(Secure, request.tables)
    assert isinstance(secure, Secure)
    if not secure.enabled:
        return f"{SECURE}.enabled is false"
    reasons = list(filter(None, map(secure.conflict_with, method.parts)))
    if fewest_masked(request):
        for reason in reasons:
            raise Refused(f"The updates cannot be masked, since {reason}. Leave out {SECURE}.enabled.")
        return None
    asked = choose_schedule(with_part_defaults(request).settings).cohort_size(np.ones(sites, np.int64))
    if not (fewest := max(_MASKED_FROM, secure.fewest)) <= asked <= MOST_CLIENTS:
        reasons.append(f"a round asks {counted(asked, 'site')}, and not {fewest} to {MOST_CLIENTS}")
    return next(iter(reasons), None)


def revealing(method: Method, masked: bool = False) -> dict[str, str]:
    """By name, each part that needs a site's consent, and what it sends."""
    seen = (part for part in method.parts if not (masked and part.made_of_sums))
    return {part.name: sent.rstrip(".") for part in seen if (sent := part.reveals())}


def check_consent(method: Method, consent: str, masked: bool) -> None:
    needed, given = revealing(method, masked), {name.strip() for name in consent.split(",")}
    if lacking := [f"{name} ({sent})" for name, sent in needed.items() if name not in given]:
        raise SafeRefusal(
            f'To take part, its owner must add consent="{",".join(needed)}" to its node config. A sample can be '
            f"rebuilt from what is sent by {' and '.join(lacking)}."
        )


def needs_proxy(method: Method) -> bool:
    return "proxy_data" in method.assumptions()


def deployed_values(values: Mapping[str, Any], settings: Settings) -> tuple[dict[str, Any], list[str]]:
    """A config's values as real sites take them, and a sentence for each group that had an effect and is dropped."""
    for key, reason in REFUSED.items():
        if getattr(settings, key) is not None:
            raise Refused(f"{key} is for simulations only: it {reason}. Leave it out.")
    if settings.skew == "domain":
        raise Refused("skew = domain is for simulations only: real sites have domains of their own. Leave it out.")
    if settings.folds == BY_SITE:
        raise Refused(
            "folds = site is for simulations only. To try the model at a new site, use `fedley predict` there."
        )
    Fold.of(settings)  # refuses folds without a fold

    scores = ["auto", *BY_KEY, *(() if settings.target == "auto" else find_target(settings.target).scores)]
    if settings.score not in scores:
        raise unknown_name("score", settings.score, scores)

    def had_effect(key: str) -> bool:
        idle = {"alpha": None, "data": None, "reserve": 0}.get(key, Settings.model_fields[key].default)
        return key in values and getattr(settings, key) != idle

    notes = []
    for reason, keys in DROPPED.items():
        if named := [f"{key} = {getattr(settings, key)}" for key in keys if had_effect(key)]:
            notes.append(f"Dropped {', '.join(named)}: {reason}.")
    dropped = {"sites", "client_column", "clients", *(key for keys in DROPPED.values() for key in keys)}
    if settings.score == "simulated_seconds":
        dropped.add("score")
        notes.append("Dropped score = simulated_seconds: real sites have no simulated clock.")
    kept = {key: value for key, value in values.items() if key not in dropped}
    if settings.client_column:  # a site's own file may still have it
        kept["ignore_columns"] = ",".join(filter(None, [settings.ignore_columns, settings.client_column]))
        notes.append(
            f"Dropped client_column, and added {settings.client_column} to ignore_columns. If the sites' files lack "
            "that column, take it out again in the app's config.toml."
        )
    return kept | {"reserve": 0.0}, notes
