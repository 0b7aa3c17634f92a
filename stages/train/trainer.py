"""The training loop, and the state that it carries from one iteration to the next."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from stages.core.config.train import TrainConfig
from stages.core.errors import StageError
from stages.core.hashing import derive_seed
from stages.core.processes import import_for_good
from stages.core.run import Run
from stages.core.working import note_work
from stages.models.logprobs import Tokens
from stages.models.sampling import Distribution
from stages.train.backends.base import MOMENTS, Backend, full_shape, zero_loss
from stages.train.backends.single import SingleDevice
from stages.train.examples import Example, responses_of
from stages.train.memory import TokenBudget, token_budget
from stages.train.networks import load_trainable
from stages.train.objectives import OBJECTIVES
from stages.train.ranks import Ranks
from stages.train.runner import Runner
from stages.train.schedule import learning_rate, optimizer_steps
from stages.train.tally import Tally, means, tally


class Trainer:
    def __init__(self, folder: Path, run: Run, ranks: Ranks, budget: TokenBudget | None = None) -> None:
        config = run.config
        assert config.train is not None
        self.config: TrainConfig = config.train
        self.seed, self.ranks = config.seed, ranks
        load = partial(load_trainable, folder, run, ranks.device)
        self.backend: Backend
        if self.config.deepspeed_stage is None:
            self.backend = SingleDevice(load, self.config, ranks.device)
        else:
            self.backend = import_for_good("stages.train.backends.zero").Zero(load, self.config, ranks)
        self.parameters = self.backend.model.trained_parameters()
        budget = budget or token_budget(self.config, ranks.device)
        self.runner = Runner(self.backend.model, self.backend.forward, self.config, ranks, budget)
        self.objective = OBJECTIVES[self.config.algorithm](self.config)
        self.distribution = Distribution(config.logprob_temperature)
        sampling = config.sampling
        self.sampled = Distribution(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
        self.set_steps_taken(0)
        if starting_values := self.backend.model.starting_values:
            for name, value in starting_values.items():
                self.backend.write(self.parameters[name], "master", value)
            self.backend.use_masters()
            self.set_steps_taken(0)

    def set_steps_taken(self, steps: int) -> None:
        self.steps_taken = steps
        self.backend.set_steps_taken(steps)

    def reset_optimizer(self) -> None:
        self.set_steps_taken(0)
        for weight in self.parameters.values():
            for slot in MOMENTS:
                self.backend.write(weight, slot, torch.zeros(full_shape(weight)))

    def steps_for(self, examples: Sequence[Example]) -> int:
        return optimizer_steps(self.config, len(examples))

    def train(
        self,
        examples: Sequence[Example],
        iteration: int,
        resume: Callable[[], None],
        pause: Callable[[], None],
    ) -> Iterator[dict[str, float]]:
        """Take an iteration's optimizer steps, yielding the figures of each.

        `resume` may move the trainer on to a later step, once the objective has seen the starting policy.
        `pause` is called before every pass, when the weights are those of the last whole step.
        """
        steps, first_step = self.steps_for(examples), self.steps_taken
        of_rollout = means([tally(self.objective.begin(examples, self.measure))])
        resume()
        for epoch, batch in islice(self._batches(examples, iteration), self.steps_taken - first_step, None):
            share = (self.steps_taken - first_step) / steps
            figures = self.step(batch, learning_rate(self.config, self.steps_taken, iteration, share), pause)
            yield {"step": self.steps_taken, "epoch": epoch, **figures, **of_rollout}

    def _batches(self, examples: Sequence[Example], iteration: int) -> Iterator[tuple[int, list[Example]]]:
        size = self.config.batch_size
        for epoch in range(self.config.epochs):
            order = list(examples)
            random.Random(derive_seed(self.seed, "shuffle", iteration, epoch)).shuffle(order)
            yield from ((epoch, order[start : start + size]) for start in range(0, len(order), size))

    def measure(self, examples: Sequence[Example]) -> None:
        """Record the policy's log-probs and values as they are now, and their distance to the sampler's."""
        groups = [example.group for example in examples]
        found = [Tokens.of(output) for output in self.runner.outputs(groups, self.distribution, details=True)]
        as_sampled = [tokens.logprobs for tokens in found]
        if self.sampled.is_truncated:  # top-p and its kin raise every log-prob, which is no sign of staleness
            as_sampled = self.runner.outputs(groups, self.sampled)
        for response, tokens, own in zip(responses_of(examples), found, as_sampled, strict=True):
            response.old_logprobs, response.old_values = tokens.logprobs.tolist(), tokens.values.tolist()
            response.log_importance = (own - torch.tensor(response.sampler_logprobs)).tolist()

    def step(
        self, examples: Sequence[Example], rate: float, pause: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        own_loss, own_tallies, norm = self.runner.budget.attempt(
            partial(self._passes, examples, rate, pause), self.backend.drop_gradient
        )
        self.steps_taken += 1
        shares = self.ranks.gather((own_loss, own_tallies))
        mean_loss = sum(loss for loss, _ in shares)
        if not math.isfinite(mean_loss + norm):
            raise StageError(
                f"Step {self.steps_taken} has loss {mean_loss} and gradient norm {norm}, "
                "so no policy was saved. Lower train.learning_rate."
            )
        logged = means(one for _, tallies in shares for one in tallies)
        return {"loss": mean_loss, "grad_norm": norm, "lr": rate, **logged}

    def _passes(
        self, examples: Sequence[Example], rate: float, pause: Callable[[], None]
    ) -> tuple[float, list[Tally], float]:
        """This rank's share of the loss, its figures, and the whole gradient's norm."""
        objective = self.objective
        count = objective.count(examples)
        batches = self.runner.own_micro_batches(examples)
        own_loss, own_tallies = 0.0, []
        for number, batch in enumerate(batches, 1):
            pause()
            if batch:
                groups = [example.group for example in batch]
                total, figures = objective.loss(
                    batch, self.backend.forward(groups, self.distribution, objective.WANTS_DETAILS)
                )
                loss = total / count
                own_loss += total.item() / count
                own_tallies.append(tally(figures))
            else:
                loss = zero_loss(self.backend.forward)
            norm = self.backend.backward(loss, rate, is_last=number == len(batches))
            note_work()
        assert norm is not None
        return own_loss, own_tallies, norm
