"""Record a port under its own names. No reference is at hand yet, so `diagnose` does the pairing."""

import re
import statistics
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from aria_tiny_lab.core.devices import device_name
from aria_tiny_lab.core.dtypes import dtype_name
from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.traces.edges import edges_by_module, edges_of
from aria_tiny_lab.core.traces.hooks import evaluating, watching
from aria_tiny_lab.core.traces.rows import LOGITS, Key, Rows, input_part, tags_of
from aria_tiny_lab.core.traces.sites import CALLED, Pairing, Role, Site, checked_names
from aria_tiny_lab.core.traces.torch_modes import COMPILED_LOGITS, is_compiled, matmul_setting, original_of, uncompiled
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.core.versions import provenance
from aria_tiny_lab.core.workload import Request
from aria_tiny_lab.tool.recording.calling import WRAP_IT, Caller, Layout, as_rows, logits_in
from aria_tiny_lab.tool.recording.copies import Copies
from aria_tiny_lab.tool.recording.decoding import Inputs


def _role(module: nn.Module) -> Role:
    """A norm has no matrix, and is known by its class's name or by having a vector of weights."""
    weights = list(module.parameters())
    has_matrix = any(weight.squeeze().dim() > 1 for weight in weights)
    is_named_so = re.search("norm|rms", type(module).__name__.lower())
    return Role.NORM if not has_matrix and (weights or is_named_so) else Role.MODULE


class _Step:
    """The values of one call of the port, each as [batch, tokens, width]."""

    def __init__(self, requests: Tensor, positions: Tensor) -> None:
        self.requests, self.positions = requests, positions
        self.values: dict[Key, Tensor] = {}
        self._copies = Copies()

    def keep(self, key: Key, tensor: Tensor) -> None:
        rows_of = partial(as_rows, batch=len(self.requests), tokens=len(self.positions))
        if rows_of(tensor) is not None:
            self.values[key] = rows_of(self._copies.of(tensor))  # type: ignore[assignment]

    def enter(self, site: Site, call: int, inputs: list[Tensor]) -> None:
        for index, tensor in enumerate(inputs):
            self.keep(Key(site.label, call, input_part(index)), tensor)

    def leave(self, site: Site, call: int, outputs: list[Tensor]) -> None:
        for index, tensor in enumerate(outputs):
            self.keep(Key(site.label, call, f"out{index}"), tensor)

    def tags(self, key: Key, number: int) -> Tensor:
        return tags_of(self.requests[:, None], self.positions[-self.values[key].shape[1] :], number)


def _joined(steps: list[_Step]) -> dict[Key, list[Rows]]:
    """The values that every step had, in one width. A tensor that several modules saw is joined only once."""
    rows, joined = {}, {}
    for key in steps[0].values:
        parts = [step.values[key] for step in steps if key in step.values]
        if len(parts) < len(steps) or len({part.shape[-1] for part in parts}) > 1:
            continue
        copies = tuple((part.data_ptr(), part.shape) for part in parts)
        if copies not in joined:
            tags = [step.tags(key, number) for number, step in enumerate(steps)]
            joined[copies] = Rows(torch.cat([part.flatten(0, 1) for part in parts]), torch.cat(tags))
        rows[key] = [joined[copies]]
    if LOGITS not in rows:
        raise ValueError("its logits change their shape from step to step")
    return rows


def _run(
    model: nn.Module, sites: list[Site], layout: Layout, inputs: Inputs, given: Tensor | None
) -> tuple[Tensor, dict[Key, list[Rows]]]:
    """Returns the tokens, with the decoded ones, and the rows. The tokens to decode are greedy unless `given`."""
    caller, steps = Caller(original_of(model)), []
    batch, prompt = inputs.ids.shape
    ids = torch.cat([inputs.ids, inputs.ids.new_zeros(batch, inputs.decode_steps) if given is None else given], 1)
    spans = [(0, prompt), *((start, start + 1) for start in range(prompt, ids.shape[1]))]
    for requests in torch.arange(batch).split(1 if layout == Layout.FLAT else batch):
        for start, stop in spans:
            step, new = _Step(requests, torch.arange(start, stop)), ids[requests, start:stop]
            with evaluating(model), watching(original_of(model), sites, step):
                output = caller.call(model, layout, new, start)
                hidden_size = next((value.shape[-1] for value in step.values.values()), None)  # the embedding's
                step.keep(LOGITS, logits_in(output, model, new.shape, hidden_size))
            if given is None and stop < ids.shape[1]:
                ids[requests, stop] = step.values[LOGITS][:, -1].argmax(-1).to(ids.device)
            steps.append(step)
    return ids, _joined(steps)


def _first_that_runs(
    model: nn.Module, sites: list[Site], inputs: Inputs
) -> tuple[Layout, Tensor, dict[Key, list[Rows]]]:
    caller, name, errors = Caller(model), type(model).__name__, {}
    if inputs.decode_steps and not (caller.positions or caller.start):
        raise LabError(f"{name}.forward takes no positions, so it cannot decode from a cache: decode_steps must be 0.")
    layouts = caller.layouts(decodes=inputs.decode_steps > 0)
    for layout in layouts:
        try:
            return layout, *_run(model, sites, layout, inputs, inputs.given)
        except Exception as error:  # A port's own code may raise anything at a shape that it does not expect.
            errors[layout] = error
    tried = " ".join(f"Called {layout}: {one_line(error)}." for layout, error in errors.items())
    raise LabError(f"record could not run {name}. {tried} {WRAP_IT}") from errors[layouts[0]]


def record_port(model: nn.Module, inputs: Inputs, names: Mapping[str, str] | None) -> Trace:
    port, renamed = original_of(model), checked_names(names)
    if not inputs.mask.all():
        raise LabError(f"record cannot tell {type(port).__name__} about padding. Give it sequences of one length.")
    with uncompiled(model):
        sites = [Site(name, name, _role(module)) for name, module in port.named_modules() if name]
        sites = [site for site in sites if site.label != LOGITS.label]  # That label is kept for what the port returns.
        layout, ids, rows = _first_that_runs(port, sites, inputs)
        attachments = edges_of(port)
    if is_compiled(model):
        compiled = _run(model, [], layout, inputs, ids[:, inputs.ids.shape[1] :])[1]
        attachments[COMPILED_LOGITS] = compiled[LOGITS][0].as_batch(*ids.shape)[0]
    # The run's dtype is that of most matrix products. One narrow module must not raise the floor of all the others.
    owners = edges_by_module(attachments)
    products = [shards[0].values for key, shards in rows.items() if key.label in owners and key.part == "out0"]
    dtype = statistics.mode(values.dtype for values in products or [rows[LOGITS][0].values])
    about = provenance(device_name(ids.device.type), type(port).__name__, dtype_name(dtype), engine="pytorch")
    return Trace(
        input_ids=ids.cpu(),
        attention_mask=torch.ones_like(ids, device="cpu"),
        dtype=dtype,
        provenance=about | {CALLED: str(layout)} | matmul_setting(),
        model={"model_type": type(port).__name__},
        requests=[Request(inputs.ids.shape[1])] * len(ids),
        pairing=Pairing.BY_WEIGHTS,
        sites=sites,
        rows=rows,
        attachments=attachments,
        names=renamed,
    )
