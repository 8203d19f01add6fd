"""Record what each module sees, step by step, and join the steps along the token axis."""

import inspect
import itertools
import weakref
from collections import Counter
from typing import Any, Self

import torch
from torch import Tensor, nn

from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.provenance import device_name, dtype_name, provenance
from aria_tiny_lab.tracing.arena import Arena
from aria_tiny_lab.tracing.sites import LOGITS, Site, evaluating, find_sites, watching
from aria_tiny_lab.tracing.trace import Trace, identity, sample

_CACHES = ("cache", "past_key_values", "cache_params", "state")


def token_axis(shapes: list[torch.Size], batch: int, lengths: list[int]) -> int | None:
    """1 for [batch, tokens, ...], 2 for [batch, heads, tokens, ...], 0 for [batch * tokens, ...], else None."""
    for axis in (1, 2, 0):
        fits = (
            len(shape) > axis + 1 and (shape[0] in (1, batch) and shape[axis] == n if axis else shape[0] == batch * n)
            for shape, n in zip(shapes, lengths, strict=True)
        )
        if all(fits):
            return axis
    return None


class Recorder:
    """Hooks a model for as long as it is open. Call `end_step` after each forward pass."""

    def __init__(self, model: nn.Module, by_role: bool = False) -> None:
        self.model, self.by_role, self.sites = model, by_role, find_sites(model, by_role)
        self.steps: list[dict[str, Tensor]] = [{}]
        self.lengths: list[int] = []
        self._copies: dict[int, tuple[weakref.ref[Tensor], int, Tensor]] = {}
        self._sums: dict[str, Tensor] = {}
        self._arena = Arena()

    def __enter__(self) -> Self:
        self._hooks = watching(self.sites, self)
        self._calls = self._hooks.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.__exit__(None, None, None)

    def _copy(self, tensor: Tensor) -> Tensor:
        """Engines and hooks overwrite tensors in place, so keep a copy: one, however many modules see the tensor."""
        if self.by_role or tensor.is_inference():  # collectives and inference mode do not count their writes
            return self._arena.copy(tensor)
        known = self._copies.get(id(tensor))
        if not known or known[0]() is not tensor or known[1] != tensor._version:
            known = self._copies[id(tensor)] = weakref.ref(tensor), tensor._version, self._arena.copy(tensor)
        return known[2]

    def enter(self, site: Site, key: str, floats: list[Tensor]) -> None:
        if floats and (not self.by_role or site.label.endswith("norm")):
            self.steps[-1][f"{key}:in"] = self._copy(floats[0])
            if self.by_role and len(floats) == 2 and floats[0].shape == floats[1].shape:
                self._sums[key] = floats[0] + floats[1]

    def leave(self, site: Site, key: str, outputs: list[Tensor]) -> None:
        total = self._sums.pop(key, None)
        if (
            total is not None
            and len(outputs) == 2
            and (outputs[1] - total).float().norm() <= 0.02 * total.float().norm()
        ):
            self.steps[-1][f"{key}:in"] = self._copy(outputs[1])  # a fused norm: what it normalised is the sum
        for index, output in enumerate(outputs[:1] if self.by_role else outputs):
            # A later output of four axes is attention's weights: tokens by tokens, and only some kernels give it.
            if (index == 0 or output.dim() < 4) and not output.is_complex():
                self.steps[-1][f"{key}:out{index}"] = self._copy(output)

    def end_step(self, logits: Tensor) -> None:
        """`logits` is [batch, tokens of this step, vocabulary]."""
        self.steps[-1][LOGITS] = self._copy(logits)
        self.lengths.append(logits.shape[1])
        self.steps.append({})
        self._calls.clear()
        self._copies.clear()

    def _joined(self, batch: int) -> dict[str, Tensor]:
        joined, steps = {}, self.steps[:-1]
        shared: dict[tuple[int, ...], Tensor] = {}
        for key in steps[0]:
            parts = [step[key] for step in steps if key in step]
            axis = token_axis([p.shape for p in parts], batch, self.lengths) if len(parts) == len(steps) else None
            if axis is None:
                continue
            if (ids := tuple(map(id, parts))) not in shared:
                if axis == 0:
                    parts, axis = [part.unflatten(0, (batch, -1)) for part in parts], 1
                shared[ids] = torch.cat(parts, axis) if len(parts) > 1 else parts[0]
            joined[key] = shared[ids]
        return joined

    def trace(
        self, ids: Tensor, model: dict[str, Any], dtype: torch.dtype, mask: Tensor | None = None, **notes: Any
    ) -> Trace:
        about = provenance(device_name(ids.device.type), model["model_type"], dtype_name(dtype), **notes)
        ids = ids.to("cpu", copy=True)
        mask = torch.ones_like(ids) if mask is None else mask.to("cpu", copy=True)
        trace = Trace(ids, mask, dtype, about, self._joined(len(ids)), self.lengths[0], model)
        if self.by_role:
            trace._roles = dict(Counter(site.label for site in self.sites))
            trace._samples = {s.label: sample(s.module.weight) for s in self.sites if s.label == "embedding"}  # type: ignore[arg-type]
        else:
            state = dict(itertools.chain(self.model.named_parameters(), self.model.named_buffers()))
            trace._storage = {name: dtype_name(t.dtype) for name, t in state.items() if t.is_floating_point()}
            trace._samples = {name: sample(p) for name, p in self.model.named_parameters() if p.dim() > 1}
        return trace


def _token_ids(model: Any, tokens: Any, name: str) -> Tensor:
    embedding = model.get_input_embeddings().weight
    try:
        ids = torch.as_tensor(tokens, device=embedding.device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise LabError(f"{name} must be a [batch, tokens] tensor: {one_line(error)}") from error
    if ids.dim() != 2 or not ids.numel() or ids.is_floating_point():
        raise LabError(f"{name} must be integers of shape [batch, tokens], not {ids.dtype} {list(ids.shape)}.")
    if ids.min() < 0 or ids.max() >= len(embedding):
        raise LabError(f"{name} must lie from 0 to {len(embedding) - 1}, the model's vocabulary.")
    return ids.long()


def _checked(model: Any, input_ids: Any, attention_mask: Any, decode_steps: int) -> tuple[Tensor, Tensor]:
    if not isinstance(model, nn.Module) or not hasattr(model, "get_input_embeddings"):
        raise LabError(f"record takes a transformers causal language model, not {type(model).__name__}.")
    if not isinstance(decode_steps, int) or decode_steps < 0:
        raise LabError(f"decode_steps must be a whole number, 0 or more, not {decode_steps!r}.")
    ids = _token_ids(model, input_ids, "input_ids")
    try:
        mask = torch.ones_like(ids) if attention_mask is None else torch.as_tensor(attention_mask, device=ids.device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise LabError(f"attention_mask must be a [batch, tokens] tensor: {one_line(error)}") from error
    if mask.shape != ids.shape or not mask.any(1).all():
        raise LabError(f"attention_mask must have the shape of input_ids, {list(ids.shape)}, and a 1 in every row.")
    return ids, mask.bool().long()


def _checked_decode_tokens(model: Any, decode_tokens: Any, batch: int, decode_steps: int) -> Tensor:
    tokens = _token_ids(model, decode_tokens, "decode_tokens")
    if len(tokens) != batch:
        raise LabError(f"decode_tokens needs a row for each of the {batch} in input_ids, and has {len(tokens)}.")
    if decode_steps not in (0, tokens.shape[1]):
        raise LabError(f"decode_steps is {decode_steps}, and decode_tokens holds {tokens.shape[1]}. Give only one.")
    return tokens


def _cache_argument(model: Any, output: Any) -> dict[str, Any]:
    returned = next((key for key in output if key in _CACHES), None)
    if returned is None:
        raise LabError(f"{type(model).__name__} returns no cache, so decode_steps must be 0.")
    accepted = inspect.signature(type(model).forward).parameters
    return {next((key for key in _CACHES if key in accepted), returned): output[returned]}


def record(
    model: Any, input_ids: Any, *, attention_mask: Any = None, decode_steps: int = 0, decode_tokens: Any = None
) -> Trace:
    """Run a transformers causal LM on `input_ids` ([batch, tokens]) and record every module.

    With `decode_steps`, it then decodes that many greedy tokens from its cache. With `decode_tokens` ([batch, steps]),
    it is fed those, one step at a time, so that two models' traces can be compared. The model is left as it was found.
    """
    return record_by(model, input_ids, attention_mask, decode_steps, by_role=False, decode_tokens=decode_tokens)


def record_by(
    model: Any, input_ids: Any, attention_mask: Any, decode_steps: int, by_role: bool, decode_tokens: Any = None
) -> Trace:
    ids, mask = _checked(model, input_ids, attention_mask, decode_steps)
    if decode_tokens is not None:
        decode_tokens = _checked_decode_tokens(model, decode_tokens, len(ids), decode_steps)
        decode_steps = decode_tokens.shape[1]
    padded, new = bool((mask == 0).any()), ids
    attends = hasattr(model.config.get_text_config(), "num_attention_heads")
    carried: dict[str, Any] = {"use_cache": decode_steps > 0}
    with evaluating(model), Recorder(model, by_role) as recorder:
        for step in range(decode_steps + 1):
            if step:
                ids, mask = torch.cat([ids, new], 1), nn.functional.pad(mask, (0, 1), value=1)
            output = model(input_ids=new, attention_mask=mask if padded else None, return_dict=True, **carried)
            if output.get("logits") is None:
                raise LabError(f"{type(model).__name__} returns no logits. Load it with AutoModelForCausalLM.")
            recorder.end_step(output.logits)
            if step < decode_steps:
                carried |= _cache_argument(model, output)
                padded &= attends  # a recurrent state has dealt with the padding already
                if decode_tokens is None:
                    new = output.logits[:, -1:, : len(model.get_input_embeddings().weight)].argmax(-1)
                else:
                    new = decode_tokens[:, step : step + 1]
    dtype = model.get_input_embeddings().weight.dtype
    # Under autocast the weights stay wide and the arithmetic does not.
    dtype = min((dtype, output.logits.dtype), key=lambda d: d.itemsize)
    return recorder.trace(ids, identity(model.config), dtype, mask, engine="transformers")
