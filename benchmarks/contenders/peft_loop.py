"""LoRA on the sites' pooled instructions, as a user of transformers and peft would write it, on every core.

Usage: python -m benchmarks.contenders.peft_loop SETTINGS_AS_JSON. It prints the held-out loss before and after, and
the seconds that training took.
"""

import json
import random
import sys
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(data: str, model: str, samples: int, batch_size: int, lr: float, seed: int, before: bool) -> None:
    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tuned = get_peft_model(
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
    )

    def encoded(line: str) -> tuple[torch.Tensor, torch.Tensor]:
        row = json.loads(line)
        asked = [{"role": "user", "content": row["instruction"].strip()}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
        answer = [*tokenizer(row["output"].strip()).input_ids, tokenizer.eos_token_id]
        return torch.tensor(prompt + answer), torch.tensor([-100] * len(prompt) + answer)

    def loss_of(batch: list[tuple[torch.Tensor, torch.Tensor]]) -> tuple[torch.Tensor, int]:
        ids, labels = (
            pad_sequence(each, True, pad) for each, pad in zip(zip(*batch, strict=True), (0, -100), strict=True)
        )
        mask = pad_sequence([torch.ones_like(each) for each, _ in batch], True)
        return tuned(input_ids=ids, attention_mask=mask, labels=labels).loss, int((labels >= 0).sum())

    def lines(split: str) -> list[str]:
        return [line for path in sorted(Path(data).glob(f"*/{split}.jsonl")) for line in path.read_text().splitlines()]

    @torch.no_grad()
    def held_out_loss() -> float:
        test = sorted(map(encoded, lines("test")), key=lambda pair: len(pair[0]))
        found = [loss_of(test[start : start + 8]) for start in range(0, len(test), 8)]
        return sum(float(loss) * count for loss, count in found) / sum(count for _, count in found)

    first, train = (
        held_out_loss() if before else None,
        [*map(encoded, random.Random(seed).sample(lines("train"), samples))],
    )
    optimiser = torch.optim.AdamW([each for each in tuned.parameters() if each.requires_grad], lr)
    start = time.perf_counter()
    for at in range(0, samples, batch_size):
        loss_of(train[at : at + batch_size])[0].backward()
        optimiser.step()
        optimiser.zero_grad()
    seconds = time.perf_counter() - start
    print(json.dumps([first, held_out_loss(), seconds]))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
