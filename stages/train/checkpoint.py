"""Saving a policy as a plain Hugging Face folder, and the trainer's state beside it.

The state holds whole tensors by name, so it loads under any number of ranks and any ZeRO stage.
"""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig

from stages.core.errors import StageError
from stages.core.run import Run
from stages.models.description import generation_settings, load_model_config, stop_token_ids
from stages.models.loading import load_causal_lm
from stages.train.backends.base import MOMENTS, Slot, full_shape
from stages.train.trainer import Trainer

_STATE_SHARD_BYTES = 1 << 31


def save_policy(trainer: Trainer, run: Run, tokenizer: Any, folder: Path | None) -> None:
    """Every rank takes part; only the one that is given a folder keeps and writes anything."""
    model = trainer.backend.model
    lm = model.lm
    weights: dict[str, Tensor] = {}
    for name, parameter in lm.named_parameters():
        weight = trainer.backend.read(parameter, "master")
        if folder:
            weights[name] = weight.to("cpu", model.dtype)
            if tuple(weight.shape) != tuple(full_shape(parameter)) or not weights[name].isfinite().all():
                raise StageError(
                    f"The trained tensor {name} is incomplete or not finite, so no policy was saved."
                )
    if folder is None:
        return

    parameters = dict(lm.named_parameters(remove_duplicate=False))
    weights |= {name: buffer.cpu() for name, buffer in lm.state_dict().items() if name not in parameters}
    lm.generation_config = GenerationConfig()  # transformers refuses to save some that it loads
    lm.save_pretrained(folder, state_dict=dict(weights))
    for accident in ("is_local", "local_files_only"):  # how it was loaded must not reach the digest
        tokenizer.init_kwargs.pop(accident, None)
    tokenizer.save_pretrained(folder)
    _save_settings(run, lm, tokenizer, folder)


def _save_settings(run: Run, lm: Any, tokenizer: Any, folder: Path) -> None:
    """The starting model's own settings: training switched off dropout, which is not the user's choice."""
    start = run.model_folder(run.config.model, weights=False)
    original = load_model_config(start, run.config.trust_remote_code)
    is_text_part = type(original) is not type(lm.config)  # a multimodal checkpoint, loaded for text alone
    config = copy.deepcopy(original.get_text_config() if is_text_part else original)
    config.dtype, config.architectures = lm.dtype, [type(lm).__name__]
    config.save_pretrained(folder)
    stops = stop_token_ids(start, original, tokenizer, run.config.generate)
    settings = generation_settings(start) | ({"eos_token_id": stops} if stops else {})
    settings.pop("_from_model_config", None)
    (folder / "generation_config.json").write_text(json.dumps(settings, indent=2))
    if run.config.trust_remote_code:
        for code in start.glob("*.py"):
            shutil.copyfile(code, folder / code.name)


def save_state(trainer: Trainer, folder: Path | None) -> None:
    model = trainer.backend.model
    # An fp32 policy is its own master copy.
    slots: tuple[Slot, ...] = MOMENTS if model.dtype == torch.float32 else ("master", *MOMENTS)
    shard: dict[str, Tensor] = {}
    written = 0
    names = [
        (f"{slot}/{name}", weight, slot) for name, weight in model.lm.named_parameters() for slot in slots
    ]
    for number, (name, parameter, slot) in enumerate(names, 1):
        tensor = trainer.backend.read(parameter, slot)
        if folder is None:
            continue
        shard[name] = tensor.cpu().contiguous()
        if number == len(names) or sum(held.nbytes for held in shard.values()) >= _STATE_SHARD_BYTES:
            folder.mkdir(exist_ok=True)
            save_file(shard, folder / f"tensors-{written:05d}.safetensors")
            shard, written = {}, written + 1
    if folder:
        (folder / "progress.json").write_text(json.dumps({"steps_taken": trainer.steps_taken}))


def load_state(trainer: Trainer, folder: Path, files: list[str]) -> None:
    trainer.set_steps_taken(json.loads((folder / "progress.json").read_bytes())["steps_taken"])
    parameters = dict(trainer.backend.model.lm.named_parameters())
    for file in files:
        with safe_open(folder / file, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118 (not a dict)
                slot, _, name = key.partition("/")
                trainer.backend.write(parameters[name], slot, tensors.get_tensor(key))


def load_masters(trainer: Trainer, policy: Path, trust_remote_code: bool) -> None:
    """For a bf16 trainer that continues an fp32 one, whose policy is its only copy of the masters."""
    exact = dict(load_causal_lm(policy, torch.float32, trust_remote_code).named_parameters())
    for name, parameter in trainer.backend.model.lm.named_parameters():
        trainer.backend.write(parameter, "master", exact[name].detach())
