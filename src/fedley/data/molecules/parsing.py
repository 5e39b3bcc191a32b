"""Parsing many SMILES, on every permitted core."""

import json
import logging
import math
import pickle
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fedley.core.errors import RunFailed
from fedley.core.files import compact_json
from fedley.core.machine import permitted_cores
from fedley.core.version import VERSION
from fedley.data.graphs import Graphs
from fedley.data.molecules.parsed import Parsed
from fedley.data.named import require_rdkit
from fedley.data.saved_arrays import file_for, read_saved, save

#: Fewer are parsed sooner than another process starts.
FEWEST_SHARED = 2_000
#: Bounds each process's memory.
MOST_AT_ONCE = 8_000
_LONG_WAIT = 20_000
# A fresh interpreter, so that nothing depends on fork or on a main guard in the user's script.
_START = "import sys; sys.path[:] = sys.argv[1:]; from fedley.data.molecules.parsing import serve; serve()"

log = logging.getLogger(__name__)


def parse_cached(smiles: Sequence[str], workers: int | None = None) -> Parsed:
    """As `parse_all`, but many molecules are kept in the cache, so that another fold need not parse them again."""
    if len(smiles) < FEWEST_SHARED:
        return parse_all(smiles, workers)
    require_rdkit()
    import rdkit

    file = file_for("molecules", [VERSION, rdkit.__version__, list(smiles)])
    if saved := read_saved(file):
        scaffolds, faults, parser = json.loads(saved.pop("texts").tobytes())
        fingerprints = saved.pop("fingerprints")
        return Parsed(Graphs(**saved), fingerprints, scaffolds, dict(faults), parser)
    parsed = parse_all(smiles, workers)
    texts = compact_json([parsed.scaffolds, list(parsed.faults.items()), parsed.parser]).encode()
    save(file, fingerprints=parsed.fingerprints, texts=np.frombuffer(texts, np.uint8), **vars(parsed.graphs))
    return parsed


def parse_all(smiles: Sequence[str], workers: int | None = None) -> Parsed:
    """The result does not depend on the number of workers."""
    require_rdkit()
    if len(smiles) >= _LONG_WAIT:
        log.warning("Building the graphs of %s molecules.", f"{len(smiles):,}")
    workers = max(1, min(workers or permitted_cores(), len(smiles) // FEWEST_SHARED))
    size = math.ceil(len(smiles) / (workers * math.ceil(len(smiles) / workers / MOST_AT_ONCE)))
    starts = range(0, len(smiles), size)
    batches = [smiles[start : start + size] for start in starts]
    if workers == 1:
        from fedley.data.molecules.chemistry import parse

        parts = [*map(parse, batches)]
    else:
        with ThreadPoolExecutor(workers) as threads:
            parts = [*threads.map(_parse_elsewhere, batches)]
    return Parsed(
        Graphs.join([part.graphs for part in parts]),
        np.concatenate([part.fingerprints for part in parts]),
        [scaffold for part in parts for scaffold in part.scaffolds],
        {start + at: why for start, part in zip(starts, parts, strict=True) for at, why in part.faults.items()},
        parts[0].parser,
    )


def _parse_elsewhere(smiles: Sequence[str]) -> Parsed:
    command = [sys.executable, "-c", _START, *map(str, sys.path)]
    ended = subprocess.run(command, input=pickle.dumps(smiles), capture_output=True, check=False)
    if ended.returncode:
        said = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {ended.returncode}"
        raise RunFailed(f"A process that was parsing SMILES died ({said}). Try again with --workers 1.")
    parsed: Parsed = pickle.loads(ended.stdout)
    return parsed


def serve() -> None:
    from fedley.data.molecules.chemistry import parse

    pickle.dump(parse(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
