"""A small model of the same architecture: a config with its sizes cut and its features kept, and seeded weights."""

import json
import math
from pathlib import Path
from typing import Any

import torch

from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.models.checkpoint import Checkpoint, model_class
from aria_tiny_lab.models.quiet import quiet_transformers

_MAX_LAYERS, _MAX_PARAMETERS = 8, 400_000_000
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_TOP_K = ("num_experts_per_tok", "moe_topk", "moe_k", "experts_per_token")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads")
_PERIODS = (
    "decoder_sparse_step",
    "interleave_moe_layer_step",
    "moe_layer_freq",
    "moe_layer_interval",
    "sliding_window_pattern",
)
_DENSE_FIRST = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
_LAYER_NUMBERS = ("moe_layers", "mlp_only_layers")
_WIDTHS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "lora_rank")
_WINDOWS = {"sliding_window": 16, "attention_chunk_size": 32}  # short enough for a short prompt to pass them
_DROPPED = {"quantization_config": "quantisation", "num_nextn_predict_layers": "multi-token prediction layers"}


def _first(config: dict[str, Any], keys: tuple[str, ...]) -> int:
    return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)


def _least_divisor(number: int, multiple_of: int) -> int:
    """The smallest divisor above 1 that `multiple_of` divides."""
    return next((d for d in range(2, number + 1) if number % d == 0 and d % multiple_of == 0), number)


def _layers(full: dict[str, Any], layers: int) -> int:
    """Enough layers to have one of each kind."""
    lists = (v for key, v in full.items() if isinstance(v, list) and len(v) == layers and key not in _LAYER_NUMBERS)
    kinds = list(zip(*(map(str, values) for values in lists), strict=True))
    needed = [2, _first(full, _DENSE_FIRST) + 1, *(_first(full, (key,)) for key in _PERIODS)]
    return min(max(needed + [kinds.index(kind) + 1 for kind in kinds]), layers, _MAX_LAYERS)


def _shrink_text(raw: dict[str, Any], config: Any, tp: int) -> dict[str, Any]:
    full, heads, layers = config.to_dict() | raw, config.num_attention_heads, config.num_hidden_layers
    # KV heads stay sharded or replicated as they were, and grouped if they were.
    kv_heads = _first(full, _KV_HEADS) or heads
    few_kv = _least_divisor(kv_heads, math.gcd(kv_heads, math.lcm(tp, 4)))
    few = few_kv * _least_divisor(heads // kv_heads, tp // math.gcd(tp, few_kv))
    # The head size is kept, because rotary settings are tied to it.
    free_width = (
        full.get("kv_lora_rank") or (full.get("head_dim") or config.hidden_size // heads) * heads != config.hidden_size
    )
    hidden = min(config.hidden_size, 256) if free_width else config.hidden_size // heads * few
    vocabulary, few_layers = min(config.vocab_size, 960 + config.vocab_size % 64), _layers(full, layers)
    groups, top_k = full.get("n_group") or 1, _first(full, _TOP_K)
    experts = groups * max(3, math.ceil(8 / groups), math.ceil((top_k + 2) / (full.get("topk_group") or 1)))

    sizes = {
        "num_attention_heads": few,
        "num_hidden_layers": few_layers,
        "hidden_size": hidden,
        "vocab_size": vocabulary,
    }
    new = {config.attribute_map.get(key, key): value for key, value in sizes.items()}
    limits = _WINDOWS | dict.fromkeys(_EXPERTS, experts) | dict.fromkeys(_KV_HEADS, few_kv)
    limits |= {key: 2 * math.lcm(64, tp) for key in full if any(width in key for width in _WIDTHS)}
    limits |= {key: vocabulary - 1 for key in full if key.endswith("token_id")}
    limits |= {
        "max_window_layers": few_layers - 1,
        "moe_layer_end_index": few_layers - 1,
        "word_embed_proj_dim": hidden,
    }
    new |= {key: limit for key, limit in limits.items() if type(full.get(key)) is int and full[key] > limit}
    for key, value in raw.items():
        if isinstance(value, list) and key.endswith("token_id"):
            new[key] = [min(token, vocabulary - 1) for token in value]
        elif isinstance(value, list) and len(value) == layers and key != "architectures":
            new[key] = value[:few_layers]
        elif key in _LAYER_NUMBERS and value:
            new[key] = [layer for layer in value if layer < few_layers]
    return raw | new


def shrink(checkpoint: Checkpoint, tp: int) -> tuple[dict[str, Any], list[str]]:
    """The small config, and the features that had to go. A config that is small already stays as it is."""
    config, raw = checkpoint.config, json.loads((checkpoint.folder / "config.json").read_text())
    dropped = []
    for part in (raw, raw.get("text_config") or {}):
        dropped += [feature for key, feature in _DROPPED.items() if part.get(key)]
        part.pop("quantization_config", None)
        part |= {key: 0 for key in _DROPPED if key in part}
    if parameter_count(config) < 2_000_000:
        return raw, dropped
    if "text_config" not in raw:
        return _shrink_text(raw, config, tp), dropped
    for name in config.sub_configs:  # the other towers are built but never run
        if name != "text_config" and isinstance(raw.get(name), dict):
            raw[name] |= {key: 1 for key in ("num_hidden_layers", "depth") if key in getattr(config, name).to_dict()}
    return raw | {"text_config": _shrink_text(raw["text_config"], checkpoint.text_config, tp)}, dropped


def parameter_count(config: Any) -> int:
    with torch.device("meta"):
        return model_class(config)._from_config(config).num_parameters()


def random_model(config: Any, seed: int = 0) -> Any:
    """Biases and norm weights are random too: the usual zeros and ones would hide a fault in how they are used."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = model_class(config)._from_config(config, dtype=torch.float32).eval()
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.dim() > 1 and "norm" not in name:
                tensor.normal_(0, config.get_text_config().hidden_size ** -0.5)
            elif tensor.is_floating_point() and "inv_freq" not in name and not name.endswith("eps"):
                tensor += 0.1 * torch.randn_like(tensor)
    return model


@quiet_transformers()
def tiny_checkpoint(checkpoint: Checkpoint, tp: int, folder: Path) -> tuple[Checkpoint, list[str]]:
    """Write the small model into `folder`. Returns it with the features that had to go."""
    try:
        raw, dropped = shrink(checkpoint, tp)
        (folder / "config.json").write_text(json.dumps(raw))
        config = Checkpoint(checkpoint.name, folder).config
        if (count := parameter_count(config)) > _MAX_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters, in sizes that the lab does not know")
        model = random_model(config)
        model.generation_config = type(model.generation_config)()
        model.save_pretrained(folder)
    except Exception as error:
        raise LabError(f"Cannot make a tiny model of {checkpoint.name}: {one_line(error)}") from error
    (folder / "config.json").write_text(json.dumps(raw))  # vLLM reads fields that transformers would drop
    return Checkpoint(checkpoint.name, folder), dropped
