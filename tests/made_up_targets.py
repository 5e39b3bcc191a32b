"""A tiny language model, conversations and pictures with masks, all made on the spot."""

import json

import numpy as np
import torch
from PIL import Image

SITES = ("east", "north", "south")
WORDS = ["<unk>", "<start>", "<end>", "system", "user", "assistant", "Yes", "?", *"abcdefgh"]
TEMPLATE = (
    "<start> system a b c d e f g h a b c d <end> {% for each in messages %}<start> {{ each.role }} {{ each.content }} "
    "<end> {% endfor %}{% if add_generation_prompt %}<start> assistant {% endif %}"
)


def save_language_model(folder, template=TEMPLATE):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "bos_token": "<start>", "eos_token": "<end>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template, **special)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), max_position_embeddings=64, initializer_range=0.4, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def save_instructions(folder, counts=(16, 6)):
    """Each site's answer repeats one word, once or twice."""
    rng = np.random.default_rng(0)
    for place, site in enumerate(SITES):
        (folder / site).mkdir(parents=True)
        for split, count in zip(("train", "test"), counts, strict=True):
            prompts = (" ".join(rng.choice([*"abcdefgh"], rng.integers(3, 12))) for _ in range(count))
            rows = ({"prompt": x, "answer": " ".join("aab"[place] * (1 + at % 4 // 3))} for at, x in enumerate(prompts))
            (folder / site / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def picture_and_mask(rng, size, classes=2):
    """Each class beside the background is a box that is bright in one channel."""
    picture, mask = rng.integers(0, 90, (*size, 3), np.uint8), np.zeros(size, np.uint8)
    for label in range(1, classes):
        top, left = rng.integers(0, np.subtract(size, 8))
        mask[top : top + rng.integers(6, 16), left : left + 10] = label
    for label in range(1, classes):
        picture[mask == label, label - 1] += 150
    return picture, mask


def save_pictures(folder, classes=(2, 2, 2), counts=(6, 5), size=(20, 24)):
    """Each site's pictures have a size of their own, and so many `classes`."""
    rng = np.random.default_rng(0)
    for place, site in enumerate(SITES):
        for split, count in zip(("train", "test"), counts, strict=True):
            for at in range(count):
                picture, mask = picture_and_mask(rng, np.add(size, (place, -place)), classes[place])
                for kind, pixels in (("images", picture), ("masks", 100 * mask)):
                    (path := folder / site / split / kind / f"{at}.png").parent.mkdir(parents=True, exist_ok=True)
                    Image.fromarray(pixels).save(path)
    return folder
