"""The sites inside an engine's attention and MLP: projections, Q/K norms, the rotary embedding, the router.

Their values are sharded. They are labelled as transformers names them, so a fused layer gives a site for each part.
"""

import itertools
from collections.abc import Iterator

from torch import nn

from aria_tiny_lab.models.parts import is_norm
from aria_tiny_lab.tracing.sites import INSIDE_EXPERTS, Join, Role, Site

ROTARY, ATTENTION_KERNEL = "rotary_emb", "attn"  # modules in an engine, and functions in transformers
ROUTER = "router"
_UNDER_LORA = "base_layer"
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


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
    if attribute in _FUSED and _is_a(module, "ColumnParallelLinear"):
        edges = itertools.accumulate(module.output_partition_sizes, initial=0)  # type: ignore[arg-type]
        for part, columns in zip(_FUSED[attribute], itertools.pairwise(edges), strict=False):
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
