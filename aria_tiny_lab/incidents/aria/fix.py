"""The one-line fix, made on a live model: the shared experts leave their all-reduce to the block around them."""

from aria_tiny_lab.core.models.checkpoint import Model

# transformers has an AriaTextMoELayer too. vLLM's Transformers backend runs that one, and wires it rightly.
_MOE_BLOCKS = ("vllm.model_executor.models.aria.AriaTextMoELayer", "aria_tiny_lab.incidents.aria.sharded.MoE")


def set_fixed(model: Model, fixed: bool = True) -> bool:
    """Returns whether the model has the bug to fix. It only ever undoes itself, so a sound model never gains it."""
    has_bug = False
    for block in model.modules():
        if f"{type(block).__module__}.{type(block).__name__}" in _MOE_BLOCKS:
            down_proj = block.shared_experts.down_proj
            as_released = vars(down_proj).setdefault("reduced_as_released", down_proj.reduce_results)
            down_proj.reduce_results = as_released and not fixed
            has_bug |= as_released
    return has_bug
