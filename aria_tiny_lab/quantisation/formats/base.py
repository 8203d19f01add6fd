"""What the formats have in common."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from aria_tiny_lab.errors import LabError
from aria_tiny_lab.quantisation.declared import Scheme, Settings, usual_scheme
from aria_tiny_lab.quantisation.grid import PER_ROW, PER_TENSOR, Blocks, Grid, Quantised

Stored = dict[str, Tensor]  # one module's tensors, by the last part of their names
WORD_BITS = 32


class Unsupported(LabError):
    def __init__(self, feature: str) -> None:
        self.feature = feature
        known = "fp8, GPTQ, AWQ, and compressed-tensors in int or fp8"
        advice = "--tiny can still find a fault in the rest of its code, but cannot call the model clean."
        super().__init__(f"The lab cannot dequantise {feature}. It reads {known}. {advice}")


class Format(ABC):
    """Matrices are float32, [outputs, inputs]."""

    markers: tuple[str, ...]  # a module that has one of these tensors is quantised
    quantises_towers = True  # those for images and sound, unless the config leaves them out

    def __init__(self, settings: Settings) -> None:
        self.settings, self.usual = settings, usual_scheme(settings)
        block = self.usual.weights.block if self.usual.weights else PER_TENSOR
        if len(block) != 2 or not all(type(size) is int and size >= 0 for size in block):
            raise ValueError(f"{list(block)} is not the size of a group or a block")

    @abstractmethod
    def scheme(self, module: str) -> Scheme | None:
        """What the config says of that linear layer. None if it is left alone."""

    @abstractmethod
    def read(self, stored: Stored, grid: Grid) -> Tensor: ...

    @abstractmethod
    def write(self, weight: Tensor, grid: Grid, module: str) -> Stored:
        """Rounded to nearest."""

    @abstractmethod
    def with_groups(self, largest: int) -> Settings:
        """The settings, with no group and no side of a block larger than that."""


def _arguments(grid: Grid) -> Any:
    from compressed_tensors.quantization import QuantizationArgs

    sharing: dict[str, object] = {"strategy": "block", "block_structure": list(grid.block)}
    if grid.block in (PER_TENSOR, PER_ROW):
        sharing = {"strategy": "tensor" if grid.block == PER_TENSOR else "channel"}
    kind = "int" if grid.kind == "int" else "float"
    return QuantizationArgs(num_bits=grid.bits, type=kind, symmetric=grid.symmetric, **sharing)


def dequantised(grid: Grid, codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None) -> Tensor:
    """`groups` has each column's group, where those are not in order."""
    from compressed_tensors.quantization import dequantize

    blocks = Blocks(codes.shape, grid.block)
    shape = -(-blocks.rows // blocks.height), -(-blocks.columns // blocks.width)
    if scales.squeeze().shape != torch.empty(shape, device="meta").squeeze().shape:
        raise ValueError(f"it has {list(scales.shape)} scales, where {grid} needs {list(shape)}")
    scales, zeros = scales.float().reshape(shape), None if zeros is None else zeros.float().reshape(shape)
    if groups is None:
        return dequantize(codes.float(), scales, zeros, _arguments(grid))
    order = groups.argsort(stable=True)
    if not torch.equal(groups[order].long(), torch.arange(blocks.columns) // blocks.width):
        raise ValueError(f"its g_idx does not make groups of {blocks.width}")
    return dequantize(codes[:, order].float(), scales, zeros, _arguments(grid))[:, order.argsort()]


def in_shuffled_groups(weight: Tensor, grid: Grid) -> tuple[Quantised, Tensor]:
    """As if its columns had been sorted by their activations. Returns it with each column's group."""
    order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
    rounded, place = grid.quantise(weight[:, order]), order.argsort()
    return rounded._replace(codes=rounded.codes[:, place]), (place // rounded.blocks.width).int()


def packed(codes: Tensor, bits: int, axis: int) -> Tensor:
    """Signed codes, stored from 0 up in int32 words, the first in the lowest bits."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    return pack_to_int32(codes.to(torch.int8), bits, axis).contiguous()


def unpacked(words: Tensor, bits: int, axis: int, count: int | None = None) -> Tensor:
    """`count` is the codes along that axis, if the last word may not be full."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    shape = list(words.shape)
    shape[axis] = count or shape[axis] * WORD_BITS // bits
    return unpack_from_int32(words, bits, torch.Size(shape), axis)
