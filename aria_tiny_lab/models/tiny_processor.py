"""A stand-in tokenizer and processor for a shrunken vision-language model, whose own would not fit its vocabulary.

The processor is of the architecture's own class, set to the small tower's sizes. The tokenizer spells bytes, and has
each special token that the processor's source names. data/processors.toml holds what cannot be read from there.
"""

import inspect
import re
import tomllib
from pathlib import Path
from typing import Any

from aria_tiny_lab.files import DATA
from aria_tiny_lab.models.checkpoint import Config
from aria_tiny_lab.models.shrink_towers import PATCHES, first, image_tokens

Fields = dict[str, Any]
Processor = Any

_FAMILIES: dict[str, Fields] = tomllib.loads((DATA / "processors.toml").read_text("utf-8"))
_USUAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_LITERAL = re.compile(r"""["'](\]?<[^\s"'{}<>]+>\[?|\[[A-Z_]+\])["']""")
_READ_FROM_TOKENIZER = re.compile(r"tokenizer\.((?!add_)\w+_token)(?:_id)?\b")
_TOKEN_FIELD = re.compile(r"(\w+_token)_(id|index)")
_LARGEST_SIDE = 2 * PATCHES  # in patches, for a processor that keeps a picture's shape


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
