"""The distribution that a sampler draws from. The sampler and the trainer's check of it share this."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Distribution:
    temperature: float = 1.0  # 0 is greedy; its log-probs are those at temperature 1, as in vLLM
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def is_truncated(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    def logprobs(self, logits: Tensor, keep: Tensor | None = None) -> Tensor:
        """[tokens, vocabulary] log-probs after temperature, min-p, top-k and top-p, in vLLM's order.

        `keep` [tokens] names ids that stay in: rounding can push a sampled token just past a cut-off.
        """
        logits = logits.float() if self.temperature in (0, 1) else logits.float() / self.temperature
        if self.is_truncated:
            cut = self._cut(logits)
            if keep is not None:
                cut.scatter_(-1, keep[:, None], False)
            logits = logits.masked_fill(cut, -torch.inf)
        return logits.log_softmax(-1)

    def _cut(self, logits: Tensor) -> Tensor:
        cut = torch.zeros_like(logits, dtype=torch.bool)
        if self.min_p:
            cut |= (logits - logits.amax(-1, keepdim=True)).exp() < self.min_p
        if 0 < self.top_k < logits.shape[-1]:
            cut |= logits < logits.topk(self.top_k).values[:, -1:]
        if self.top_p < 1:
            rising, order = logits.masked_fill(cut, -torch.inf).sort(-1)
            tail = rising.softmax(-1).cumsum(-1) <= 1 - self.top_p
            tail[:, -1] = False
            cut |= tail.scatter(-1, order, tail)
        return cut
