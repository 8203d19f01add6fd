"""Small quantised checkpoints."""

import json

from support import small_model

from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.core.progress import quiet_transformers
from aria_tiny_lab.tool.quantisation.tiny import quantise_file


@quiet_transformers()
def write_checkpoint(folder, settings=None, kind="llama", **changes):
    """The same weights for any `settings`, so the one without is the original of the others."""
    small_model(kind, **dict(hidden_size=256, intermediate_size=256, num_key_value_heads=4) | changes).save_pretrained(
        folder
    )
    if settings:
        settings, dropped = quantise_file(folder / "model.safetensors", settings, tp=2, spread=False)
        assert not dropped
        change_config(folder, quantization_config=settings)
    return resolve(folder)


def change_config(folder, **changes):
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | changes))
