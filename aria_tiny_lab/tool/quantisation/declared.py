"""What a model's `quantization_config` says of it, in one form for every format."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from aria_tiny_lab.tool.quantisation.grid import FP8_PER_TENSOR, PER_ROW, PER_TENSOR, Blocks, Grid, Quantised

QuantizationConfig = dict[str, Any]  # a quantization_config, or a part of one
_LEAST_SCALE = 1e-10  # for a block of zeros
_ATTRIBUTE = "lab_quantisation"


class PowerOfTwoGrid(Grid):
    """Each scale is rounded up to a power of two, as DeepGEMM wants it on Hopper and later GPUs."""

    def quantise(self, values: Tensor) -> Quantised:
        blocks = Blocks(values.shape, self.block)
        scales = (blocks.max(values.abs()) / self.largest_code).clamp_min(_LEAST_SCALE).log2().ceil().exp2()
        codes = self.nearest_code(values / blocks.spread(scales))
        return Quantised(codes, scales, scales.new_zeros(scales.shape), blocks)


@dataclass(frozen=True)
class Scheme:
    """How one module is quantised."""

    weights: Grid | None = None
    inputs: Grid | None = None
    is_static: bool = False  # whether the inputs' scale is stored
    input_scale: float | None = None  # that scale, once it has been read
    on_load: bool = False  # the file holds the original weights, and the engine rounds them


@dataclass(frozen=True)
class Declared:
    method: str | None = None  # None if the config says nothing
    usual: Scheme = Scheme()
    modules: dict[str, Scheme] = field(default_factory=dict)  # those that are known to be quantised
    probed: list[str] = field(default_factory=list)  # those whose weights were read through their own kernels

    def mark(self, reference: object) -> None:
        """A dequantised reference carries this, as its config no longer does."""
        setattr(reference, _ATTRIBUTE, self)


def is_block_fp8(grid: Grid | None) -> bool:
    return grid is not None and grid.kind == "e4m3" and min(grid.block) > 1


def marked_on(reference: object) -> Declared | None:
    return getattr(reference, _ATTRIBUTE, None)


def method_of(settings: QuantizationConfig) -> str:
    method = settings.get("quant_method") or "an unnamed method"
    return str(getattr(method, "value", method))


def _compressed_grid(arguments: QuantizationConfig | None) -> Grid | None:
    if not arguments or (arguments.get("type") == "float" and arguments.get("num_bits", 8) != 8):
        return None
    block = PER_TENSOR if arguments.get("strategy") in ("tensor", None) else PER_ROW
    if arguments.get("block_structure"):
        block = tuple(arguments["block_structure"])
    elif (arguments.get("group_size") or 0) > 0:
        block = (1, arguments["group_size"])
    kind = "e4m3" if arguments.get("type") == "float" else "int"
    return Grid(kind, arguments.get("num_bits", 8), block, arguments.get("symmetric", True))


def compressed_scheme(group: QuantizationConfig) -> Scheme:
    """From one of compressed-tensors' config groups."""
    inputs = group.get("input_activations")
    is_static = bool(inputs and not inputs.get("dynamic"))
    return Scheme(_compressed_grid(group.get("weights")), _compressed_grid(inputs), is_static)


def _fp8_scheme(settings: QuantizationConfig) -> Scheme:
    if block := settings.get("weight_block_size"):
        return Scheme(Grid("e4m3", 8, tuple(block)), Grid("e4m3", 8, (1, block[1])))
    if settings.get("activation_scheme") == "static":
        return Scheme(FP8_PER_TENSOR, FP8_PER_TENSOR, is_static=True)
    return Scheme(FP8_PER_TENSOR, Grid("e4m3", 8, PER_ROW))


def for_experts(method: str, scheme: Scheme) -> Scheme:
    """Under fp8's one scale to a matrix, vLLM gives its routed experts one input scale for a whole step."""
    if method == "fp8" and scheme.weights == FP8_PER_TENSOR:
        return replace(scheme, inputs=FP8_PER_TENSOR)
    return scheme


def usual_scheme(settings: QuantizationConfig) -> Scheme:
    """That of the config's first group of modules. It is empty for a method that the lab does not know."""
    method = method_of(settings)
    if method == "fp8":
        return _fp8_scheme(settings)
    if method in ("gptq", "awq"):
        symmetric = settings.get("sym", True) if method == "gptq" else not settings.get("zero_point", True)
        return Scheme(Grid("int", settings.get("bits", 4), (1, max(settings.get("group_size", 128), 0)), symmetric))
    groups = [group for group in (settings.get("config_groups") or {}).values() if isinstance(group, dict)]
    return compressed_scheme(groups[0]) if groups else Scheme()
