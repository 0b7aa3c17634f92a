"""A language model that maps groups of responses to their tokens' log-probs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stages.models.head import ChunkedHead, pick_logprobs
from stages.models.packing import Group, Layout, lay_out
from stages.models.sampling import Distribution

Forward = Callable[[Sequence[Group], Distribution], Sequence[Tensor]]


class LogprobModel(nn.Module):
    """Starts on the plain path: padded rows and the model's own logits. See `fast_path.py`."""

    def __init__(self, lm: Any, device: torch.device, chunk_tokens: int) -> None:
        super().__init__()
        self.lm = lm
        self.head = ChunkedHead(lm, chunk_tokens)
        self.device = device
        self.layout: Layout = "padded"
        self.chunks_logits = False

    @property
    def dtype(self) -> torch.dtype:
        return self.head.weight.dtype

    def forward(self, groups: Sequence[Group], distribution: Distribution) -> Tensor:
        """Every response token's log-prob, in fp32.

        In one tensor, because ZeRO-3 hooks each output, and ranks with different numbers would hang.
        """
        batch = lay_out(groups, self.layout, self.device, self.dtype)
        logprobs: Tensor
        if self.chunks_logits:
            hidden = self.lm.base_model(**batch.inputs, use_cache=False)[0]
            logprobs = self.head(hidden.flatten(0, 1)[batch.predictors], batch.targets, distribution)
        else:
            logits = self.lm(**batch.inputs, use_cache=False).logits
            logprobs = pick_logprobs(logits.flatten(0, 1)[batch.predictors], batch.targets, distribution)
        return logprobs


def by_response(model: Callable[..., Tensor]) -> Forward:
    """Calls a LogprobModel, or a DeepSpeed engine round one, and gives one tensor per response."""

    def forward(groups: Sequence[Group], distribution: Distribution) -> Sequence[Tensor]:
        lengths = [len(response) for group in groups for response in group.responses]
        return list(model(groups, distribution).split(lengths))

    return forward
