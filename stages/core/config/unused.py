"""Settings that belong to another algorithm. They are set aside, so that one key can change the method."""

from collections.abc import Iterator
from typing import Any

from stages.core.config.pipeline import BuildConfig
from stages.core.config.train import ALGORITHMS

_BUILD_KEYS = {
    "pairing": ("dpo", "reward_model"),
    "min_margin": ("dpo", "reward_model", "best_of_k"),
    "length_penalty": tuple(name for name in ALGORITHMS if name not in ("sft", "prm")),
    "consistency": ("dpo",),
    "scale_advantages": ("grpo",),
    "step_labels": ("prm",),
    "flat_groups": ("rloo", "grpo"),
}


def set_aside_unused(values: dict[str, Any]) -> Iterator[str]:
    """Remove them from a config that is not yet validated, and yield a warning for each."""
    train, build = values.get("train"), values.get("build")
    algorithm = train.get("algorithm", "dpo") if isinstance(train, dict) else None
    if not isinstance(train, dict) or not isinstance(algorithm, str) or algorithm not in ALGORITHMS:
        return
    for key in list(train):
        users = [name for name, section in ALGORITHMS.items() if key in section.model_fields]
        if users and algorithm not in users:
            del train[key]
            own = "kl_coef" if key == "beta" else "beta" if key == "kl_coef" else None
            hint = f"; its KL weight is train.{own}" if own in ALGORITHMS[algorithm].model_fields else ""
            yield f"train.{key} belongs to {', '.join(users)}, and {algorithm} ignores it{hint}"
    for key, owners in _BUILD_KEYS.items() if isinstance(build, dict) else ():
        default = BuildConfig.model_fields[key].default
        if algorithm not in owners and values["build"].pop(key, default) != default:
            yield f"build.{key} belongs to {', '.join(owners)}, and {algorithm} ignores it"
