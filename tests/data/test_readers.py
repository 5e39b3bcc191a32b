"""From a file's bytes to its raw columns."""

import csv
import io
import json
import os
import random
from pathlib import PurePosixPath

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

from fedley.core.data_settings import DataSettings
from fedley.core.errors import Refused
from fedley.data.contents import in_files
from fedley.data.members import Member, files_under, opened
from fedley.data.sources import classify
from fedley.data.tables.files import read_tables

INDEX = "unnamed column 1"
COLUMNS = {"code": ["007", "010", "011", "020", "031"], "size": list("15263"), "label": ["a b", "c", "a b", "c", "c"]}
ROWS = list(zip(*COLUMNS.values(), strict=True))
FRAME = pd.DataFrame(COLUMNS)


def member(content, name):
    return Member(PurePosixPath(name), lambda: io.BytesIO(content.encode() if isinstance(content, str) else content))


def read(content, name="a.csv", expected=(), **options):
    return read_tables([member(content, name)], expected, header="auto", **options)


def cells(table):
    return {name: column.to_pylist() for name, column in table.columns.items()}


def from_r(delimiter, corner):
    lines = [delimiter.join(corner + [f'"{name}"' for name in COLUMNS])]
    lines += [delimiter.join([f'"{at}"', a, b, f'"{c}"']) for at, (a, b, c) in enumerate(ROWS)]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    "content",
    [from_r(",", ['""']), from_r(";", ['""']), from_r(" ", []), from_r("\t", []), from_r(",", []), FRAME.to_csv()],
    ids=["write.csv", "write.csv2", "write.table", "tabs", "commas", "pandas"],
)
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_row_names_are_an_unnamed_column(content, name):
    assert cells(read(content, name)) == {INDEX: list("01234"), **COLUMNS}


def test_unquoted_decimal_commas_are_not_taken_for_row_names():
    with pytest.raises(Refused, match=r"Line 2 of a\.csv has 4 cells"):
        read("id,size,label\n" + "".join(f"{row},1,5,a\n" for row in range(300)), expected=["label"])


def test_an_index_of_words_above_words():
    table = read(",colour,kind\nann,red,x\nbob,blue,y\ncy,red,y\ndi,blue,x\n")
    assert (list(table.columns), len(table)) == ([INDEX, "colour", "kind"], 4)


def test_a_first_row_with_only_its_index_is_data():
    assert cells(read(",a,label\nann,,\nbob,1,x\ncy,2,y\ndi,3,x\ned,4,y\n"))[INDEX][0] == "ann"


def test_a_title_above_a_table_with_spaces():
    table = read("What we measured in May\n\na b label\n" + "1 2.5 x\n3 4.5 y\n" * 4, "a.txt", ["label"])
    assert (list(table.columns), len(table)) == (["a", "b", "label"], 8)


def test_an_index_of_two_levels():
    frame = FRAME[["size", "label"]].set_axis(pd.MultiIndex.from_arrays([list("ppqqr"), list("01010")]))
    assert list(read(frame.to_csv()).columns) == [INDEX, "unnamed column 2", "size", "label"]


@pytest.mark.parametrize("index", [None, "visit"])
@pytest.mark.parametrize("expected", [(), ["label"]])
def test_a_header_of_two_levels(index, expected):
    names = [("a", "mean"), ("a", "sd"), ("b", "mean"), ("b", "sd"), ("label", "")]
    frame = pd.DataFrame([[row, 2, 3, 4, "xy"[row % 2]] for row in range(6)], columns=pd.MultiIndex.from_tuples(names))
    table = read(frame.rename_axis(index).to_csv(), expected=expected)
    assert (list(table.columns), len(table)) == ([index or INDEX, "a mean", "a sd", "b mean", "b sd", "label"], 6)


def test_a_repeated_name():
    content = "a,a,b,b,label\n1,1,2,3,x\n4,4,5,6,y\n"
    table = read(content)
    assert cells(table) == {"a": ["1", "4"], "b": ["2", "5"], "b.1": ["3", "6"], "label": ["x", "y"]}
    assert len(table.notes) == 2
    assert "a.1" in read(content, expected=["a.1"]).columns


def test_the_first_line_of_adults_test_file():
    rows = "".join(f"{age}, Private, 7, <=50K.\n38, ?, 9, >50K.\n" for age in (25, 40, 31))
    table = read(f"|1x3 Cross validator\n{rows}\n", "adult.test")
    assert (table.has_header, len(table), cells(table)["c4"][1]) == (False, 6, ">50K.")


@pytest.mark.parametrize("seed", range(12))
def test_cells_and_lines_are_those_that_were_written(seed):
    rng, file = random.Random(seed), io.StringIO()
    writer = csv.writer(file, delimiter=",;\t"[seed % 3], lineterminator=["\n", "\r\n"][seed % 2])
    writer.writerows([["Report"], [], ["n", "text", "label"]])
    texts, lines = [], []
    for row in range(250):
        file.write(rng.choice(["", "", "", "\n", "  \n"]))
        texts.append(rng.choice(["007", "é", 'say, "so"', "two\nlines", "a;b", "", "NA", '5" nail']))
        lines.append(f"line {file.getvalue().count(chr(10)) + 1} of a.csv")
        writer.writerow([row, texts[-1], "x"] + [""] * (rng.random() < 0.1))
    table = read(file.getvalue() + "Source: ours\n", expected=["label"])
    assert cells(table) == {"n": [*map(str, range(250))], "text": texts, "label": ["x"] * 250}
    assert [*map(table.place, range(250))] == lines


def test_a_quote_that_never_closes_swallows_no_rows():
    with pytest.raises(Refused, match=r"Line 302 of a\.csv has a quotation mark"):
        read("a,label\n" + "1,x\n" * 300 + '2,"y\n' + "1,x\n" * 300)


def test_spaces_before_quotes_and_between_cells():
    assert cells(read('a, b\n1, "x, y"\n2, z\n')) == {"a": ["1", "2"], "b": ["x, y", "z"]}
    assert cells(read('  a   b \n  1  "x  y"\n 22   z  \n', "a.txt")) == {"a": ["1", "22"], "b": ["x  y", "z"]}


def test_a_given_encoding():
    assert cells(read("a,b\n1,grün\n".encode("cp850"), encoding="cp850"))["b"] == ["grün"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", FRAME.to_json(orient="records", lines=True)),
        ("a.json", FRAME.to_json(orient="records", lines=True)),
        ("a.json", FRAME.to_json(orient="records", indent=2).encode("utf-16")),
        ("a.json", json.dumps(COLUMNS)),
        ("a.json", FRAME.to_json(orient="table", index=False)),
        *(("a.json", FRAME.to_json(orient=orient)) for orient in ("records", "columns", "index", "split")),
    ],
    ids=range(9),
)
def test_json(name, content):
    assert classify(name, [member(content, name)])[0] == "table"
    assert cells(read(content, name)) == COLUMNS


@pytest.mark.parametrize(("second", "ages"), [(7, [5, 7]), ("NA", ["5", "NA"])])
def test_json_keeps_lists_and_spellings(second, ages):
    rows = [{"age": 5, "day": "2024-01-02", "tags": ["a", "b"], "lab": {"hb": 1.5}}, {"age": second, "tags": []}]
    wanted = {"age": ages, "day": ["2024-01-02", None], "tags": [["a", "b"], []], "lab.hb": [1.5, None]}
    assert cells(read(json.dumps(rows), "a.json")) == cells(read("\n".join(map(json.dumps, rows)), "a.jsonl")) == wanted


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"a": 1}\n{"a": ', "not whole JSON on line 2"),
        ("a.json", '[{"a": 1}', "not whole JSON"),
        ("a.json", '{"version": 1}', "holds no table"),
        ("a.json", "[1, 2]", "holds no table"),
        ("a.json", "[]", "has no rows"),
        ("a.json", " ", "is empty"),
    ],
)
def test_bad_json_is_refused(name, content, message):
    with pytest.raises(Refused, match=message):
        read(content, name)


def test_a_huge_file_is_refused_unread(write):
    os.truncate(path := write("a,label\n"), 5 * 10**9)
    with opened(path, [path]) as [huge], pytest.raises(Refused, match=r"table.csv has 5.*GB, and the limit"):
        read_tables([Member(huge.path, None, huge.size)], [])


def test_merged_cells_fill_their_range_and_a_title_stays_one():
    book, content = openpyxl.Workbook(), io.BytesIO()
    rows = [["Study"], ["who", "left", None, "label"], [None, "a", "b"], ["p", 1, 2, "x"], [None, 3, None, "y"]]
    for row in [*rows, ["q", 4, 5, "x"], [None, 6, 7], ["Source: ours"]]:
        book.active.append(row)
    for span in ("A1:D1", "A2:A3", "B2:C2", "D2:D3", "A4:A5", "B5:C5", "A6:A7", "D6:D7", "A8:D8"):
        book.active.merge_cells(span)
    book.save(content)
    wanted = {"who": list("ppqq"), "left a": list("1346"), "left b": list("2357"), "label": list("xyxx")}
    assert cells(read(content.getvalue(), "a.xlsx", ["label"])) == wanted


def contents(folder, **settings):
    with opened(folder, files_under(folder)) as members:
        return in_files("set", members, DataSettings(**settings), settings.get("sites"))


def listed(folder, **settings):
    """The paths of the pictures, by split and site."""
    found = {}
    for partition in contents(folder, **settings).partitions:
        [pictures] = [column for column in cells(partition.content).values() if isinstance(column[0], dict)]
        assert all(each["bytes"].decode() == each["path"] for each in pictures)
        found[partition.split, partition.site] = [each["path"] for each in pictures]
    return found


@pytest.fixture
def pictures(write, tmp_path):
    def pictures(*folders):
        for path in (f"{folder}/{at}.png" for folder in folders for at in range(4)):
            write(path, f"set/{path}")
        return tmp_path / "set"

    return pictures


@pytest.mark.parametrize("form", ["{}", "{}.png", "{}.PNG", "scans/{}", "scans\\{}.png", "/old/set/scans/{}.png"])
@pytest.mark.parametrize("name", ["truth.csv", "meta/truth.txt"])
def test_a_table_names_pictures_in_any_form(pictures, write, form, name):
    write(",case,finding\n" + "".join(f"{at},{form.format(3 - at)},{at % 2}\n" for at in range(4)), f"set/{name}")
    assert listed(pictures("scans"), label="finding") == {(None, None): [f"scans/{at}.png" for at in (3, 2, 1, 0)]}


def test_each_table_takes_the_pictures_of_its_split(pictures, write):
    folder = pictures("train_images", "test_images")
    for name in ("train", "test", "sample_submission"):
        write("id,label\n0,a\n1,b\n2,a\n", f"set/{name}.csv")
    wanted = {(split, None): [f"{split}_images/{at}.png" for at in range(3)] for split in ("train", "test")}
    assert listed(folder) == wanted
    (folder / "train_images/2.png").unlink()
    with pytest.raises(Refused, match=r"no picture 2, which line 4 of train\.csv"):
        listed(folder)


def test_an_ambiguous_or_missing_reference_is_refused(pictures, write):
    folder = pictures("one", "two")
    write("id,finding\n0,a\n1,b\n2,a\n", "set/a.csv")
    with pytest.raises(Refused, match=r"'0' in line 2 of a\.csv could be one/0\.png, two/0\.png"):
        listed(folder, label="finding")
    write("id,finding\nx,a\ny,b\nz,a\n", "set/a.csv")
    with pytest.raises(Refused, match=r"No column of a\.csv names the pictures"):
        listed(folder, label="finding")


@pytest.mark.parametrize(("labels", "kind"), [("aabb", "pictures"), ("abab", "table")])
def test_folders_are_classes_unless_a_label_says_otherwise(pictures, write, labels, kind):
    rows = map(",".join, zip(["one/0", "one/1", "two/0", "two/1"], labels, strict=True))
    write("\n".join(["file,label", *rows]), "set/a.csv")
    assert contents(pictures("one", "two")).kind == kind


def save_pairs(folder, first, second, masks):
    rng = np.random.default_rng(0)
    for at in range(4):
        noise = rng.integers(0, 256, (2, 16, 16), np.uint8)
        for path, pixels in (
            (first, noise[0]),
            (second, np.tri(16, k=at, dtype=np.uint8) * masks if masks else noise[1]),
        ):
            (file := folder / path.format(at)).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(file)


@pytest.mark.parametrize(
    ("first", "second", "masks"),
    [
        ("north/train/images/{}.jpg", "north/train/masks/{}.png", 255),
        ("images/{}.png", "labels/{}.png", 0),
        ("train_images/{}_training.png", "train_masks/{}_mask.gif", 1),
        ("Images/test/{}.png", "Ground Truth/test/{}_segmentation.png", 1),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png", 1),
    ],
)
@pytest.mark.parametrize("sites", [None, True])
def test_masks_are_paired_with_their_pictures(tmp_path, first, second, masks, sites):
    save_pairs(tmp_path, first, second, masks)
    (partition,) = contents(tmp_path, sites=sites).partitions
    assert [[file.path.name[0] for file in pair[:2]] for pair in partition.content] == [[at, at] for at in "0123"]


@pytest.mark.parametrize(
    ("first", "second", "masks"),
    [("bilder/train/{}.png", "umrisse/train/{}.png", 1), ("scans/s{}.png", "gt/s{}_mask.jpg", 255)],
)
@pytest.mark.parametrize("sites", [None, True])
def test_masks_are_no_class(tmp_path, first, second, masks, sites):
    save_pairs(tmp_path, first, second, masks)
    with pytest.raises(Refused, match="That is segmentation"):
        contents(tmp_path, sites=sites)


@pytest.mark.parametrize("classes", [("cat", "dog"), ("no_mask", "mask")])
def test_classes_may_share_their_files_names(tmp_path, classes):
    save_pairs(tmp_path, *(f"{name}/{{}}.png" for name in classes), masks=0)
    assert len(contents(tmp_path).partitions[0].content) == 8


@pytest.mark.parametrize(
    "names",
    [
        "X Y",
        "data target",
        "x_data y_data",
        "X_train y_train X_val y_val",
        "trainX trainY Xtest Ytest",
        "train_data train_labels test_data test_labels",
    ],
)
@pytest.mark.parametrize("packed", [True, False])
def test_names_of_arrays(tmp_path, names, packed):
    arrays = {name: np.array([at]) for at, name in enumerate(names.split())}
    if packed:
        np.savez(tmp_path / "a.npz", **arrays)
    for name in () if packed else arrays:
        np.save(tmp_path / name, arrays[name])
    found = {
        each.split in (None, "train"): (*each.content.x, *each.content.y) for each in contents(tmp_path).partitions
    }
    assert found == ({True: (0, 1), False: (2, 3)} if len(arrays) == 4 else {True: (0, 1)})


def test_folders_of_arrays_are_sites(tmp_path):
    for site in ("st.mary", "west"):
        (tmp_path / site).mkdir()
        for name in "Xy":
            np.save(tmp_path / site / name, np.zeros(2))
    assert contents(tmp_path, sites=True).sites == {"st.mary", "west"}


def test_labels_in_a_table_of_their_own(write, tmp_path):
    for split in ("train", "test"):
        write(FRAME[["code", "size"]].to_csv(), f"X_{split}.csv")
        write(FRAME["label"].rename("outcome").to_csv(), f"y_{split}.csv")
    found = {each.split: cells(each.content) for each in contents(tmp_path).partitions}
    assert found == {split: {INDEX: list("01234"), **COLUMNS} for split in ("train", "test")}
    write(FRAME["label"][::-1].to_csv(), "y_test.csv")
    with pytest.raises(Refused, match=r"differs between X_test\.csv and y_test\.csv"):
        contents(tmp_path)
