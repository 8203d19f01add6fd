"""The formats in which checkpoints store quantised matrices: GPTQ, AWQ, compressed-tensors and fp8.

The compressed-tensors library unpacks and dequantises all of them. vLLM's code never does, since it is being checked.
"""

import copy
import importlib.util
import re
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.tool.quantisation.declared import (
    QuantizationConfig,
    Scheme,
    compressed_scheme,
    method_of,
    usual_scheme,
)
from aria_tiny_lab.tool.quantisation.grid import PER_ROW, PER_TENSOR, Blocks, Grid, Quantised

Stored = dict[str, Tensor]  # one module's tensors, by the last part of their names
WORD_BITS = 32

_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}  # the first version stores each zero point less one

_AWQ_BITS = 4
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]

_PACKED = "pack-quantized"
_LAYOUTS = (_PACKED, "int-quantized", "float-quantized", "naive-quantized")
_OTHER_FEATURES = {"transform_config": "rotated weights", "kv_cache_scheme": "a quantised KV cache in the config"}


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

    def __init__(self, settings: QuantizationConfig) -> None:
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
    def with_groups(self, largest: int) -> QuantizationConfig:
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


def _wrapped(codes: Tensor, bits: int) -> Tensor:
    half = 2 ** (bits - 1)
    return (codes.int() + half) % (2 * half) - half


class Gptq(Format):
    markers = ("qweight",)
    quantises_towers = False

    def __init__(self, settings: QuantizationConfig) -> None:
        super().__init__(settings)
        layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        if layout not in _ZERO_OFFSETS or settings.get("is_marlin_format"):
            raise Unsupported(f"GPTQ that was repacked for one kernel ({layout})")
        if settings.get("bits", 4) not in (2, 4, 8):
            raise Unsupported(f"GPTQ of {settings['bits']} bits")
        self.zero_offset = _ZERO_OFFSETS[layout]

    def _settings_for(self, module: str) -> QuantizationConfig | None:
        for pattern, overrides in (self.settings.get("dynamic") or {}).items():
            if re.match(pattern.removeprefix("-:").removeprefix("+:"), module):
                return None if pattern.startswith("-:") else self.settings | overrides
        return self.settings

    def scheme(self, module: str) -> Scheme | None:
        settings = self._settings_for(module)
        if settings is None or (module.endswith("lm_head") and not settings.get("lm_head")):
            return None
        return usual_scheme(settings)

    def read(self, stored: Stored, grid: Grid) -> Tensor:
        codes = unpacked(stored["qweight"], grid.bits, axis=0)
        zeros = _wrapped(unpacked(stored["qzeros"], grid.bits, axis=1).int() + self.zero_offset, grid.bits)
        return dequantised(grid, codes.T, stored["scales"].T, zeros.T, stored.get("g_idx"))

    def write(self, weight: Tensor, grid: Grid, module: str) -> Stored:
        rounded = grid.quantise(weight)
        groups = torch.arange(weight.shape[1], dtype=torch.int32) // rounded.blocks.width
        if (self._settings_for(module) or {}).get("desc_act"):
            rounded, groups = in_shuffled_groups(weight, grid)
        return {
            "qweight": packed(rounded.codes.T, grid.bits, axis=0),
            "qzeros": packed(_wrapped(rounded.zeros.T - self.zero_offset, grid.bits), grid.bits, axis=1),
            "scales": rounded.scales.T.half(),
            "g_idx": groups,
        }

    def with_groups(self, largest: int) -> QuantizationConfig:
        return self.settings | {"group_size": min(self.settings.get("group_size", 128), largest)}


def _packed_for_awq(codes: Tensor) -> Tensor:
    return packed(codes.T.unflatten(1, (-1, len(AWQ_ORDER)))[..., AWQ_ORDER].flatten(1), _AWQ_BITS, axis=1)


class Awq(Format):
    markers = ("qweight",)
    quantises_towers = False

    def __init__(self, settings: QuantizationConfig) -> None:
        super().__init__(settings)
        layout, bits = str(settings.get("version") or settings.get("format") or "gemm").lower(), settings.get("bits", 4)
        if layout != "gemm" or bits != _AWQ_BITS:
            raise Unsupported(f"AWQ of {bits} bits in the {layout} layout")
        self.ignored = settings.get("modules_to_not_convert") or []

    def scheme(self, module: str) -> Scheme | None:
        return None if any(name in module for name in [*self.ignored, "lm_head"]) else self.usual

    def read(self, stored: Stored, grid: Grid) -> Tensor:
        from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter as Converter

        nibbles = Converter.reverse_awq_order(
            *Converter.unpack_awq(stored["qweight"], stored["qzeros"], _AWQ_BITS), _AWQ_BITS
        )
        codes, zeros = (each.T % 2**_AWQ_BITS for each in nibbles)
        return dequantised(grid, codes, stored["scales"].T, zeros, None)

    def write(self, weight: Tensor, grid: Grid, module: str) -> Stored:
        rounded = grid.quantise(weight)
        return {
            "qweight": _packed_for_awq(rounded.codes),
            "qzeros": _packed_for_awq(rounded.zeros),
            "scales": rounded.scales.T.half(),
        }

    def with_groups(self, largest: int) -> QuantizationConfig:
        return self.settings | {"group_size": min(self.settings.get("group_size", 128), largest)}


class Compressed(Format):
    markers = ("weight_scale",)

    def __init__(self, settings: QuantizationConfig) -> None:
        super().__init__(settings)
        self.groups: list[QuantizationConfig] = list(settings["config_groups"].values())
        for name, feature in _OTHER_FEATURES.items():
            if settings.get(name):
                raise Unsupported(f"compressed-tensors with {feature}")
        if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise Unsupported("sparse weights")
        for group in self.groups:
            self._require_known(group)

    def _layout(self, group: QuantizationConfig) -> str:
        return group.get("format") or self.settings["format"]

    def _require_known(self, group: QuantizationConfig) -> None:
        scheme, inputs = compressed_scheme(group), group.get("input_activations")
        if self._layout(group) not in _LAYOUTS or not scheme.weights or (inputs and not scheme.inputs):
            raise Unsupported(f"compressed-tensors in the format {self._layout(group)}")
        if group.get("output_activations"):
            raise Unsupported("compressed-tensors with rounded outputs")
        if scheme.inputs and scheme.is_static and not scheme.inputs.symmetric:
            raise Unsupported("inputs with a static zero point")

    def _group(self, module: str) -> QuantizationConfig | None:
        """A name counts before a class."""
        from compressed_tensors.utils import match_name

        if any(match_name(module, name) for name in self.settings.get("ignore") or []):
            return None
        named = [group for group in self.groups if any(match_name(module, name) for name in group["targets"])]
        return next(iter(named + [group for group in self.groups if "Linear" in group["targets"]]), None)

    def scheme(self, module: str) -> Scheme | None:
        group = self._group(module)
        return compressed_scheme(group) if group else None

    def read(self, stored: Stored, grid: Grid) -> Tensor:
        zeros = None if grid.symmetric else stored["weight_zero_point"]
        if "weight_packed" in stored:
            rows, columns = stored["weight_shape"].tolist()
            codes = unpacked(stored["weight_packed"], grid.bits, axis=1, count=columns)
            if zeros is not None and zeros.dtype == torch.int32:
                zeros = unpacked(zeros, grid.bits, axis=0, count=rows)
        else:
            codes = stored["weight"]
        if codes.itemsize != 1:
            raise Unsupported("weights that were saved before they were compressed")
        return dequantised(grid, codes, stored["weight_scale"], zeros, stored.get("weight_g_idx"))

    def write(self, weight: Tensor, grid: Grid, module: str) -> Stored:
        group = self._group(module)
        assert group
        rounded, stored = grid.quantise(weight), {}
        if group["weights"].get("actorder") in ("group", "dynamic", True):
            rounded, stored["weight_g_idx"] = in_shuffled_groups(weight, grid)
        stored["weight_scale"] = rounded.scales.flatten() if grid.block == PER_TENSOR else rounded.scales
        if self._layout(group) == _PACKED:
            stored["weight_packed"] = packed(rounded.codes, grid.bits, axis=1)
            stored["weight_shape"] = torch.tensor(weight.shape)
            zeros = packed(rounded.zeros, grid.bits, axis=0)
        else:
            stored["weight"] = rounded.codes.to(torch.int8 if grid.kind == "int" else torch.float8_e4m3fn)
            zeros = rounded.zeros.to(torch.int8)
        return stored if grid.symmetric else stored | {"weight_zero_point": zeros}

    def with_groups(self, largest: int) -> QuantizationConfig:
        settings = copy.deepcopy(self.settings)
        for group in settings["config_groups"].values():
            for arguments in filter(None, (group["weights"], group.get("input_activations"))):
                if arguments.get("group_size"):
                    arguments["group_size"] = min(arguments["group_size"], largest)
                if arguments.get("block_structure"):
                    arguments["block_structure"] = [min(side, largest) for side in arguments["block_structure"]]
        return settings


class Fp8(Format):
    markers = ("weight_scale", "weight_scale_inv")  # both are multiplied by

    def __init__(self, settings: QuantizationConfig) -> None:
        super().__init__(settings)
        if settings.get("store_dtype"):
            raise Unsupported(f"fp8 with experts in {settings['store_dtype']}")
        self.ignored = settings.get("ignored_layers") or settings.get("modules_to_not_convert") or []

    def scheme(self, module: str) -> Scheme | None:
        is_ignored = any(f".{name}." in f".{module}." for name in [*self.ignored, "lm_head"])
        return None if is_ignored else self.usual

    def read(self, stored: Stored, grid: Grid) -> Tensor:
        scales = next(stored[name] for name in self.markers if name in stored)
        if stored["weight"].dtype != torch.float8_e4m3fn or not scales.is_floating_point():
            raise Unsupported(f"fp8 stored as {stored['weight'].dtype} with scales in {scales.dtype}")
        return dequantised(grid, stored["weight"], scales, None, None)

    def write(self, weight: Tensor, grid: Grid, module: str) -> Stored:
        rounded = grid.quantise(weight)
        codes = {"weight": rounded.codes.to(torch.float8_e4m3fn)}
        if grid.block == PER_TENSOR:
            return codes | {"weight_scale": rounded.scales.squeeze()}
        return codes | {"weight_scale_inv": rounded.scales}

    def with_groups(self, largest: int) -> QuantizationConfig:
        block = self.settings.get("weight_block_size")
        return self.settings | ({"weight_block_size": [min(side, largest) for side in block]} if block else {})


_FORMATS: dict[str, type[Format]] = {"fp8": Fp8, "compressed-tensors": Compressed, "gptq": Gptq, "awq": Awq}


def format_of(settings: QuantizationConfig) -> Format:
    """Raises Unsupported if the lab cannot dequantise such a checkpoint."""
    method = method_of(settings)
    if method not in _FORMATS:
        raise Unsupported(f"the method {method!r}")
    if not importlib.util.find_spec("compressed_tensors"):
        raise LabError(
            "Reading a quantised checkpoint needs compressed-tensors: pip install 'aria-tiny-lab[quantised]'."
        )
    try:
        return _FORMATS[method](settings)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise LabError(f"The quantization_config is damaged: {one_line(error)}") from error
