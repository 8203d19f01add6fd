"""A config of the same architecture, with its sizes cut and its features kept.

It works on the fields of config.json, and not on transformers' object, since vLLM reads fields that transformers drops.
"""

import json
import math
from typing import Any

import torch

from aria_tiny_lab.models import lengths
from aria_tiny_lab.models.checkpoint import Checkpoint, Config, model_class
from aria_tiny_lab.models.shrink_towers import shrink_towers

Fields = dict[str, Any]

_SMALL_ALREADY = 2_000_000  # parameters
_MIN_LAYERS, _MAX_LAYERS = 2, 8
_MAX_FREE_HIDDEN = 256  # for a hidden size that the heads do not fix
_MIN_EXPERTS, _MIN_EXPERTS_IN_A_GROUP = 8, 3
_SPARE_EXPERTS = 2  # beyond those that a token takes, so that the router has a real choice
_ALIGNMENT = 64  # vLLM pads the vocabulary to this, and its kernels like widths that it divides
_VOCABULARY = 15 * _ALIGNMENT
_WINDOWS = {"sliding_window": 16, "attention_chunk_size": 32}  # short enough for a short prompt to pass them

# The many spellings of one setting.
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_TOP_K = ("num_experts_per_tok", "moe_topk", "moe_k", "experts_per_token")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads")
_DENSE_FIRST = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
_PERIODS = (
    "decoder_sparse_step",
    "interleave_moe_layer_step",
    "moe_layer_freq",
    "moe_layer_interval",
    "sliding_window_pattern",
)
_LAYER_NUMBERS = ("moe_layers", "mlp_only_layers")
_WIDTHS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "lora_rank")
_DROPPED = {"quantization_config": "quantisation", "num_nextn_predict_layers": "multi-token prediction layers"}


def _setting(fields: Fields, *spellings: str) -> int:
    """0 if the config has none of them."""
    for name in spellings:
        if isinstance(fields.get(name), int):
            return fields[name]
    return 0


def _least_divisor(number: int, multiple_of: int) -> int:
    """The smallest divisor above 1 that `multiple_of` divides, or else the number itself."""
    for divisor in range(2, number):
        if number % divisor == 0 and divisor % multiple_of == 0:
            return divisor
    return number


def _heads(fields: Fields, heads: int, tp: int) -> tuple[int, int]:
    """Fewer query and KV heads. KV heads stay sharded or replicated as they were, and grouped if they were."""
    kv_heads = _setting(fields, *_KV_HEADS) or heads
    few_kv_heads = _least_divisor(kv_heads, math.gcd(kv_heads, math.lcm(tp, 4)))
    ranks_per_kv_head = tp // math.gcd(tp, few_kv_heads)
    group_size = _least_divisor(heads // kv_heads, ranks_per_kv_head)
    return few_kv_heads * group_size, few_kv_heads


def _hidden_size(fields: Fields, config: Config, few_heads: int) -> int:
    """The head size is kept, because rotary settings are tied to it."""
    share_of_a_head = config.hidden_size // config.num_attention_heads
    head_dim = fields.get("head_dim") or share_of_a_head
    if fields.get("kv_lora_rank") or head_dim * config.num_attention_heads != config.hidden_size:
        return min(config.hidden_size, _MAX_FREE_HIDDEN)
    return share_of_a_head * few_heads


def _is_per_layer(name: str, value: object, layers: int) -> bool:
    return isinstance(value, list) and len(value) == layers and name not in (*_LAYER_NUMBERS, "architectures")


def _layers(fields: Fields, layers: int) -> int:
    """Enough layers to have one of each kind."""
    needed = [_MIN_LAYERS, _setting(fields, *_DENSE_FIRST) + 1]
    needed += [_setting(fields, period) for period in _PERIODS]
    per_layer = [value for name, value in fields.items() if _is_per_layer(name, value, layers)]
    kinds = [str(settings) for settings in zip(*per_layer, strict=True)]
    needed += [kinds.index(kind) + 1 for kind in kinds]
    return min(max(needed), layers, _MAX_LAYERS)


def _experts(fields: Fields) -> int:
    groups = fields.get("n_group") or 1
    chosen_groups = fields.get("topk_group") or 1
    for_a_real_choice = math.ceil((_setting(fields, *_TOP_K) + _SPARE_EXPERTS) / chosen_groups)
    return groups * max(_MIN_EXPERTS_IN_A_GROUP, math.ceil(_MIN_EXPERTS / groups), for_a_real_choice)


def _capped(fields: Fields, sizes: dict[str, int], kv_heads: int, tp: int) -> Fields:
    """The whole numbers that are larger than the small model can have, each at its limit."""
    last_layer = sizes["num_hidden_layers"] - 1
    limits = _WINDOWS | {"max_window_layers": last_layer, "moe_layer_end_index": last_layer}
    limits["word_embed_proj_dim"] = sizes["hidden_size"]
    limits |= dict.fromkeys(_EXPERTS, _experts(fields))
    limits |= dict.fromkeys(_KV_HEADS, kv_heads)
    for name in fields:
        if name.endswith("token_id"):
            limits[name] = sizes["vocab_size"] - 1
        elif any(width in name for width in _WIDTHS):
            limits[name] = 2 * math.lcm(_ALIGNMENT, tp)
    return {name: limit for name, limit in limits.items() if type(fields.get(name)) is int and fields[name] > limit}


def _cut_lists(saved: Fields, layers: int, sizes: dict[str, int]) -> Fields:
    cut = {}
    for name, value in saved.items():
        if isinstance(value, list) and name.endswith("token_id"):
            cut[name] = [min(token, sizes["vocab_size"] - 1) for token in value]
        elif _is_per_layer(name, value, layers):
            cut[name] = value[: sizes["num_hidden_layers"]]
        elif name in _LAYER_NUMBERS and value:
            cut[name] = [layer for layer in value if layer < sizes["num_hidden_layers"]]
    return cut


def _shrink_text(saved: Fields, config: Config, tp: int, least_layers: int) -> Fields:
    fields = config.to_dict() | saved  # with the defaults that the file leaves out
    heads, kv_heads = _heads(fields, config.num_attention_heads, tp)
    sizes = {
        "num_attention_heads": heads,
        "num_hidden_layers": max(_layers(fields, config.num_hidden_layers), least_layers),
        "hidden_size": _hidden_size(fields, config, heads),
        "vocab_size": min(config.vocab_size, _VOCABULARY + config.vocab_size % _ALIGNMENT),  # as unaligned as it was
    }
    as_spelt = {config.attribute_map.get(name, name): size for name, size in sizes.items()}
    return saved | as_spelt | _capped(fields, sizes, kv_heads, tp) | _cut_lists(saved, config.num_hidden_layers, sizes)


def _drop_features(saved: Fields) -> list[str]:
    dropped = [feature for name, feature in _DROPPED.items() if saved.get(name)]
    saved.pop("quantization_config", None)
    saved |= {name: 0 for name in _DROPPED if name in saved}
    return dropped


def parameter_count(config: Config) -> int:
    with torch.device("meta"):
        return model_class(config)._from_config(config).num_parameters()


def shrink(checkpoint: Checkpoint, tp: int, least_layers: int = 1) -> tuple[Fields, list[str]]:
    """The small config, and the features that had to go. A config that is small already stays as it is."""
    saved = json.loads((checkpoint.folder / "config.json").read_bytes())
    dropped = _drop_features(saved) + _drop_features(saved.get("text_config") or {})
    is_small = parameter_count(checkpoint.config) < _SMALL_ALREADY
    if checkpoint.config is checkpoint.text_config:
        lengths.shorten(saved, checkpoint.config.to_dict())
        return (saved if is_small else _shrink_text(saved, checkpoint.config, tp, least_layers)), dropped
    # Some files have the language model's fields at the top, or leave them all to their defaults.
    text = saved.get("text_config") or checkpoint.text_config.to_dict()
    saved = {name: value for name, value in saved.items() if name in checkpoint.config.to_dict() or name not in text}
    lengths.shorten(text, checkpoint.text_config.to_dict())
    text = saved["text_config"] = text if is_small else _shrink_text(text, checkpoint.text_config, tp, least_layers)
    shrink_towers(saved, checkpoint.config, text.get("hidden_size", checkpoint.text_config.hidden_size), tp)
    saved |= {"vocab_size": text["vocab_size"]} if "vocab_size" in saved.keys() & text.keys() else {}
    return saved, dropped
