"""`make demo`, with stand-ins for Python, pip and the GPU, so that nothing is installed and no index is asked."""

import os
import shutil
import subprocess

import pytest
from manual import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")

PYTHON = """#!/bin/sh
case "$*" in
    -c*) [ -z "$TOO_OLD" ] ;;
    "-m venv .venv") mkdir -p .venv/bin && ln -s "$0" .venv/bin/python && [ -z "$NO_PIP" ] && touch .venv/bin/pip ;;
    *"pip show"*) sed -n "s/^torch==/$HAS_TORCH/p" constraints.txt ;;
    *--index-url*) echo index >> asked; [ "$CPU_BUILD" = index ] ;;
    *+cpu) echo mirror >> asked; [ "$CPU_BUILD" = mirror ] ;;
    *) echo fedley >> asked; [ -e .venv/bin/pip ] && [ -z "$OFFLINE" ] && ln -s "$(which echo)" .venv/bin/fedley ;;
esac
"""
PROGRAMS = {"python3": PYTHON, "uname": "#!/bin/sh\necho ${SYSTEM:-Linux}", "nvidia-smi": '#!/bin/sh\n[ -n "$GPU" ]'}


@pytest.fixture
def make_demo(tmp_path):
    for name in ("tools", "bin"):
        (tmp_path / name).mkdir()
    for name in ("Makefile", "pyproject.toml", "constraints.txt", "tools/cpu-torch.sh"):
        shutil.copy(ROOT / name, tmp_path / name)
    for name, text in PROGRAMS.items():
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    path = {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    return lambda **machine: subprocess.run(
        ["make", "demo"], cwd=tmp_path, env=path | machine, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(
    ("machine", "asked", "cuda"),
    [
        ({"CPU_BUILD": "mirror"}, "mirror fedley", False),
        ({"CPU_BUILD": "index"}, "mirror index fedley", False),
        ({}, "mirror index fedley", True),
        ({"TORCH_CPU_INDEX": ""}, "mirror fedley", True),
        ({"GPU": "1"}, "fedley", True),
        ({"TORCH": "cuda"}, "fedley", True),
        ({"SYSTEM": "Darwin"}, "fedley", False),
        ({"HAS_TORCH": "Version: "}, "fedley", False),
    ],
)
def test_cuda_is_announced_and_comes_only_where_it_is_of_use_or_nothing_else_is_had(
    make_demo, tmp_path, machine, asked, cuda
):
    ended = make_demo(**machine)
    assert ended.stdout.endswith("\ndemo\n")
    assert (tmp_path / "asked").read_text().split() == asked.split()
    assert ("with CUDA" in ended.stdout) == cuda


@pytest.mark.parametrize("fault", ["TOO_OLD", "NO_PIP", "OFFLINE"])
def test_a_failed_try_does_not_break_the_next(make_demo, fault):
    assert make_demo(**{fault: "1"}).returncode != 0
    assert make_demo().stdout.endswith("\ndemo\n")
