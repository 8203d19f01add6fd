"""Record one rank of an engine. The engine says which request and position each row of a step belongs to.

The rows of a vision tower and its projector are patches and not tokens, so they are kept as attachments.
"""

import re
from contextlib import ExitStack
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from aria_tiny_lab.core.devices import device_name
from aria_tiny_lab.core.dtypes import dtype_name
from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.traces.contents import Weight, sample
from aria_tiny_lab.core.traces.hooks import watching
from aria_tiny_lab.core.traces.rows import LOGITS, POSITION, REQUEST, Key, Rows, copy_of, input_part, tags_of
from aria_tiny_lab.core.traces.sites import Pairing, Role, Site, sites_by_role, sites_inside
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.core.versions import provenance
from aria_tiny_lab.core.workload import Request

PREFIX = "tower/"
_TOWER = re.compile(r"(^|\.)(vision_tower|vision_model|vision_encoder|visual)(\.|$)")
_PROJECTOR = re.compile(r"(^|\.)(multi_modal_projector|merger|connector|mlp1?_?AR|embed_vision)$")

_SAME_SUM = 0.02  # relative; a few roundings in bfloat16


def tower_sites(model: nn.Module) -> list[Site]:
    """Each layer of the tower, and then the projector."""
    modules = dict(model.named_modules())
    lists = {name: each for name, each in modules.items() if isinstance(each, nn.ModuleList) and _TOWER.search(name)}
    sites = []
    for name in [name for name in lists if re.search(r"\.(layers?|blocks)$", name)][:1]:
        sites += [Site(f"{PREFIX}{index}", f"{name}.{index}", Role.MODULE) for index in range(len(lists[name]))]
    for name in list(filter(_PROJECTOR.search, modules))[:1]:
        sites.append(Site(f"{PREFIX}projector", name, Role.MODULE))
    return sites


class TowerWatcher:
    """Keeps each site's first input and output, as [patches, width]."""

    def __init__(self) -> None:
        self.values: dict[str, Tensor] = {}

    def _keep(self, name: str, tensors: list[Tensor]) -> None:
        if tensors and name not in self.values:
            self.values[name] = copy_of(tensors[0]).reshape(-1, tensors[0].shape[-1])

    def enter(self, site: Site, call: int, inputs: list[Tensor]) -> None:
        self._keep(f"{site.label}:in", inputs)

    def leave(self, site: Site, call: int, outputs: list[Tensor]) -> None:
        self._keep(f"{site.label}:out", outputs)


def _flat(tensor: Tensor, rows: int) -> Tensor | None:
    """[rows, width], from a flat batch or from [batch, tokens, ...]."""
    if tensor.dim() > 1 and rows in (tensor.shape[0], tensor.shape[0] * tensor.shape[1]):
        return tensor.reshape(rows, -1)
    return None


class EngineRecorder:
    """Hooks a model for as long as it is open. Call `end_step` after each forward pass.

    `rank` counts within a pipeline stage.
    """

    def __init__(self, model: Model, identity: dict[str, object], rank: int, has_images: bool = False) -> None:
        self.model, self.identity, self.rank, self.has_images = model, identity, rank, has_images
        self._tower = TowerWatcher()
        self.blocks = sites_by_role(model)
        self.sites = self.blocks + [site for block in self.blocks for site in sites_inside(model, block)]
        self._steps: list[tuple[Tensor, dict[Key, Tensor]]] = []  # each one's tags and values
        self._values: dict[Key, Tensor] = {}
        self._open_block = ""  # the layers share one rotary embedding, so this says whose call it is
        self._fused_sum: Tensor | None = None
        self._buffer: Tensor | None = None  # the argument that a block may write its output into
        self._last_role: Role | None = None
        self._in_parts: set[str] = set()

    def __enter__(self) -> Self:
        self._hooks = ExitStack()
        self._calls = self._hooks.enter_context(watching(self.model, self.sites, self))
        if self.has_images:
            self._hooks.enter_context(watching(self.model, tower_sites(self.model), self._tower))
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    def _is_open(self, site: Site) -> bool:
        return site.label.startswith(f"{self._open_block}/")

    def enter(self, site: Site, call: int, inputs: list[Tensor]) -> None:
        if site.role == Role.INNER:
            if self._is_open(site):
                for index, tensor in enumerate(inputs):
                    self._values[Key(site.label, 0, input_part(index))] = copy_of(tensor)
            return
        self._open_block = site.label
        self._buffer = inputs[1] if len(inputs) > 1 and inputs[1].shape == inputs[0].shape else None
        if site.role == Role.NORM and inputs:
            self._values[Key(site.label, call, "in")] = copy_of(inputs[0])
            if len(inputs) == 2 and inputs[0].shape == inputs[1].shape:
                self._fused_sum = inputs[0] + inputs[1]

    def _is_fused_norm(self, outputs: list[Tensor]) -> bool:
        """Such a norm adds its two inputs, normalises the sum, and returns that sum too."""
        total, self._fused_sum = self._fused_sum, None
        if total is None or len(outputs) != 2:
            return False
        return bool((outputs[1] - total).float().norm() <= _SAME_SUM * total.float().norm())

    def _is_in_two_parts(self, site: Site, outputs: list[Tensor]) -> bool:
        """Such an MLP leaves its routed and shared experts for a fused norm to add, which no hook sees."""
        if site.role != Role.MLP or self._last_role == Role.NORM:
            return False
        if len(outputs) != 2 or outputs[0].shape != outputs[1].shape:
            return False
        return any("shared" in name for name, _ in self.model.get_submodule(site.module).named_children())

    def leave(self, site: Site, call: int, outputs: list[Tensor]) -> None:
        if site.role == Role.INNER:
            if self._is_open(site):
                for index, tensor in enumerate(outputs):
                    part = tensor[..., slice(*site.columns)] if site.columns else tensor
                    self._values[Key(site.label, 0, f"out{index}")] = copy_of(part)
            return
        if site.role == Role.EMBEDDING and self.has_images:
            return  # what it gives for an image's tokens is thrown away
        if not outputs and self._buffer is not None:  # as vLLM's convolutions and recurrent layers do
            outputs = [self._buffer]
        if self._is_fused_norm(outputs):
            self._values[Key(site.label, call, "in")] = copy_of(outputs[1])
        if self._is_in_two_parts(site, outputs):
            self._in_parts.add(site.label)
        elif outputs:
            self._values[Key(site.label, call, "out0")] = copy_of(outputs[0])
        self._last_role = site.role

    def end_step(self, requests: Tensor, positions: Tensor, logits: Tensor | None, padded_rows: int = 0) -> None:
        """`requests` and `positions` broadcast to the step's rows. An engine may add rows of padding after those."""
        self._device = device_name(positions.device.type)
        tags = tags_of(requests.cpu(), positions.cpu(), len(self._steps), self.rank)
        if logits is not None and self.rank == 0:
            self._values[LOGITS] = copy_of(logits)
        flat = {key: _flat(tensor, max(padded_rows, len(tags))) for key, tensor in self._values.items()}
        self._steps.append((tags, {key: rows[: len(tags)] for key, rows in flat.items() if rows is not None}))
        self._values = {}
        self._calls.clear()

    def _rows(self, lengths: Tensor) -> dict[Key, list[Rows]]:
        """The values that every step had, in one width. A draft past its request's end has no token to go with."""
        tags, rows = torch.cat([tags for tags, _ in self._steps]), {}
        has_token = tags[:, POSITION] < lengths[tags[:, REQUEST]]
        kept = slice(None) if has_token.all() else has_token
        tags = tags[kept]
        for key, first in self._steps[0][1].items():
            parts = [values[key] for _, values in self._steps if key in values]
            if len(parts) == len(self._steps) and all(part.shape[1] == first.shape[1] for part in parts):
                rows[key] = [Rows(torch.cat(parts)[kept], tags)]
        return rows

    def _weights(self) -> dict[str, Weight]:
        embeddings = [site for site in self.sites if site.role == Role.EMBEDDING]
        return {site.label: Weight(sample=sample(self.model.get_submodule(site.module).weight)) for site in embeddings}

    def trace(self, requests: list[tuple[list[int], Request]], dtype: torch.dtype, **about: object) -> Trace:
        """Each request comes with all the tokens that it was run on. `about` joins the provenance."""
        rows = self._rows(torch.tensor([len(ids) for ids, _ in requests]))
        judged = {site.label for site in self.sites if site.role != Role.INNER}
        left_out = {key.label for _, values in self._steps for key in values if key not in rows}
        sequences = [torch.tensor(ids) for ids, _ in requests]
        return Trace(
            input_ids=pad_sequence(sequences, batch_first=True),
            attention_mask=pad_sequence(list(map(torch.ones_like, sequences)), batch_first=True),
            dtype=dtype,
            provenance=provenance(self._device, str(self.identity["model_type"]), dtype_name(dtype)) | about,
            model=self.identity,
            requests=[request for _, request in requests],
            pairing=Pairing.BY_ROLE,
            sites=self.sites,
            rows=rows,
            uneven=sorted(judged & left_out | self._in_parts),
            weights=self._weights(),
            attachments=self._tower.values,
        )
