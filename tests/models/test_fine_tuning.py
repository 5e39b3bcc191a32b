"""`--model hf:`, on tiny transformers made here. Importing transformers is slow, so these share one file."""

import json
import shutil

import numpy as np
import pytest
import torch
import toys
from processes import flags, started, wait_for_round
from safetensors.torch import load_file

import fedley
from fedley import Refused
from fedley.data.backbones.tokenizer import TEXT_ENCODER
from fedley.data.backbones.weights import find_weights
from fedley.runs.folder import clear

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", *"abcdefgh", "[MASK]"]
SIZES = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
NEW = ["a b a", "h", "g h e f g h e f g h e", "c d"]
#: Rank 8 on a query and a value projection of 12 × 12, and a head for three classes.
ADAPTER_BYTES, HEAD_BYTES = 4 * 2 * 2 * 8 * 12, 4 * 3 * 13


@pytest.fixture(scope="module")
def transformers():
    pytest.importorskip("peft")
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def bert(transformers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    config = transformers.BertConfig(
        vocab_size=len(WORDS), max_position_embeddings=16, pad_token_id=3, initializer_range=0.5, **SIZES
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("texts") / "texts.csv", np.random.default_rng(0)
    words = (" ".join(rng.choice([*"abcdefgh"[2 * (row % 3) :][:4]], rng.integers(2, 12))) for row in range(60))
    path.write_text("kind,text\n" + "".join(f"k{row % 3},{text}\n" for row, text in enumerate(words)))
    return {"data": str(path), "label": "kind", "text_column": "text", "clients": 2, "alpha": 10, "batch_size": 8}


def by_peft(transformers, base, adapter, texts=NEW, classes=3):
    """The texts' probabilities, by transformers and peft alone."""
    from peft import PeftModel

    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=classes)
    model, tokenizer = PeftModel.from_pretrained(model, adapter), transformers.AutoTokenizer.from_pretrained(base)
    with torch.no_grad():
        logits = [model.eval()(input_ids=torch.tensor([tokenizer(text).input_ids])).logits for text in texts]
    return pytest.approx(torch.cat(logits).softmax(1).numpy(), abs=1e-5)


@pytest.mark.parametrize("method", ["fedavg", *toys.NEED_ADAPTERS])
def test_peft_loads_the_exported_adapter_to_the_same_outputs(train, transformers, bert, texts, method, monkeypatch):
    # So that even these short texts pass in several groups.
    monkeypatch.setattr("fedley.models.padding.TOKENS_A_PASS", 1)
    run = train(**texts, model=bert, trainable="lora", method=method, lr=0.05)
    client, adapter = (1, "adapter/client-1") if method == "fedsa-lora" else (None, "adapter")
    assert fedley.load(run).predict(NEW, client).probabilities == by_peft(transformers, bert, run.folder / adapter)
    stored = load_file(run.folder / adapter / "adapter_model.safetensors")
    assert all(tensor.any() for tensor in stored.values())
    assert any("base_layer" in name for name in stored) == (method == "fedex-lora")


def test_only_what_trains_is_sent_and_stored(train, bert, texts):
    runs = {name: train(**texts, model=f"hf:{bert}", trainable=name) for name in ("lora", "head", "all")}
    whole = sum(tensor.nbytes for tensor in load_file(bert / "model.safetensors").values())
    for run, size in zip(runs.values(), (ADAPTER_BYTES, 0, whole), strict=True):
        assert run.summary["bytes_up"] == 2 * (size + HEAD_BYTES)
        assert sum(tensor.nbytes for tensor in toys.weights_of(run).values()) == size + HEAD_BYTES
        assert (run.config["optimizer"], run.summary["protocol"]["pretrained"]) == ("adam", True)
        assert (run.folder / "adapter").exists() == (run is runs["lora"])
        assert len(fedley.load(run).predict(NEW).labels) == len(NEW)


@pytest.mark.parametrize("method", ["fedavg", "fedsa-lora"])
def test_a_damaged_adapter_is_exported_again_and_overwrite_removes_it(tmp_path, bert, texts, method):
    settings, rounds = texts | {"model": bert, "trainable": "lora", "method": method}, []
    folder = toys.run(tmp_path / "run", **settings).folder
    path = next(folder.rglob("adapter_model.safetensors"))
    path.write_bytes((whole := path.read_bytes())[:-1])
    toys.run(folder, **settings)
    toys.run(folder, **settings, on_round=rounds.append)
    assert (path.read_bytes(), rounds) == (whole, [])
    clear(folder)
    assert not (folder / "adapter").exists()


def test_a_base_may_move_but_not_change(tmp_path, bert, texts):
    first, second = shutil.copytree(bert, tmp_path / "first"), tmp_path / "second"
    run = toys.run(tmp_path / "run", **texts, model=first, trainable="lora")
    expected = fedley.load(run).predict(NEW).probabilities
    first.rename(second)
    with pytest.raises(Refused, match="Name the run's model with --model"):
        fedley.load(run)
    assert (fedley.load(run, model=str(second)).predict(NEW).probabilities == expected).all()
    assert len(toys.run(run.folder, **texts, model=second, trainable="lora", rounds=2).rounds) == 2

    content = (second / "model.safetensors").read_bytes()
    (second / "model.safetensors").write_bytes(content[:-4] + bytes(4))
    with pytest.raises(Refused, match="has changed since the run"):
        fedley.load(run)
    with pytest.raises(Refused, match="holds another run"):
        toys.run(run.folder, **texts, model=second, trainable="lora", rounds=3)


def test_pictures_reach_the_model_as_its_processor_states(train, transformers, tmp_path):
    from peft import PeftModel

    config = transformers.ViTConfig(image_size=8, patch_size=4, initializer_range=0.5, **SIZES)
    transformers.ViTModel(config).save_pretrained(base := tmp_path / "vit")
    stated = {"size": {"height": 8, "width": 8}, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.6, 0.7]}
    (base / "preprocessor_config.json").write_text(json.dumps(stated))
    pictures = np.random.default_rng(0).integers(0, 256, (30, 3, 8, 8), np.uint8)
    pictures[:, :, 0, :2] = 0, 255
    run = train(data=(pictures, np.arange(30) % 2), model=base, trainable="lora", clients=2, lr=0.05)

    model = transformers.AutoModelForImageClassification.from_pretrained(base, num_labels=2)
    mean, std = (torch.tensor(stated[key])[:, None, None] for key in ("image_mean", "image_std"))
    values = (torch.tensor(pictures[:4]) / 255 - mean) / std
    expected = PeftModel.from_pretrained(model, run.folder / "adapter").eval()(pixel_values=values).logits.softmax(1)
    assert fedley.load(run).predict(pictures[:4]).probabilities == pytest.approx(expected.detach().numpy(), abs=1e-4)


def test_a_frozen_body_keeps_its_batch_statistics(train, transformers, tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    transformers.ResNetModel(config).save_pretrained(base := tmp_path / "resnet")
    pictures = np.random.default_rng(0).integers(0, 256, (20, 1, 8, 8), np.uint8)
    settings = {"data": (pictures, np.arange(20) % 2), "model": base, "image_size": 16, "clients": 2, "alpha": 10}
    run = train(**settings, trainable="head")
    assert (toys.weights_of(run).keys(), run.summary["bytes_up"]) == ({"head.weight", "head.bias"}, 2 * 4 * 10)
    with pytest.raises(Refused, match="trainable must be head or all"):
        train(**settings, trainable="lora")


def test_a_model_with_its_own_code_or_a_pickle_is_refused(train, tmp_path, bert, texts):
    pickled, coded = (shutil.copytree(bert, tmp_path / name) for name in ("pickled", "coded"))
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    with pytest.raises(Refused, match="could run code"):
        train(**texts, model=pickled)
    (coded / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (coded / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(Refused, match="own code is never run"):
        train(data=toys.blobs([5, 5], (1, 8, 8)), model=coded)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"trainable": "lora"}, "Give --model hf:OWNER/NAME"),
        ({"model": "owner/name"}, "give hf:OWNER/NAME"),
        ({"model": "hf:gpt2"}, "give hf:OWNER/NAME"),
        ({"model": "hf:owner/name", "data": toys.blobs([5, 5])}, "give --text-column"),
    ],
)
def test_a_model_that_cannot_be_fine_tuned_is_refused_before_any_download(train, settings, remedy):
    with pytest.raises(Refused, match=remedy):
        train(**settings)


@pytest.mark.slow
def test_a_decoder_is_corrected_and_exported_in_its_own_layout(train, transformers, tmp_path, bert, texts):
    config = transformers.GPT2Config(vocab_size=13, n_positions=16, n_embd=12, n_layer=1, n_head=2)
    transformers.GPT2Model(config).save_pretrained(base := tmp_path / "gpt2")
    transformers.AutoTokenizer.from_pretrained(bert).save_pretrained(base)
    run = train(**texts, model=base, trainable="lora", method="fedex-lora", lr=0.05)
    assert fedley.load(run).predict(NEW).probabilities == by_peft(transformers, base, run.folder / "adapter")


@pytest.mark.slow
def test_a_killed_run_of_the_real_minilm_resumes_to_the_same_bits(tmp_path, shared_data, transformers, two_workers):
    try:
        revision = find_weights(TEXT_ENCODER, for_text=True, kind="model").revision
    except Refused as error:
        pytest.skip(str(error))
    news, out = tmp_path / "news.csv", tmp_path / "killed"
    news.write_bytes(b"\n".join((shared_data / "agnews" / "ag_news.csv").read_bytes().split(b"\n")[:7600:20]))
    settings = {"data": str(news), "label": "c1", "text_column": "c3", "text_length": 16, "clients": 2, "alpha": "iid"}
    settings |= {"model": f"hf:{TEXT_ENCODER}", "trainable": "lora", "method": "fedex-lora", "lr": 0.01}
    settings |= {"rounds": 3, "local_steps": 4, "batch_size": 12, "eval_every": 3}
    with started("run", *flags(settings), "--workers=1", "--checkpoint-every=1", f"--out={out}") as process:
        wait_for_round(process, out, 2)
    assert (out / "checkpoint" / "manifest.json").exists()
    assert not (out / "summary.json").exists()

    resumed, whole = toys.run(out, **settings), toys.run(tmp_path / "whole", pool=two_workers, **settings)
    assert toys.results_in(resumed.folder) == toys.results_in(whole.folder)
    assert toys.files_in(resumed.folder / "adapter") == toys.files_in(whole.folder / "adapter")
    assert whole.config["model"].endswith(f"@{revision}")
    assert whole.summary["accuracy"] > 0.5
    # Of 6 updates. The whole model has 22.7 million parameters.
    assert whole.summary["bytes_up"] == 6 * 4 * (12 * 2 * 8 * 384 + 4 * 385)
    text = ["The striker scored twice as United won the cup final."]
    assert fedley.load(whole).predict(text).probabilities == by_peft(
        transformers, TEXT_ENCODER, out / "adapter", text, 4
    )
