"""A checkpoint of a shrunken config, with seeded random weights: what `--tiny` runs."""

import json
from pathlib import Path

import torch

from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.models.checkpoint import Checkpoint, Config, Model, model_class
from aria_tiny_lab.models.images import sees_images
from aria_tiny_lab.models.quiet import quiet_transformers
from aria_tiny_lab.models.quirks import keep_published_names
from aria_tiny_lab.models.shrink import Fields, parameter_count, shrink
from aria_tiny_lab.models.tiny_processor import family, write_processor
from aria_tiny_lab.models.tiny_quantised import quantise_file
from aria_tiny_lab.quantisation.declared import settings_of
from aria_tiny_lab.quantisation.formats.base import Unsupported

SEED = 0
_MAX_PARAMETERS = 400_000_000
_VECTOR_SPREAD = 0.1  # around a bias's or a norm weight's usual value


def _inputs_of(weight: torch.Tensor, config: Config) -> int:
    """About how many terms each output sums. Only a convolution over pixels is far from the hidden size."""
    return weight[0].numel() if weight.dim() > 3 else config.get_text_config().hidden_size


def random_model(config: Config, seed: int = SEED) -> Model:
    """Biases and norm weights are random too: the usual zeros and ones would hide a fault in how they are used."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = model_class(config)._from_config(config, dtype=torch.float32).eval()
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point():
                continue
            if tensor.dim() > 1 and "norm" not in name:
                tensor.normal_(0, _inputs_of(tensor, config) ** -0.5)
            elif "inv_freq" not in name and not name.endswith("eps"):
                tensor += _VECTOR_SPREAD * torch.randn_like(tensor)
    return model


def _written(fields: Fields, folder: Path) -> Config:
    (folder / "config.json").write_text(json.dumps(fields))
    return Checkpoint(folder.name, folder).config


def _add_processor(fields: Fields, folder: Path) -> str:
    """Fits `fields` to it, and returns what it stands in for. Without one, the model can still be given text."""
    own = family(fields["model_type"])
    fields |= own.get("config", {})
    fields["vision_config"] |= own.get("vision_config", {})
    try:
        fields |= write_processor(_written(fields, folder), folder)
    except Exception as error:  # each architecture's processor fails in its own way
        return f"its processor (the lab could make no stand-in: {one_line(error, 200)})"
    return "the real tokenizer and the processor's settings (stand-ins ran)"


@quiet_transformers()
def tiny_checkpoint(
    checkpoint: Checkpoint, tp: int, folder: Path, least_layers: int = 1
) -> tuple[Checkpoint, list[str]]:
    """Write the small model into `folder`. Returns it with the features that had to go."""
    try:
        fields, dropped = shrink(checkpoint, tp, least_layers)
        if sees_images(checkpoint.config):
            dropped.append(_add_processor(fields, folder))
        config = _written(fields, folder)
        count = parameter_count(config)
        if count > _MAX_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters, in sizes that the lab does not know")
        model = random_model(config)
        model.generation_config = type(model.generation_config)()
        keep_published_names(model)
        model.save_pretrained(folder)
    except Exception as error:
        raise LabError(f"Cannot make a tiny model of {checkpoint.name}: {one_line(error)}") from error
    if settings := settings_of(checkpoint.config):
        try:
            if any(type(module).__name__ == "Conv1D" for module in model.modules()):
                raise Unsupported("matrices that are stored transposed")
            fields["quantization_config"], changed = quantise_file(folder / "model.safetensors", settings, tp)
            dropped += changed
        except Unsupported as error:
            dropped.append(f"the checkpoint's own quantisation (the lab cannot write {error.feature})")
    _written(fields, folder)  # saving dropped the fields that only vLLM reads
    return Checkpoint(checkpoint.name, folder, tiny_seed=SEED), dropped
