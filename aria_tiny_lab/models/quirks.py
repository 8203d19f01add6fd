"""What transformers needs in order to load and save certain architectures rightly."""

from collections.abc import Iterable
from typing import Any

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


def loading_options(model_type: str, weight_names: Iterable[str]) -> dict[str, object]:
    """Further arguments for `from_pretrained`."""
    if model_type in _KEY_MAPPINGS:
        prefix, mapping = _KEY_MAPPINGS[model_type]
        if any(name.startswith(prefix) for name in weight_names):
            return {"key_mapping": mapping}
    return {}


def keep_published_names(model: Any) -> None:
    """Have it saved under the names that published checkpoints use, which are the ones that vLLM loads.

    A model that was built, and not loaded, would be saved without the "vision_model" in its tower's names.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping

    conversions = get_model_conversion_mapping(model, add_legacy=False)
    if any(getattr(each, "prefix_to_remove", None) == _TOWER_PREFIX for each in conversions):
        kept = [each for each in conversions if getattr(each, "prefix_to_remove", _TOWER_PREFIX) == _TOWER_PREFIX]
        model._weight_conversions = kept
