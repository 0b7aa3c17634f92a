"""The `data` section: where rows come from, and how they are read."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from stages.core.config.fields import ChatTemplate, PathOrUrl, Section


class DataConfig(Section):
    train: PathOrUrl
    eval: PathOrUrl | None = None
    eval_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    prompts_per_iteration: PositiveInt | None = None
    chat_template: ChatTemplate = "auto"
    max_prompt_tokens: PositiveInt | None = None
    neutral_steps: Literal["good", "bad"] = "good"
    alternative_steps: bool = True

    @property
    def has_held_out(self) -> bool:
        return bool(self.eval or self.eval_share)

    def source(self, held_out: bool) -> str:
        return self.eval if held_out and self.eval else self.train
