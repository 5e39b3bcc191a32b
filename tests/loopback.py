"""Ray and Flower are started only under a wrapper whose network is loopback alone."""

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


def run_inside(*command, **options):
    if reason := _obstacle():
        pytest.skip(reason)
    ended = subprocess.run([LOOPBACK, *map(str, command)], capture_output=True, text=True, check=False, **options)
    assert ended.returncode == 0, ended.stdout[-8000:] + ended.stderr[-4000:]
    return ended.stdout


def run_tests_inside(file):
    """The tests of a file that pytest does not collect by itself."""
    printed = run_inside(sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", file, cwd=ROOT)
    assert " passed" in printed
    assert " skipped" not in printed


def only_inside():
    """For the top of such a file."""
    routes = Path("/proc/net/route")
    isolated = routes.is_file() and len(routes.read_text().splitlines()) <= 1
    if not (isolated and (Path.home() / "ray_bootstrap_config.yaml").is_file()):
        pytest.skip("runs only under ../shared/tools/loopback", allow_module_level=True)
