"""An Aria checkpoint's text weights. The files are memory-mapped, so a rank loads only the slices that it asks for."""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import Checkpoint
from aria_tiny_lab.core.models.hub import weight_files


def text_shapes(config: Any) -> dict[str, tuple[int, ...]]:
    hidden, width, experts = config.hidden_size, config.intermediate_size, config.moe_num_experts
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    shared = width * config.moe_num_shared_experts
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.router": (experts, hidden),
        "mlp.experts.fc1": (experts, hidden, 2 * width),
        "mlp.experts.fc2": (experts, width, hidden),
        "mlp.shared_experts.gate_proj": (shared, hidden),
        "mlp.shared_experts.up_proj": (shared, hidden),
        "mlp.shared_experts.down_proj": (hidden, shared),
    }
    shapes = {f"model.layers.{i}.{name}": s for i in range(config.num_hidden_layers) for name, s in layer.items()}
    shapes |= {"model.embed_tokens": (config.vocab_size, hidden), "model.norm": (hidden,)}
    shapes["lm_head"] = (config.vocab_size, hidden)
    return {f"language_model.{name}.weight": shape for name, shape in shapes.items()}


def check_weights(checkpoint: Checkpoint) -> None:
    """Raise unless every text weight is there and has the shape that the config implies."""
    for name, shape in text_shapes(checkpoint.text_config).items():
        found = checkpoint.shapes.get(name)
        if found != shape:
            problem = "is missing" if found is None else f"has shape {list(found)}, not {list(shape)}"
            raise LabError(f"{checkpoint.name} is damaged: the weight {name} {problem}. Fetch or build it again.")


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
