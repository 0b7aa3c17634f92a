"""One file per algorithm. A loss is a pure function that returns a sum."""

from collections.abc import Callable
from typing import Any

from stages.train.objectives.base import Objective
from stages.train.objectives.best_of_k import BestOfK
from stages.train.objectives.dpo import Dpo
from stages.train.objectives.grpo import Grpo
from stages.train.objectives.ppo import Ppo
from stages.train.objectives.prm import StepLabels
from stages.train.objectives.reward_model import BradleyTerry
from stages.train.objectives.rloo import Rloo
from stages.train.objectives.sft import Sft

OBJECTIVES: dict[str, Callable[[Any], Objective]] = {
    "dpo": Dpo,
    "ppo": Ppo,
    "rloo": Rloo,
    "grpo": Grpo,
    "best_of_k": BestOfK,
    "sft": Sft,
    "reward_model": BradleyTerry,
    "prm": StepLabels,
}
