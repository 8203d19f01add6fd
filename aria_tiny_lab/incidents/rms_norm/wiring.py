"""Run a transformers model with its norms wired as vLLM wires them, on kernels of our choice.

In vLLM only the first norm is plain. Every later one takes the last branch's output and the residual stream, and
returns both the normalised sum and the new residual. So a fused kernel's cast also rounds the residual stream.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import Config, Model
from aria_tiny_lab.incidents.rms_norm.kernels import Kernel

_LLAMA_WIRED = ("aria_text", "granitemoe", "llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")


def require_swappable(config: Config) -> None:
    if (kind := config.get_text_config().model_type) not in _LLAMA_WIRED:
        raise LabError(f"Norms can be swapped in {', '.join(_LLAMA_WIRED)} models, and this one is {kind}.")


def stream_norms(model: Model) -> dict[str, Any]:
    """The norms on the residual stream in call order, under the names of the published table."""
    require_swappable(model.config)
    decoder = model.get_decoder()
    norms: dict[str, Any] = {}
    for index, layer in enumerate(decoder.layers):
        norms |= {f"{index}/attn": layer.input_layernorm, f"{index}/ffn": layer.post_attention_layernorm}
    return norms | {"final": decoder.norm}


@contextmanager
def swapped_norms(
    model: Model, plain: Kernel, fused: Kernel | None = None
) -> Iterator[dict[str, tuple[Tensor, Tensor]]]:
    """Yield a dict that holds each norm's output and residual stream from the latest forward pass.

    `fused` is `plain` unless given. The model's own residual adds still run, but no norm reads them.
    """
    seen: dict[str, tuple[Tensor, Tensor]] = {}
    carried: dict[str, Tensor] = {}
    multiplier = getattr(model.config, "residual_multiplier", 1)

    def keep_branch(module: nn.Module, args: Any, output: Any) -> None:
        carried["branch"] = (output[0] if isinstance(output, tuple) else output) * multiplier

    def norm(name: str, module: Any, x: Tensor) -> Tensor:
        weight, eps = module.weight, module.variance_epsilon
        if name == "0/attn":
            out, residual = plain(x, weight, eps), x
        else:
            out, residual = (fused or plain).fused_add(carried["branch"], carried["residual"], weight, eps)
        carried["residual"] = residual.to(x.dtype)
        seen[name] = out, residual
        return out.to(x.dtype)

    with ExitStack() as stack:
        for name, module in stream_norms(model).items():
            stack.enter_context(patch.object(module, "forward", partial(norm, name, module)))
        for layer in model.get_decoder().layers:
            for branch in (layer.self_attn, getattr(layer, "mlp", None) or layer.block_sparse_moe):
                stack.enter_context(branch.register_forward_hook(keep_branch))
        yield seen
