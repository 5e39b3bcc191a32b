import shutil

import made_up_targets
import numpy as np
import pytest
import torch
import toys
from made_up_targets import SITES, picture_and_mask
from PIL import Image
from sklearn.metrics import f1_score
from torch import nn
from typer.testing import CliRunner

import fedley
from fedley import Refused
from fedley.cli import app
from fedley.core.data_settings import DataSettings
from fedley.data import load_dataset
from fedley.data.mask_rows import mask_picture
from fedley.runs.planning import draft_plan
from fedley.runs.population import populate
from fedley.runs.request import read_request
from fedley.targets import Segmentation
from fedley.training import crops
from fedley.training.batches import LocalConfig


def small(input_shape, outputs):
    return nn.Sequential(nn.Conv2d(input_shape[0], 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, outputs, 1))


def mirrored(inputs, masks):
    return inputs.flip(-1), masks.flip(-1)


def masks_in(folder):
    return [np.asarray(Image.open(path)) for path in sorted(folder.glob("*.png"))]


def dice(true, predicted):
    true, predicted = (np.concatenate([mask.ravel() for mask in each]) for each in (true, predicted))
    return f1_score(true, predicted, labels=sorted({*true, *predicted} - {0}), average="macro")


def predict(*words):
    return CliRunner().invoke(app, ["predict", *map(str, words)], catch_exceptions=False)


def test_the_scores_are_those_of_the_masks_that_predict_writes(tmp_path, pictures):
    run = toys.run(tmp_path / "run", data=pictures, sites=True, rounds=4, epochs=3)
    assert predict(run.folder, pictures, "--out", tmp_path / "out").exit_code == 0
    true = [masks_in(pictures / site / "test" / "masks") for site in SITES]
    found = [masks_in(tmp_path / "out" / site / "test" / "images") for site in SITES]
    assert [mask.shape for own in found for mask in own] == [mask.shape for own in true for mask in own]
    assert run.summary["per_client"] == pytest.approx([*map(dice, true, found)])
    assert run.summary["dice"] == pytest.approx(
        dice(*([mask for own in each for mask in own] for each in (true, found)))
    )
    assert run.summary["dice"] > 2 * run.summary["constant_scores"]["dice"]
    assert (run.config["model"], [*run.summary["per_class"]]) == ("unet", ["0", "100", "200"])
    assert not [*(tmp_path / "out").rglob("masks")]
    assert Image.open(run.folder / "examples.png").size == (6 * 256, 3 * 256)
    assert "data:image/png" in (run.folder / "report.html").read_text()

    before = toys.files_in(pictures)
    refused = predict(run.folder, pictures / "east/test/images", "--out", pictures / "east/test/masks")
    assert (refused.exit_code, "would replace" in refused.stderr, toys.files_in(pictures)) == (2, True, before)


def test_the_loss_by_hand():
    logits = torch.tensor([[0.5, 0.2, 0.9], [0.5, 0.8, 0.1]]).log().view(1, 2, 1, 3)
    target = Segmentation(("0", "1"))
    loss = target.loss(logits, torch.tensor(target.for_loss(np.array([[[0, 1, 255]]], np.uint8))))
    assert float(loss) == pytest.approx(-np.log([0.5, 0.8]).mean() + 1 - (2 * 0.8 + 1) / (0.5 + 0.8 + 1 + 1))


@pytest.mark.parametrize("augment", ["none", "crop-flip", mirrored])
def test_a_mask_moves_with_its_picture_and_an_epoch_covers_it(tmp_path, augment):
    folder = made_up_targets.save_pictures(tmp_path, counts=(2, 1), size=(128, 192))
    request = read_request({"data": folder, "augment": augment, "model": small, "reserve": 0})
    plan = draft_plan(request, populate(request))
    source, config = plan.data.train, LocalConfig.for_round(plan.settings, 1, plan.data.functions)
    batches = config.draw(source.everything(), np.random.default_rng(0), False)
    assert np.bincount(batches.order).tolist() == [6] * 6
    assert {*batches.moves[:, 2]} == {0, int(augment == "crop-flip")}
    inputs, masks = (torch.cat(each) for each in zip(*((x.inputs, x.labels) for x in batches), strict=True))
    assert masks.shape == (36, 64, 64)
    assert masks.any()
    assert torch.equal(masks, (source.standardise.undo(inputs, torch.uint8)[:, 0] >= 150).long())


def test_under_dp_sgd_a_picture_gives_one_clipped_gradient_a_step(tmp_path, monkeypatch):
    pytest.importorskip("dp_accounting")
    from fedley.methods.shared.gradient_norms import ClippedSum

    add, weights = ClippedSum.add, []
    monkeypatch.setattr(ClippedSum, "add", lambda *given: (weights.append(float(given[-1].sum())), add(*given)))
    folder = made_up_targets.save_pictures(tmp_path / "data", size=(128, 128))
    run = toys.run(tmp_path / "run", data=folder, sites=True, model=small, method="dp-sgd", reserve=0)
    assert (sum(weights), run.examples) == (3 * 6, [])


def test_tiles_give_the_classes_of_one_pass(monkeypatch):
    torch.manual_seed(0)
    model, picture = small((3,), 3).eval(), torch.randn(3, 64, 160)
    monkeypatch.setattr(crops, "_TILE", 32)
    monkeypatch.setattr(crops, "_MARGIN", 32)
    assert torch.equal(crops.likeliest_classes(model, picture), model(picture[None])[0].argmax(0).float())


def test_own_code_arrays_and_resizing(tmp_path):
    rng = np.random.default_rng(0)
    x, y = map(np.stack, zip(*(picture_and_mask(rng, (24, 32)) for _ in range(20)), strict=True))

    def area(labels, masks):
        assert labels.shape == masks.shape == (len(labels), 12, 12)
        return np.abs(labels - masks).mean()

    own = {"model": lambda shape, outputs: small(shape, 1), "loss": nn.CrossEntropyLoss(), "metrics": {"area": area}}
    run = toys.run(tmp_path, data=(x, y[:, None]), clients=2, image_size=12, rounds=8, epochs=4, lr=0.03, **own)
    assert run.summary["dice"] > 0.7
    assert run.summary["area"] < 0.1
    assert dice(y, fedley.load(run, model=own["model"]).predict(x).masks) > 0.7


def resaved(source, folder, save):
    shutil.copytree(source, folder)
    for path in folder.glob("*/*/masks/*.png"):
        mask = np.asarray(Image.open(path)) // 100
        path.unlink()
        save(mask, path)
    return folder


def with_palette(mask, path):
    image = Image.fromarray(mask)
    image.putpalette([0, 0, 0, 0, 128, 0, 128, 0, 0])
    image.save(path.with_suffix(".gif"))


COLOURS = np.array([[255, 255, 255, 0], [0, 128, 0, 255], [128, 0, 0, 255]], np.uint8)


@pytest.mark.parametrize(
    ("save", "names"),
    [
        (lambda mask, path: Image.fromarray(mask).save(path), ("0", "1", "2")),
        (
            lambda mask, path: Image.fromarray(mask * np.uint16(1000)).save(path.with_suffix(".tif")),
            ("0", "1000", "2000"),
        ),
        (with_palette, ("0", "#008000", "#800000")),
        (lambda mask, path: Image.fromarray(COLOURS[mask]).save(path), ("0", "#008000", "#800000")),
    ],
)
def test_masks_as_people_save_them(tmp_path, pictures, save, names):
    clean, found = (
        load_dataset(DataSettings(data=str(x))) for x in (pictures, resaved(pictures, tmp_path / "x", save))
    )
    assert found.target.outputs == names
    assert np.array_equal(found.train.targets, clean.train.targets)
    written = mask_picture(np.array([[2]], np.uint8), names)[0, 0].tolist()
    assert written == ([128, 0, 0] if "#" in names[2] else int(names[2]))


@pytest.mark.parametrize(
    "save",
    [
        lambda mask, path: Image.fromarray(mask > 0).save(path),
        lambda mask, path: Image.fromarray((mask > 0) * np.uint8(255)).convert("RGB").save(path.with_suffix(".jpg")),
    ],
)
def test_black_and_white_masks_survive_jpeg(tmp_path, pictures, save):
    clean = load_dataset(DataSettings(data=str(pictures), positive="100,200"))
    found = load_dataset(DataSettings(data=str(resaved(pictures, tmp_path / "x", save))))
    assert found.target.outputs == ("0", "255")
    assert np.array_equal(found.train.targets, clean.train.targets)


def test_255_beside_small_numbers_is_asked_about(tmp_path, pictures):
    folder = resaved(
        pictures, tmp_path / "x", lambda mask, path: Image.fromarray(np.uint8([0, 1, 255])[mask]).save(path)
    )
    with pytest.raises(Refused, match=r"--missing 255.*--positive 1,255"):
        load_dataset(DataSettings(data=str(folder)))
    clean = load_dataset(DataSettings(data=str(pictures))).train.targets
    ignored, joined = (
        load_dataset(DataSettings(data=str(folder), **x)) for x in ({"missing": "255"}, {"positive": "1,255"})
    )
    assert np.array_equal(ignored.train.targets, np.where(clean == 2, 254, clean))
    assert np.array_equal(joined.train.targets, np.where(clean == 2, 1, clean))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda path: path.unlink(), r"no mask of their name: east/train/images/0\.png"),
        (lambda path: path.write_bytes(path.read_bytes()[:60]), r"Cannot read the mask east/train/masks/0\.png"),
        (lambda path: Image.new("L", (5, 6)).save(path), "has 6×5 pixels, and its picture has 20×24"),
        (lambda path: shutil.copy(path, path.with_suffix(".bmp")), "seem to be of one picture"),
        (lambda path: Image.linear_gradient("L").rotate(20).resize((24, 20)).save(path), "as if it had been smoothed"),
    ],
)
def test_a_faulty_mask_is_named(tmp_path, pictures, spoil, reason):
    spoil(shutil.copytree(pictures, tmp_path / "x") / "east/train/masks/0.png")
    with pytest.raises(Refused, match=reason):
        load_dataset(DataSettings(data=str(tmp_path / "x")))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model": "cnn"}, r"\(n, 3, height, width\)"),
        ({"rotations": 2}, "not their masks"),
        ({"backbone": "patches"}, "one vector for a whole sample"),
        ({"target": "multiclass"}, "its target is segmentation"),
        ({"augment": lambda inputs: inputs}, r"takes and returns \(inputs, masks\)"),
        ({"method": "moon"}, "finds none"),
        ({"data": "digits", "target": "segmentation"}, "needs a mask for each picture"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, pictures, changes, reason):
    with pytest.raises(Refused, match=reason):
        toys.run(tmp_path / "run", **{"data": pictures} | changes)


def test_domain_skew_and_a_proxy(tmp_path, pictures, capsys):
    run = toys.run(tmp_path, data=pictures, skew="domain", clients=2, method="fedlbw", reserve=0.1, norm="group")
    assert (run.stream["domains"], run.summary["status"]) == (["plain", "warm", "cold", "faded"], "finished")
    assert "no effect" not in capsys.readouterr().err
    assert [column.name for column in fedley.describe(data=pictures, sites=True).sites[0].columns] == ["foreground (%)"]
