import math

import pytest

from fedley import Refused
from fedley.core.files import read_json, replacing, write_json
from fedley.core.randomness import keyed_seed
from fedley.core.text import printable, spreadsheet_text


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def write_half(path):
        with replacing(path) as scratch:
            scratch.write_text("ha")
            raise OSError("full")

    write_json(tmp_path / "a.json", {"format": 1})
    with pytest.raises(OSError, match="full"):
        write_half(tmp_path / "a.json")
    with pytest.raises(ValueError, match="not JSON compliant"):
        write_json(tmp_path / "a.json", {"score": math.nan})
    assert [read_json(path, 1) for path in tmp_path.iterdir()] == [{"format": 1}]


@pytest.mark.parametrize(
    ("text", "reason"), [("{", "not valid JSON"), ("[]", "no valid format"), ('{"format": 2}', "Upgrade")]
)
def test_json_of_another_kind_is_refused(tmp_path, text, reason):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(Refused, match=reason):
        read_json(tmp_path / "a.json", 1)


def test_keys_that_would_join_alike_give_other_seeds():
    assert len({keyed_seed(*key) for key in [(1, 23), (12, 3), (123,), (23, 1)]}) == 4


def test_users_text_stays_text():
    assert printable("a\x1b[2Jé\u202e") == r"a\x1b[2Jé\u202e"
    assert [spreadsheet_text(text) for text in ("=1+1", "-1.5", "cat")] == ["'=1+1", "-1.5", "cat"]
