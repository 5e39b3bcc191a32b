"""Ray and Flower are started only under a wrapper whose network is loopback alone."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LOOPBACK = ROOT.parent / "shared" / "tools" / "loopback"


@cache
def _obstacle():
    if not LOOPBACK.is_file():
        return "needs ../shared/tools/loopback, which keeps Ray and Flower off the network"
    trial = subprocess.run([LOOPBACK, "true"], capture_output=True, text=True, check=False)
    return trial.returncode and f"../shared/tools/loopback does not work here: {trial.stderr.strip()}"


def run_tests_inside(file):
    """The tests of a file that pytest does not collect by itself."""
    if reason := _obstacle():
        pytest.skip(reason)
    command = [LOOPBACK, sys.executable, "-m", "pytest", "-xs", "-rs", "--durations=0", "-p", "no:cacheprovider", file]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    print(ended.stdout, ended.stderr)
    assert ended.returncode == 0
    assert "skipped" not in ended.stdout.splitlines()[-1]


def only_inside():
    """For the top of such a file."""
    routes = Path("/proc/net/route")
    isolated = routes.is_file() and len(routes.read_text().splitlines()) <= 1
    silent = os.environ.get("RAY_USAGE_STATS_ENABLED") == os.environ.get("FLWR_TELEMETRY_ENABLED") == "0"
    if not (isolated and silent and (Path.home() / "ray_bootstrap_config.yaml").is_file()):
        pytest.skip("runs only under ../shared/tools/loopback", allow_module_level=True)
