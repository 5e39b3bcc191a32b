"""The data's own loss."""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy


def own_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy for a class a sample, and the masked binary one for a row of outcomes a sample."""
    return cross_entropy(logits, labels) if labels.dim() == 1 else masked_binary_cross_entropy(logits, labels)


def masked_binary_cross_entropy(logits: Tensor, outcomes: Tensor) -> Tensor:
    """The mean over the outcomes that are not NaN, or 0 if there is none."""
    measured = ~outcomes.isnan()
    # Masking the terms alone would not do: 0 × NaN is NaN.
    total = binary_cross_entropy_with_logits(logits, outcomes.nan_to_num(), measured.to(logits.dtype), reduction="sum")
    return total / measured.sum().clamp(min=1)
