"""The weights that vLLM itself rounds to fp8 as it loads them. Its products take one scale for each fused layer.

So it rounds a file's q, k and v again, to the largest of their scales, and likewise gate and up. With
`quantization="fp8"` it rounds the original weights, and each rank finds the scale of its own shard.

On Hopper and later GPUs it also rounds block-fp8 weights again, to scales that are powers of two. The trace says for
which products it did. That has run only with vLLM's requantiser switched on on a CPU, and never on such a GPU.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.models.parts import first_fused_part, layer_list
from aria_tiny_lab.core.traces.rows import Key
from aria_tiny_lab.core.traces.sites import Pairing, within_a_layer
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.quantisation.declared import PowerOfTwoGrid, Scheme, for_experts, is_block_fp8, usual_scheme
from aria_tiny_lab.tool.quantisation.grid import FP8_PER_TENSOR, Grid
from aria_tiny_lab.tool.quantisation.rounded_inputs import expert_shards, labels_of
from aria_tiny_lab.tool.quantisation.soundness import Weights

_ROWS, _COLUMNS = -2, -1
_ROUTER = re.compile(r"(\.|_)(gate|router)(\.|$)")


def schemes_on_load(reference: Model, trace: Trace) -> dict[str, Scheme]:
    """Of an unquantised checkpoint: every matrix of the layers but the routers', if the engine was told to round."""
    if (trace.run or {}).get("engine_args", {}).get("quantization") != "fp8":
        return {}
    scheme, schemes = replace(usual_scheme({"quant_method": "fp8"}), on_load=True), {}
    path, layers = layer_list(reference)
    for name, module in layers.named_modules(prefix=path):
        weight = getattr(module, "weight", None)
        if name.endswith(".experts"):
            schemes[name] = for_experts("fp8", scheme)
        elif isinstance(weight, Tensor) and weight.dim() == 2 and not _ROUTER.search(name):
            schemes[name] = scheme
    return schemes


def _with_one_scale(parts: list[Tensor], on_load: bool) -> list[Tensor]:
    """Each is [..., rows, columns]. Weights that were fp8 already pass through float16."""
    largest = torch.stack([part.abs().amax((_ROWS, _COLUMNS), keepdim=True) for part in parts]).amax(0)
    scale = (largest.float() / FP8_PER_TENSOR.largest_code).clamp_min(torch.finfo(torch.float32).tiny)
    parts = [part.float() if on_load else part.half().float() for part in parts]
    return [FP8_PER_TENSOR.nearest_code(part / scale) * scale for part in parts]


def _by_rank(parts: list[Tensor], on_load: bool, ranks: int, axis: int) -> list[Tensor]:
    shards = zip(*(part.tensor_split(ranks if on_load else 1, axis) for part in parts), strict=True)
    rounded = [_with_one_scale(list(shard), on_load) for shard in shards]
    return [torch.cat(part, axis) for part in zip(*rounded, strict=True)]


def _experts(module: Model, on_load: bool, ranks: int) -> Iterator[tuple[str, Tensor]]:
    if hasattr(module, "gate_up_proj"):
        gate_and_up = list(module.gate_up_proj.chunk(2, _ROWS))
        yield "gate_up_proj", torch.cat(_by_rank(gate_and_up, on_load, ranks, _ROWS), _ROWS)
    if on_load:
        yield "down_proj", _by_rank([module.down_proj], on_load, ranks, _COLUMNS)[0]


def _fused_layers(names: list[str]) -> list[list[str]]:
    layers: dict[str, list[str]] = {}
    for name in names:
        layers.setdefault(first_fused_part(name), []).append(name)
    return list(layers.values())


def _sharding(trace: Trace, label: str) -> tuple[int, int]:
    """The ranks that share a linear layer, and the axis along which they do."""
    inputs, outputs = (len(trace.rows.get(Key(label, 0, part), [])) for part in ("in", "out0"))
    return (inputs, _COLUMNS) if inputs > 1 else (max(outputs, 1), _ROWS)


def _with_powers_of_two(reference: Model, trace: Trace, schemes: dict[str, Scheme], part: str) -> list[str]:
    """The modules whose "weights" or "inputs" had such scales. One with no pair in the engine goes by its block."""
    seen = trace.provenance.get("power_of_two_scales") or {}
    names = [name for name, scheme in schemes.items() if is_block_fp8(scheme.weights)] if seen else []
    found = []
    for name, label in labels_of(reference, trace, names).items():
        product = within_a_layer(label).removesuffix(".down_proj" * (".experts." in name))
        in_its_block = [each for other, each in seen.items() if other.partition("/")[0] == product.partition("/")[0]]
        if any(each[part] for each in ([seen[product]] if product in seen else in_its_block)):
            found.append(name)
    return found


def _power_of_two(grid: Grid | None) -> Grid | None:
    return grid and PowerOfTwoGrid(grid.kind, grid.bits, grid.block)


def with_engines_input_scales(reference: Model, trace: Trace, schemes: dict[str, Scheme]) -> dict[str, Scheme]:
    """The schemes, with inputs rounded to powers of two wherever the engine's were."""
    names = _with_powers_of_two(reference, trace, schemes, "inputs")
    return schemes | {name: replace(schemes[name], inputs=_power_of_two(schemes[name].inputs)) for name in names}


def _to_powers_of_two(reference: Model, trace: Trace, schemes: dict[str, Scheme]) -> Weights:
    modules, weights = dict(reference.named_modules()), {}
    for name in modules.keys() & _with_powers_of_two(reference, trace, schemes, "weights"):
        grid = _power_of_two(schemes[name].weights)
        assert grid
        for part, weight in modules[name].named_parameters(recurse=False):
            if weight.dim() > 1 and "bias" not in part:
                halves = weight.float().chunk(2 if part == "gate_up_proj" else 1, _ROWS)
                weights[f"{name}.{part}"] = torch.cat([grid.quantise(half).values() for half in halves], _ROWS)
    return weights


@torch.no_grad()
def requantised_weights(reference: Model, trace: Trace, schemes: dict[str, Scheme]) -> Weights:
    """Those of the reference's weights that the engine changes, as it changes them."""
    if trace.pairing == Pairing.BY_NAME:
        return {}
    modules = dict(reference.named_modules())
    names = [name for name, scheme in schemes.items() if scheme.weights == FP8_PER_TENSOR and name in modules]
    labels = labels_of(reference, trace, names)
    weights = _to_powers_of_two(reference, trace, schemes)
    for layer in _fused_layers(names):
        first, on_load = layer[0], schemes[layer[0]].on_load
        if first.endswith("experts"):
            rounded = _experts(modules[first], on_load, expert_shards(trace))
            weights |= {f"{first}.{part}": weight for part, weight in rounded}
        elif on_load or len(layer) > 1:
            originals = [modules[name].weight for name in layer]
            parts = _by_rank(originals, on_load, *_sharding(trace, labels.get(first, "")))
            weights |= {f"{name}.weight": part for name, part in zip(layer, parts, strict=True)}
    return weights
