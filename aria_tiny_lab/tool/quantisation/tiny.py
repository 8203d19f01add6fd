"""Store a tiny model's random weights in the format of the checkpoint that it was shrunk from."""

import math
import re
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from aria_tiny_lab.core.models.parts import first_fused_part
from aria_tiny_lab.tool.quantisation.declared import QuantizationConfig, Scheme
from aria_tiny_lab.tool.quantisation.dequantised import TOWER
from aria_tiny_lab.tool.quantisation.formats import Format, Stored, Unsupported, format_of
from aria_tiny_lab.tool.quantisation.grid import Blocks, Grid

_LINEAR = re.compile(r"(\.\d+\..*|lm_head|(merger|projector)\..*)\.weight$")
_NOT_LINEAR = re.compile(r"(\.|_)(gate|router)\.(.*\.)?weight$|norm|embed")
_ROW_PARALLEL = re.compile(r"\.(o_proj|out_proj|down_proj|dense|dense_4h_to_h|c_proj|fc2|w2)$")
_REPLICATED = re.compile(r"\.(q_a_proj|kv_a_proj_with_mqa)$")
_SCALE_SPREAD = 2.0  # blocks differ by up to this factor, so that the wrong scale is never nearly the right one
_INPUT_RANGE = 6.0  # and up to twice that: what a static scale covers. Inputs have an rms of about 1.
_LEAST_GROUP = 8


def _schemes(tensors: Stored, layout: Format) -> dict[str, Scheme]:
    """Of the modules to quantise."""
    if any(tensor.dim() == 3 and "conv" not in name and not TOWER.search(name) for name, tensor in tensors.items()):
        raise Unsupported("experts that are stored in one stack")
    names = [name for name, tensor in tensors.items() if tensor.dim() == 2 and _LINEAR.search(name)]
    names = [name for name in names if not _NOT_LINEAR.search(name)]
    modules = [name.removesuffix(".weight") for name in names if layout.quantises_towers or not TOWER.search(name)]
    return {module: scheme for module in modules if (scheme := layout.scheme(module))}


def _largest_group(tensors: Stored, schemes: dict[str, Scheme], tp: int) -> int:
    """That divides each rank's share of every matrix. 0 if the declared ones do."""
    shares, declared = [], 0
    for module, scheme in schemes.items():
        assert scheme.weights
        (rows, columns), (height, width) = tensors[f"{module}.weight"].shape, scheme.weights.block
        is_row_parallel = bool(_ROW_PARALLEL.search(module))
        if width:
            shares.append(columns // tp if is_row_parallel else columns)
        if height > 1 and not is_row_parallel and not _REPLICATED.search(module):
            shares.append(rows // tp)
        declared = max(declared, height, width)
    largest = math.gcd(declared, *shares)
    if shares and largest < _LEAST_GROUP:
        raise Unsupported(f"groups that {tp} ranks cannot share")
    return largest if largest < declared else 0


def _uneven(weight: Tensor, grid: Grid, draw: torch.Generator) -> Tensor:
    blocks = Blocks(weight.shape, grid.block)
    exponents = torch.rand(blocks.sum(weight).shape, generator=draw) - 1 / 2
    return weight * blocks.spread(_SCALE_SPREAD**exponents)


def quantise_file(
    file: Path, settings: QuantizationConfig, tp: int, spread: bool = True
) -> tuple[QuantizationConfig, list[str]]:
    """Rewrite a safetensors file. Returns the settings that describe it, and what had to go from those given."""
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    layout, dropped, draw = format_of(settings), [], torch.Generator().manual_seed(0)
    if smaller := _largest_group(tensors, _schemes(tensors, layout), tp):
        dropped.append(f"{layout.usual.weights} (groups of {smaller} ran, which the ranks can share)")
        layout = format_of(layout.with_groups(smaller))
    # Matrices that read the same input were calibrated to the same range.
    ranges: dict[str, Tensor] = defaultdict(lambda: _INPUT_RANGE * (1 + torch.rand(1, generator=draw)))
    for module, scheme in _schemes(tensors, layout).items():
        assert scheme.weights
        weight = tensors.pop(f"{module}.weight").float()
        stored = layout.write(_uneven(weight, scheme.weights, draw) if spread else weight, scheme.weights, module)
        if scheme.inputs and scheme.is_static:
            stored["input_scale"] = ranges[first_fused_part(module)] / scheme.inputs.largest_code
        tensors |= {f"{module}.{part}": tensor.contiguous() for part, tensor in stored.items()}
    save_file(tensors, file, {"format": "pt"})
    return layout.settings, dropped
