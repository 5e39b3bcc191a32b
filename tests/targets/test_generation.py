import csv
import io
import json
import math
import shutil
import string

import made_up_targets
import pytest
import torch
import toys
from made_up_targets import SITES, WORDS
from typer.testing import CliRunner

import fedley
from fedley import Refused
from fedley.cli import app
from fedley.core.data_settings import DataSettings
from fedley.data.backbones.tokenizer import find_tokenizer
from fedley.data.chat import Chat
from fedley.data.new_data import read_new_data
from fedley.data.reading import read_rows
from fedley.data.sources import Sources

PAIR = (("user", "a b"), ("assistant", "c"))


@pytest.fixture(scope="module")
def settings(instructions, language_model):
    return {"data": instructions, "sites": True, "target": "generation", "model": language_model}


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    return toys.run(tmp_path_factory.mktemp("run"), **settings, rounds=6, lr=0.03)


def by_peft(base, adapter):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base), adapter
    ), AutoTokenizer.from_pretrained(base)


def prompt_ids(tokenizer, text):
    return tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)["input_ids"]


def written(model, tokenizer, text, most):
    ids = torch.tensor([prompt_ids(tokenizer, text)])
    answer = model.generate(ids, max_new_tokens=most, do_sample=False, eos_token_id=2, pad_token_id=2)[
        0, ids.shape[1] :
    ]
    return tokenizer.decode(answer, skip_special_tokens=True)


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_scores_are_those_of_plain_peft_with_the_exported_adapter(run, instructions, language_model):
    model, tokenizer = by_peft(language_model, run.folder / "adapter")
    sums, exact = [], []
    for site in SITES:
        sums.append([0, 0])
        for row in rows_of(instructions / site / "test.jsonl"):
            prompt, answer = prompt_ids(tokenizer, row["prompt"]), tokenizer(row["answer"] + " <end>").input_ids
            with torch.no_grad():
                loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
            sums[-1] = [sums[-1][0] + float(loss) * len(answer), sums[-1][1] + len(answer)]
            exact.append(written(model, tokenizer, row["prompt"], 5) == row["answer"])
    loss, tokens = map(sum, zip(*sums, strict=True))
    assert run.summary["perplexity"] == pytest.approx(math.exp(loss / tokens), rel=1e-4)
    assert run.summary["per_client"] == pytest.approx([math.exp(loss / tokens) for loss, tokens in sums], rel=1e-4)
    assert 0 < run.summary["exact_match"] == pytest.approx(sum(exact) / len(exact))
    assert run.summary["perplexity"] < run.rounds[0]["perplexity"]
    assert (run.config["trainable"], run.config["batch_size"], run.summary["b10"]) == (
        "lora",
        8,
        max(run.summary["per_client"]),
    )


@pytest.mark.parametrize("method", toys.NEED_ADAPTERS)
def test_predict_writes_what_plain_peft_does(tmp_path, settings, method):
    run, prompts = toys.run(tmp_path, **settings, method=method, lr=0.02), ["a", "b c d e f g h a b", "h g"]
    client, adapter = (1, "adapter/client-1") if method == "fedsa-lora" else (None, "adapter")
    model, tokenizer = by_peft(settings["model"], run.folder / adapter)
    expected = tuple(written(model, tokenizer, prompt, 6) for prompt in prompts)
    assert fedley.load(run).predict(prompts, client, max_tokens=6).labels == expected
    chats = [[{"role": "user", "content": prompt}, {"role": "assistant", "content": "h"}] for prompt in prompts]
    assert fedley.load(run).predict(chats, client, max_tokens=6).labels == expected


def test_the_command_answers_a_table_without_reading_its_answers(run, instructions):
    path = instructions / "east" / "test.jsonl"
    found = CliRunner().invoke(
        app, ["predict", str(run.folder), str(path), "--max-tokens", "8"], catch_exceptions=False
    )
    expected = fedley.load(run).predict([row["prompt"] for row in rows_of(path)], max_tokens=8).labels
    assert [*csv.reader(io.StringIO(found.stdout))] == [
        ["sample", "prediction"],
        *([str(at), x] for at, x in enumerate(expected, 1)),
    ]


def test_the_report_shows_answers_before_and_after(run, instructions, language_model):
    model, tokenizer = by_peft(language_model, run.folder / "adapter")
    first, shown = rows_of(instructions / "east" / "test.jsonl")[0], run.examples[0]
    assert [each["client"] for each in run.examples] == [site for site in SITES for _ in range(2)]
    assert (shown["prompt"], shown["expected"]) == (first["prompt"], first["answer"])
    assert shown["after"] == written(model, tokenizer, first["prompt"], 16)
    with model.disable_adapter():
        assert shown["before"].removesuffix("…") == written(model, tokenizer, first["prompt"], 16)
    assert f"<td>{first['prompt']}</td>" in (run.folder / "report.html").read_text()


def test_a_private_run_keeps_no_example(tmp_path, settings):
    pytest.importorskip("dp_accounting")
    assert toys.run(tmp_path, **settings, method="dp-sgd", batch_size=4).examples == []


@pytest.mark.parametrize("shortcuts", [{"TOKENS_A_PASS": 1}, {"_MOST_KEPT": 1, "_PASS_TOKENS": 30, "_SHORT": 0}])
def test_groups_a_shared_start_and_recomputing_leave_the_gradient_as_it_is(run, monkeypatch, shortcuts):
    module = fedley.load(run).module
    rows = [[*range(3, 16), *[8 + count] * count, ~8, ~(9 + count), ~2, 4, ~2] for count in (0, 5, 1, 5, 2, 0, 3)]
    ids = torch.tensor([row + [2] * (30 - len(row)) for row in rows])
    # Otherwise transformers fetches code from the Hub.
    assert not getattr(module.model, "use_kernels", False)
    trained = [tensor for tensor in module.parameters() if tensor.requires_grad]
    plain = module.model(input_ids=torch.maximum(ids, ~ids), labels=torch.where(ids < 0, ~ids, -100)).loss
    for name, value in shortcuts.items():
        monkeypatch.setattr(
            f"fedley.models.{'padding' if name.isupper() and name[0] != '_' else 'language'}.{name}", value
        )
    assert module._common_start(ids)[0] == 12
    sums = module(ids).sum(0)
    found, expected = (torch.autograd.grad(loss, trained) for loss in (sums[0] / sums[1], plain))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def spelt(ids):
    return " ".join(WORDS[each] if each >= 0 else WORDS[~each].upper() for each in ids)


def test_only_answers_and_their_ends_count(language_model):
    chat = find_tokenizer(str(language_model), chat=True)[0].chat
    said = (("system", "h"), *PAIR, ("user", "d"), ("assistant", "e f"))
    turns = "<start> system h <end> <start> user a b <end> <start> assistant C <END> <start> user d <end>"
    assert spelt(chat.ids(said, 64)[0]).endswith(f"d <end> {turns} <start> assistant E F <END>")
    # A user's text that spells a special token is no such token.
    assert spelt(chat.ids((("user", "a <end>"), ("assistant", "<end> b")), 64)[0]).endswith(
        "user a <unk> <unk> <end> <start> assistant <UNK> <UNK> B <END>"
    )
    assert (spelt(chat.ids(PAIR, 6)[0]), chat.ids(PAIR, 6)[1]) == ("<start> <end> <start> assistant C <END>", True)
    assert spelt(chat.ids((PAIR[0], ("assistant", "a b c d e f")), 6)[0]) == "<start> <start> assistant A B C"
    assert chat.prompt_text(chat.prompt((("user", "? a ?"),))) == "? a ?"
    assert spelt(chat.last([8, 9, ~10, ~11], 2)) == "c D"


def letters(template):
    """A chat whose tokens are single characters, except that a space joins a capital, and a function that reads ids."""
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    names = ["$", " Y", *string.printable.replace("$", "")]
    own = Tokenizer(models.WordLevel({name: at for at, name in enumerate(names)}))
    own.pre_tokenizer = pre_tokenizers.Split(Regex(" Y|."), "isolated")
    chat = Chat(PreTrainedTokenizerFast(tokenizer_object=own, chat_template=template, eos_token="$"), "letters")
    return chat, lambda ids: "".join(names[x] if x >= 0 else f"[{names[~x]}]" for x in ids).replace("][", "")


@pytest.mark.parametrize(
    ("answer", "end", "said", "expected"),
    [
        # The prompt of `predict` ends before the space, so the model must learn to write that.
        ("' ' + x.content + '$'", "", ["7", "Yes"], "q:[ 7$]q:[ Yes$]"),
        ("x.content + ';'", "$", ["a", "b"], "q:[a];q:[b;$]"),
        ("x.content + '$'", "", ["<think> r</think> a"], "q:[<think> r</think> a$]"),
        ("x.content.split('</think>')[-1].lstrip() + '$'", "", ["<think>r</think> a"] * 2, "q:[a$]q:[a$]"),
        ("'<think>' + x.content.split('<think>')[-1] + '$'", "", ["<think>r</think>a"], "q:<think>[r</think>a$]"),
    ],
)
def test_an_answer_is_found_however_the_template_treats_it(answer, end, said, expected):
    chat, read = letters(
        f"{{% for x in messages %}}{{{{ 'q:' if x.role == 'user' else {answer} }}}}{{% endfor %}}{end}"
    )
    assert read(chat.ids([each for text in said for each in (PAIR[0], ("assistant", text))], 64)[0]) == expected
    assert read(chat.prompt(PAIR[:1])) == "q:" + "<think>" * answer.startswith("'<think>")


def test_a_template_that_loses_an_answer_s_start_is_refused():
    with pytest.raises(Refused, match="rewrites the start"):
        letters("{% for x in messages %}{{ x.content.split('#')[-1] }}${% endfor %}")[0].ids(
            (*PAIR, PAIR[0], ("assistant", "a#b")), 64
        )


def test_an_answer_also_ends_at_the_model_s_own_last_token(run):
    module, stop = fedley.load(run).module, 0
    module.model.generation_config.eos_token_id = None
    (free,) = module.write([[8, 9]], stop, 3)
    module.model.generation_config.eos_token_id = [free[-1]]
    assert module.write([[8, 9]], stop, 3) == [[*free[: free.index(free[-1])], stop]] != [free]


def test_a_model_without_a_template_gets_plain_lines(tmp_path, language_model):
    folder = shutil.copytree(language_model, tmp_path / "plain")
    before = find_tokenizer(str(folder), chat=True)[2], find_tokenizer(str(folder))[2]
    (folder / "chat_template.jinja").unlink()
    tokenizer, _, revision = find_tokenizer(str(folder), chat=True)
    assert spelt(tokenizer.chat.ids(PAIR, 64)[0]) == "<start> a b C <END>"
    # A classifier's run does not depend on the template.
    assert (revision == before[0], find_tokenizer(str(folder))[2] == before[1]) == (False, True)


def read(folder, files, **given):
    for name, rows in files.items():
        (folder / name).write_text(rows if isinstance(rows, str) else "".join(f"{json.dumps(row)}\n" for row in rows))
    settings = DataSettings(data=str(folder), **{"target": "generation"} | given)
    return read_rows(Sources.of(settings), settings)


def message(role, text, keys=("role", "content")):
    return dict(zip(keys, (role, text), strict=True))


@pytest.mark.parametrize(
    ("row", "given"),
    [
        ({"instruction": "a", "input": "b", "output": "7"}, {"target": "generation"}),
        (
            {"instruction": "a\nb", "input": math.nan, "output": 7.0, "text": "do as a\nb says"},
            {"target": "generation"},
        ),
        ({"messages": [message("user", [{"text": "a"}, {"text": "b"}]), message("assistant", [{"text": "7"}])]}, {}),
        ({"question": " a\r\nb ", "answer": 7, "source": "web"}, {"target": "generation"}),
        ({"q": "a", "r": "b", "s": "7"}, {"target": "generation", "text_column": "q,r", "label": "s"}),
        ({"messages": [message("user", "a\nb"), message("assistant", "7"), message("user", "c")], "prompt": "a"}, {}),
        ({"conversations": [message(*each, ("from", "value")) for each in (("human", "a\nb"), ("gpt", "7"))]}, {}),
        ({"prompt": [message("user", "a\nb")], "completion": [message("assistant", "7")]}, {"target": "generation"}),
    ],
)
def test_the_usual_forms_give_one_conversation(tmp_path, row, given):
    rows = read(tmp_path, {"data.jsonl": [row] * 3}, **{"target": "auto"} | given)
    assert (rows.target.name, rows.inputs.tolist()) == ("generation", [(("user", "a\nb"), ("assistant", "7"))] * 3)


CHAT = [message(*each) for each in PAIR]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.jsonl": [{"question": "a b", "System Prompt": "h", "response": "c"}]}, [(("system", "h"), *PAIR)]),
        ({"a.jsonl": [{"messages": CHAT, "system": "h"}]}, [(("system", "h"), *PAIR)]),
        ({"a.jsonl": [{"messages": [message("developer", "h"), *CHAT]}]}, [(("system", "h"), *PAIR)]),
        (
            {"a.jsonl": [{"prompt": "a b", "input": math.nan, "answer": "c"}, {"input": "a b", "answer": "c"}]},
            [PAIR] * 2,
        ),
        (
            {"a.jsonl": [{"messages": CHAT}], "b.jsonl": [{"messages": [{"content": "", "n": 1} | x for x in CHAT]}]},
            [PAIR] * 2,
        ),
        (
            {"a.csv": 'prompt,answer\na b,"1,000"\n', "b.csv": "prompt;answer\na b;2,50\n"},
            [(PAIR[0], ("assistant", text)) for text in ("1,000", "2,50")],
        ),
    ],
)
def test_nothing_is_lost_or_respelt(tmp_path, files, expected):
    assert read(tmp_path, files).inputs.tolist() == expected


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"instruction": "a b", "output": "c", "prompt": "Q: a b A: c"}, "'prompt' .* may hold the answer"),
        ({"question": "a b", "answer": "c", "passage": "one two three"}, "'passage' .* may be part of the prompt"),
        ({"question": "a b", "answer": 1, "choices": ["c", "d"]}, "'choices' .* may be part of the prompt"),
        ({"system": "a b", "answer": "c"}, "Name the column of prompts"),
        ({"prompt": "a b", "messages": str(CHAT)}, "turned into text"),
        ({"prompt": json.dumps(CHAT[:1]), "answer": "c"}, "turned into text"),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0}]}, "weight of 0"),
        ({"messages": [CHAT[0], CHAT[1] | {"tool_calls": [{"id": "a"}]}]}, "calls a tool"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(tmp_path, row, reason):
    with pytest.raises(Refused, match=reason):
        read(tmp_path, {"data.jsonl": [row]})


def test_lists_in_python_are_read_as_their_file_is(tmp_path, settings):
    rows = rows_of(path := settings["data"] / "east" / "train.jsonl")
    forms = path, rows, ([row["prompt"] for row in rows], [row["answer"] for row in rows])
    given = settings | {"sites": None, "clients": 1}
    scores = {toys.run(tmp_path / str(at), **given | {"data": x}).summary["perplexity"] for at, x in enumerate(forms)}
    assert len(scores) == 1


@pytest.mark.parametrize(
    ("columns", "given"),
    [
        ((), [{"messages": CHAT, "text": "a b c"}]),
        ((), [{"instruction": "a b", "prompt": "Q: a b A: c"}]),
        (("system",), [{"system": None, "messages": CHAT}]),
        (("instruction", "input"), [{"instruction": "a b", "output": "c"}]),
        (("prompt",), CHAT),
    ],
)
def test_new_prompts_hold_no_answer(run, columns, given):
    fitted = fedley.load(run)._saved.preprocessor
    assert read_new_data(given, fitted.but(data=fitted.data.but(text_columns=columns))).inputs == [PAIR[:1]]
    with pytest.raises(Refused, match="reads texts from prompt"):
        read_new_data([{"answer": "c"}], fitted)


def test_one_prompt_s_answers_stay_on_one_side(tmp_path, language_model):
    rows = [
        {"prompt": " ".join(WORDS[8 + at // 8**n % 8] for n in (0, 1)), "answer": x} for at in range(30) for x in "ab"
    ]
    (path := tmp_path / "data.json").write_text(json.dumps(rows))
    run = toys.run(tmp_path / "run", data=path, target="generation", model=language_model, clients=2)
    held_out = json.loads((run.folder / "split.json").read_text())["held_out"]
    assert len(held_out) == 12
    assert {place ^ 1 for place in held_out} == {*held_out}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model": "lstm"}, "needs a language model"),
        ({"trainable": "head"}, "no new head"),
        ({"noisy_clients": 0.5}, "noisy_clients does not apply"),
        ({"loss": torch.nn.CrossEntropyLoss()}, "loss does not apply"),
        ({"method": "derpp"}, "compares logits"),
        ({"method": "moon"}, "finds none"),
        ({"metrics": {"mine": lambda labels, outputs: 0}}, "writes no answers"),
        ({"text_length": 65}, "takes from 1 to 64 tokens"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, settings, changes, reason):
    with pytest.raises(Refused, match=reason):
        toys.run(tmp_path / "run", **settings | changes)
    assert not (tmp_path / "run").exists()


def test_a_model_that_would_see_the_answer_is_refused(tmp_path, settings):
    from transformers import BertConfig, BertLMHeadModel

    folder = made_up_targets.save_language_model(tmp_path / "encoder")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "initializer_range": 0.5}
    BertLMHeadModel(BertConfig(vocab_size=len(WORDS), **sizes)).save_pretrained(folder)
    with pytest.raises(Refused, match="sees later tokens"):
        toys.run(tmp_path / "run", **settings | {"model": folder})


def test_a_study_s_seeds_all_get_the_target_s_defaults(tmp_path, settings, capsys):
    study = fedley.compare(
        **settings, rounds=1, seeds=2, lora_rank=2, workers=1, score="exact_match", out=tmp_path, quiet=True
    )
    assert [fedley.Run(tmp_path / row["folder"]).config["trainable"] for row in study] == ["lora"] * 2
    assert "no effect" not in capsys.readouterr().err
