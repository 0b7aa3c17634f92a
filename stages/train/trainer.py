"""The training loop, and the state that it carries from one iteration to the next."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from stages.core.config import Config, TrainConfig
from stages.core.errors import StageError
from stages.core.hashing import derive_seed
from stages.models.sampling import Distribution
from stages.train.backends.base import MOMENTS, Backend, full_shape, zero_loss
from stages.train.backends.single import SingleDevice
from stages.train.examples import Example
from stages.train.objectives.dpo import Dpo
from stages.train.ranks import Ranks
from stages.train.runner import Runner
from stages.train.schedule import learning_rate


class Trainer:
    def __init__(self, folder: Path, config: Config, ranks: Ranks) -> None:
        assert config.train is not None
        self.config: TrainConfig = config.train
        self.seed, self.ranks = config.seed, ranks
        self.backend: Backend
        if self.config.deepspeed_stage is None:
            self.backend = SingleDevice(folder, config, ranks.device)
        else:
            from stages.train.backends.zero import Zero

            self.backend = Zero(folder, config, ranks)
        self.runner = Runner(self.backend.model, self.backend.forward, self.config, ranks)
        self.objective = Dpo(self.config)
        self.distribution = Distribution(config.generate.temperature)
        self.set_steps_taken(0)

    def set_steps_taken(self, steps: int) -> None:
        self.steps_taken = steps
        self.backend.set_steps_taken(steps)

    def reset_optimizer(self) -> None:
        self.set_steps_taken(0)
        for weight in self.backend.model.parameters():
            for slot in MOMENTS:
                self.backend.write(weight, slot, torch.zeros(full_shape(weight)))

    def steps_for(self, examples: Sequence[Example]) -> int:
        return self.config.epochs * math.ceil(len(examples) / self.config.batch_size)

    def train(self, examples: Sequence[Example], iteration: int) -> Iterator[dict[str, float]]:
        """Take an iteration's optimizer steps, yielding the figures of each."""
        size, steps, first_step = self.config.batch_size, self.steps_for(examples), self.steps_taken
        for epoch in range(self.config.epochs):
            order = list(examples)
            random.Random(derive_seed(self.seed, "shuffle", iteration, epoch)).shuffle(order)
            for start in range(0, len(order), size):
                share = (self.steps_taken - first_step) / steps
                rate = learning_rate(self.config, self.steps_taken, iteration, share)
                figures = self.step(order[start : start + size], rate)
                yield {"step": self.steps_taken, "epoch": epoch, **figures}

    def step(self, examples: Sequence[Example], rate: float) -> dict[str, float]:
        count = self.objective.count(examples)
        batches = self.runner.own_micro_batches(examples)
        own: Counter[str] = Counter()
        for number, batch in enumerate(batches, 1):
            if batch:
                logprobs = self.backend.forward([example.group for example in batch], self.distribution)
                sums = self.objective.sums(batch, logprobs)
                loss = sums["loss"] / count
                own.update({name: value.item() for name, value in sums.items()})
            else:
                loss = zero_loss(self.backend.forward)
            norm = self.backend.backward(loss, rate, is_last=number == len(batches))
        self.steps_taken += 1

        shares = self.ranks.gather(own)
        figures = {name: sum(share[name] for share in shares) / count for name in max(shares, key=len)}
        assert norm is not None
        if not math.isfinite(figures["loss"] + norm):
            raise StageError(
                f"Step {self.steps_taken} has loss {figures['loss']} and gradient norm {norm}, "
                "so no policy was saved. Lower train.learning_rate."
            )
        return figures | {"grad_norm": norm, "lr": rate}
