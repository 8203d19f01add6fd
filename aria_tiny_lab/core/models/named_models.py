"""The models that need special handling: those that we build, quantised ones, and those that transformers misreads."""

from collections.abc import Iterable
from typing import Any

# These are imported only when a user names such a model, so a plain model never passes through them.
DEQUANTISER = "aria_tiny_lab.tool.quantisation.dequantised:Dequantised"  # reads any quantised checkpoint
BUILT_IN = {
    "tiny-aria": "aria_tiny_lab.incidents.aria.model:tiny_aria",
    "tiny-mixtral": "aria_tiny_lab.incidents.rms_norm.model:tiny_mixtral",
}

# For a model type: how the names in its files start, and what to rename them to. Some releases of transformers do
# not rename these by themselves, and leave the weights random with only a warning.
_KEY_MAPPINGS = {
    "aria": (
        "language_model.model.",
        {
            r"^language_model\.model": "model.language_model",
            r"^language_model\.lm_head": "lm_head",
            r"^vision_tower": "model.vision_tower",
            r"^multi_modal_projector": "model.multi_modal_projector",
        },
    ),
}
_TOWER_PREFIX = "vision_model"
# For a model type: names that transformers still reads and would write, and that vLLM does not know.
_OUTDATED_NAMES = {"olmo_hybrid": ("attention_layer_norm", "feedforward_layer_norm")}


def loading_options(model_type: str, weight_names: Iterable[str]) -> dict[str, object]:
    """Further arguments for `from_pretrained`."""
    if model_type in _KEY_MAPPINGS:
        prefix, mapping = _KEY_MAPPINGS[model_type]
        if any(name.startswith(prefix) for name in weight_names):
            return {"key_mapping": mapping}
    return {}


def keep_published_names(model: Any) -> None:
    """Have it saved under the names that vLLM loads.

    A model that was built, and not loaded, would be saved without the "vision_model" in its tower's names.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping

    unwanted = _OUTDATED_NAMES.get(model.config.model_type, ())
    model._weight_conversions = [
        conversion
        for conversion in get_model_conversion_mapping(model, add_legacy=False)
        if getattr(conversion, "prefix_to_remove", _TOWER_PREFIX) == _TOWER_PREFIX
        and not any(name in pattern for name in unwanted for pattern in conversion.source_patterns)
    ]
