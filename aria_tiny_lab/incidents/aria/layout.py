"""The names and shapes of an Aria checkpoint's text weights."""

from typing import Any

from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.checkpoint import Checkpoint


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
