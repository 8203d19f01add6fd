"""The weights that a running transformers model computes with, as plain tensors under their usual names."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from aria_tiny_lab.core.models.checkpoint import quantization_config_of
from aria_tiny_lab.tool.quantisation.declared import (
    Declared,
    Scheme,
    compressed_scheme,
    marked_on,
    method_of,
    usual_scheme,
)
from aria_tiny_lab.tool.quantisation.infer import any_on_a_grid

_PROBES_AT_ONCE = 1024


class OwnWeights(NamedTuple):
    tensors: dict[str, Tensor]
    declared: Declared


def is_plain(tensor: object) -> bool:
    """Whether its values are the weights themselves, and not codes, nor a library's own kind of tensor."""
    if not isinstance(tensor, Tensor) or hasattr(tensor, "__tensor_flatten__"):
        return False
    return tensor.is_floating_point() and tensor.dtype.itemsize > 1


def _is_packed(module: nn.Module) -> bool:
    """A linear layer that stores something other than its matrix."""
    if is_plain(getattr(module, "weight", None)) or any(module.children()):
        return False
    stored = [*module.parameters(), *module.buffers()]
    return any(tensor.dim() > 1 and not is_plain(tensor) and tensor.dtype != torch.bool for tensor in stored)


def is_quantised(model: Any) -> bool:
    if quantization_config_of(model.config) or any(map(_is_packed, model.modules())):
        return True
    return any_on_a_grid(filter(is_plain, model.parameters()))


def _probed(module: nn.Module, width: int, like: Tensor) -> Tensor:
    """The matrix of a linear layer in any format is its answer to the identity."""
    bias = getattr(module, "bias", None)
    if isinstance(bias, Tensor):  # taking it off afterwards would leave its rounding behind
        module.bias = None  # type: ignore[assignment]
    try:
        identity = torch.eye(width, dtype=like.dtype, device=like.device)
        return torch.cat([module(rows[None])[0] for rows in identity.split(_PROBES_AT_ONCE)]).T
    finally:
        if isinstance(bias, Tensor):
            module.bias = bias


def _compressed(module: Any) -> tuple[Tensor, Scheme]:
    """A module that compressed-tensors runs. Until it has been compressed, its weight is rounded at each call."""
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    scheme, weight = compressed_scheme(module.quantization_scheme.model_dump(mode="json")), module.weight
    if not getattr(module, "quantization_enabled", True):
        return weight, replace(scheme, inputs=None)
    if module.quantization_scheme.weights:
        weight = forward_quantize(module, weight, "weight", module.quantization_scheme.weights)
    if scheme.inputs and scheme.inputs.kind == "int":  # the library spreads a token over all 255 steps
        scheme = replace(scheme, inputs=replace(scheme.inputs, top=scheme.inputs.largest_code + 0.5))
    scale = getattr(module, "input_scale", None)
    return weight, replace(scheme, input_scale=None if scale is None else scale.max().item())


@torch.no_grad()
def own_weights(model: Any, input_widths: dict[str, int]) -> OwnWeights:
    """`input_widths` has the modules that ran. Plain weights are not copied."""
    settings = quantization_config_of(model.config)
    declared = Declared(method_of(settings), usual_scheme(settings)) if settings else Declared()
    if marked := marked_on(model):  # the lab's own dequantised model, which rounds no inputs
        declared = Declared(
            marked.method, marked.usual, {name: Scheme(s.weights) for name, s in marked.modules.items()}
        )
    parameters = model.named_parameters(remove_duplicate=False)
    tensors = {name: tensor.detach() for name, tensor in parameters if is_plain(tensor)}
    for name, module in model.named_modules():
        if hasattr(module, "quantization_scheme") and is_plain(getattr(module, "weight", None)):
            weight, declared.modules[name] = _compressed(module)
            tensors[f"{name}.weight"] = weight.detach()
        elif _is_packed(module) and name in input_widths and not name.endswith(("experts", "embed_tokens")):
            tensors[f"{name}.weight"] = _probed(module, input_widths[name], model.get_input_embeddings().weight)
            declared.probed.append(name)
            if declared.usual.weights:
                declared.modules[name] = declared.usual
    return OwnWeights(tensors, declared)
