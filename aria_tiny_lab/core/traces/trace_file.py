"""The trace file: safetensors, with a versioned and checksummed JSON header. book/trace_format.md describes it.

Version 1 held its values as [batch, tokens] rectangles. They become rows as the file is read.
"""

import json
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from aria_tiny_lab.core.dtypes import dtype_name
from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.files import atomic_path, checked
from aria_tiny_lab.core.traces.contents import Contents, Weight
from aria_tiny_lab.core.traces.rows import LOGITS, Key, Rows, tags_of_batch, token_axis, tokens_second
from aria_tiny_lab.core.traces.sites import Pairing, Role, Site
from aria_tiny_lab.core.workload import Request

FORMAT, VERSION = "aria-tiny-lab trace", 3
Header = dict[str, Any]


def _key(text: str) -> Key:
    """From "label#call:part"."""
    if text == LOGITS.label:
        return LOGITS
    label, _, rest = text.rpartition("#")
    call, _, part = rest.partition(":")
    return Key(label, int(call), part)


def _rows(tensor: Tensor, batch: int, step_lengths: list[int]) -> Rows:
    axis = token_axis([tensor.shape], batch, [sum(step_lengths)])
    if axis is None:
        raise ValueError(f"a tensor of shape {list(tensor.shape)} has no row for each token")
    tensor = tokens_second(tensor, axis, batch)
    return Rows(tensor.flatten(0, 1), tags_of_batch(batch, step_lengths, shared=len(tensor) < batch), axis)


def _sites(roles: dict[str, int] | None, keys: list[Key]) -> list[Site]:
    """An engine's trace held only how many modules had each role, and not their names."""
    if roles is None:
        labels = dict.fromkeys(key.label for key in keys if key != LOGITS)
        return [Site(label, label, Role.MODULE) for label in labels]
    return [Site(label, "", Role(label.rpartition("/")[2])) for label, count in roles.items() for _ in range(count)]


def _decode_version_1(header: Header, tensors: dict[str, Tensor]) -> Contents:
    batch, tokens = tensors["input_ids"].shape
    step_lengths = [header["prefill"]] + [1] * (tokens - header["prefill"])
    stored = {name: _rows(tensors[name], batch, step_lengths) for name in set(header["keys"].values())}
    rows = {_key(text): [stored[name]] for text, name in header["keys"].items()}
    dtypes, samples = header["storage"], {name: [row] for name, row in header["samples"].items()}
    return Contents(
        input_ids=tensors["input_ids"],
        attention_mask=tensors["attention_mask"],
        dtype=getattr(torch, header["dtype"]),
        provenance=header["provenance"],
        model=header["model"],
        requests=[Request(header["prefill"])] * batch,
        pairing=Pairing.BY_NAME if header["roles"] is None else Pairing.BY_ROLE,
        sites=_sites(header["roles"], list(rows)),
        rows=rows,
        weights={name: Weight(dtypes.get(name), samples.get(name)) for name in dtypes | samples},
        rank_gaps={_key(text): gap for text, gap in header["rank_gaps"].items()},
    )


def _checksum(header: str, tensors: dict[str, Tensor]) -> str:
    value = zlib.crc32(header.encode())
    for name, tensor in sorted(tensors.items()):
        value = zlib.crc32(f"{name}{tensor.dtype}{list(tensor.shape)}".encode(), value)
        value = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, value)
    return f"{value:08x}"


class _Tensors:
    """Stores each tensor once. One module's output is often the next one's input, and most values share their tags."""

    def __init__(self) -> None:
        self.stored: dict[str, Tensor] = {}
        self._names: dict[tuple[int, torch.Size], str] = {}

    def add(self, name: str, tensor: Tensor) -> str:
        name = self._names.setdefault((tensor.data_ptr(), tensor.shape), name)
        self.stored.setdefault(name, tensor.contiguous())
        return name


def _encode(trace: Contents) -> tuple[Header, dict[str, Tensor]]:
    tensors, values = _Tensors(), []
    for key, shards in trace.rows.items():
        for rank, rows in enumerate(shards):
            name = f"{key.label}#{key.call}:{key.part}@{rank}"
            stored = {"tensor": tensors.add(name, rows.values), "tags": tensors.add(f"tags of {name}", rows.tags)}
            values.append(key._asdict() | stored | {"token_axis": rows.token_axis})
    header = {
        "dtype": dtype_name(trace.dtype),
        "provenance": trace.provenance,
        "model": trace.model,
        "run": trace.run,
        "adapters": trace.adapters,
        "requests": list(map(asdict, trace.requests)),
        "pairing": trace.pairing,
        "sites": list(map(vars, trace.sites)),
        "values": values,
        "rank_gaps": [[*key, gap] for key, gap in trace.rank_gaps.items()],
        "uneven": trace.uneven,
        "weights": {name: vars(weight) for name, weight in trace.weights.items()},
        "attachments": {name: tensors.add(f"attached {name}", tensor) for name, tensor in trace.attachments.items()},
    }
    if trace.own_weights:
        header["own_weights"] = {name: tensors.add(f"weight {name}", each) for name, each in trace.own_weights.items()}
    if trace.quantisation:
        header["quantisation"] = trace.quantisation
    if trace.names:
        header["names"] = trace.names
    tokens = {"input_ids": trace.input_ids.contiguous(), "attention_mask": trace.attention_mask.contiguous()}
    return header, tokens | tensors.stored


def _decode(header: Header, tensors: dict[str, Tensor]) -> Contents:
    rows: dict[Key, list[Rows]] = {}
    for value in header["values"]:
        shards = rows.setdefault(Key(value["label"], value["call"], value["part"]), [])
        shards.append(Rows(tensors[value["tensor"]], tensors[value["tags"]], value["token_axis"]))
    return Contents(
        input_ids=tensors["input_ids"],
        attention_mask=tensors["attention_mask"],
        dtype=getattr(torch, header["dtype"]),
        provenance=header["provenance"],
        model=header["model"],
        requests=checked(list[Request], header["requests"]),
        pairing=Pairing(header["pairing"]),
        sites=checked(list[Site], header["sites"]),
        rows=rows,
        weights=checked(dict[str, Weight], header["weights"]),
        rank_gaps={Key(*key): gap for *key, gap in header["rank_gaps"]},
        uneven=header["uneven"],
        run=header["run"],
        adapters=header.get("adapters", {}),
        attachments={name: tensors[stored] for name, stored in header["attachments"].items()},
        own_weights={name: tensors[stored] for name, stored in header.get("own_weights", {}).items()},
        quantisation=header.get("quantisation"),
        names=checked(dict[str, str], header.get("names", {})),
    )


def write(trace: Contents, path: str | Path) -> None:
    header, tensors = _encode(trace)
    text = json.dumps(header)
    metadata = {"format": FORMAT, "version": str(VERSION), "header": text, "crc32": _checksum(text, tensors)}
    with atomic_path(path) as partial:
        try:
            save_file(tensors, partial, metadata)
        except SafetensorError as error:
            raise LabError(f"Cannot write {path}: {one_line(error)}") from error


def _read(path: str | Path) -> Contents:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != FORMAT:
            raise LabError(f"{path} is a safetensors file, but not a trace. Make one with record(...).save().")
        version = int(metadata["version"])
        if version > VERSION:
            raise LabError(
                f"{path} has trace format version {version}, newer than this release's {VERSION}. "
                "Upgrade aria-tiny-lab."
            )
        tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
    if metadata["crc32"] != _checksum(metadata["header"], tensors):
        raise ValueError("its checksum does not match")
    decode = _decode_version_1 if version == 1 else _decode
    return decode(json.loads(metadata["header"]), tensors)


def read(path: str | Path) -> Contents:
    if not Path(path).is_file():
        raise LabError(f"Cannot read the trace {path}: there is no such file.")
    try:
        return _read(path)
    except LabError:
        raise
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise LabError(f"{path} is damaged or is not a trace ({one_line(error)}). Copy or record it again.") from error
