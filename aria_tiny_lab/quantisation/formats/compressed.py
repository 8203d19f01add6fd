"""compressed-tensors: groups of modules, each with its own grids. Codes are stored one to a byte, or packed."""

import copy

import torch
from torch import Tensor

from aria_tiny_lab.quantisation.declared import Scheme, Settings, compressed_scheme
from aria_tiny_lab.quantisation.formats import base
from aria_tiny_lab.quantisation.formats.base import Format, Stored, Unsupported
from aria_tiny_lab.quantisation.grid import PER_TENSOR, Grid

_PACKED = "pack-quantized"
_LAYOUTS = (_PACKED, "int-quantized", "float-quantized", "naive-quantized")
_OTHER_FEATURES = {"transform_config": "rotated weights", "kv_cache_scheme": "a quantised KV cache in the config"}


class Compressed(Format):
    markers = ("weight_scale",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.groups: list[Settings] = list(settings["config_groups"].values())
        for name, feature in _OTHER_FEATURES.items():
            if settings.get(name):
                raise Unsupported(f"compressed-tensors with {feature}")
        if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise Unsupported("sparse weights")
        for group in self.groups:
            self._require_known(group)

    def _layout(self, group: Settings) -> str:
        return group.get("format") or self.settings["format"]

    def _require_known(self, group: Settings) -> None:
        scheme, inputs = compressed_scheme(group), group.get("input_activations")
        if self._layout(group) not in _LAYOUTS or not scheme.weights or (inputs and not scheme.inputs):
            raise Unsupported(f"compressed-tensors in the format {self._layout(group)}")
        if group.get("output_activations"):
            raise Unsupported("compressed-tensors with rounded outputs")
        if scheme.inputs and scheme.is_static and not scheme.inputs.symmetric:
            raise Unsupported("inputs with a static zero point")

    def _group(self, module: str) -> Settings | None:
        """A name counts before a class."""
        from compressed_tensors.utils import match_name

        if any(match_name(module, name) for name in self.settings.get("ignore") or []):
            return None
        named = [group for group in self.groups if any(match_name(module, name) for name in group["targets"])]
        return next(iter(named + [group for group in self.groups if "Linear" in group["targets"]]), None)

    def scheme(self, module: str) -> Scheme | None:
        group = self._group(module)
        return compressed_scheme(group) if group else None

    def read(self, stored: Stored, grid: Grid) -> Tensor:
        zeros = None if grid.symmetric else stored["weight_zero_point"]
        if "weight_packed" in stored:
            rows, columns = stored["weight_shape"].tolist()
            codes = base.unpacked(stored["weight_packed"], grid.bits, axis=1, count=columns)
            if zeros is not None and zeros.dtype == torch.int32:
                zeros = base.unpacked(zeros, grid.bits, axis=0, count=rows)
        else:
            codes = stored["weight"]
        if codes.itemsize != 1:
            raise Unsupported("weights that were saved before they were compressed")
        return base.dequantised(grid, codes, stored["weight_scale"], zeros, stored.get("weight_g_idx"))

    def write(self, weight: Tensor, grid: Grid, module: str) -> Stored:
        group = self._group(module)
        assert group
        rounded, stored = grid.quantise(weight), {}
        if group["weights"].get("actorder") in ("group", "dynamic", True):
            rounded, stored["weight_g_idx"] = base.in_shuffled_groups(weight, grid)
        stored["weight_scale"] = rounded.scales.flatten() if grid.block == PER_TENSOR else rounded.scales
        if self._layout(group) == _PACKED:
            stored["weight_packed"] = base.packed(rounded.codes, grid.bits, axis=1)
            stored["weight_shape"] = torch.tensor(weight.shape)
            zeros = base.packed(rounded.zeros, grid.bits, axis=0)
        else:
            stored["weight"] = rounded.codes.to(torch.int8 if grid.kind == "int" else torch.float8_e4m3fn)
            zeros = rounded.zeros.to(torch.int8)
        return stored if grid.symmetric else stored | {"weight_zero_point": zeros}

    def with_groups(self, largest: int) -> Settings:
        settings = copy.deepcopy(self.settings)
        for group in settings["config_groups"].values():
            for arguments in filter(None, (group["weights"], group.get("input_activations"))):
                if arguments.get("group_size"):
                    arguments["group_size"] = min(arguments["group_size"], largest)
                if arguments.get("block_structure"):
                    arguments["block_structure"] = [min(side, largest) for side in arguments["block_structure"]]
        return settings
