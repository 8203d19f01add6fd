"""A recorded run, and its file: one safetensors file with a versioned, checksummed JSON header."""

import json
import zlib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.files import atomic_path

FORMAT, VERSION = "aria-tiny-lab trace", 1


def identity(config: Any) -> dict[str, Any]:
    """What must match for two models to be the same model. Settings that a fault might change are left out."""
    text = config.get_text_config()
    return {key: getattr(text, key, None) for key in ("model_type", "hidden_size", "num_hidden_layers")}


def sample(weight: Tensor) -> list[float]:
    """A few values of a weight's first row: enough to tell one checkpoint from another."""
    return weight.detach()[(0,) * (weight.dim() - 1)][:8].float().tolist()


@dataclass(repr=False, eq=False)
class Trace:
    """What went into and came out of each module in one run. Make one with `record`; judge it with `diagnose`."""

    input_ids: Tensor  # [batch, tokens], decoded tokens included
    attention_mask: Tensor
    dtype: torch.dtype
    provenance: dict[str, Any]
    _tensors: dict[str, Tensor]  # "label#call:in", "label#call:out0", ..., and "logits"
    _prefill: int
    _model: dict[str, Any]
    _roles: dict[str, int] | None = None  # an engine's trace: how many modules have each role
    _storage: dict[str, str] = field(default_factory=dict)  # each parameter's and buffer's dtype
    _samples: dict[str, list[float]] = field(default_factory=dict)
    _rank_gaps: dict[str, float] = field(default_factory=dict)  # largest relative distance from rank 0

    def __repr__(self) -> str:
        batch, tokens = self.input_ids.shape
        steps = f"{batch} x {self._prefill} tokens + {tokens - self._prefill} decoded"
        return f"Trace({self._model['model_type']}, {self.dtype}, {steps}, {len(self._tensors)} tensors)"

    @property
    def modules(self) -> list[str]:
        """The names that `output` takes, in the order in which the modules finished."""
        return list(dict.fromkeys(key.partition("#")[0] for key in self._tensors if key.endswith(":out0")))

    def _recorded(self, key: str, what: str) -> Tensor:
        if key not in self._tensors:
            raise LabError(f"The trace has no {what}. Its modules start with: {', '.join(self.modules[:4])}.")
        return self._tensors[key]

    def output(self, module: str, call: int = 0) -> Tensor:
        """What a module returned, with all steps joined along the token axis. "logits" gives the logits."""
        key = module if module == "logits" else f"{module}#{call}:out0"
        return self._recorded(key, f"output of {module!r} (call {call})")

    def values(self, module: str, call: int = 0) -> dict[str, Tensor]:
        """All that was recorded of a module: its "input", its "output", and any further "output 1" and so on."""
        self.output(module, call)
        names = {"in": "input", "out0": "output"}
        found = {}
        for key, tensor in self._tensors.items():
            owner, _, part = key.rpartition(":")
            if owner == f"{module}#{call}":
                found[names.get(part, part.replace("out", "output "))] = tensor
        return found

    def save(self, path: str | Path) -> None:
        """Write the trace. An existing file is replaced only once the new one is whole."""
        stored: dict[str, Tensor] = {"input_ids": self.input_ids, "attention_mask": self.attention_mask}
        first_key: dict[tuple[int, torch.Size], str] = {}  # one module's output is often the next one's input
        for key, tensor in self._tensors.items():
            stored.setdefault(first_key.setdefault((tensor.data_ptr(), tensor.shape), key), tensor)
        keys = {key: first_key[tensor.data_ptr(), tensor.shape] for key, tensor in self._tensors.items()}
        header = {name.lstrip("_"): getattr(self, name) for name in _HEADER}
        text = json.dumps(header | {"keys": keys, "dtype": str(self.dtype).removeprefix("torch.")})
        stored = {key: tensor.contiguous() for key, tensor in stored.items()}
        metadata = {"format": FORMAT, "version": str(VERSION), "header": text, "crc32": _checksum(text, stored)}
        with atomic_path(path) as partial:
            try:
                save_file(stored, partial, metadata)
            except SafetensorError as error:
                raise LabError(f"Cannot write {path}: {one_line(error)}") from error

    @classmethod
    def load(cls, path: str | Path) -> "Trace":
        if not Path(path).is_file():
            raise LabError(f"Cannot read the trace {path}: there is no such file.")
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != FORMAT:
                    raise LabError(f"{path} is a safetensors file, but not a trace. Make one with record(...).save().")
                if int(metadata["version"]) > VERSION:
                    raise LabError(
                        f"{path} has trace format version {int(metadata['version'])}, newer than this release's "
                        f"{VERSION}. Upgrade aria-tiny-lab."
                    )
                stored = {key: file.get_tensor(key).clone() for key in list(file.keys())}
            if metadata["crc32"] != _checksum(metadata["header"], stored):
                raise ValueError("its checksum does not match")
            header = json.loads(metadata["header"])
            return cls(
                stored["input_ids"],
                stored["attention_mask"],
                getattr(torch, header["dtype"]),
                _tensors={key: stored[source] for key, source in header["keys"].items()},
                **{name: header[name.lstrip("_")] for name in _HEADER},
            )
        except LabError:
            raise
        except (OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise LabError(
                f"{path} is damaged or is not a trace ({one_line(error)}). Copy or record it again."
            ) from error


_HEADER = [f.name for f in fields(Trace) if f.name not in ("input_ids", "attention_mask", "dtype", "_tensors")]


def _checksum(header: str, tensors: dict[str, Tensor]) -> str:
    value = zlib.crc32(header.encode())
    for key, tensor in sorted(tensors.items()):
        value = zlib.crc32(f"{key}{tensor.dtype}{list(tensor.shape)}".encode(), value)
        value = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, value)
    return f"{value:08x}"


def merge_ranks(traces: list[Trace]) -> Trace:
    """Rank 0's trace, noting each tensor that another rank holds differently."""
    first = traces[0]
    for key, ours in first._tensors.items():
        others = [t._tensors[key] for t in traces[1:] if key in t._tensors and not torch.equal(t._tensors[key], ours)]
        if others:
            gaps = [(other.double() - ours.double()).norm() / ours.double().norm().clamp_min(1e-30) for other in others]
            first._rank_gaps[key] = torch.stack(gaps).nan_to_num().max().item()
    first.provenance["ranks"] = len(traces)
    return first
