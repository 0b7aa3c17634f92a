"""Attention over a pack, one group at a time, so that its cost does not grow with the pack's square."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

BY_GROUP = "baton_by_group"


def can_replace_attention(model: Any) -> bool:
    return bool(model.config._attn_implementation == "sdpa" and model._supports_attention_backend)


def _attend_by_group(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    *,
    group_lengths: Sequence[int],
    **options: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, size] each -> [1, tokens, heads, size]. The mask hides all else from a group."""
    parts = zip(*(tensor.split(list(group_lengths), 2) for tensor in (query, key, value)), strict=True)
    outputs, start = [], 0
    for length, part in zip(group_lengths, parts, strict=True):
        own = slice(start, start := start + length)
        outputs.append(sdpa_attention_forward(module, *part, attention_mask[:, :, own, own], **options)[0])
    return torch.cat(outputs, 1), None


AttentionInterface.register(BY_GROUP, _attend_by_group)
