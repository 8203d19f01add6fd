"""Pair a port's modules with the reference's, which turns its trace into one like an engine's, labelled by role.

The order of calls leads, so that a weight that was loaded into the wrong place is a fault and not a pairing. The
weights settle what the order leaves open. A wrong pairing can raise a false alarm, but it cannot pass a wrong model:
each value is compared before it is forced into the reference, in one chain from the tokens to the logits.
"""

from collections.abc import Mapping
from dataclasses import replace
from difflib import SequenceMatcher
from typing import NamedTuple

import torch

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.traces.contents import identity
from aria_tiny_lab.core.traces.rows import LOGITS, Key, Rows
from aria_tiny_lab.core.traces.sites import CALLED, Join, Role, Site, checked_names
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.diagnosis import thresholds as t
from aria_tiny_lab.tool.diagnosis.calls import Call, Part, calls_of_port, is_within, named_pairs, parts_of_reference
from aria_tiny_lab.tool.diagnosis.computation import OTHER_BOUNDARY
from aria_tiny_lab.tool.diagnosis.holders import Holders, matrix_of
from aria_tiny_lab.tool.diagnosis.wording import listed
from aria_tiny_lab.tool.findings import Coverage, doubt
from aria_tiny_lab.tool.report import Report

_BLOCKS = (Role.ATTENTION, Role.MLP)
_UNPAIRED = "no module of the port was paired with it"
_LISTED = 4


def _some(names: list[str]) -> str:
    return listed(names if len(names) <= _LISTED else [*names[: _LISTED - 1], f"{len(names) - _LISTED + 1} more"])


def _of_width(values: list[Rows], width: int) -> list[Rows]:
    return [rows for rows in values if rows.values.shape[-1] == width]


def _stream_and_output(norm: Call, width: int) -> tuple[Rows, Rows]:
    """A fused norm adds its two inputs up, and returns that sum too, either before or after its own output."""
    inputs, outputs = _of_width(norm.inputs, width), _of_width(norm.outputs, width)
    terms = [rows.values for rows in inputs if len(rows.tags) == len(inputs[0].tags)]
    stream = replace(inputs[0], values=torch.stack(terms).sum(0)) if len(terms) > 1 else inputs[0]
    if len(outputs) != 2 or any(len(rows.tags) != len(stream.tags) for rows in outputs):
        return stream, outputs[0]
    stream, output = sorted(outputs[::-1], key=lambda rows: float(rows.values.float().dist(stream.values.float())))
    return stream, output


class _Pairer:
    def __init__(self, reference: Model, trace: Trace, names: Mapping[str, str]) -> None:
        self.parts, self.calls = parts_of_reference(reference), calls_of_port(trace)
        self.width = next(part.width for part in self.parts if part.site.role != Role.INNER)
        matrices = {part.site.module: matrix_of(reference.get_submodule(part.site.module)) for part in self.parts}
        self.holders = Holders({name: matrix for name, matrix in matrices.items() if matrix is not None}, trace)
        self.named = named_pairs(names, set(trace.modules), set(dict(reference.named_modules())))
        for name in self.named.keys() & self.holders.of.keys():
            self.holders.of[name] = {self.named[name]}
        self.blocks = {part: self._holders_in(part) for part in self.parts if part.site.role in _BLOCKS}
        self.wide = [call for call in self.calls if _of_width(call.outputs, self.width)]  # as wide as the stream
        self.pairs: dict[Part, Call] = {}

    def _matrices_in(self, block: Part) -> list[Part]:
        inside = [part for part in self.parts if part.site.label.startswith(f"{block.site.label}/")]
        return [part for part in inside if part.site.module in self.holders.of]

    def _holders_in(self, block: Part) -> set[str]:
        return {module for part in self._matrices_in(block) for module in self.holders.of[part.site.module]}

    def pair_by_name(self) -> None:
        """A module that is named for several of the reference's gives them its calls in turn."""
        for part in self.parts:
            if part.site.role != Role.INNER and (name := self.named.get(part.site.module)):
                free = [call for call in self.wide if call.site.module == name and call not in self.pairs.values()]
                if not free or (part.site.role == Role.NORM and not _of_width(free[0].inputs, self.width)):
                    raise LabError(f"names pairs {name} with {part.site.module}, but their values have other shapes.")
                self.pairs[part] = free[0]

    def pair_embedding(self) -> None:
        lookups = [call for call in self.wide if not call.inputs and call.site.module in self.holders.in_port]
        for part in self.parts:
            if part.site.role == Role.EMBEDDING and lookups:
                holders = self.holders.of.get(part.site.module, set())
                self.pairs.setdefault(part, max(lookups, key=lambda call: call.site.module in holders))

    def pair_norms(self) -> None:
        """In order. If one side has more of them, the blocks that hold the same weights show which are left over."""
        norms = [call for call in self.wide if call.site.role == Role.NORM and _of_width(call.inputs, self.width)]
        norms = [call for call in norms if not any(each is not call and each.contains(call) for each in norms)]
        norms = [call for call in norms if call not in self.pairs.values()]
        wanted = [part for part in self.parts if part.site.role in (Role.NORM, Role.INNER) and part not in self.pairs]
        wanted = [part for part in wanted if part.width == self.width and part.site.module not in self.holders.of]
        if len(norms) == len(wanted):
            self.pairs |= zip(wanted, norms, strict=True)
            return
        block_of = {module: block for block, modules in self.blocks.items() for module in modules}
        last_calls = {block_of[call.site.module]: call for call in self.calls if call.site.module in block_of}
        ours = [part for part in self.parts if part in wanted or part in self.blocks]
        theirs = [call for call in self.calls if call in norms or call in last_calls.values()]
        our_marks = [part if part in self.blocks else None for part in ours]
        their_marks = [None if call in norms else block_of[call.site.module] for call in theirs]
        for first, second, size in SequenceMatcher(None, our_marks, their_marks, autojunk=False).get_matching_blocks():
            matched = zip(ours[first : first + size], theirs[second : second + size], strict=True)
            self.pairs |= {part: call for part, call in matched if part in wanted}

    def _could_be(self, block: Part, call: Call, norms: list[Call]) -> bool:
        """A block has a matrix, and neither the stream, nor a norm of the stream, nor the layer's other block."""
        inside = {module for module in self.holders.in_port if is_within(module, call.site.module)}
        layer = block.site.label.partition("/")[0]
        others = [other for other in self.blocks if other != block and other.site.label.startswith(f"{layer}/")]
        has_others = any(inside & (self.blocks[other] - self.blocks[block]) for other in others)
        takes_the_stream = len(_of_width(call.inputs, self.width)) > 1
        is_plain = not (has_others or takes_the_stream or any(map(call.contains, norms)))
        return bool(inside and call.inputs) and is_plain

    def pair_blocks(self) -> None:
        """A block is what ends last between the same two norms. Failing that, it is where its last matrix is."""
        norms = {self.parts.index(part): call for part, call in self.pairs.items() if part.site.role == Role.NORM}
        every_norm = [index for index, part in enumerate(self.parts) if part.site.role == Role.NORM]
        for block in [block for block in self.blocks if block not in self.pairs]:
            index = self.parts.index(block)
            before = norms.get(max((each for each in every_norm if each < index), default=-1))
            after = norms.get(min((each for each in every_norm if each > index), default=-1))
            between = [call for call in self.wide if before and after and before.end < call.end < after.start]
            last = {name for part in self._matrices_in(block)[-1:] for name in self.holders.of[part.site.module]}
            holding = (call for call in self.wide if any(is_within(name, call.site.module) for name in last))
            for calls in (between, holding):
                if found := [call for call in calls if self._could_be(block, call, list(norms.values()))]:
                    self.pairs[block] = found[-1]
                    break

    def inside(self, block: Part) -> dict[Site, tuple[Rows, Rows]]:
        """Each matrix's input and output, in the reference's order of channels. They only say where a fault starts."""
        paired, matrices, found = self.pairs[block], self._matrices_in(block), {}
        start = max((call.end for call in self.pairs.values() if call.end < paired.start), default=0)
        calls = [call for call in self.calls if start < call.end <= paired.end and call.inputs]
        calls = [call for call in calls if call.site.module in self.holders.in_port]
        for part in matrices:
            for call in calls:
                output = call.outputs[0]
                columns = self.holders.columns(part.site.module, call.site.module, output.values.shape[-1])
                if columns is not None:
                    found[part.site] = call.inputs[0], replace(output, values=output.values[:, columns])
        if block.site.role == Role.ATTENTION and matrices and len(calls) > 1:
            # The last matrix is known by its place, whatever its weights. Its input is what the attention kernel gave.
            found.pop(matrices[-1].site, None)
            found[replace(matrices[-1].site, input_join=Join.CONCATENATE)] = calls[-1].inputs[0], calls[-1].outputs[0]
        return found


class Paired(NamedTuple):
    trace: Trace
    modules: dict[str, str]  # the port's name for each paired module of the reference
    unpaired: list[str]
    not_held: list[str]  # the reference's matrices whose rows are nowhere in the port

    def annotate(self, report: Report) -> Report:
        """Say how the port was run and paired. What was not paired is a doubt."""
        remarks = [f"The port was called {self.trace.provenance.get(CALLED)}."]
        if report.location in self.modules:
            remarks.insert(0, f"In the port, {report.location} is {self.modules[report.location]}.")
        if len(self.trace.rows[LOGITS][0].tags) < self.trace.input_ids.numel():
            remarks.append("It returns the last position's logits alone, so its head was judged on those.")
        if shifted := [row["place"] for row in report.rows if row["status"] == OTHER_BOUNDARY]:
            remarks.append(f"Judged through the residual stream, since the port ends them elsewhere: {_some(shifted)}.")
        if self.not_held:
            remarks.append(f"No matrix of the port has the weights of {_some(self.not_held)}.")
        if not self.unpaired:
            return report.adding(remarks=remarks)
        sentence = (
            f"No module of the port was paired with {_some(self.unpaired)}. A small fault there could be missed, and a "
            "large one is placed at what follows. Make each an nn.Module, or say which it is with names={...}."
        )
        coverage = report.coverage + Coverage(dropped=dict.fromkeys(self.unpaired, _UNPAIRED))
        return replace(report, coverage=coverage).adding(doubt("not paired", sentence), remarks=remarks)


def pair(reference: Model, trace: Trace, names: Mapping[str, str] | None) -> Paired:
    pairer = _Pairer(reference, trace, trace.names | checked_names(names))
    refusal = f"Cannot pair {trace.model['model_type']} with the reference"
    not_held = [name for name, holders in pairer.holders.of.items() if not holders]
    if len(not_held) > t.MOST * len(pairer.holders.of) and not pairer.named:
        raise LabError(
            f"{refusal}: it does not hold the weights of {_some(not_held)}. Load the same checkpoint into both, with "
            "the reference in float32. If the port changes its weights on purpose, pair it with names={...}."
        )
    if trace.rows[LOGITS][0].values.shape[-1] == pairer.width != len(reference.get_input_embeddings().weight):
        raise LabError(f"{refusal}: it returns hidden states, and not logits. Apply its head in forward.")
    pairer.pair_by_name()
    pairer.pair_embedding()
    pairer.pair_norms()
    pairer.pair_blocks()
    wanted = [part for part in pairer.parts if part.site.role != Role.INNER]
    paired = [part for part in wanted if part in pairer.pairs]
    if not paired:
        raise LabError(f"{refusal}: none of its submodules was called as an embedding, a norm, attention or an MLP.")
    sites, rows = list(dict.fromkeys(part.site for part in wanted)), {}
    for part in paired:
        call, key = pairer.pairs[part], Key(part.site.label, part.call, "out0")
        output = _of_width(call.outputs, pairer.width)[0]
        if part.site.role == Role.NORM:
            stream, output = _stream_and_output(call, pairer.width)
            rows[key._replace(part="in")] = [stream]
        inside = pairer.inside(part) if part.site.role in _BLOCKS else {}
        for site, (given, made) in inside.items():
            sites.append(site)
            rows |= {Key(site.label, 0, "in"): [given], Key(site.label, 0, "out0"): [made]}
        rows[key] = [output]
    rows[LOGITS] = trace.rows[LOGITS]
    modules = {part.site.module: pairer.pairs[part].site.module for part in paired}
    unpaired = [part.site.module for part in wanted if part not in pairer.pairs]
    return Paired(replace(trace, model=identity(reference.config), sites=sites, rows=rows), modules, unpaired, not_held)
