"""Supervised fine-tuning: the negative log-prob of the assistant's tokens, averaged over those tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stages.models.logprobs import Tokens
from stages.train.examples import Example, responses_of
from stages.train.objectives.base import Figures, Objective


class Sft(Objective):
    WANTS_DETAILS = True
    ACCURACY = "mean_token_accuracy"

    def count(self, examples: Sequence[Example]) -> int:
        return sum(_trained(examples))

    def loss(self, examples: Sequence[Example], outputs: Sequence[Tensor]) -> tuple[Tensor, Figures]:
        rows = torch.cat(list(outputs))
        tokens = Tokens.of(rows[torch.tensor(_trained(examples), device=rows.device)])
        return -tokens.logprobs.sum(), {"mean_token_accuracy": tokens.is_top, "entropy": tokens.entropy}


def _trained(examples: Sequence[Example]) -> list[bool]:
    return [flag for one in responses_of(examples) for flag in one.trained or [True] * len(one.token_ids)]
