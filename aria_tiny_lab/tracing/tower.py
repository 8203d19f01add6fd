"""The sites of a vision tower and its projector. Their rows are patches and not tokens, so they are attachments."""

import re

from torch import Tensor, nn

from aria_tiny_lab.tracing.rows import copy_of
from aria_tiny_lab.tracing.sites import Role, Site

PREFIX = "tower/"
_TOWER = re.compile(r"(^|\.)(vision_tower|vision_model|vision_encoder|visual)(\.|$)")
_PROJECTOR = re.compile(r"(^|\.)(multi_modal_projector|merger|connector|mlp1?_?AR|embed_vision)$")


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
