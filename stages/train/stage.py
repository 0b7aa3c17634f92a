"""The train stage: store the reference's log-probs, then turn policy i into policy i + 1."""

import gc
import importlib.util
from statistics import fmean

import torch

from stages.core.config import TrainConfig
from stages.core.errors import StageError, missing_extra
from stages.core.job import Job, Stage, log
from stages.core.manifest import Manifest
from stages.core.run import Run
from stages.core.tables import PAIRS, REFERENCE, ROLLOUTS, Row, index_by, metrics_table
from stages.models.loading import dtype_name
from stages.models.logprobs import by_response
from stages.models.sampling import Distribution
from stages.models.tokenizer import load_policy_tokenizer, require_same_vocabulary, vocabulary_digest
from stages.train import checks
from stages.train.backends.base import load_model
from stages.train.checkpoint import load_masters, load_state, save_policy, save_state
from stages.train.examples import Example, make_examples, responses_of
from stages.train.ranks import Ranks
from stages.train.runner import Runner
from stages.train.trainer import Trainer


class TrainStage(Stage):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert run.config.train is not None
        self.config: TrainConfig = run.config.train
        if self.config.deepspeed_stage is not None and importlib.util.find_spec("deepspeed") is None:
            raise missing_extra("deepspeed", "Training with several processes or a zero_stage")
        self.ranks = Ranks()
        self.is_leader = self.ranks.rank == 0
        self.tokenizer = load_policy_tokenizer(run)
        self.vocabulary = vocabulary_digest(self.tokenizer)
        self._trainer: Trainer | None = None
        self._holds: str | None = None  # the prefix of the train artifact that the trainer continues
        self._initial: Runner | None = None

    def wait_for_ranks(self) -> None:
        self.ranks.gather(None)

    def perform(self, job: Job) -> None:
        try:
            if job.step.kind == "reference":
                self._store_reference(job)
            else:
                self._train(job)
        except torch.OutOfMemoryError as error:
            raise StageError(
                f"{error}\nLower train.micro_batch_tokens, set train.gradient_checkpointing=true, "
                "or raise train.zero_stage. None of them changes the gradient."
            ) from None
        finally:
            torch.cuda.empty_cache()  # the sampler and the scorers may share this GPU

    def _store_reference(self, job: Job) -> None:
        origin = job.step.settings["origin"]
        pairs = [pair for pair in job.read("pairs", PAIRS) if pair["iteration"] == origin]
        examples = make_examples(pairs, self._samples(job, "rollouts", origin))
        runner = self._reference(job)
        distribution = Distribution(self.run.config.generate.temperature)
        logprobs = runner.logprobs([example.group for example in examples], distribution, job.progress)
        rows = [
            {"sample_id": response.sample_id, "reference_logprobs": values}
            for response, values in zip(responses_of(examples), logprobs, strict=True)
        ]
        job.count(read=len(rows), kept=len(rows))
        job.summary = {"reference": self.run.policy_digest(job.inputs.get("policy")), "dtype": _dtype(runner)}
        if self.is_leader:
            REFERENCE.write(job.folder, rows, temperature=str(distribution.temperature))
        if self.ranks.device.type == "cuda" and self.config.deepspeed_stage != 3:
            self._initial = None  # loading it again is cheaper than its memory

    def _reference(self, job: Job) -> Runner:
        if self.config.reference == "previous" or job.step.iteration == 0:
            return self._trainer_after(job.inputs.get("policy")).runner  # the policy is the reference
        if self._initial is None:
            folder, config, device = self.run.policy_folder(None), self.run.config, self.ranks.device
            if self.config.deepspeed_stage == 3:
                from stages.train.backends.zero import load_sharded_frozen

                model, forward = load_sharded_frozen(folder, config, self.ranks)
            else:
                model = load_model(folder, config, device, trainable=False).to(device)
                forward = by_response(model)
            self._initial = Runner(model, forward, self.config, self.ranks)
        return self._initial

    def _trainer_after(self, trained: Manifest | None) -> Trainer:
        """A trainer in the state that `trained` left it in, from memory if it is still there."""
        wanted = trained.prefix if trained else ""
        if self._trainer is None or self._holds != wanted:
            if self._trainer is not None:
                self._trainer.backend.close()
                self._trainer = None
                gc.collect()
            self._holds = None
            self._trainer = Trainer(self.run.policy_folder(trained), self.run.config, self.ranks)
            if trained:
                files = [
                    name.removeprefix("state/") for name in trained.files if name.startswith("state/tensors")
                ]
                load_state(self._trainer, self.run.store.local_folder(trained, "state"), files)
                if trained.summary["dtype"] == "float32" != _dtype(self._trainer.runner):
                    load_masters(
                        self._trainer, self.run.policy_folder(trained), self.run.config.trust_remote_code
                    )
            self._holds = wanted
        return self._trainer

    def _samples(self, job: Job, role: str, iteration: int) -> dict[str, Row]:
        require_same_vocabulary(self.vocabulary, job.inputs[role])
        samples = index_by("sample_id", job.read(role, ROLLOUTS))
        checks.check_lag(samples.values(), iteration, self.run.config.staleness)
        return samples

    def _train(self, job: Job) -> None:
        iteration = job.step.iteration
        assert iteration is not None
        pairs = job.read("pairs", PAIRS)
        if not pairs:
            raise StageError(
                f"Iteration {iteration} has no pair to train on, so there is no new policy. "
                f"Its samples were dropped: {job.inputs['pairs'].rows.describe_drops()}."
            )
        trainer = self._trainer_after(job.inputs.get("previous"))
        job.note("path", trainer.runner.path)
        examples = [
            example
            for origin in sorted({pair["iteration"] for pair in pairs})
            for example in self._checked_examples(job, trainer, pairs, origin)
        ]

        self._holds = None
        if iteration and self.config.state == "reset":
            trainer.reset_optimizer()
        steps = trainer.steps_for(examples)
        job.progress(0, steps)
        metrics = []
        for figures in trainer.train(examples, iteration):
            metrics.append(figures)
            job.advance(1)
            log.info("%s", "  ".join(f"{name} {value:.4g}" for name, value in figures.items()))

        save_policy(trainer, self.run, self.tokenizer, job.folder / "policy" if self.is_leader else None)
        save_state(trainer, job.folder / "state" if self.is_leader else None)
        if self.is_leader:
            metrics_table(metrics[0]).write(job.folder, metrics)
        job.count(read=len(pairs), kept=len(pairs))
        job.summary |= {
            "steps": steps,
            "loss": fmean(figures["loss"] for figures in metrics),
            "accuracy": fmean(figures["rewards/accuracies"] for figures in metrics),
            "dtype": _dtype(trainer.runner),
            "probe": checks.make_probe(trainer.runner, examples[-1]),
        }
        self._holds = self.ranks.gather(job.draft.prefix)[0]

    def _checked_examples(self, job: Job, trainer: Trainer, pairs: list[Row], origin: int) -> list[Example]:
        samples = self._samples(job, f"rollouts/{origin}", origin)
        for row in job.read(f"reference/{origin}", REFERENCE):
            samples[row["sample_id"]] |= row
        examples = make_examples((pair for pair in pairs if pair["iteration"] == origin), samples)
        rollouts, reference = job.inputs[f"rollouts/{origin}"], job.inputs[f"reference/{origin}"]
        if rollouts.settings["policy_version"] == job.step.iteration:
            checks.check_sampler(job, trainer.runner, examples, samples, rollouts)
        is_own_reference = reference.summary["reference"] == self.run.policy_digest(
            job.inputs.get("previous")
        )
        if is_own_reference and origin == job.step.iteration:
            checks.check_reference(job, trainer.runner, examples, trainer.distribution, reference)
        return examples


def _dtype(runner: Runner) -> str:
    return dtype_name(runner.model.dtype)
