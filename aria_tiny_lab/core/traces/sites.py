"""The places at which two models are compared. Two sites are a pair when they have the same label.

Two transformers models are paired by name: every module is a site. An engine's modules have other names, so it is
paired by role: "3/norm" is a norm of layer 3, and "3/attention/q_proj" is inside that layer's attention. The values
inside a block are sharded. They are labelled as transformers names them, so a fused layer gives a site for each part.
Any other PyTorch model is a *port*. It is recorded under its own names, and is given roles when it is diagnosed.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum

from torch import nn

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.parts import FUSED, is_norm, layer_list

ROTARY, ATTENTION_KERNEL = "rotary_emb", "attn"  # modules in an engine, and functions in transformers
ROUTER = "router"
CALLED = "called"  # in the provenance of a port's trace: how its forward method was called
_UNDER_LORA = "base_layer"


class Pairing(StrEnum):
    BY_NAME = "by name"
    BY_ROLE = "by role"
    BY_WEIGHTS = "by weights"  # and by the order of calls


class Role(StrEnum):
    MODULE = "module"
    EMBEDDING = "embedding"
    NORM = "norm"
    ATTENTION = "attention"
    MLP = "mlp"
    INNER = "inner"  # inside attention or an MLP


class Join(StrEnum):
    """How the ranks' shards make the value of the unsharded model."""

    WHOLE = "whole"  # every rank has all of it
    CONCATENATE = "concatenate"  # neighbouring ranks may have copies of one shard, as of a KV head
    SUM = "sum"


@dataclass(frozen=True)
class Site:
    label: str
    module: str  # its name in the model that the site is of
    role: Role
    input_join: Join = Join.WHOLE
    output_join: Join = Join.WHOLE
    columns: tuple[int, int] | None = None  # its part of the output of a fused layer


_BLOCKS = {Role.ATTENTION: r"attn|attention|mixer|mamba|shortconv", Role.MLP: r"mlp|moe|feed_?forward|ffn"}
# What is inside routed experts sees tokens in an order of its own, so experts are judged as a whole.
INSIDE_EXPERTS = re.compile(r"(^|\.)experts\.|\.\d+\.(.+\.)?\d+(\.|$)")


def checked_names(names: Mapping[str, str] | None) -> dict[str, str]:
    if names is None:
        return {}
    if not isinstance(names, Mapping) or not all(isinstance(name, str) for name in (*names, *names.values())):
        raise LabError("names must be a dict from the names of the port's modules to those of the reference's.")
    return dict(names)


def sites_by_name(model: nn.Module) -> list[Site]:
    sites = []
    for name, module in model.named_modules():
        if not name or INSIDE_EXPERTS.search(name):
            continue
        state = itertools.chain(module.parameters(), module.buffers())
        if is_norm(module):
            sites.append(Site(name, name, Role.NORM))
        elif next(state, None) is not None:
            sites.append(Site(name, name, Role.MODULE))
    return sites


def _sites_of_layer(layer: nn.Module, path: str, index: int) -> Iterator[Site]:
    for attribute, child in layer.named_children():
        name, kind = f"{path}.{attribute}", type(child).__name__.lower()
        if isinstance(child, nn.Dropout):  # it is often named after the branch that it follows
            continue
        if is_norm(child):
            yield Site(f"{index}/{Role.NORM}", name, Role.NORM)
        elif "norm" in kind:  # a wrapper around norms and attention
            yield from _sites_of_layer(child, name, index)
        elif attribute == "attn" and hasattr(layer, "o_proj"):
            # The layer holds attention's parts itself, as vLLM's Jamba does, so this is only the kernel.
            yield Site(f"{index}/{Role.ATTENTION}", f"{path}.o_proj", Role.ATTENTION)
        else:
            names = kind if attribute == "mixer" else f"{attribute} {kind}"  # some models call every block a mixer
            roles = [role for role, pattern in _BLOCKS.items() if re.search(pattern, names)]
            if roles:
                yield Site(f"{index}/{roles[0]}", name, roles[0])


def sites_by_role(model: nn.Module) -> list[Site]:
    """The embedding, the norms, and each attention block and MLP. Every rank has the whole of their values."""
    path, layers = layer_list(model)
    trunk = path.rpartition(".")[0]
    embeddings, sites = [], []
    for attribute, child in model.get_submodule(trunk).named_children():
        name = f"{trunk}.{attribute}".lstrip(".")
        if is_norm(child):
            sites.append(Site(str(Role.NORM), name, Role.NORM))
        elif "embedding" in type(child).__name__.lower() and hasattr(child, "weight"):
            embeddings.append(Site(str(Role.EMBEDDING), name, Role.EMBEDDING))
    for index, layer in enumerate(layers):
        sites += _sites_of_layer(layer, f"{path}.{index}", index)
    return embeddings[:1] + sites


def inner_label(block: Site, path: str) -> str:
    """`path` leads from the block to the module. A router goes by two names."""
    return f"{block.label}/{ROUTER if path == 'gate' else path}"


def within_a_layer(label: str) -> str:
    """The same for every layer, as in "attention/o_proj"."""
    return label.partition("/")[2]


def _is_a(module: nn.Module, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(module).__mro__)


def _sites_of(block: Site, path: str, module: nn.Module) -> Iterator[Site]:
    label, name = inner_label(block, path), f"{block.module}.{path}"
    attribute = path.rpartition(".")[2]
    module = getattr(module, _UNDER_LORA, module)
    if attribute in FUSED and _is_a(module, "ColumnParallelLinear"):
        edges = itertools.accumulate(module.output_partition_sizes, initial=0)  # type: ignore[arg-type]
        for part, columns in zip(FUSED[attribute], itertools.pairwise(edges), strict=False):
            yield Site(label.removesuffix(attribute) + part, name, Role.INNER, Join.WHOLE, Join.CONCATENATE, columns)
    elif _is_a(module, "ColumnParallelLinear"):
        yield Site(label, name, Role.INNER, Join.WHOLE, Join.CONCATENATE)
    elif _is_a(module, "RowParallelLinear"):
        if module.reduce_results:
            yield Site(label, name, Role.INNER, Join.CONCATENATE, Join.WHOLE)
        elif not getattr(module, "skip_bias_add", False):  # or the sum would hold the bias once for each rank
            yield Site(label, name, Role.INNER, Join.CONCATENATE, Join.SUM)
    elif _is_a(module, "ReplicatedLinear") or (path == "gate" and isinstance(module, nn.Linear)):
        yield Site(label, name, Role.INNER)
    elif path in (ROTARY, ATTENTION_KERNEL) or is_norm(module):
        yield Site(label, name, Role.INNER, Join.CONCATENATE, Join.CONCATENATE)


def sites_inside(model: nn.Module, block: Site) -> list[Site]:
    if block.role not in (Role.ATTENTION, Role.MLP):
        return []
    sites: list[Site] = []
    # The routed experts may hold the router and the shared experts again, under a second name.
    for path, module in model.get_submodule(block.module).named_modules(remove_duplicate=False):
        if path and not INSIDE_EXPERTS.search(path) and _UNDER_LORA not in path:
            sites += _sites_of(block, path, module)
    return sites
