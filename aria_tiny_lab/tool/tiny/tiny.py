"""A checkpoint of a shrunken config, with seeded random weights: what `--tiny` runs.

It keeps each kind of layer. The kinds are read off the model that transformers builds, since a config can spell its
pattern of layers in many ways.
"""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.models import hub
from aria_tiny_lab.core.models.checkpoint import (
    Checkpoint,
    Config,
    Model,
    Shrunken,
    model_class,
    quantization_config_of,
)
from aria_tiny_lab.core.models.features import has_alibi
from aria_tiny_lab.core.models.named_models import keep_published_names
from aria_tiny_lab.core.models.parts import is_norm, layer_list
from aria_tiny_lab.core.progress import quiet_transformers
from aria_tiny_lab.tool.quantisation.declared import QuantizationConfig
from aria_tiny_lab.tool.quantisation.formats import Unsupported
from aria_tiny_lab.tool.quantisation.tiny import quantise_file
from aria_tiny_lab.tool.tiny.images import family, sees_images, write_processor
from aria_tiny_lab.tool.tiny.limits import Gains, apply_gains, make_limits_bind
from aria_tiny_lab.tool.tiny.shrink import MIN_LAYERS, Fields, Plan, parameter_count, shrink

_NUMBER = re.compile(r"\d+")  # of an expert
_NOT_A_TRAIT = re.compile(r"^_|^training$|^store_full_length_kv$")  # the last only marks a layer's position

SEED = 0
# `diagnose` makes a trace's tiny model again, so raise this whenever a config would be shrunk to another model, and
# keep the older way. Version 1 takes the first few layers, whatever kinds of layer that loses.
VERSION = 2
_CHOOSES_A_KERNEL = re.compile(r"^kv_lora_rank$|head_dim$|state_size$|d_state$|d_head$")
_MAX_PARAMETERS = 400_000_000
_VECTOR_SPREAD = 0.1  # around a bias's or a norm weight's usual value


class Kind(NamedTuple):
    """Blocks are of one kind if they differ in nothing but their sizes and weights."""

    name: str  # for people, as in "Qwen2Attention (sliding_attention)"
    traits: frozenset[str]


def _switches(module: nn.Module) -> set[str]:
    """A module's settings that are not sizes. A window that is None in some layers is one of them."""
    settings = {name: value for name, value in vars(module).items() if not _NOT_A_TRAIT.search(name)}
    return {f"{name}={value}" for name, value in settings.items() if isinstance(value, bool | str | None)}


def _kind(block: nn.Module, layer_type: str | None) -> Kind:
    traits = set()
    for path, module in block.named_modules():
        place = _NUMBER.sub("N", path)
        traits |= {f"{place}:{trait}" for trait in (type(module).__name__, *_switches(module))}
    name = type(block).__name__
    is_attention = "attention" in name.lower()  # it may be told its type only through its mask
    return Kind(f"{name} ({layer_type})" if layer_type and is_attention else name, frozenset(traits))


def kinds_by_layer(config: Config) -> list[set[Kind]]:
    with torch.device("meta"):
        layers = layer_list(model_class(config)._from_config(config))[1]
    types = dict(enumerate(getattr(config.get_text_config(), "layer_types", None) or ()))
    return [
        {_kind(block, types.get(number)) for block in layer.children() if not is_norm(block)}
        for number, layer in enumerate(layers)
    ]


def kinds_of(config: Config) -> set[Kind]:
    return set().union(*kinds_by_layer(config))


def first_of_each_kind(config: Config) -> list[int]:
    """The numbers of the layers that have a kind of block which no earlier layer has."""
    seen: set[Kind] = set()
    numbers = []
    for number, kinds in enumerate(kinds_by_layer(config)):
        if kinds - seen:
            numbers.append(number)
        seen |= kinds
    return numbers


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


def _other_kinds(full: Config, small: Config) -> list[str]:
    """The kinds of block that only one of the two has."""
    real, kept = kinds_of(full), kinds_of(small)
    lost = sorted({f"its layers with {kind.name}" for kind in real - kept})
    return lost or sorted({f"its own pattern of layers (it gained {kind.name})" for kind in kept - real})


def _plans(config: Config, usual: Plan) -> Iterator[Plan]:
    """From the fewest layers to all of them. A pattern that is given by a period survives only in the first layers."""
    yield usual
    needed, layers = first_of_each_kind(config), config.get_text_config().num_hidden_layers
    others = [layer for layer in range(layers) if layer not in needed]
    spare = max(max(usual.least_layers, MIN_LAYERS) - len(needed), 0)
    yield replace(usual, layers=sorted(needed + others[:spare]))
    for count in range(max(needed[-1] + 1, usual.least_layers), layers + 1):
        yield replace(usual, layers=range(count))


def _plan(checkpoint: Checkpoint, usual: Plan, folder: Path) -> Plan:
    """The first plan that keeps every kind of layer, if it is small enough, or else the usual one."""
    usual = replace(usual, uneven_heads=has_alibi(checkpoint.config))  # ALiBi has a second formula for such counts
    real = kinds_of(checkpoint.config)
    for plan in _plans(checkpoint.config, usual):
        with suppress(Exception):  # a config refuses a pattern of layers in its own way
            small = _written(shrink(checkpoint, plan)[0], folder)
            if kinds_of(small) == real:
                return plan if parameter_count(small) <= _MAX_PARAMETERS else usual
    return usual


def _resized(full: Config, small: Config) -> dict[str, tuple[int, int]]:
    before, after = (config.get_text_config().to_dict() for config in (full, small))
    names = [name for name in before if _CHOOSES_A_KERNEL.search(name) and type(before[name]) is int]
    return {name: (before[name], after[name]) for name in names if after.get(name, before[name]) != before[name]}


def _quantise(
    model: Model, settings: QuantizationConfig, tp: int, folder: Path
) -> tuple[QuantizationConfig, list[str]]:
    if any(type(module).__name__ == "Conv1D" for module in model.modules()):
        raise Unsupported("matrices that are stored transposed")
    return quantise_file(folder / "model.safetensors", settings, tp)


@quiet_transformers()
def tiny_checkpoint(
    checkpoint: Checkpoint,
    tp: int,
    folder: Path,
    least_layers: int = 1,
    dtype: torch.dtype = torch.float32,
    version: int = VERSION,
    gains: Gains | None = None,
    own_tokenizer: bool = False,
) -> tuple[Checkpoint, list[str]]:
    """Write the small model into `folder`, for a run in `dtype`. Returns it with the features that had to go.

    A trace keeps the `version` and the `gains` of its model. Given those, this makes the very same model again.
    """
    try:
        plan = Plan(tp, least_layers, whole_vocabulary=own_tokenizer)
        fields, dropped = shrink(checkpoint, plan if version == 1 else _plan(checkpoint, plan, folder))
        if sees_images(checkpoint.config) and not own_tokenizer:
            dropped.append(_add_processor(fields, folder))
        config = _written(fields, folder)
        count = parameter_count(config)
        if count > _MAX_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters, in sizes that the lab does not know")
        lost, model = _other_kinds(checkpoint.config, config), random_model(config)
        if gains is None:
            gains = make_limits_bind(model, dtype)
        else:
            apply_gains(model, gains)
        model.generation_config = type(model.generation_config)()
        keep_published_names(model)
        model.save_pretrained(folder)
    except Exception as error:
        raise LabError(f"Cannot make a tiny model of {checkpoint.name}: {one_line(error)}") from error
    if settings := quantization_config_of(checkpoint.config):
        try:
            fields["quantization_config"], changed = _quantise(model, settings, tp, folder)
            dropped += changed
        except Unsupported as error:
            lost.append(f"its quantisation (the lab cannot write {error.feature})")
    if own_tokenizer:
        (folder / "generation_config.json").unlink(missing_ok=True)
        for file in hub.text_files(checkpoint.folder):
            shutil.copyfile(file, folder / file.name)
    _written(fields, folder)  # saving dropped the fields that only vLLM reads
    shrunken = Shrunken(version, gains, lost, _resized(checkpoint.config, config), own_tokenizer)
    return Checkpoint(checkpoint.name, folder, SEED, shrunken), [*lost, *dropped]
