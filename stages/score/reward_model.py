"""A Hugging Face reward model or classifier, fed through its own tokenizer and template."""

import math
from collections.abc import Sequence

import torch
from jinja2 import TemplateError
from torch import Tensor

from stages.core.config import RewardModelConfig
from stages.core.errors import InputError
from stages.core.run import Run
from stages.models.description import context_length
from stages.models.loading import load_classifier, local_device, resolve_dtype
from stages.models.tokenizer import as_messages, encode_chat, load_tokenizer, uses_template
from stages.score.scorer import Failed, Outcome, Progress, Response


class RewardModelScorer:
    def __init__(self, run: Run, config: RewardModelConfig) -> None:
        self.config, self.device = config, local_device()
        folder, dtype = run.model_folder(config.model), resolve_dtype(config.dtype)
        self.model = load_classifier(folder, dtype, run.config.trust_remote_code).to(self.device)
        self.tokenizer = load_tokenizer(run, config.model, config.chat_template)
        self.label = self._label_index()
        # RoBERTa and its kin number their positions from after the pad id.
        unused = getattr(getattr(self.model.base_model, "embeddings", None), "padding_idx", None)
        positions = (context_length(self.model.config) or math.inf) - (0 if unused is None else unused + 1)
        self.max_tokens = min(self.tokenizer.model_max_length, positions)

    def score(self, responses: Sequence[Response], progress: Progress) -> list[Outcome]:
        encoded = [self._checked(response) for response in responses]
        outcomes: dict[int, Outcome] = {at: ids for at, ids in enumerate(encoded) if isinstance(ids, Failed)}
        progress(len(outcomes))
        rows = [(at, ids) for at, ids in enumerate(encoded) if not isinstance(ids, Failed)]
        rows.sort(key=lambda row: len(row[1]))
        for start in range(0, len(rows), self.config.batch_size):
            batch = dict(rows[start : start + self.config.batch_size])
            for at, value in zip(batch, self._rewards(list(batch.values())).tolist(), strict=True):
                outcomes[at] = value if math.isfinite(value) else Failed("not_finite", repr(value))
            progress(len(batch))
        return [outcomes[at] for at in range(len(responses))]

    def encode(self, response: Response) -> list[int]:
        prompt = as_messages(response.prompt) if self.config.include_prompt else []
        if uses_template(self.tokenizer, self.config.chat_template):
            reply = {"role": "assistant", "content": response.completion}
            return encode_chat(self.tokenizer, [*prompt, reply], ask_for_reply=False)
        parts = [*(message["content"] for message in prompt), response.completion]
        return list(self.tokenizer.encode(("\n\n" if response.is_chat else "").join(parts), verbose=False))

    def _checked(self, response: Response) -> list[int] | Failed:
        try:
            ids = self.encode(response)
        except TemplateError as error:
            return Failed("template_failed", str(error))
        if len(ids) > self.max_tokens:  # a clipped text would get the score of another text
            return Failed("too_long", f"{len(ids)} tokens, and the model reads {self.max_tokens}")
        return ids or Failed("empty_text")

    @torch.inference_mode()
    def _rewards(self, rows: list[list[int]]) -> Tensor:
        # A decoder is read at its last token that is not the pad id, so no row may end in that id.
        endings = {row[-1] for row in rows}
        candidates = (self.tokenizer.pad_token_id, *range(len(rows) + 1))
        pad = next(token for token in candidates if token is not None and token not in endings)
        self.model.config.pad_token_id = self.model.config.get_text_config().pad_token_id = pad

        width = max(map(len, rows))
        ids = torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=self.device)
        mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device=self.device)
        logits: Tensor = self.model(input_ids=ids, attention_mask=mask).logits.float()
        if logits.shape[1] == 1:
            return logits[:, 0]
        others = [column for column in range(logits.shape[1]) if column != self.label]
        return logits[:, self.label] - logits[:, others].logsumexp(-1)

    def _label_index(self) -> int:
        labels = {name: int(index) for index, name in self.model.config.id2label.items()}
        if self.config.label in labels:
            return labels[self.config.label]
        if self.config.label is None and len(labels) == 1:
            return 0
        problem = f"has no label {self.config.label!r}" if self.config.label else "has several classes"
        raise InputError(
            f"{self.config.model} {problem}. Set the scorer's `label` to one of: {', '.join(labels)}."
        )
