"""Enlarge a tiny model's random weights until its clamps and soft caps bind.

Random weights give activations of about 1, and a published clamp is at 7 or 8. The limit itself is never lowered: an
engine may have the published value written in, and would then be blamed for a model that nobody serves.
"""

import re

import torch

from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.models.limits import LOGITS, Limit, Probe, binding_change, limits_of
from aria_tiny_lab.models.prompts import random_tokens

Gains = dict[str, float]  # by a parameter's name

_TOKENS = 40  # as in the shortest workload
_MARGIN = 2  # since a check runs on other tokens than these
_STEP, _MOST_STEPS = 1.5, 12  # at most 130 times in all, which float16 still holds
_LAST_PRODUCT = re.compile(r"\.(o_proj|out_proj|down_proj|dense|c_proj|fc2|w2)(\.weight)?$")
_ROUTER = re.compile(r"(\.|_)(gate|router)\.")


@torch.no_grad()
def apply_gains(model: Model, gains: Gains) -> None:
    for name, gain in gains.items():
        model.get_parameter(name).mul_(gain)


def _one_step(model: Model, limit: Limit, blocks: list[str]) -> Gains:
    """A block's last product shrinks as its other weights grow, so that it does not drown the residual stream."""
    head, step = model.get_output_embeddings().weight, {}
    for name, parameter in model.named_parameters():
        is_inside = any(name.startswith(f"{block}.") for block in blocks)
        is_factor = parameter.dim() > 1 or "norm" in name
        is_other_router = _ROUTER.search(name) and "router" not in limit.name
        if is_inside and is_factor and not is_other_router:
            step[name] = 1 / _STEP if _LAST_PRODUCT.search(name) else _STEP
        elif parameter is head and LOGITS in blocks:
            step[name] = _STEP
    return step


def make_limits_bind(model: Model, dtype: torch.dtype) -> Gains:
    """In place, for a run in `dtype`. Returns what it changed, which is nothing if every limit binds already."""
    caps = [limit for limit in limits_of(model.config) if not limit.is_window]
    if not caps:
        return {}
    model.set_attn_implementation("eager")
    ids, gains = random_tokens(model.config.get_text_config().vocab_size, 1, _TOKENS), Gains()
    plain = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    for limit in caps:
        step = _one_step(model, limit, Probe(model, ids).blocks_with(limit))
        for _ in range(_MOST_STEPS if step else 0):
            if Probe(model, ids).effect(limit) >= _MARGIN * binding_change(dtype):
                break
            apply_gains(model, step)
            gains |= {name: gains.get(name, 1) * gain for name, gain in step.items()}
    for name in gains:  # in one product each, so that the gains alone give the same bits again
        model.get_parameter(name).data.copy_(plain[name])
    apply_gains(model, gains)
    return gains
