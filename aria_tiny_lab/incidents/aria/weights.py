"""Read slices of a checkpoint. The files are memory-mapped, so a rank loads only what it asks for."""

import copy
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from aria_tiny_lab.models.hub import weight_files


class Weights:
    """`weights / "mlp" / "router"` names a module; indexing that reads a slice of its weight."""

    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device) -> None:
        self.name, self.dtype, self.device = "", dtype, device
        files = [safe_open(file, "pt") for file in weight_files(folder)]
        self.file_of = {key: file for file in files for key in list(file.keys())}

    def __truediv__(self, child: str | int) -> "Weights":
        inner = copy.copy(self)
        inner.name = f"{self.name}.{child}".lstrip(".")
        return inner

    @property
    def shape(self) -> list[int]:
        key = f"{self.name}.weight"
        return self.file_of[key].get_slice(key).get_shape()

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Tensor:
        key = f"{self.name}.weight"
        return self.file_of[key].get_slice(key)[index].to(self.device, self.dtype).contiguous()
