"""What transformers needs in order to load certain architectures rightly."""

from collections.abc import Iterable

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


def loading_options(model_type: str, weight_names: Iterable[str]) -> dict[str, object]:
    """Further arguments for `from_pretrained`."""
    if model_type in _KEY_MAPPINGS:
        prefix, mapping = _KEY_MAPPINGS[model_type]
        if any(name.startswith(prefix) for name in weight_names):
            return {"key_mapping": mapping}
    return {}
