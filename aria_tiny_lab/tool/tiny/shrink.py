"""A config of the same architecture, with its sizes cut and its features kept.

It works on the fields of config.json, and not on transformers' object, since vLLM reads fields that transformers drops.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from aria_tiny_lab.core.models import lengths
from aria_tiny_lab.core.models.checkpoint import Checkpoint, Config, model_class
from aria_tiny_lab.tool.tiny.shrink_parts import shrink_towers, small_states

Fields = dict[str, Any]

_SMALL_ALREADY = 2_000_000  # parameters
MIN_LAYERS, _MAX_LAYERS = 2, 8
_MAX_FREE_HIDDEN = 256  # for a hidden size that the heads do not fix
_MAX_TIED_HIDDEN = 1024  # beyond it, a config that gives its head size has the two untied
_MIN_EXPERTS, _MIN_EXPERTS_IN_A_GROUP = 8, 3
_SPARE_EXPERTS = 2  # beyond those that a token takes, so that the router has a real choice
_ALIGNMENT = 64  # vLLM pads the vocabulary to this, and its kernels like widths that it divides
_VOCABULARY = 15 * _ALIGNMENT
_WINDOWS = {"sliding_window": 16, "attention_chunk_size": 32}  # short enough for a short prompt to pass them

# The many spellings of one setting.
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_TOP_K = ("num_experts_per_tok", "moe_topk", "moe_k", "experts_per_token", "num_experts_per_token", "top_k_experts")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads")
_DENSE_FIRST = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
_PERIODS = (
    "decoder_sparse_step",
    "interleave_moe_layer_step",
    "moe_layer_freq",
    "moe_layer_interval",
    "sliding_window_pattern",
    "full_attention_interval",
)
_LAYER_NUMBERS = ("moe_layers", "mlp_only_layers", "full_attn_idxs", "hybrid_layer_ids", "moe_layers_enum")
_WIDTHS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "lora_rank", "_ff_dim")
_DERIVED = ("attention_hidden_size", "attention_head_dim", "kv_channels", "num_query_groups")  # from other sizes
_FEW = {"zero_expert_num": 4, "num_layers": MIN_LAYERS, "index_n_heads": 16}
_DROPPED = {"num_nextn_predict_layers": "multi-token prediction layers"}
_LAYER_COUNTS = (*_DENSE_FIRST, "max_window_layers")  # each is the number of the layer at which another kind starts


@dataclass(frozen=True)
class Plan:
    """What a small config must have, beyond the usual."""

    tp: int
    least_layers: int = 1
    layers: Sequence[int] = ()  # the numbers of those to keep. By default they are the first few
    uneven_heads: bool = False  # whether the count of heads must not become a power of two
    whole_vocabulary: bool = False  # for the real tokenizer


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


def _heads(fields: Fields, heads: int, plan: Plan) -> tuple[int, int]:
    """Fewer query and KV heads. KV heads stay sharded or replicated as they were, and grouped if they were."""
    kv_heads, tp = _setting(fields, *_KV_HEADS) or heads, plan.tp
    few_kv_heads = _least_divisor(kv_heads, math.gcd(kv_heads, math.lcm(tp, 4)))
    ranks_per_kv_head = tp // math.gcd(tp, few_kv_heads)
    group_size = _least_divisor(heads // kv_heads, ranks_per_kv_head)
    odd_factor = heads // (heads & -heads)
    if plan.uneven_heads and (few_kv_heads * group_size).bit_count() == 1:
        factor = _least_divisor(odd_factor, 1)
        if kv_heads % factor == 0:
            few_kv_heads *= factor
        else:
            group_size *= factor
    return few_kv_heads * group_size, few_kv_heads


def _free_hidden(heads: int) -> int:
    """Some configs insist that the heads divide it all the same."""
    return _MAX_FREE_HIDDEN if _MAX_FREE_HIDDEN % heads == 0 else heads * _ALIGNMENT // 2


def _hidden_size(fields: Fields, hidden: int, heads: int, few_heads: int) -> int:
    """The head size is kept, because rotary settings are tied to it."""
    tied = hidden // heads * few_heads
    head_dim = fields.get("head_dim") or hidden // heads
    is_too_wide = fields.get("head_dim") and tied > _MAX_TIED_HIDDEN
    if fields.get("kv_lora_rank") or head_dim * heads != hidden or is_too_wide:
        return min(hidden, _free_hidden(few_heads))
    return tied


def _is_per_layer(name: str, value: object, layers: int) -> bool:
    return isinstance(value, list) and len(value) == layers and name not in (*_LAYER_NUMBERS, "architectures")


def _layers(fields: Fields, layers: int) -> int:
    """Enough layers to have one of each kind."""
    needed = [MIN_LAYERS, _setting(fields, *_DENSE_FIRST) + 1]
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


def _width(tp: int) -> int:
    return 2 * math.lcm(_ALIGNMENT, tp)


def _capped(fields: Fields, sizes: dict[str, int], kv_heads: int, tp: int) -> Fields:
    """The whole numbers that are larger than the small model can have, each at its limit."""
    last_layer = sizes["num_hidden_layers"] - 1
    limits = _WINDOWS | _FEW | {"max_window_layers": last_layer, "moe_layer_end_index": last_layer}
    limits |= dict.fromkeys(("word_embed_proj_dim", "conv_dim", "block_dim", "ple_embed_dim"), sizes["hidden_size"])
    limits |= dict.fromkeys(("vocab_size_per_layer_input", "unpadded_vocab_size"), sizes["vocab_size"])
    limits["ngram_vocab_size_base"] = sizes["vocab_size"]
    limits["num_kv_shared_layers"] = 1
    limits["swa_num_attention_heads"] = sizes.get("num_attention_heads", 0)
    limits["swa_num_key_value_heads"] = kv_heads
    limits |= dict.fromkeys(_EXPERTS, _experts(fields))
    limits |= dict.fromkeys(_KV_HEADS, kv_heads)
    for name in fields:
        if name.endswith("token_id"):
            limits[name] = sizes["vocab_size"] - 1
        elif any(width in name for width in _WIDTHS):
            limits[name] = _width(tp)
    return {name: limit for name, limit in limits.items() if type(fields.get(name)) is int and fields[name] > limit}


def _cut_overrides(overrides: dict[str, Fields], kept: list[int], sizes: dict[str, int], tp: int) -> dict[str, Fields]:
    """Settings that single layers have for themselves, by the layer's number."""
    cut = {}
    for layer, own in overrides.items():
        if int(layer) in kept:
            number = str(kept.index(int(layer))).zfill(len(layer))
            heads = {name: math.gcd(own[name], sizes["num_attention_heads"]) for name in own if name.endswith("_heads")}
            cut[number] = own | heads | {name: _width(tp) for name in own if name.endswith(_WIDTHS)}
    return cut


def _cut_lists(saved: Fields, layers: int, kept: list[int], sizes: dict[str, int], tp: int) -> Fields:
    cut: Fields = {}
    for name, value in saved.items():
        if isinstance(value, list) and name.endswith("token_id"):
            cut[name] = [min(token, sizes["vocab_size"] - 1) for token in value]
        elif _is_per_layer(name, value, layers):
            cut[name] = [value[layer] for layer in kept if layer < layers]
            if name == "num_attention_heads_per_layer":  # those that differ keep differing
                cut[name] = [sizes["num_attention_heads"] * (1 + (heads != value[0])) for heads in cut[name]]
        elif name == "per_layer_config" and value:
            cut[name] = _cut_overrides(value, kept, sizes, tp)
        elif name in _LAYER_NUMBERS and isinstance(value, list):
            cut[name] = [kept.index(layer) for layer in value if layer in kept]
        if isinstance(value, list) and name.endswith(_WIDTHS):
            cut[name] = [min(width, _width(tp)) for width in cut.get(name, value)]
    return cut


def _pattern_for(kept: list[int], fields: Fields, layers: int) -> Fields:
    """The settings that give each kept layer the kind that it had, wherever it now stands."""
    pattern: Fields = {}
    for name, value in fields.items():
        if name in _LAYER_COUNTS and type(value) is int:
            pattern[name] = sum(layer < value for layer in kept)
        elif name == "num_kv_shared_layers" and value:  # these are the last ones
            pattern[name] = sum(layer >= layers - value for layer in kept)
        elif name.endswith("pattern") and isinstance(value, str) and len(value) == layers:
            pattern[name] = "".join(value[layer] for layer in kept)
    return pattern


def _shrink_text(saved: Fields, config: Config, plan: Plan) -> Fields:
    small_vocabulary = _VOCABULARY + config.vocab_size % _ALIGNMENT  # as unaligned as it was
    fields = config.to_dict() | saved  # with the defaults that the file leaves out
    tp, layers = plan.tp, config.num_hidden_layers
    kept = list(plan.layers or range(max(_layers(fields, layers), plan.least_layers)))
    sizes = {
        "num_hidden_layers": len(kept),
        "hidden_size": min(config.hidden_size, _MAX_FREE_HIDDEN),
        "vocab_size": config.vocab_size if plan.whole_vocabulary else min(config.vocab_size, small_vocabulary),
    }
    kv_heads = 0
    if all_heads := fields.get(config.attribute_map.get("num_attention_heads", "num_attention_heads")):
        heads, kv_heads = _heads(fields, all_heads, plan)
        sizes |= {
            "num_attention_heads": heads,
            "hidden_size": _hidden_size(fields, config.hidden_size, all_heads, heads),
        }
    as_spelt = {config.attribute_map.get(name, name): size for name, size in sizes.items()}
    small = saved | {name: size for name, size in as_spelt.items() if name in fields}
    small = {name: value for name, value in small.items() if name not in _DERIVED}
    small |= _capped(fields, sizes, kv_heads, tp)
    if plan.layers:  # a list that the file leaves out would be made anew, for the first layers
        saved = {name: value for name, value in fields.items() if _is_per_layer(name, value, layers)} | saved
        small |= _pattern_for(kept, fields, layers)
    small |= _cut_lists(saved, layers, kept, sizes, tp)
    return small | small_states(fields, sizes["hidden_size"], tp)


def _keep_aliases_equal(small: Fields, saved: Fields, config: Config) -> None:
    """A file may give a setting under another name, which is then the one that vLLM reads."""
    for alias, name in config.attribute_map.items():
        if name in small and type(saved.get(alias)) is int and saved[alias] == getattr(config, name, None):
            small[alias] = small[name]


def _small_text(saved: Fields, config: Config, plan: Plan, is_small: bool) -> Fields:
    """The language model's fields. Its lengths are shortened even if its sizes can stay."""
    lengths.shorten(saved, config.to_dict())
    small = saved if is_small else _shrink_text(saved, config, plan)
    _keep_aliases_equal(small, saved, config)
    return small


def _drop_features(saved: Fields) -> list[str]:
    dropped = [feature for name, feature in _DROPPED.items() if saved.get(name)]
    saved.pop("quantization_config", None)  # the weights are made first, and quantised afterwards
    saved.pop("compression_config", None)
    saved.pop("auto_map", None)  # the code that it names is never fetched
    saved |= {name: 0 for name in _DROPPED if name in saved}
    return dropped


def parameter_count(config: Config) -> int:
    with torch.device("meta"):
        return model_class(config)._from_config(config).num_parameters()


def shrink(checkpoint: Checkpoint, plan: Plan) -> tuple[Fields, list[str]]:
    """The small config, and the features that had to go. A config that is small already stays as it is."""
    saved = json.loads((checkpoint.folder / "config.json").read_bytes())
    dropped = _drop_features(saved) + _drop_features(saved.get("text_config") or {})
    is_small = parameter_count(checkpoint.config) < _SMALL_ALREADY
    if checkpoint.config is checkpoint.text_config:
        return _small_text(saved, checkpoint.config, plan, is_small), dropped
    # Some files have the language model's fields at the top, or leave them all to their defaults.
    text = saved.get("text_config") or checkpoint.text_config.to_dict()
    saved = {name: value for name, value in saved.items() if name in checkpoint.config.to_dict() or name not in text}
    text = saved["text_config"] = _small_text(text, checkpoint.text_config, plan, is_small)
    text["vocab_size"] = max(text.get("vocab_size", checkpoint.text_config.vocab_size), _VOCABULARY)  # for a tokenizer
    shrink_towers(saved, checkpoint.config, text.get("hidden_size", checkpoint.text_config.hidden_size), plan.tp)
    if "vocab_size" in saved:
        saved["vocab_size"] = text["vocab_size"]
    return saved, dropped
