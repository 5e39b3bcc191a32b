"""The manual's examples. Blocks marked sh or python run as they stand; console ones need data or hours."""

import os
import re
import subprocess
from pathlib import Path

from processes import PATIENCE

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """Each block's language and text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def follow(page, folder, programs):
    """Do as a reader would, with the `fedley` and `python` in `programs`. Returns all that was printed."""
    environment = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    printed = ""
    for language, text in blocks(page):
        if named := re.match(r"# (\S+\.\w+)\n", text):
            (folder / named[1]).write_text(text, encoding="utf-8")
        elif command := {"sh": ["bash", "-ec"], "python": ["python", "-c"]}.get(language):
            ended = subprocess.run(
                [*command, text], cwd=folder, env=environment, capture_output=True, text=True, timeout=PATIENCE
            )
            assert ended.returncode == 0, f"{text}\n{ended.stderr}"
            printed += ended.stderr + ended.stdout
    return printed
