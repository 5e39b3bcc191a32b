"""A few test samples with what the final model makes of them, where scores alone say little."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedley.core.files import write_file, write_json
from fedley.data.chat import split_answer
from fedley.data.tokens import tokenizer_of
from fedley.engine.plan import Plan
from fedley.records.run import EXAMPLE_PICTURES, EXAMPLES, MODEL, RUN_FORMAT
from fedley.runs.model_file import load_model
from fedley.streams.by_site import ranks_within
from fedley.targets.scoring import Evaluation
from fedley.targets.segmentation import UNLABELLED, sizes_of

_MOST_EXAMPLES, _MOST_TOKENS, _SIDE = 6, 48, 256
#: Black, white, Okabe and Ito's colours over and over, and grey for a pixel with no label.
_COLOURS = np.frombuffer(
    bytes.fromhex("000000ffffff" + "e69f0056b4e9009e73f0e4420072b2d55e00cc79a7" * 36 + "808080"), "3u1"
)


def write_examples(folder: Path, plan: Plan, last: Evaluation) -> None:
    """A private run gets none, and nor does a deployed one, whose server has no test sample."""
    schema, method = plan.dataset.preprocessor.data, plan.method
    if not (schema.generates or schema.has_masks) or not last.answers or method.mechanism or method.local_mechanism:
        return
    # Clients take turns, each with its first samples, so that none is picked for how well it went.
    clients = plan.scoring.holdout.client_of_row[last.rows]
    turns = ranks_within(clients, last.rows)
    places = np.sort(np.lexsort((clients, turns))[:_MOST_EXAMPLES])
    sites = plan.dataset.test.sites is not None and plan.stream.sites
    examples: list[dict[str, Any]] = [{"client": sites[each] if sites else str(each)} for each in clients[places]]
    if schema.generates:
        found = _answers(folder, plan, last.rows[places], clients[places].tolist())
        examples = [one | other for one, other in zip(examples, found, strict=True)]
    else:
        write_file(folder / EXAMPLE_PICTURES, _sheet(plan, last.rows[places], last.outputs[places]))
    write_json(folder / EXAMPLES, {"format": RUN_FORMAT, "examples": examples})


def _answers(folder: Path, plan: Plan, rows: NDArray[np.int64], clients: list[int]) -> list[dict[str, str]]:
    tokenizer, saved = tokenizer_of(plan.dataset.preprocessor.data), load_model(folder / MODEL)
    chat, most = tokenizer.chat, min(_MOST_TOKENS, tokenizer.limit // 4)
    prompts, expected = zip(*(split_answer(plan.dataset.test.inputs[row].tolist()) for row in rows), strict=True)

    def written(module: Any, prompts: Any) -> list[str]:
        answers = module.write([chat.last(prompt, tokenizer.limit - most) for prompt in prompts], chat.stop, most)
        return [chat.text(ids) + "…" * (ids[-1] != chat.stop) for ids in answers]

    if plan.personal:
        models = (saved.network(plan.spec, client).module for client in clients)
        after = [written(module, [prompt])[0] for module, prompt in zip(models, prompts, strict=True)]
    else:
        after = written(saved.network(plan.spec).module, prompts)
    texts = zip(
        map(chat.prompt_text, prompts), map(chat.text, expected), written(plan.spec.module, prompts), after, strict=True
    )
    return [dict(zip(("prompt", "expected", "before", "after"), each, strict=True)) for each in texts]


def _sheet(plan: Plan, rows: NDArray[np.int64], predicted: NDArray[Any]) -> bytes:
    """A column for each sample, with its picture, its mask and the model's."""
    test, (black, white) = plan.dataset.test, plan.dataset.preprocessor.black_and_white
    sheet, masks = Image.new("RGB", (len(rows) * _SIDE, 3 * _SIDE), "white"), test.y_true[rows]
    for column, (row, (height, width)) in enumerate(zip(rows, sizes_of(masks), strict=True)):
        bands = test.inputs[row][[0, 1, 2] if test.inputs.shape[1] == 3 else [0, 0, 0]].transpose(1, 2, 0)
        picture = ((bands.astype(np.float32) - black) * (255 / (white - black or 1))).clip(0, 255).astype(np.uint8)
        coloured = (_COLOURS[each[column].astype(np.uint8).clip(max=UNLABELLED)] for each in (masks, predicted))
        for line, pixels in enumerate([picture, *coloured]):
            shown = ImageOps.contain(Image.fromarray(pixels[:height, :width]), (_SIDE - 4, _SIDE - 4))
            sheet.paste(shown, (column * _SIDE, line * _SIDE))
    sheet.save(content := io.BytesIO(), "PNG")
    return content.getvalue()
