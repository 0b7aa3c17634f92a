"""Direct preference optimisation.

For chosen w and rejected l, with L a response's summed log-prob:
h = (L(w) - L_ref(w)) - (L(l) - L_ref(l)).
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from stages.core.config import TrainConfig
from stages.train.examples import Example, responses_of


def sigmoid_loss(margin: Tensor, beta: float) -> Tensor:
    """-log σ(βh), summed over pairs."""
    return -F.logsigmoid(beta * margin).sum()


def ipo_loss(margin: Tensor, beta: float) -> Tensor:
    """(h - 1/(2β))², summed over pairs, with no length normalisation."""
    return (margin - 1 / (2 * beta)).square().sum()


LOSSES = {"sigmoid": sigmoid_loss, "ipo": ipo_loss}


class Dpo:
    def __init__(self, config: TrainConfig) -> None:
        self.beta, self.loss_function = config.beta, LOSSES[config.loss]

    def count(self, examples: Sequence[Example]) -> int:
        """What a whole step's sums are divided by."""
        return sum(len(example.pairs) for example in examples)

    def sums(self, examples: Sequence[Example], logprobs: Sequence[Tensor]) -> dict[str, Tensor]:
        """`loss` and the logged figures, each summed over pairs. `logprobs` has one tensor per response."""
        policy, ratios = {}, {}
        for response, tokens in zip(responses_of(examples), logprobs, strict=True):
            policy[response.sample_id] = tokens.sum()
            # Subtracting before summing keeps the precision that two long sums would lose.
            ratios[response.sample_id] = (tokens - tokens.new_tensor(response.reference_logprobs)).sum()
        pairs = [pair for example in examples for pair in example.pairs]

        def sides(values: dict[str, Tensor]) -> tuple[Tensor, ...]:
            return tuple(torch.stack([values[pair[side].sample_id] for pair in pairs]) for side in (0, 1))

        (chosen, rejected), (chosen_logprobs, rejected_logprobs) = sides(ratios), sides(policy)
        margin = chosen - rejected
        return {
            "loss": self.loss_function(margin, self.beta),
            "rewards/chosen": self.beta * chosen.sum(),
            "rewards/rejected": self.beta * rejected.sum(),
            "rewards/margins": self.beta * margin.sum(),
            "rewards/accuracies": (margin > 0).sum(),
            "logps/chosen": chosen_logprobs.sum(),
            "logps/rejected": rejected_logprobs.sum(),
        }
