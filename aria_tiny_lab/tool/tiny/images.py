"""A picture for a vision-language model, and the processor that turns it into the model's inputs.

A shrunken model needs a stand-in, since the real tokenizer would not fit its vocabulary. The processor is of the
architecture's own class, set to the small tower's sizes. The tokenizer spells bytes, and has each special token that
the processor's source names. data/processors.toml holds what cannot be read from there.
"""

import inspect
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.files import DATA
from aria_tiny_lab.core.models.checkpoint import Checkpoint, Config
from aria_tiny_lab.core.progress import quiet_transformers
from aria_tiny_lab.tool.tiny.shrink_parts import PATCHES, first, image_tokens

Fields = dict[str, Any]
Processor = Any

_FAMILIES: dict[str, Fields] = tomllib.loads((DATA / "processors.toml").read_text("utf-8"))
_USUAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_LITERAL = re.compile(r"""["'](\]?<[^\s"'{}<>]+>\[?|\[[A-Z_]+\])["']""")
_READ_FROM_TOKENIZER = re.compile(r"tokenizer\.((?!add_)\w+_token)(?:_id)?\b")
_TOKEN_FIELD = re.compile(r"(\w+_token)_(id|index)")
_LARGEST_SIDE = 2 * PATCHES  # in patches, for a processor that keeps a picture's shape

_SIZE = (168, 112)  # not square, so that swapped axes show
_GRAIN = 48  # of 255: noise makes every patch differ from the others
_QUESTION = "What is in this picture?"


def family(model_type: str) -> Fields:
    return next((table for name, table in _FAMILIES.items() if model_type in (name, *table.get("also", ()))), {})


def _class_for(mapping: Any, config: Config) -> Any:
    """A model with no entry of its own borrows that of its family."""
    import transformers

    kind = type(config)
    if kind not in mapping and "processor_of" in family(config.model_type):
        kind = transformers.CONFIG_MAPPING[family(config.model_type)["processor_of"]]
    found = mapping[kind]
    return found.get("torchvision") or found["pil"] if isinstance(found, dict) else found


def _named_tokens(source: str, config: Config) -> dict[str, str]:
    """Those that the processor reads from the tokenizer, with no spelling of its own to fall back on."""
    optional = re.findall(r"""(?:has|get)attr\(\s*tokenizer,\s*["'](\w+_token)(?:_id)?["']""", source)
    needed = [name for name in _READ_FROM_TOKENIZER.findall(source) if name not in optional]
    return {name: f"<{name}>" for name in needed} | _USUAL | family(config.model_type).get("named", {})


def _tokenizer(source: str, config: Config) -> Any:
    """Special tokens take the lowest numbers, which random prompts avoid."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    named, own = _named_tokens(source, config), family(config.model_type)
    listed = [*_USUAL.values(), *named.values(), *own.get("ids", {}).values(), *own.get("tokens", ())]
    special = list(dict.fromkeys([*listed, *_LITERAL.findall(source)]))
    vocabulary = {
        token: number for number, token in enumerate([*special, *sorted(pre_tokenizers.ByteLevel.alphabet())])
    }
    bytewise = Tokenizer(models.BPE(vocabulary, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    bytewise.add_special_tokens(special)
    usual = {name: named.pop(name) for name in _USUAL}
    return PreTrainedTokenizerFast(tokenizer_object=bytewise, extra_special_tokens=named, **usual)


def _resized(size: Fields, side: int, patch: int) -> Fields:
    """A pair of edges means a range of areas, to the processors that have both."""
    if {"shortest_edge", "longest_edge"} <= size.keys():
        return {"shortest_edge": (2 * patch) ** 2, "longest_edge": (_LARGEST_SIDE * patch) ** 2}
    return dict.fromkeys(size, side)


def _pixel_processor(kind: Any, config: Config, own: Fields) -> Any:
    """For images or for videos."""
    fields, usual = config.to_dict() | config.vision_config.to_dict(), kind(**own).to_dict()
    patch = first(fields.get("patch_size") or 1)
    side = first(fields.get("image_size") or PATCHES * patch)
    settings = {name: fields.get(name) for name in ("patch_size", "temporal_patch_size", "image_grid_pinpoints")}
    settings["merge_size"] = fields.get("spatial_merge_size")
    for name in ("size", "crop_size", "max_image_size"):
        if isinstance(usual.get(name), dict):
            settings[name] = _resized({key: at for key, at in usual[name].items() if at}, side, patch)
    if "max_image_size" in settings:  # that is a tile's size, and vLLM cannot take a picture of only one tile
        settings["size"] = {"longest_edge": 2 * side}
    settings = {name: value for name, value in settings.items() if value and name in usual}
    return kind(**settings | own)


def _settings(kind: Any, config: Config) -> Fields:
    fields, own = config.to_dict(), family(config.model_type)
    settings = fields | dict.fromkeys(("image_seq_length", "image_seq_len", "num_image_tokens"), image_tokens(fields))
    settings["patch_size"] = getattr(config.vision_config, "patch_size", None)
    settings["num_additional_image_tokens"] = int(config.vision_config.model_type == "clip_vision_model")  # its class
    taken = inspect.signature(kind.__init__).parameters
    return {name: value for name, value in settings.items() if name in taken} | own.get("processor", {})


def _build(config: Config) -> Processor:
    import transformers

    kind = _class_for(transformers.PROCESSOR_MAPPING, config)
    parts = {"tokenizer": _tokenizer(inspect.getsource(inspect.getmodule(kind) or kind), config)}
    for name in set(kind.get_attributes()) - {"tokenizer"}:
        part = _class_for(getattr(transformers, f"{name.upper()}_MAPPING"), config)
        own = family(config.model_type).get(name, {})
        parts[name] = part() if name == "feature_extractor" else _pixel_processor(part, config, own)
    return kind(**parts, **_settings(kind, config))


def _token_ids(fields: Fields, processor: Processor, spelt: dict[str, str]) -> Fields:
    """A token that nothing spells gets the number of the unknown token, which no prompt has."""
    tokenizer = processor.tokenizer
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in spelt.items() if name in fields}
    for name in fields.keys() - ids.keys():
        if (match := _TOKEN_FIELD.fullmatch(name)) and (fields[name] is not None or match[1] == "image_token"):
            found = [getattr(holder, f"{match[1]}_id", None) for holder in (tokenizer, processor)]
            if token := getattr(processor, match[1], None):
                found.append(tokenizer.convert_tokens_to_ids(str(token)))
            ids[name] = next((number for number in found if type(number) is int), tokenizer.unk_token_id)
    return ids


def placeholder_for(config: Config, processor: Processor) -> str:
    """The text that stands for a picture in a prompt."""
    own = family(config.model_type).get("placeholder")
    return str(processor.image_token if own is None else own)


def write_processor(config: Config, folder: Path) -> Fields:
    """Returns the fields of the config that must change with it: the numbers of the special tokens."""
    processor, own = _build(config), family(config.model_type)
    placeholder = placeholder_for(config, processor)
    processor.chat_template = "{% raw %}" + placeholder + "{% endraw %}{{ messages[0].content[-1].text }}"
    processor.save_pretrained(folder)
    return _token_ids(config.to_dict(), processor, own.get("ids", {}))


def sees_images(config: Config) -> bool:
    return getattr(config, "vision_config", None) is not None


def picture() -> Image.Image:
    """A house under the sun."""
    image = Image.new("RGB", _SIZE, (110, 160, 200))
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 84, 168, 112), (50, 130, 60))
    draw.rectangle((30, 52, 86, 92), (190, 170, 140))
    draw.polygon([(24, 52), (58, 24), (92, 52)], (160, 40, 30))
    draw.ellipse((122, 10, 152, 40), (205, 190, 40))
    grain = np.random.default_rng(0).integers(_GRAIN, size=(*_SIZE[::-1], 3), dtype=np.uint8)
    return Image.fromarray(np.asarray(image) + grain)


@dataclass(frozen=True)
class ImagePrompt:
    text: str
    image: Image.Image
    inputs: dict[str, Tensor]  # the arguments of the model in transformers


@quiet_transformers()
def image_prompt(checkpoint: Checkpoint) -> ImagePrompt:
    from transformers import AutoProcessor

    try:
        processor, image = AutoProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False), picture()
        if processor.chat_template:
            chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _QUESTION}]}]
            text = processor.apply_chat_template(chat, add_generation_prompt=True)
        else:
            text = placeholder_for(checkpoint.config, processor) + _QUESTION
        inputs = processor(text=[text], images=[image], return_tensors="pt")
        if "image_grid_thw" in inputs and "mm_token_type_ids" not in inputs:  # positions in a grid need them
            inputs = processor(text=[text], images=[image], return_tensors="pt", return_mm_token_type_ids=True)
    except Exception as error:  # each architecture's processor fails in its own way
        raise LabError(f"transformers has no working image processor for it ({one_line(error, 200)})") from error
    return ImagePrompt(text, image, {name: value for name, value in inputs.items() if isinstance(value, Tensor)})
