"""Keeping tensors in host memory while another stage has the GPU."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class Parking:
    """Tensors keep their identity, so hooks, tied weights and an optimizer's references hold."""

    def __init__(self) -> None:
        self._homes: dict[Tensor, torch.device] = {}

    def park(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor.device.type != "cpu":
                self._homes[tensor] = tensor.device
                tensor.data = tensor.data.cpu()
        torch.cuda.empty_cache()

    def fetch(self) -> None:
        for tensor in list(self._homes):
            tensor.data = tensor.data.to(self._homes[tensor])
            del self._homes[tensor]


def tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]
