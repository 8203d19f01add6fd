"""Record every module of a transformers model, through a prefill and some decode steps."""

import itertools
from collections.abc import Mapping
from dataclasses import asdict

import torch
from torch import Tensor

from aria_tiny_lab.core.devices import device_name
from aria_tiny_lab.core.dtypes import dtype_name
from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.traces.contents import Weight, identity, sample
from aria_tiny_lab.core.traces.hooks import evaluating, watching
from aria_tiny_lab.core.traces.rows import LOGITS, Key, Rows, copy_of, tags_of_batch, token_axis, tokens_second
from aria_tiny_lab.core.traces.sites import Pairing, Site, sites_by_name
from aria_tiny_lab.core.traces.torch_modes import (
    COMPILED_LOGITS,
    is_compiled,
    matmul_setting,
    original_of,
    uncompiled,
)
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.core.versions import provenance
from aria_tiny_lab.core.workload import Request
from aria_tiny_lab.tool.quantisation.live import OwnWeights, is_plain, is_quantised, own_weights
from aria_tiny_lab.tool.recording.copies import Copies
from aria_tiny_lab.tool.recording.decoding import Decoding, Inputs, Tokens, is_transformers
from aria_tiny_lab.tool.recording.port import record_port

_MOST_KEPT_BYTES = 4 * 2**30


def _fill_missing_logits(steps: list[dict[Key, Tensor]]) -> None:
    """A step that lacks part of the vocabulary is a fault, so it must stay in the trace."""
    width = max(step[LOGITS].shape[-1] for step in steps)
    for step in steps:
        missing = width - step[LOGITS].shape[-1]
        if missing:
            step[LOGITS] = torch.nn.functional.pad(step[LOGITS], (0, missing), value=torch.nan)


class _Recorder:
    def __init__(self) -> None:
        self.steps: list[dict[Key, Tensor]] = [{}]
        self.uneven: list[str] = []
        self._copies = Copies()

    def enter(self, site: Site, call: int, inputs: list[Tensor]) -> None:
        if inputs:
            self.steps[-1][Key(site.label, call, "in")] = self._copies.of(inputs[0])

    def leave(self, site: Site, call: int, outputs: list[Tensor]) -> None:
        for index, output in enumerate(outputs):
            is_attention_weights = index > 0 and output.dim() >= 4  # tokens by tokens, and only some kernels give it
            if not is_attention_weights and not output.is_complex():
                self.steps[-1][Key(site.label, call, f"out{index}")] = self._copies.of(output)

    def end_step(self, logits: Tensor) -> None:
        self.steps[-1][LOGITS] = self._copies.of(logits)
        self.steps.append({})
        self._copies = Copies()

    def rows(self, batch: int, step_lengths: list[int]) -> dict[Key, list[Rows]]:
        """The values that had a row for each token in every step."""
        steps, rows = self.steps[:-1], {}
        _fill_missing_logits(steps)
        tags = {size: tags_of_batch(batch, step_lengths, shared=size < batch) for size in (1, batch)}
        joined: dict[tuple[int, ...], Rows] = {}  # by the copies that they are made of
        for key in steps[0]:
            parts = [step[key] for step in steps if key in step]
            if len(parts) < len(steps):
                continue
            axis = token_axis([part.shape for part in parts], batch, step_lengths)
            if axis is None:
                if key.part == "out0" and token_axis([parts[0].shape], batch, step_lengths[:1]) == 1:
                    self.uneven.append(key.label)
                continue
            copies = tuple(map(id, parts))
            if copies not in joined:
                parts = [tokens_second(part, axis, batch) for part in parts]
                whole = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
                joined[copies] = Rows(whole.flatten(0, 1), tags[len(whole)], max(axis, 1))
            rows[key] = [joined[copies]]
        return rows


def _weights(model: Model, dequantised: dict[str, Tensor]) -> dict[str, Weight]:
    weights = {}
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if is_plain(tensor):
            is_learned = isinstance(tensor, torch.nn.Parameter)
            weights[name] = Weight(dtype_name(tensor.dtype), sample(tensor) if is_learned else None)
    return weights | {name: Weight(dtype_name(tensor.dtype), sample(tensor)) for name, tensor in dequantised.items()}


def _own_weights(model: Model, rows: dict[Key, list[Rows]], keep: bool | None) -> OwnWeights | None:
    if not keep and not is_quantised(model):
        return None
    widths = {key.label: shards[0].values.shape[-1] for key, shards in rows.items() if key.part == "in"}
    with evaluating(model):
        return own_weights(model, widths)


def _copies(weights: dict[str, Tensor], keep: bool | None) -> dict[str, Tensor]:
    """Tied weights share one."""
    distinct = {(tensor.data_ptr(), tensor.shape): tensor for tensor in weights.values()}
    if keep is False or (keep is None and sum(tensor.nbytes for tensor in distinct.values()) > _MOST_KEPT_BYTES):
        return {}
    copies = {place: copy_of(tensor).contiguous() for place, tensor in distinct.items()}
    return {name: copies[tensor.data_ptr(), tensor.shape] for name, tensor in weights.items()}


def record(
    model: Model,
    input_ids: Tokens,
    *,
    attention_mask: Tokens | None = None,
    decode_steps: int = 0,
    decode_tokens: Tokens | None = None,
    keep_weights: bool | None = None,
    names: Mapping[str, str] | None = None,
) -> Trace:
    """Run a causal LM on `input_ids` ([batch, tokens]) and record every module.

    With `decode_steps`, it then decodes that many greedy tokens from its cache. With `decode_tokens` ([batch, steps]),
    it is fed those, one step at a time, so that two models' traces can be compared. The model is left as it was found.

    A quantised model's exact reference is its own weights, so the trace keeps them, dequantised, if they fit in 4 GiB.
    `keep_weights` decides that instead.

    The model is one of transformers', or a port: any `nn.Module` from token ids to logits. `diagnose` pairs a port's
    modules with the reference's by itself. `names` overrides that, as in {"blocks.*.mix": "model.layers.*.self_attn"}.
    """
    if not is_transformers(original_of(model)):
        inputs = Inputs(original_of(model), input_ids, attention_mask, decode_steps, decode_tokens)
        return record_port(model, inputs, names)
    if names:
        raise LabError("names is for a port. A transformers model is paired with the reference by its own names.")
    decoding = Decoding(original_of(model), input_ids, attention_mask, decode_steps, decode_tokens)
    with uncompiled(model):
        trace = _record(decoding, keep_weights)
    if is_compiled(model):
        trace.attachments[COMPILED_LOGITS] = _logits_when_compiled(model, trace)
    return trace


def _logits_when_compiled(model: Model, trace: Trace) -> Tensor:
    """On the trace's own tokens, in the same steps."""
    prompt = trace.requests[0].prompt_length
    decoded = trace.input_ids[:, prompt:] if trace.input_ids.shape[1] > prompt else None
    decoding = Decoding(model, trace.input_ids[:, :prompt], trace.attention_mask[:, :prompt], decode_tokens=decoded)
    with evaluating(model):
        return torch.cat([copy_of(logits) for logits in decoding.steps()], 1)


def _record(decoding: Decoding, keep_weights: bool | None) -> Trace:
    model = decoding.model
    sites, recorder, step_lengths = sites_by_name(model), _Recorder(), []
    with evaluating(model), watching(model, sites, recorder) as calls:
        for logits in decoding.steps():
            recorder.end_step(logits)
            step_lengths.append(logits.shape[1])
            calls.clear()
    # Under autocast the weights stay wide and the arithmetic does not.
    dtype = min(model.get_input_embeddings().weight.dtype, logits.dtype, key=lambda each: each.itemsize)
    batch, device, which = len(decoding.ids), device_name(decoding.ids.device.type), identity(model.config)
    rows = recorder.rows(batch, step_lengths)
    own = _own_weights(model, rows, keep_weights)
    about = provenance(device, str(which["model_type"]), dtype_name(dtype), engine="transformers")
    return Trace(
        input_ids=decoding.ids.to("cpu", copy=True),
        attention_mask=decoding.mask.to("cpu", copy=True),
        dtype=dtype,
        provenance=about | matmul_setting(),
        model=which,
        requests=[Request(step_lengths[0])] * batch,
        pairing=Pairing.BY_NAME,
        sites=sites,
        rows=rows,
        weights=_weights(model, own.tensors if own else {}),
        own_weights=_copies(own.tensors, keep_weights) if own else {},
        quantisation=asdict(own.declared) if own else None,
        uneven=recorder.uneven,
    )
