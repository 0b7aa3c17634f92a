"""A loaded model on its fast path, shared over the ranks."""

from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter

import torch
from torch import Tensor

from stages.core.config.train import TrainConfig
from stages.models.fast_path import choose_fast_path
from stages.models.network import Forward, Network
from stages.models.packing import DEFAULT_BUDGET, FILLER, Group, split_group
from stages.models.sampling import Distribution
from stages.train.batching import micro_batches, split_to_fit
from stages.train.examples import Example
from stages.train.ranks import Ranks


class Runner:
    def __init__(self, model: Network, forward: Forward, config: TrainConfig, ranks: Ranks) -> None:
        self.model, self.forward, self.ranks = model, forward, ranks
        self.budget = config.micro_batch_tokens or DEFAULT_BUDGET[ranks.device.type]
        flex = config.flex_attention and ranks.device.type == "cuda"
        self.path = choose_fast_path(model, forward, packing=config.packing, flex=flex)

    def own_micro_batches(self, examples: Sequence[Example]) -> list[list[Example]]:
        layout = self.model.layout
        parts = [part for example in examples for part in split_to_fit(example, layout, self.budget)]
        return micro_batches(parts, attrgetter("group"), layout, self.budget, self.ranks.count)[
            self.ranks.rank
        ]

    @torch.no_grad()
    def outputs(
        self,
        groups: Sequence[Group],
        distribution: Distribution,
        progress: Callable[[int, int], None] | None = None,
        details: bool = False,
    ) -> list[Tensor]:
        """One tensor per response, group after group, on every rank's CPU."""
        layout, ranks = self.model.layout, self.ranks
        numbered = list(
            enumerate(part for group in groups for part in split_group(group, layout, self.budget))
        )
        # In windows, because packing takes time quadratic in the number of groups.
        window = 64 * ranks.count
        found: dict[int, list[Tensor]] = {}
        for start in range(0, len(numbered), window):
            packs = micro_batches(
                numbered[start : start + window], itemgetter(1), layout, self.budget, ranks.count
            )
            for pack in packs[ranks.rank]:
                outputs = iter(self.forward([group for _, group in pack] or [FILLER], distribution, details))
                found |= {
                    at: [next(outputs).to("cpu", copy=True) for _ in group.responses] for at, group in pack
                }
                if progress:
                    progress(min(len(found) * ranks.count, len(numbered)), len(numbered))
        everything = {at: values for share in ranks.gather(found) for at, values in share.items()}
        return [values for at, _ in numbered for values in everything[at]]
