"""The real command, in a process of its own."""

import subprocess
import sys
import time
from contextlib import contextmanager

FEDLEY = [sys.executable, "-m", "fedley"]
PATIENCE = 600


def flags(settings):
    return [word for key, value in settings.items() for word in (f"--{key.replace('_', '-')}", str(value))]


def finish(*arguments, **options):
    command = [*FEDLEY, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False, **options)


@contextmanager
def started(*arguments, **options):
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True} | options
    with subprocess.Popen([*FEDLEY, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait_for_round(process, folder, round):
    log = folder / "rounds.jsonl"
    wait_until(lambda: process.poll() is not None or (log.exists() and log.read_bytes().count(b"\n") >= round))
    assert process.poll() is None, process.stderr.read()
