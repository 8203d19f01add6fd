"""Shrink the parts of a config whose sizes are tied to each other: recurrent layers, and vision towers."""

import math
from typing import Any

from aria_tiny_lab.core.models.checkpoint import Config

_STATE_SIZE, _LINEAR_HEAD_DIM = 16, 32
_GROUPS, _MAMBA_HEADS = 2, 4

# The many spellings of one setting.
_STATE_SIZES = ("state_size", "ssm_state_size", "mamba_d_state")
_GROUP_COUNTS = ("n_groups", "mamba_n_groups", "mamba_ngroups")
_STATE_HEAD_COUNTS = ("mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "num_heads")
_HEAD_SIZES = ("mamba_d_head", "mamba_head_dim", "mamba_headdim", "head_dim")
_LINEAR_HEAD_SIZES = ("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim")

Fields = dict[str, Any]

PATCHES = 8  # along a side of the picture
_LAYERS = 3  # since some models read the last but one
_HEADS, _HEAD_DIM, _MLP_RATIO = 8, 16, 4
_PROJECTOR_WIDTH = 128
_MARKED_LAYERS = 2  # of those that a list picks out

# The many spellings of one setting.
_DEPTHS = ("num_hidden_layers", "depth", "n_layers", "encoder_layers")
_HEAD_COUNTS = ("num_attention_heads", "num_heads", "num_key_value_heads", "encoder_attention_heads")
_TOWER_WIDTHS = ("embed_dim", "d_model", "hidden_size")  # a tower that has two means the second for its output
_MLP_WIDTHS = ("intermediate_size", "encoder_ffn_dim", "merged_hidden_size")
_AS_THE_TOWER = ("encoder_hidden_size", "vision_hidden_size")
_AS_THE_TEXT = ("hidden_size", "out_hidden_size", "text_hidden_size", "output_dim", "projection_dim")
_PROJECTOR_WIDTHS = (
    *("projector_hidden_size", "projector_input_dim", "projector_output_dim", "vision_output_dim"),
    *("alignment_intermediate_size", "projection_intermediate_size", "projection_hidden_dim"),
    "downsample_hidden_size",
)
_LAYER_LISTS = ("deepstack_visual_indexes", "fullatt_block_indexes")
_TOKEN_COUNTS = ("image_seq_length", "mm_tokens_per_image")


def _mamba(fields: Fields, hidden: int, tp: int) -> Fields:
    small = {name: min(fields[name], _STATE_SIZE) for name in _STATE_SIZES if name in fields}
    heads_name = next((name for name in _STATE_HEAD_COUNTS if name in fields), None)
    if not small or not heads_name:
        return small
    heads = math.lcm(_MAMBA_HEADS, tp)
    channels = hidden * (fields.get("mamba_expand") or fields.get("expand") or 1)
    small |= {name: math.gcd(fields[name], math.lcm(_GROUPS, tp)) for name in _GROUP_COUNTS if name in fields}
    small |= {heads_name: heads, next(name for name in _HEAD_SIZES if name in fields): channels // heads}
    if fields.get("mamba_d_ssm"):
        small["mamba_d_ssm"] = channels
    return small


def _linear_attention(fields: Fields, tp: int) -> Fields:
    small = {name: min(fields[name], _LINEAR_HEAD_DIM) for name in _LINEAR_HEAD_SIZES if fields.get(name)}
    heads = math.lcm(_GROUPS, tp)
    if fields.get("linear_num_heads"):
        small["linear_num_heads"] = heads
    if fields.get("linear_num_key_heads"):
        values_for_a_key = fields["linear_num_value_heads"] // fields["linear_num_key_heads"]
        small |= {"linear_num_key_heads": heads, "linear_num_value_heads": heads * min(values_for_a_key, 2)}
    return small


def small_states(fields: Fields, hidden: int, tp: int) -> Fields:
    """`hidden` is the small model's."""
    return _mamba(fields, hidden, tp) | _linear_attention(fields, tp)


def first(size: int | list[int]) -> int:
    """A square's side is given once or twice."""
    return size if isinstance(size, int) else size[0]


def _sizes(known: Fields, text_width: int, tp: int) -> Fields:
    """Those that a tower and the config around it spell alike."""
    width = math.lcm(_HEADS, tp) * _HEAD_DIM
    sizes = dict.fromkeys(_AS_THE_TEXT, text_width)
    sizes |= dict.fromkeys(_AS_THE_TOWER, width)
    sizes |= dict.fromkeys(_MLP_WIDTHS, _MLP_RATIO * width)
    sizes |= dict.fromkeys(_PROJECTOR_WIDTHS, math.lcm(_PROJECTOR_WIDTH, tp))
    sizes["insert_layer_id"] = 1
    small: Fields = {name: size for name, size in sizes.items() if type(known.get(name)) is int}
    if isinstance(known.get("vision_feature_layer"), list):
        small["vision_feature_layer"] = list(range(_LAYERS))[-len(known["vision_feature_layer"]) :]
    return small


def _tower(known: Fields, text_width: int, tp: int) -> Fields:
    heads = math.lcm(_HEADS, tp)
    sizes = dict.fromkeys(_DEPTHS, _LAYERS) | dict.fromkeys(_HEAD_COUNTS, heads) | {"head_dim": _HEAD_DIM}
    sizes[next((name for name in _TOWER_WIDTHS if name in known), "")] = heads * _HEAD_DIM
    small = _sizes(known, text_width, tp) | {name: size for name, size in sizes.items() if known.get(name)}
    for name in filter(known.get, _LAYER_LISTS):
        small[name] = list(range(_LAYERS))[1:][: min(len(known[name]), _MARKED_LAYERS)]
    if known.get("layer_types"):
        kinds = list(dict.fromkeys(known["layer_types"]))
        small["layer_types"] = (kinds * _LAYERS)[:_LAYERS]
    if known.get("depths"):  # a tower in stages, each with its own width
        small.pop("num_hidden_layers", None)
        small["hidden_sizes"] = [heads * _HEAD_DIM] * len(known["depths"])
    if known.get("image_size") and known.get("patch_size"):
        side = PATCHES * first(known["patch_size"])
        small["image_size"] = side if isinstance(known["image_size"], int) else [side, side]
    return small


def image_tokens(fields: Fields) -> int:
    """How many tokens a tile of the picture becomes, where that number is fixed."""
    fields = (fields.get("vision_config") or {}) | fields
    merged = fields.get("scale_factor") or fields.get("downsample_factor") or 1 / fields.get("downsample_ratio", 1)
    if "mm_tokens_per_image" in fields:  # the tower's output is pooled to any square
        merged = 2
    return round(PATCHES / merged) ** 2


def _keep_merger_width(saved: Fields, known: Fields, text_width: int) -> None:
    """GLM-OCR's merger is as wide as its text MLP. transformers works that out from the tower, and vLLM reads it."""
    tower, text = known.get("vision_config") or {}, known.get("text_config") or {}
    channels = tower.get("in_channels") or 0
    if channels and text.get("intermediate_size") == channels * (tower.get("out_hidden_size") or 0):
        saved.get("text_config", saved)["intermediate_size"] = channels * text_width


def shrink_towers(saved: Fields, config: Config, text_width: int, tp: int) -> None:
    """In place."""
    known = config.to_dict()
    for name in config.sub_configs:
        if name != "text_config" and isinstance(known.get(name), dict):
            saved[name] = (saved.get(name) or known[name]) | _tower(known[name], text_width, tp)
    saved |= _sizes(known, text_width, tp)
    _keep_merger_width(saved, known, text_width)
    saved |= {name: image_tokens(known) for name in _TOKEN_COUNTS if name in known}
    if known.get("image_grid_pinpoints"):
        side = first(saved["vision_config"]["image_size"])
        saved["image_grid_pinpoints"] = [[side, 2 * side], [2 * side, side]]
