import io
import shutil

import made_up_targets
import numpy as np
import pytest
import torch
import toys
from in_process_sites import Sites, simulate
from made_up_targets import SITES, picture_and_mask
from PIL import Image
from scipy.ndimage import gaussian_filter
from sklearn.metrics import f1_score
from torch import nn
from typer.testing import CliRunner

import fedley
from fedley import Refused
from fedley.cli import app
from fedley.core.data_settings import DataSettings
from fedley.data import load_dataset
from fedley.data.mask_rows import mask_picture
from fedley.report.pages import write_run_report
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
    page = write_run_report(run).read_text()
    assert all(words in page for words in ("data:image/png", "Dice of the classes", "3 sites, segmentation"))

    before = toys.files_in(pictures)
    refused = predict(run.folder, pictures / "east/test/images", "--out", pictures / "east/test/masks")
    assert (refused.exit_code, "would replace" in refused.stderr, toys.files_in(pictures)) == (2, True, before)


def test_the_best_constant_answer_is_each_site_s_commonest_class(tmp_path):
    for site, values in zip(SITES, ([0, 1], [0, 2], [0, 2]), strict=True):
        for split in ("train", "test"):
            save_layout(tmp_path / "x" / site / split, "images/{at}.png", "masks/{at}.png", paint=np.uint8(values).take)
    true = masks_in(tmp_path / "x/east/test/masks")
    best, data = dice(true, np.ones_like(true)), {site: tmp_path / "x" / site for site in SITES}
    simulated = simulate(tmp_path / "simulated", data, model=small).summary
    for summary in (simulated, Sites(tmp_path, data, rounds=1).serve().summary):
        assert summary["per_client_constant"] == pytest.approx([best] * 3)
    true = [*true, *np.multiply(true * 2, 2)]
    assert simulated["constant_scores"]["dice"] == pytest.approx(dice(true, np.full_like(true, 2)))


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


def test_real_sites_may_take_many_steps_on_few_pictures(tmp_path):
    folder = made_up_targets.save_pictures(tmp_path / "data", counts=(5, 5), size=(256, 320))
    data, settings = {site: folder / site for site in SITES}, {"model": f"{__file__}:small", "rounds": 1}
    summary = Sites(tmp_path, data, masks=True, **settings).serve().summary
    assert summary["samples_trained"] == 3 * 5 * 20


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


def save_layout(folder, picture, *masks, count=6, paint=lambda mask: 255 * mask):
    """The paths are patterns of a sample's number `at`, and of `who`, which three samples share."""
    rng = np.random.default_rng(0)
    for at in range(count):
        pixels, mask = picture_and_mask(rng, (24, 32))
        for pattern, saved in ((picture, pixels), *((each, paint(mask)) for each in masks)):
            (path := folder / pattern.format(at=at, who=at // 3)).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(saved).save(path)
    return folder


def loaded(data, **settings):
    return load_dataset(DataSettings(data=str(data), **settings))


def red_is_foreground(dataset):
    return all(np.array_equal(x.targets, x.inputs[:, 0] >= 150) for x in (dataset.train, dataset.test))


@pytest.mark.parametrize(
    "paths",
    [
        ("images/Bengal_{at}.png", "annotations/trimaps/Bengal_{at}.png"),
        ("imagesTr/case_{at:04}_0000.png", "labelsTr/case_{at:04}.png"),
        ("benign/benign ({at}).png", "benign/benign ({at})_mask.png"),
    ],
)
def test_layouts_of_public_data_sets(tmp_path, paths):
    dataset = loaded(save_layout(tmp_path, *paths))
    assert (len(dataset.train.labels) + len(dataset.test.labels), red_is_foreground(dataset)) == (6, True)


def test_pictures_in_other_folders_are_said_to_be_left_out(tmp_path):
    save_layout(tmp_path, "images/{at}.png", "masks/{at}.png", "overlays/0.png")
    assert "Left out 1 other file: overlays/0.png." in loaded(tmp_path).notes


@pytest.mark.parametrize(
    ("paths", "reason"),
    [
        ([("images/a{at}.png", "masks/b{at}.png")], r"masks/b0\.png seems to be the mask"),
        ([("leftImg8bit/a/{at}_leftImg8bit.png", "gtFine/a/{at}_gtFine_labelIds.png")], "That is segmentation"),
        ([("a/images/{at}.png", "a/masks/{at}.png"), ("b/scans/0.png", "b/masks/0.png")], "has no picture"),
        (
            [(f"{x}/images/{{at}}.png", f"{x}/{y}/{{at}}.png") for x, y in (("train", "1st_manual"), ("test", "mask"))],
            "two kinds of mask",
        ),
    ],
)
def test_masks_that_do_not_pair_up_are_refused(tmp_path, paths, reason):
    for each in paths:
        save_layout(tmp_path, *each)
    with pytest.raises(Refused, match=reason):
        loaded(tmp_path)


@pytest.mark.parametrize("pattern", ["p{who}/ROLE/{at}.png", "ROLE/north/p{who}/t1/{at}.png"])
def test_a_patient_s_slices_stay_on_one_side(tmp_path, pattern):
    paths = [pattern.replace("ROLE", role) for role in ("images", "masks")]
    dataset = loaded(save_layout(tmp_path / "many", *paths, count=18))
    assert len(dataset.held_out) == 3
    assert len({place // 3 for place in dataset.held_out}) == 1
    with pytest.raises(Refused, match=r"a few folders.*--group-column file_name"):
        loaded(few := save_layout(tmp_path / "few", *paths, count=9))
    assert [len(loaded(few, group_column=x).held_out) for x in ("file_name", "none")] == [3, 2]


@pytest.mark.parametrize(("values", "positive"), [([2, 1], "1"), ([255, 0], "0")])
def test_a_background_that_is_not_the_lowest_value_is_asked_about(tmp_path, values, positive):
    save_layout(tmp_path, "images/{at}.png", "masks/{at}.png", paint=np.uint8(values).take)
    with pytest.raises(Refused, match="lowest value would be the background"):
        loaded(tmp_path)
    assert red_is_foreground(loaded(tmp_path, positive=positive))


def test_where_0_has_no_label_every_class_is_scored_at_real_sites_too(tmp_path, pictures):
    settings = {"missing": "0", "model": "unet", "rounds": 1, "image_size": 16}
    assert loaded(pictures, missing="0").target.outputs == ("0", "100", "200")
    scores = Sites(tmp_path, {site: pictures / site for site in SITES}, **settings).serve().summary
    assert scores["dice"] == pytest.approx((scores["per_class"]["100"] + scores["per_class"]["200"]) / 2)


def as_jpeg(mask):
    Image.fromarray(mask).save(content := io.BytesIO(), "JPEG")
    return np.asarray(Image.open(content))


@pytest.mark.parametrize("blur", [as_jpeg, lambda mask: gaussian_filter(mask, 0.5)])
def test_a_png_that_was_once_blurred_has_two_classes(tmp_path, blur):
    save_layout(tmp_path, "images/{at}.png", "masks/{at}.png", paint=lambda mask: blur(255 * mask))
    assert red_is_foreground(loaded(tmp_path))


@pytest.mark.parametrize(
    ("colours", "suffix", "reason"),
    [
        ([0, 255, 128], "jpg", "not black and white"),
        ([[0, 0, 0], [255, 0, 0], [0, 255, 0]], "jpg", "not black and white"),
        (range(81), "png", "81 different values"),
    ],
)
def test_small_objects_are_not_taken_for_blur(tmp_path, colours, suffix, reason):
    mask = np.zeros((256, 256), np.uint8)
    mask[:16] = np.arange(256) * len(colours) // 256
    save_layout(tmp_path, "images/{at}.png", f"masks/{{at}}.{suffix}")
    Image.new("RGB", mask.shape).save(tmp_path / "images/0.png")
    Image.fromarray(np.uint8(colours)[mask]).save(tmp_path / f"masks/0.{suffix}")
    with pytest.raises(Refused, match=reason):
        loaded(tmp_path)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_a_turned_picture_meets_its_mask_as_it_is_shown(tmp_path, suffix):
    save_layout(tmp_path, f"images/{{at}}.{suffix}", "masks/{at}.png")
    rng, exif = np.random.default_rng(0), Image.Exif()
    exif[0x0112] = 6
    for at in range(6):
        turned = Image.fromarray(np.rot90(picture_and_mask(rng, (24, 32))[0]))
        turned.save(tmp_path / f"images/{at}.{suffix}", exif=exif, lossless=True)
    assert red_is_foreground(loaded(tmp_path))


def test_volumes_and_a_few_huge_pictures_are_refused(tmp_path):
    page = Image.new("L", (32, 24))
    save_layout(tmp_path, "images/{at}.png", "masks/{at}.tif", count=30)
    page.save(tmp_path / "masks/0.tif", save_all=True, append_images=[page])
    with pytest.raises(Refused, match="several pages"):
        loaded(tmp_path)
    Image.new("1", (3000, 3000)).save(tmp_path / "images/7.png")
    with pytest.raises(Refused, match=r"3000×3000 pixels.*images/7\.png"):
        loaded(tmp_path)


def test_datasets_and_lists_of_pictures():
    rng = np.random.default_rng(0)
    x, y = zip(*(picture_and_mask(rng, (24, 32)) for _ in range(10)), strict=True)
    tensors = torch.utils.data.TensorDataset(
        torch.tensor(np.stack(x)).movedim(3, 1), torch.tensor(np.stack(y))[:, None]
    )
    shown_x, shown_y = ([*map(Image.fromarray, each)] for each in (x, y))
    for given in (tensors, (shown_x, shown_y), (shown_x, [*y]), ([*x], shown_y)):
        assert red_is_foreground(load_dataset(DataSettings(), given))
    with pytest.raises(Refused, match="needs a mask for each"):
        load_dataset(DataSettings(), (shown_x, shown_y[1:]))


def of_one_size(input_shape, outputs):
    return nn.Sequential(small(input_shape, outputs), nn.LayerNorm(input_shape[1:]))


def test_floats_and_a_model_of_one_size(tmp_path):
    rng = np.random.default_rng(0)
    x, y = map(np.stack, zip(*(picture_and_mask(rng, (24, 24)) for _ in range(10)), strict=True))
    settings = {"data": (x / 255, y), "clients": 2, "model": of_one_size}
    with pytest.raises(Refused, match="give --image-size"):
        toys.run(tmp_path / "crops", **settings)
    run = toys.run(tmp_path / "whole", **settings, image_size=24)
    assert np.asarray(Image.open(run.folder / "examples.png"))[:250, :250].max() > 200
    model = fedley.load(run, model=of_one_size)
    assert (run.folder / "model.safetensors").stat().st_size < 4 * (4 * 2 * 24 * 24)  # no whole maps of logits
    assert np.shape(model.predict(x / 255).masks) == y.shape
    with pytest.raises(Refused, match="pictures of 3 channels"):
        model.predict(x[0])
