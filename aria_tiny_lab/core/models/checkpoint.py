"""A model's name resolved to a folder, checked before anything is started, and loaded with no weight left random."""

import json
import math
import pkgutil
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.models import hub
from aria_tiny_lab.core.models.named_models import BUILT_IN, DEQUANTISER, loading_options
from aria_tiny_lab.core.progress import quiet_transformers

# transformers' objects, whose attributes depend on the architecture.
Config = Any
Model = Any

_CODES = re.compile(r"F[468](_.*)?|[IU](8|16|32)")  # safetensors' dtypes in which quantised weights are kept
_WEIGHT_SCALE = re.compile(r"(weight|pre_quant)_(global_)?scale\w*$|\.SCB$")
_UNUSED = "lab_unused_tensors"


def model_class(config: Config) -> Model:
    """The class in transformers that runs this config's language model."""
    import transformers

    mappings = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING]
    for mapping in mappings if config is config.get_text_config() else reversed(mappings):
        if type(config) in mapping:
            return mapping[type(config)]
    raise LabError(f"transformers has no causal language model of the type {config.model_type!r}.")


def quantization_config_of(config: Any) -> dict[str, Any]:
    """Its `quantization_config`, which is empty if the model is not quantised."""
    for part in (config, config.get_text_config()):
        if settings := getattr(part, "quantization_config", None) or getattr(part, "compression_config", None):
            return dict(settings.to_dict() if hasattr(settings, "to_dict") else settings)
    return {}


def _modelopt_settings(file: Path) -> dict[str, object]:
    try:
        return dict(json.loads(file.read_bytes())) | {"quant_method": "modelopt"}
    except (OSError, ValueError, TypeError) as error:
        raise LabError(f"Cannot read {file}: {one_line(error)}") from error


def _needs_own_code(file: Path) -> bool:
    from transformers import CONFIG_MAPPING

    with suppress(OSError, ValueError, TypeError, AttributeError):
        fields = json.loads(file.read_bytes())
        return bool(fields.get("auto_map")) and fields.get("model_type") not in CONFIG_MAPPING
    return False


def unused_tensors(model: Model) -> list[str]:
    """Those in the checkpoint that `Checkpoint.load` found no place for."""
    return getattr(model, _UNUSED, [])


@dataclass(frozen=True)
class Shrunken:
    """How a tiny model was made, and how it falls short of the model that it stands in for."""

    version: int  # of the way of shrinking
    gains: dict[str, float]  # by which some random weights were multiplied, by their names
    lost: list[str]  # what the real model computes and this one does not, so that a check cannot be clean
    resized: dict[str, tuple[int, int]]  # the sizes by which a GPU's kernels are chosen, before and after
    has_own_tokenizer: bool = False  # and so the real model's whole vocabulary


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    tiny_seed: int | None = None  # set for a shrunken model with random weights
    shrunken: Shrunken | None = field(default=None, compare=False)

    @property
    def is_local(self) -> bool:
        return Path(self.name).expanduser().is_dir()

    @property
    def label(self) -> str:
        """The name for a figure: it says when the model is a stand-in, and never shows a local path."""
        if self.name in BUILT_IN:
            return f"{self.name} (stand-in)"
        return Path(self.name).expanduser().absolute().name if self.is_local else self.name

    @cached_property
    def config(self) -> Config:
        from transformers import AutoConfig

        if not (self.folder / "config.json").is_file():
            raise LabError(f"{self.folder} is not a checkpoint: it has no config.json.")
        if _needs_own_code(self.folder / "config.json"):
            raise LabError(
                f"{self.name} is defined only by code of its own, which the lab never runs. "
                "This kind of model is not checked: transformers has no class to be its reference."
            )
        try:
            config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:
            raise LabError(f"Cannot read {self.folder / 'config.json'}: {one_line(error)}") from error
        if (
            not quantization_config_of(config) and (self.folder / hub.MODELOPT_SETTINGS).exists()
        ):  # vLLM then reads that file
            config.quantization_config = _modelopt_settings(self.folder / hub.MODELOPT_SETTINGS)
        return config

    @property
    def text_config(self) -> Config:
        return self.config.get_text_config()

    @cached_property
    def _headers(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """Every tensor's shape and dtype. This is where a damaged file is caught."""
        files = hub.weight_files(self.folder)
        if not files and hub.mistral_files(self.folder):
            raise LabError(f"{self.name} has weights only in Mistral's own format, which transformers cannot load.")
        if not files:
            raise LabError(f"{self.name} has no .safetensors weights. Pickled weights are never loaded: convert them.")
        headers: dict[str, tuple[tuple[int, ...], str]] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as opened:
                    slices = {key: opened.get_slice(key) for key in list(opened.keys())}
                    headers |= {key: (tuple(each.get_shape()), each.get_dtype()) for key, each in slices.items()}
            except (OSError, SafetensorError) as error:
                advice = "Delete its folder to have it rebuilt" if self.name in BUILT_IN else "Fetch it again"
                raise LabError(f"{file} is damaged or missing ({one_line(error, 120)}). {advice}.") from error
        return headers

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, (shape, _) in self._headers.items()}

    def require_declared_format(self) -> None:
        """transformers would take the codes of quantised weights for their values, and give a reference of garbage."""
        if quantization_config_of(self.config):
            return
        for name, (shape, dtype) in self._headers.items():
            if _CODES.fullmatch(dtype) and len(shape) > 1 and name.endswith(("weight", "_proj")):
                raise self._undeclared(f"{name} is stored as {dtype}")

    def _undeclared(self, sign: str) -> LabError:
        return LabError(
            f"{self.name} is quantised in a way that its config does not describe: {sign}. "
            "The lab cannot make a reference of it. Give config.json the quantization_config that goes with the files."
        )

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @cached_property
    def tokenizer(self) -> Any:
        """None when the checkpoint has none."""
        from transformers import AutoTokenizer

        if not any((self.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            return None
        try:
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:
            raise LabError(f"The tokenizer of {self.name} is damaged: {one_line(error)}") from error

    def default_dtype(self, device: str) -> torch.dtype:
        """float32 on a CPU, where it is fastest and shows the smallest faults; on a GPU, the checkpoint's own."""
        return torch.float32 if device == "cpu" else self.config.dtype or self.text_config.dtype or torch.float32

    def load(self, dtype: torch.dtype = torch.float32, **options: object) -> Model:
        """The model in transformers. Quantised weights are dequantised."""
        loader = model_class(self.config)
        self.require_declared_format()
        options |= loading_options(self.config.model_type, self.shapes)
        options |= dict(use_safetensors=True, trust_remote_code=False, ignore_mismatched_sizes=True)
        source: Path | None = self.folder
        plain = None
        if quantization_config_of(self.config):
            plain = pkgutil.resolve_name(DEQUANTISER)(self.config, hub.weight_files(self.folder), dtype)
            options |= dict(config=plain.config, state_dict=plain.tensors)
            source, dtype = None, plain.dtype
        try:
            with quiet_transformers():  # what its load report warns of is an error below
                model, info = loader.from_pretrained(source, dtype=dtype, output_loading_info=True, **options)
        except Exception as error:
            raise LabError(f"transformers cannot load {self.name}: {one_line(error)}") from error
        if bad := sorted(info["missing_keys"]) + sorted(key for key, *_ in info["mismatched_keys"]):
            raise LabError(f"{self.name} is damaged: {len(bad)} weights are missing or misshapen, such as {bad[0]}.")
        unused = sorted(info["unexpected_keys"])
        for name in filter(_WEIGHT_SCALE.search, unused):
            raise self._undeclared(f"nothing applies the scale {name}")
        setattr(model, _UNUSED, unused)
        if plain:
            plain.declared(model).mark(model)
        return model.eval()


def resolve(name: str | Path, *, weights: bool = True, for_vllm: bool = False, tokenizer: bool = False) -> Checkpoint:
    """Build, fetch or find a model. With `weights=False`, only a hub model's config is fetched, and any `tokenizer`.

    `for_vllm` also fetches the weights in Mistral's own format, where there are any, since vLLM prefers those.
    """
    name = str(name)
    if name in BUILT_IN:
        return Checkpoint(name, pkgutil.resolve_name(BUILT_IN[name])())
    path = Path(name).expanduser()
    if name and path.is_dir():
        return Checkpoint(name, path.absolute())
    if not name or path.exists() or name.startswith((".", "/", "~")):
        raise LabError(f"The model {name!r} is not a folder. Use {', '.join(BUILT_IN)}, a folder or a hub id.")
    return Checkpoint(name, hub.fetch(name, weights, for_vllm, tokenizer))
