import sys

import pytest


@pytest.fixture(autouse=True)
def _users_folder(tmp_path, monkeypatch):
    """Each test works in a folder of its own, and leaves none of its modules behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def cell():
    """Runs code as a notebook does: in a `__main__` that has no file. Returns its variables."""
    variables = {"__name__": "__main__"}

    def cell(code):
        exec(compile(code, "<cell>", "exec"), variables)
        return variables

    cell("import fedley, torch\nfrom torch import nn")
    return cell


@pytest.fixture
def command():
    """Runs the command line in this process, and checks its exit status."""
    from typer.testing import CliRunner

    from fedley.cli import app

    def command(*words, status=0):
        result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return command
