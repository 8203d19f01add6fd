"""What workloads are made from: prompts, adapters and a picture, for one model."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models import lengths
from aria_tiny_lab.core.models.checkpoint import Checkpoint
from aria_tiny_lab.core.models.features import is_hybrid
from aria_tiny_lab.core.models.prompts import own_or_random
from aria_tiny_lab.core.models.texts import PASSAGES
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.core.workload import Workload
from aria_tiny_lab.tool.check.adapters import Adapter, random_adapter, random_like
from aria_tiny_lab.tool.diagnosis.inputs import ADAPTER, IMAGE
from aria_tiny_lab.tool.tiny.images import ImagePrompt, image_prompt

_RANKS = (8, 4)  # unequal, so that one adapter is padded to the other's


@dataclass
class Inputs:
    checkpoint: Checkpoint
    folder: Path | None = None  # for the adapters' files
    users_adapter: Adapter | None = None
    asked: Sequence[str] = ()  # the workloads that the user named
    block_tokens: int = 0  # the engine's, once it runs
    own_workload: Workload | None = None  # made from the user's request
    lora_targets: Sequence[str] = ()  # the only modules that the engine adapts, if it was told so

    def tokens(self, passage: int, count: int) -> list[int]:
        """Each passage's number gives other tokens from the start."""
        tokens: list[int] = []
        for number in itertools.count(passage):
            if len(tokens) >= count:
                break
            tokens += own_or_random(self.checkpoint, [PASSAGES[number % len(PASSAGES)]], count, seed=number)[0]
        return tokens[:count]

    @cached_property
    def fields(self) -> lengths.Fields:
        return dict(self.checkpoint.text_config.to_dict())

    @property
    def is_hybrid(self) -> bool:
        return is_hybrid(self.checkpoint.text_config)

    @cached_property
    def image(self) -> ImagePrompt:
        return image_prompt(self.checkpoint)

    @cached_property
    def adapters(self) -> dict[str, Adapter]:
        """Two, by their folders."""
        assert self.folder
        config, own = self.checkpoint.config, self.users_adapter
        if own:
            rank = next(rank for rank in reversed(_RANKS) if rank != own.config["r"])
            made = [own, random_like(own, config, rank, seed=0)]
        else:
            made = [random_adapter(config, rank, seed, self.lora_targets) for seed, rank in enumerate(_RANKS)]
        two = [adapter for adapter in made if adapter]
        if not two:
            raise LabError("the lab knows no layer of this model to put random adapters on")
        return {str(adapter.save(self.folder / f"adapter{number}")): adapter for number, adapter in enumerate(two)}

    def attach(self, workload: Workload, trace: Trace) -> None:
        """Give the trace all that the reference needs besides its tokens."""
        for number, folder in workload.adapters.items():
            name, adapter = Path(folder).name, self.adapters[folder]
            trace.requests[number] = replace(trace.requests[number], adapter=name)
            trace.adapters[name] = adapter.config
            trace.attachments |= {f"{ADAPTER}{name}/{key}": weight for key, weight in adapter.weights.items()}
        for number in workload.pictures:
            trace.requests[number] = replace(trace.requests[number], has_image=True)
            trace.attachments |= {IMAGE + name: tensor for name, tensor in self.image.inputs.items()}
