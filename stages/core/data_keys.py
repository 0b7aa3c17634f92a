"""What the data sources put into a step's key: their content, and never their paths."""

from collections.abc import Mapping
from typing import Any

from stages.core.config import Config
from stages.core.data_files import format_of, hub_data_set
from stages.core.sources import Pin


def source_settings(config: Config, pins: Mapping[str, Pin], held_out: bool) -> dict[str, Any]:
    """Flat, and named as in the config, so that a dry run can say which one changed."""
    sources, key = config.data.sources(held_out), config.data.key_of(held_out)
    settings: dict[str, Any] = {}
    for index, one in enumerate(sources):
        pin, own = pins[one.source], f"{key}.{index}" if len(sources) > 1 else key
        content = own if index else "source"
        settings[content] = pin.digest
        if not (pin.folder or hub_data_set(one.source)):  # those digests cover the files' names
            settings[f"{content}_format"] = format_of(one.source)
        settings |= {f"{own}.{name}": value for name, value in one.keyed(omit=["source"]).items()}
    if any(one.is_sampled for one in sources):
        settings["seed"] = draw_seed(config, held_out)
    return settings


def draw_seed(config: Config, held_out: bool) -> int:
    """Runs that differ in their seeds are still measured on the same rows of `data.eval`."""
    return config.seed if config.data.key_of(held_out) == "train" else 0
