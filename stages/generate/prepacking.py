"""Weights laid out once for oneDNN. With few rows, a CPU's plain product spends much of its time on that."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_SMALLEST = 1 << 16  # weights in a layer; below it the call costs more than the product
_USUAL_ROWS = 16
_MOST_BYTES = 1 << 31


def prepack_weights(model: Any) -> None:
    """For a model that only samples. It is a second copy, so a large model goes without."""
    if not torch.backends.mkldnn.is_available() or not hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear and _is_worth_it(layer.weight)]
    if sum(layer.weight.nbytes for layer in layers) <= _MOST_BYTES:
        for layer in layers:
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _USUAL_ROWS)
            layer.forward = partial(_product, packed, layer.bias)  # type: ignore[method-assign]


def _is_worth_it(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _SMALLEST


def _product(packed: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")
    return product
