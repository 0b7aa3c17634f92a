"""The generate stage: sample responses from one policy, and store exactly what was sampled."""

from dataclasses import asdict

from stages.core.config import GenerateConfig
from stages.core.hashing import derive_seed
from stages.core.job import Job, Stage
from stages.core.prompt_order import prompts_of_iteration
from stages.core.run import Run
from stages.core.tables import PROMPTS, ROLLOUTS, Row
from stages.generate.engine import Request, Sample, Sampling
from stages.generate.serving import PolicyServer
from stages.generate.text import cut_at_stop_string, decode, decode_continuation
from stages.models.description import context_length, load_model_config, stop_token_ids
from stages.models.sampling import Distribution
from stages.models.tokenizer import load_policy_tokenizer, require_same_vocabulary, vocabulary_digest


class GenerateStage(Stage):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        config = run.config
        self.tokenizer = load_policy_tokenizer(run)
        self.vocabulary = vocabulary_digest(self.tokenizer)
        folder = run.model_folder(config.model, weights=False)
        model_config = load_model_config(folder, config.trust_remote_code)
        self.context = context_length(model_config)
        self.stop_ids = stop_token_ids(folder, model_config, self.tokenizer, config.sampling)
        self.server = PolicyServer(run, self.tokenizer)

    def perform(self, job: Job) -> None:
        require_same_vocabulary(self.vocabulary, job.inputs["prompts"])
        settings = self.run.config.sampling_for(job.step.held_out)
        distribution = Distribution(settings.temperature, settings.top_k, settings.top_p, settings.min_p)
        sampling = Sampling(distribution, settings.max_new_tokens, self.stop_ids, settings.stop)
        prompts = self._prompts(job)
        total = len(prompts) * settings.samples_per_prompt
        job.note("engine", f"sampling with {self.server.name} in {self.server.dtype} ({self.server.why})")
        job.progress(0, total)
        engine = self.server.serve(job, self._max_length(prompts, settings))

        tokens = unfinished = distinct = 0
        for shard, start in enumerate(range(0, len(prompts), settings.shard_size)):
            part = prompts[start : start + settings.shard_size]
            requests = [
                Request(prompt["prompt_token_ids"], self._seeds(job, prompt, settings)) for prompt in part
            ]
            groups = engine.sample(requests, sampling, job.advance)
            rows = [
                self._row(job, prompt, index, request.seeds[index], sample)
                for prompt, request, group in zip(part, requests, groups, strict=True)
                for index, sample in enumerate(group)
            ]
            ROLLOUTS.write(job.folder, rows, shard, tokenizer=self.vocabulary, logprobs="processed")
            tokens += sum(len(row["completion_token_ids"]) for row in rows)
            unfinished += sum(row["finish_reason"] == "length" for row in rows)
            distinct += len({(row["prompt_id"], *row["completion_token_ids"]) for row in rows})

        job.count(read=total, kept=total)
        job.summary |= {
            "engine": self.server.name,
            "dtype": self.server.dtype,
            "tokenizer": self.vocabulary,
            "sampling": asdict(sampling),
            "tokens": tokens,
            "unfinished_share": unfinished / total,
            "duplicate_share": 1 - distinct / total,
        }

    def _prompts(self, job: Job) -> list[Row]:
        if job.step.iteration is None:
            return job.read("prompts", PROMPTS)
        return prompts_of_iteration(
            self.run.store, job.inputs["prompts"], self.run.config.seed, job.step.iteration
        )

    def _seeds(self, job: Job, prompt: Row, settings: GenerateConfig) -> list[int]:
        # Every policy is evaluated on the same seeds, which makes the differences between them less noisy.
        when = "eval" if job.step.iteration is None else job.step.iteration
        seed, count = self.run.config.seed, settings.samples_per_prompt
        return [derive_seed(seed, when, prompt["prompt_id"], index) for index in range(count)]

    def _max_length(self, prompts: list[Row], settings: GenerateConfig) -> int:
        """Rounded up, because a longer sequence than it was started for restarts the engine."""
        needed = max(len(prompt["prompt_token_ids"]) for prompt in prompts) + settings.max_new_tokens
        rounded = max(2048, 1 << needed.bit_length())
        return min(rounded, self.context or rounded)

    def _row(self, job: Job, prompt: Row, index: int, seed: int, sample: Sample) -> Row:
        step, settings = job.step, self.run.config.sampling
        ends_in_stop_token = sample.token_ids[-1] in self.stop_ids
        spoken = sample.token_ids[:-1] if ends_in_stop_token else sample.token_ids
        if prompt["is_chat"]:
            text = decode(self.tokenizer, spoken)
        else:
            text = decode_continuation(self.tokenizer, prompt["prompt_token_ids"], spoken)
        when = f"eval{step.policy}" if step.held_out else step.iteration
        return {
            "sample_id": f"{when}-{prompt['prompt_id']}-{index}",
            "prompt_id": prompt["prompt_id"],
            "sample_index": index,
            "seed": seed,
            "policy_version": step.settings["policy_version"],
            "prompt_token_ids": prompt["prompt_token_ids"],
            "completion_token_ids": sample.token_ids,
            "sampler_logprobs": sample.logprobs,
            "completion": cut_at_stop_string(text, settings.stop, settings.include_stop_string),
            "finish_reason": sample.finish_reason,
            "ends_in_stop_token": ends_in_stop_token,
        }
