"""The calls of a port's modules, and those of the reference's, in the order in which they ran."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.models.parts import is_norm
from aria_tiny_lab.core.progress import quiet_transformers
from aria_tiny_lab.core.traces.hooks import evaluating, watching
from aria_tiny_lab.core.traces.rows import LOGITS, Rows
from aria_tiny_lab.core.traces.sites import INSIDE_EXPERTS, Role, Site, inner_label, sites_by_role
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.diagnosis.holders import matrix_of


def is_within(module: str, parent: str) -> bool:
    return f"{module}.".startswith(f"{parent}.")


@dataclass(eq=False)
class Call:
    """One call of a port's module. `start` and `end` number its first and last value among all those of the trace."""

    site: Site
    start: int
    end: int = 0
    inputs: list[Rows] = field(default_factory=list)
    outputs: list[Rows] = field(default_factory=list)

    def contains(self, other: "Call") -> bool:
        return self.start <= other.start and other.end <= self.end


def calls_of_port(trace: Trace) -> list[Call]:
    """In the order in which they ended."""
    sites = {site.label: site for site in trace.sites}
    calls: dict[tuple[str, int], Call] = {}
    for number, (key, shards) in enumerate(trace.rows.items()):
        if key != LOGITS:
            call = calls.setdefault((key.label, key.call), Call(sites[key.label], number))
            call.end = number
            (call.inputs if key.part.startswith("in") else call.outputs).append(shards[0])
    return sorted((call for call in calls.values() if call.outputs), key=lambda call: call.end)


@dataclass(frozen=True)
class Part:
    """One call of a module of the reference's."""

    site: Site
    call: int
    width: int  # of its output


class _Order:
    def __init__(self) -> None:
        self.parts: list[Part] = []

    def enter(self, site: Site, call: int, inputs: list[Tensor]) -> None:
        pass

    def leave(self, site: Site, call: int, outputs: list[Tensor]) -> None:
        self.parts += [Part(site, call, output.shape[-1]) for output in outputs[:1]]


def parts_of_reference(reference: Model) -> list[Part]:
    """Those that have a role, and the matrices and norms inside them, in the order in which they end on one token."""
    sites, order = sites_by_role(reference), _Order()
    for block in list(sites):
        for path, module in reference.get_submodule(block.module).named_modules():
            if path and not INSIDE_EXPERTS.search(path) and (is_norm(module) or matrix_of(module) is not None):
                sites.append(Site(inner_label(block, path), f"{block.module}.{path}", Role.INNER))
    token = torch.zeros(1, 1, dtype=torch.long, device=reference.get_input_embeddings().weight.device)
    with evaluating(reference), quiet_transformers(), watching(reference, sites, order):
        reference(input_ids=token, use_cache=False)
    return order.parts


def _expanded(pattern: str, other: str, modules: Iterable[str]) -> dict[str, str]:
    """A star stands for a layer's number."""
    regex = re.compile(re.escape(pattern).replace(r"\*", r"(\d+)"))
    matches = filter(None, map(regex.fullmatch, modules))
    return {match[0]: other.replace("*", match[1]) if match.groups() else other for match in matches}


def named_pairs(names: Mapping[str, str], in_port: set[str], in_reference: set[str]) -> dict[str, str]:
    """The port's module for each of the reference's that `names` mentions. An entry may be written either way round."""
    pairs: dict[str, str] = {}
    for first, second in names.items():
        ways = _expanded(second, first, in_reference), _expanded(first, second, in_reference)
        found = next((way for way in ways if way and in_port.issuperset(way.values())), None)
        if found is None:
            raise LabError(
                f"names pairs {first!r} with {second!r}, but one must be a module that the trace recorded, and the "
                "other a module of the reference. See trace.modules and reference.named_modules()."
            )
        pairs |= found
    return pairs
