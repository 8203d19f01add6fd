"""The places at which two models are compared. Two sites are a pair when they have the same label.

Two transformers models are paired by name: every module is a site. An engine's modules have other names, so it is
paired by role: "3/norm" is a norm of layer 3, and "3/attention/q_proj" is inside that layer's attention.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from torch import nn

from aria_tiny_lab.models.parts import is_norm, layer_list


class Pairing(StrEnum):
    BY_NAME = "by name"
    BY_ROLE = "by role"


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
