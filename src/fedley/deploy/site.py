"""A site's answer to one request. Flower starts a process for each, so nothing lasts here but files."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from fedley.core.config import merge, read_config
from fedley.core.errors import FedleyError
from fedley.data.portions import site_at
from fedley.deploy.documents import Member, Terms
from fedley.deploy.holdings import TableHolding, read_holding
from fedley.deploy.options import SiteOptions
from fedley.deploy.wire import pack, unpack
from fedley.runs.request import read_request


def answer(payload: bytes, config: Path, node_config: Mapping[str, object]) -> bytes:
    """`config` is the app's. A refusal is a reply too, so that the server can name the site and the cause."""
    named = {}
    try:
        options = SiteOptions.read(node_config)
        named["name"] = name = options.name or name_of(Path(options.data))
        return pack(_reply(unpack(payload), config, options, name))
    except FedleyError as error:
        return pack(named | {"refused": str(error)})


def name_of(data: Path) -> str:
    """As a simulation names the site of that file or folder."""
    return data.absolute().name if data.is_dir() else site_at(PurePosixPath(data.name), None) or data.name


def _reply(asked: dict[str, Any], config: Path, options: SiteOptions, name: str) -> dict[str, Any]:
    own = options.model_dump(include={"data", "test_data", "device"})
    # Only the server logs, so a site needs no tracker installed.
    request = read_request(merge(read_config(config), own) | {"tracker": None, "tensorboard": False})
    holding, step = read_holding(request), asked["step"]
    if step == "describe":
        return dict(holding.describe(name))
    if step == "measure":
        return dict(holding.measure(Member(**asked["member"]), asked["columns"]))
    if step == "middle" and isinstance(holding, TableHolding):
        return dict(holding.middle(Member(**asked["member"]), asked["bounds"]))
    # Only now, since it loads PyTorch.
    from fedley.deploy.site_jobs import run_job

    terms = Terms(**asked["terms"])
    return run_job(asked, request, holding, terms, Path(options.state).expanduser() / terms.run)
