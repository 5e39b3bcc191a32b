"""A causal language model of transformers, which scores answers and writes them."""

from collections.abc import Sequence
from contextlib import nullcontext
from copy import copy
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from fedley.models.padding import TOKENS_A_PASS, groups_by_length
from fedley.models.pretrained import FineTuned, Pretrained

#: The most tokens in one pass on a CPU, unless one sample has more. A GPU takes `_ON_GPU` times as many.
_PASS_TOKENS, _ON_GPU = 1024, 8
#: Past this many tokens × layers × width, about 3 GB, a step computes its activations again in place of keeping them.
_MOST_KEPT = 1 << 25
#: Up to this many tokens, plain attention is faster on a CPU than the fused one.
_SHORT = 256
_PROMPTS_AT_ONCE = 16


class LanguageModel(FineTuned):
    """Takes rows of token ids, with ~id for an answer's tokens. Gives each row's `generation.OUTPUTS`."""

    task_type = "CAUSAL_LM"

    def __init__(self, source: Pretrained, folder: Path) -> None:
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

        super().__init__(source, folder, MODEL_FOR_CAUSAL_LM_MAPPING)
        if self.untrained:
            raise ValueError(f"its weights lack {min(self.untrained)}")
        with torch.no_grad():
            tried = self.model(input_ids=torch.tensor([[4, 5, 6], [4, 5, 7]]), use_cache=True)
        if tried.logits[:, :2].diff(dim=0).abs().max() > 1e-4 * tried.logits.abs().max():
            raise ValueError("it sees later tokens, as an encoder does")
        #: transformers' name for the cache, if it is of the plain kind. Others change in place, and spoil gradients.
        self._cache_name = next((name for name, each in tried.items() if _is_plain_cache(each)), None)
        self.choose_trainable()
        config = self.model.config.get_text_config()
        self._values_a_token = config.num_hidden_layers * config.hidden_size

    def forward(self, ids: Tensor) -> Tensor:
        """Rows of like length pass together, cut to their last answer. Padding follows that, so it needs no mask."""
        places, room = torch.arange(1, ids.shape[1] + 1, device=ids.device), 1 if ids.is_cpu else _ON_GPU
        shared, cache = self._common_start(ids)
        lengths, order = (places * (ids < 0)).amax(1).sub(shared).sort(stable=True)
        sizes, found = lengths.tolist(), [torch.zeros(0, 3, device=ids.device)]
        recomputes = torch.is_grad_enabled() and sum(sizes) * self._values_a_token > _MOST_KEPT * room
        sums = partial(checkpoint, self._sums, use_reentrant=False) if recomputes else self._sums
        for group in groups_by_length(sizes, ids.is_cpu):
            longest = sizes[group.stop - 1]
            for rows in order[group].split(max(1, _PASS_TOKENS * room // longest)):
                found.append(sums(ids[rows, shared : shared + longest], cache))
        return torch.cat(found)[order.argsort()]

    def _common_start(self, ids: Tensor) -> tuple[int, Any]:
        """The tokens with which all rows start, such as a system prompt, pass once. Gives their count and cache."""
        count = int(((ids == ids[:1]) & (ids >= 0)).all(0).cumprod(0).sum()) - 1
        if not self._cache_name or count < 1 or count * (len(ids) - 1) <= TOKENS_A_PASS:
            return 0, None
        return count, self.model.base_model(input_ids=ids[:1, :count], use_cache=True)[self._cache_name]

    def _sums(self, ids: Tensor, cache: Any) -> Tensor:
        tokens, counts, start = torch.maximum(ids, ~ids), ids[:, 1:] < 0, {}
        if cache is not None:
            start[str(self._cache_name)] = own = copy(cache)
            own.layers = [*map(copy, cache.layers)]
            own.batch_repeat_interleave(len(ids))
        # The last layer is the largest, and is given only the places that have a loss.
        only_answers = self.model.get_output_embeddings().register_forward_pre_hook(lambda _, x: x[0][counts][None])
        with only_answers, sdpa_kernel(SDPBackend.MATH) if ids.is_cpu and ids.shape[1] <= _SHORT else nullcontext():
            logits = self.model(input_ids=tokens[:, :-1], **start).logits[0].float()
        wanted, zeros = tokens[:, 1:][counts], logits.new_zeros(counts.shape)
        losses = zeros.masked_scatter(counts, cross_entropy(logits, wanted, reduction="none"))
        misses = zeros.masked_scatter(counts, (logits.argmax(1) != wanted).float())
        return torch.stack([losses.sum(1), counts.sum(1), misses.sum(1) == 0], 1)

    @staticmethod
    def trial_inputs(count: int) -> Tensor:
        """Short rows, since a pass over the longest would take seconds."""
        return torch.tensor([[4, 5 + row % 3, 6, ~7, ~(4 + row % 2)] for row in range(count)])

    @torch.no_grad()
    def write(self, prompts: Sequence[list[int]], stop: int, most: int) -> list[list[int]]:
        """The greedy answer to each prompt, which ends in `stop` unless it has reached `most` tokens."""
        from transformers import GenerationConfig

        # A base model ends its text with a token of its own, whatever its template has.
        ends = [stop, *torch.tensor(self.model.generation_config.eos_token_id or []).flatten().tolist()]
        config = GenerationConfig(max_new_tokens=most, eos_token_id=ends, pad_token_id=stop, use_cache=True)
        order, answers = sorted(range(len(prompts)), key=lambda row: len(prompts[row])), {}
        for start in range(0, len(order), _PROMPTS_AT_ONCE):
            rows = order[start : start + _PROMPTS_AT_ONCE]
            width = len(prompts[rows[-1]])
            ids = torch.tensor([[-1] * (width - len(prompts[row])) + prompts[row] for row in rows]).to(
                self.model.device
            )
            written = self.model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), generation_config=config)
            for row, own in zip(rows, written[:, width:].tolist(), strict=True):
                answers[row] = [*takewhile(lambda each: each not in ends, own), stop][:most]
        return [answers[row] for row in range(len(prompts))]


def _is_plain_cache(value: Any) -> bool:
    return {type(layer).__name__ for layer in getattr(value, "layers", ())} == {"DynamicLayer"}
