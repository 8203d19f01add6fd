"""The exact reference of a quantised checkpoint: the same weights, dequantised, in a plain transformers model."""

import copy
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.models.checkpoint import quantization_config_of
from aria_tiny_lab.core.models.parts import first_fused_part
from aria_tiny_lab.tool.quantisation.declared import Declared, Scheme, for_experts, is_block_fp8, method_of
from aria_tiny_lab.tool.quantisation.formats import Format, Stored, Unsupported, format_of
from aria_tiny_lab.tool.quantisation.grid import FP8_PER_TENSOR

_CODES = (torch.int8, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2)
_FROM_THE_LAYER = re.compile(r"\.\d+\..*")
_EXPERT = re.compile(r"(\.\d+)\..*\.experts\.\d+\.(\w+)$")
_PART_OF_A_FORMAT = re.compile(
    r"weight(_packed|_shape|_scale|_scale_inv|_zero_point|_g_idx)?|input_(scale|zero_point)|qweight|qzeros|scales|g_idx"
)
_SECOND_PRODUCTS = ("down_proj", "w2")
TOWER = re.compile("vision|visual|audio|projector")


def _plain_config(config: Any) -> Any:
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
        vars(part).pop("compression_config", None)  # its older name
    return config


def _by_module(files: list[Path]) -> dict[str, Stored]:
    """The tensors are mapped, and not yet read."""
    modules: dict[str, Stored] = defaultdict(dict)
    for file in files:
        for name, tensor in load_file(file).items():
            module, _, part = name.rpartition(".")
            modules[module][part] = tensor
    return modules


def _read(module: str, stored: Stored, layout: Format) -> tuple[Tensor, Scheme]:
    """The file says which modules are quantised. Where the config leaves one out, an engine may well misread it."""
    scheme = layout.scheme(module) or layout.usual
    assert scheme.weights
    try:
        input_scale = stored["input_scale"].max().item() if scheme.is_static else None
        return layout.read(stored, scheme.weights), replace(scheme, input_scale=input_scale)
    except KeyError as error:
        raise LabError(f"The quantised module {module} is damaged: it has no {error.args[0]}.") from error
    except (ValueError, RuntimeError, IndexError) as error:
        raise LabError(f"The quantised module {module} does not fit its config: {one_line(error)}.") from error


def _place(name: str) -> str:
    """What a module's name in the file and its name in transformers have in common."""
    if expert := _EXPERT.search(name):
        return f"{expert[1]}.experts" + ".down_proj" * (expert[2] in _SECOND_PRODUCTS)
    tail = _FROM_THE_LAYER.search(name)
    if tail is None:
        return name.rpartition(".")[2]
    return "tower" * bool(TOWER.search(name)) + re.sub(r"^(\.\d+)\..*\.experts\b", r"\1.experts", tail[0])


def _fused_place(name: str) -> str:
    return first_fused_part(_place(name))


class Dequantised:
    def __init__(self, config: Any, files: list[Path], dtype: torch.dtype) -> None:
        settings = quantization_config_of(config)
        self.config = _plain_config(config)
        self.layout, self.method = format_of(settings), method_of(settings)
        # An engine rounds these again, which can be repeated only from their exact values.
        grid = self.layout.usual.weights
        self.dtype = torch.float32 if grid == FP8_PER_TENSOR or is_block_fp8(grid) else dtype
        self.tensors: dict[str, Tensor] = {}
        self._schemes: dict[str, Scheme] = {}  # by the names in the file
        for module, stored in _by_module(files).items():
            self._add(module, stored)
        if not self._schemes:
            raise LabError(f"The config says {self.method}, but none of the weights is stored in that format.")

    def _add(self, module: str, stored: Stored) -> None:
        if any(marker in stored for marker in self.layout.markers):
            weight, self._schemes[module] = _read(module, stored, self.layout)
            others = {part: tensor for part, tensor in stored.items() if not _PART_OF_A_FORMAT.fullmatch(part)}
            stored = {"weight": weight.to(self.dtype).contiguous()} | others
        for part, tensor in stored.items():
            name = f"{module}.{part}".lstrip(".")
            if tensor.dim() > 1 and tensor.dtype in _CODES:  # transformers would take them for the weights
                raise Unsupported(f"{name}, which holds codes and has no scales of its own beside it")
            self.tensors[name] = tensor

    def declared(self, model: nn.Module) -> Declared:
        """By the model's names. Matrices that an engine fuses, and all experts, share the largest input scale."""
        scales: dict[str, float] = defaultdict(float)
        for name, scheme in self._schemes.items():
            scales[_fused_place(name)] = max(scales[_fused_place(name)], scheme.input_scale or 0)
        by_place = {
            _place(name): replace(scheme, input_scale=scales[_fused_place(name)] or None)
            for name, scheme in self._schemes.items()
        }
        names = [name for name, _ in model.named_modules()]
        names += [f"{name}.down_proj" for name in names if name.endswith(".experts")]
        modules = {name: by_place[_place(name)] for name in names if _place(name) in by_place}
        modules |= {name: for_experts(self.method, scheme) for name, scheme in modules.items() if ".experts" in name}
        return Declared(self.method, self.layout.usual, modules)
