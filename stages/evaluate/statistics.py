"""Means over prompts, with bootstrap intervals."""

from collections.abc import Collection, Iterable
from statistics import fmean

import numpy as np

_RESAMPLES = 2000


def per_prompt(values: Iterable[tuple[str, float | None]]) -> dict[str, float]:
    """Each prompt's mean, nulls left out. A prompt counts once, however many samples it has."""
    groups: dict[str, list[float]] = {}
    for prompt_id, value in values:
        if value is not None:
            groups.setdefault(prompt_id, []).append(value)
    return {prompt_id: fmean(group) for prompt_id, group in sorted(groups.items())}


def mean(values: Collection[float]) -> float | None:
    return fmean(values) if values else None


def interval(values: Collection[float], seed: int) -> list[float] | None:
    """The 95% percentile-bootstrap interval of the mean."""
    if len(values) < 2:
        return None
    array, random = np.array(list(values)), np.random.default_rng(seed)
    means = [random.choice(array, len(array)).mean() for _ in range(_RESAMPLES)]
    return [float(bound) for bound in np.quantile(means, [0.025, 0.975])]
