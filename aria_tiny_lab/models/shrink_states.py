"""Shrink the recurrent layers of a hybrid model, whose sizes are tied to each other and to the hidden size."""

import math
from typing import Any

Fields = dict[str, Any]

_STATE_SIZE, _LINEAR_HEAD_DIM = 16, 32
_GROUPS, _MAMBA_HEADS = 2, 4

# The many spellings of one setting.
_STATE_SIZES = ("state_size", "ssm_state_size", "mamba_d_state")
_GROUP_COUNTS = ("n_groups", "mamba_n_groups", "mamba_ngroups")
_HEAD_COUNTS = ("mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "num_heads")
_HEAD_SIZES = ("mamba_d_head", "mamba_head_dim", "mamba_headdim", "head_dim")
_LINEAR_HEAD_SIZES = ("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim")


def _mamba(fields: Fields, hidden: int, tp: int) -> Fields:
    small = {name: min(fields[name], _STATE_SIZE) for name in _STATE_SIZES if name in fields}
    heads_name = next((name for name in _HEAD_COUNTS if name in fields), None)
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
