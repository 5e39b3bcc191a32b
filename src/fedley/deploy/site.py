"""A site's answer to one request. Flower starts a process for each, so nothing lasts here but files."""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from fedley.core.config import merge, read_config
from fedley.core.data_settings import names_in
from fedley.core.errors import FedleyError
from fedley.data.fitting import Query
from fedley.data.partitions import site_at
from fedley.data.schema import Schema
from fedley.deploy.messages import Member
from fedley.deploy.options import SiteOptions
from fedley.deploy.site_data import RARE_CLASSES, SiteData
from fedley.deploy.site_masks import PLAIN_QUERY, fewest_masked, site_masks
from fedley.deploy.wire import SafeRefusal, pack, plain_sums, unpack
from fedley.runs.request import Request, read_request

#: In the site's state folder.
ERRORS = "errors.log"


def answer(payload: bytes, config: Path, node_config: Mapping[str, object]) -> bytes:
    """Answer with the app's `config`. An error may quote the site's data, so the server learns only what failed."""
    named, log, failure = {}, None, "Its node config is not valid."
    try:
        options = SiteOptions.read(node_config)
        named["name"] = name = options.name or name_of(Path(options.data))
        log, failure = Path(options.state).expanduser() / ERRORS, "It cannot load the app's method or model."
        own = options.model_dump(include={"data", "test_data", "device"} | options.model_fields_set & {"encoding"})
        # Only the server logs, so a site needs no tracker installed.
        request = read_request(merge(read_config(config), own) | {"tracker": None})
        # The method loads PyTorch, which would slow down the many messages that only ask for counts and sums.
        if (asked := unpack(payload))["step"] not in ("count", "sums", "keys"):
            from fedley.deploy.rules import check_consent
            from fedley.runs.recipe import build_method

            check_consent(method := build_method(request), options.consent, bool(fewest_masked(request)))
            if options.epsilon and not method.local_mechanism:
                raise SafeRefusal("Its node config sets epsilon, so it takes part only in a method with dp-sgd.")
        if asked["step"] == "keys":
            failure, masks = "It cannot take this step of a masked sum.", site_masks(request, options, asked["run"])
            assert masks is not None
            return pack(masks.answer(asked))
        failure = "It cannot read its data."
        data = SiteData(request, name)
        failure = failure if asked["step"] == "describe" else "It cannot do this step with its data."
        return pack(_reply(asked, request, data, options, log))
    except Exception as error:
        _record(error, log)
        where = f"{ERRORS} in its state folder" if log else "its SuperNode's output"
        told = str(error) if isinstance(error, SafeRefusal) else f"{failure} The cause is at the site, in {where}."
        return pack(named | {"refused": told})


def name_of(data: Path) -> str:
    """Name a site after its file or folder, as a simulation does."""
    return data.absolute().name if data.is_dir() else site_at(PurePosixPath(data.name), None) or data.name


def _reply(asked: dict[str, Any], request: Request, data: SiteData, options: SiteOptions, log: Path) -> dict[str, Any]:
    if (step := asked["step"]) == "describe":
        return dict(data.describe(lambda error: _record(error, log)))
    if step == "count":
        return dict(data.count(Schema(**asked["schema"]), asked["outputs"], RARE_CLASSES in names_in(options.consent)))
    if step == "sums":
        schema, query, member = Schema(**asked["schema"]), Query(**asked["query"]), Member(**asked["member"])
        sums = plain_sums(data.sums(schema, query, member, asked["outputs"]))
        if not (query.step != PLAIN_QUERY and (masks := site_masks(request, options, asked["run"]))):
            return {"sums": sums}
        # A user's target may count by name too.
        named = {name: sums.pop(name) for name in [*sums] if isinstance(sums[name], Mapping)}
        return {"sums": named} | masks.mask(asked, sums)
    from fedley.deploy.site_jobs import run_job

    return run_job(asked, request, data, options)


def _record(error: Exception, log: Path | None) -> None:
    is_expected = isinstance(error, FedleyError)
    cause = str(error) if is_expected else f"{type(error).__name__}: {error}"
    logging.getLogger("fedley").error("%s", cause, exc_info=not is_expected)
    if log:
        with suppress(OSError):  # the SuperNode's output has the cause too
            log.parent.mkdir(parents=True, exist_ok=True)
            log.touch(0o600)
            with log.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')}\t{' '.join(cause.split())}\n")
