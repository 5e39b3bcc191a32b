"""Nobody but its owner can enter the cache."""

import os
import stat

import pytest

import fedley
from fedley.core.places import cache_folder

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture
def named(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLEY_CACHE", str(tmp_path / "cache"))
    before = os.umask(0)
    yield tmp_path / "cache"
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_a_new_cache_is_private_whatever_the_umask(named, tmp_path):
    (tmp_path / "rows.csv").write_text("a,label\n" + "".join(f"{row % 7 / 2},{row % 2}\n" for row in range(60)))
    fedley.run(
        data=tmp_path / "rows.csv", clients=2, rounds=1, model="linear", workers=1, quiet=True, out=tmp_path / "r"
    )
    assert mode(named) == 0o700
    assert {mode(path) for path in named.glob("decoded/*/*/*")} == {0o600}


def test_an_open_cache_is_closed_and_kept(named):
    make(named, "decoded/a/b/dataset.json", "downloads/c/file", f"molecules/{32 * 'a'}.npz", "mlflow.lock")
    assert (cache_folder(), mode(named)) == (named, 0o700)


def test_a_folder_with_other_uses_is_left_as_it_is(named):
    make(named, "decoded/a/b/dataset.json", "samples/mine.csv", "notes.txt")
    own = cache_folder()
    assert (own.parent, mode(own), cache_folder()) == (named, 0o700, own)
    assert [mode(named / name) for name in (".", "samples", "decoded")] == [0o777, 0o777, 0o700]


@pytest.mark.parametrize("shared", [0o755, 0o1777])
def test_an_empty_folder_that_others_may_use_is_left_as_it_is(named, shared):
    named.mkdir()
    named.chmod(shared)
    assert (mode(cache_folder()), mode(named)) == (0o700, shared)


def test_another_user_s_folder_is_not_used(named, monkeypatch):
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    with pytest.raises(fedley.Refused, match="belongs to another user"):
        cache_folder()
