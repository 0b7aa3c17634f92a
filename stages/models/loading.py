"""Loading weights: whole, in the asked precision, and without dropout."""

import os
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import nn

from stages.core.errors import InputError
from stages.models.description import load_model_config

_NOISE = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter")


def local_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def resolve_dtype(setting: str) -> torch.dtype:
    if setting == "auto":
        fast = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if fast else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[setting]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def load_causal_lm(folder: Path, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    return _load(transformers.AutoModelForCausalLM, "causal language model", folder, dtype, trust_remote_code)


def load_classifier(folder: Path, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    auto_class = transformers.AutoModelForSequenceClassification
    return _load(auto_class, "reward model or classifier", folder, dtype, trust_remote_code)


def _load(auto_class: Any, role: str, folder: Path, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    transformers.logging.disable_progress_bar()
    config = load_model_config(folder, trust_remote_code)
    text_config = config.get_text_config()
    _zero_noise(config)
    _zero_noise(text_config)
    # SDPA ignores a cap on attention logits, which would make this a different model than vLLM's.
    capped = getattr(text_config, "attn_logit_softcapping", None)
    try:
        model, report = auto_class.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            attn_implementation="eager" if capped else None,
            use_safetensors=True,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, by name
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{folder} does not load as a {role}: {str(error).partition(chr(10))[0]}") from None
    if misfits := [name for name, *_ in report["mismatched_keys"]]:
        raise InputError(
            f"{folder}: {_some(misfits)} does not have the shape that config.json describes. "
            "A reward model with one output needs `num_labels` to be 1."
        )
    if report["missing_keys"]:
        raise InputError(
            f"{folder} is not a whole {role}: part of it would be random. "
            f"Missing tensors: {_some(report['missing_keys'])}. "
            f"Unused tensors: {_some(report['unexpected_keys'])}."
        )
    for module in model.modules():
        _zero_noise(module)
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model.eval()


def _zero_noise(holder: object) -> None:
    """Dropout is often a plain number and not a module, and training mode would switch it on."""
    for name, value in list(vars(holder).items()):
        if isinstance(value, float) and _NOISE.search(name):
            setattr(holder, name, 0.0)


def _some(names: Any) -> str:
    listed = sorted(names)
    return (", ".join(listed[:8]) or "none") + (f" and {len(listed) - 8} more" if len(listed) > 8 else "")
