"""Place a fault that shows in an image's tokens: in the processor, a layer of the tower, or the projector."""

import torch
from torch import Tensor

from aria_tiny_lab.core.traces.engine_recorder import TowerWatcher, tower_sites
from aria_tiny_lab.core.traces.hooks import watching
from aria_tiny_lab.core.traces.rows import Key
from aria_tiny_lab.core.traces.sites import Role
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.diagnosis.evidence import FAULT, Evidence
from aria_tiny_lab.tool.diagnosis.inputs import IMAGE, request_with_image
from aria_tiny_lab.tool.diagnosis.point import Point
from aria_tiny_lab.tool.diagnosis.replay import Pass, Replay, Uncast
from aria_tiny_lab.tool.findings import Finding, logic_bug


def wrong_image_tokens(trace: Trace) -> Finding | None:
    """Both processors were given the same text and picture."""
    number = request_with_image(trace)
    if number is None:
        return None
    theirs = trace.input_ids[number, : trace.requests[number].prompt_length].tolist()
    ours = trace.attachments[f"{IMAGE}input_ids"][0].tolist()
    if ours == theirs:
        return None
    first = next((at for at, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), None)
    first = min(len(ours), len(theirs)) if first is None else first
    counts = f"the engine made {len(theirs)} tokens of the text and image, and transformers {len(ours)}"
    return logic_bug("image tokens", f"{counts}. They part at position {first}.", first=first)


def _collect(replay: Replay, kind: Pass, fault: Point) -> dict[str, Tensor]:
    watcher = TowerWatcher()
    with watching(replay.reference, tower_sites(replay.reference), Uncast(watcher)):
        replay.until(kind, fault)
    return watcher.values


def _is_wrong(exact: Tensor, candidate: Tensor, baseline: Tensor) -> bool:
    def is_fault(exact: Tensor, candidate: Tensor, baseline: Tensor) -> bool:
        point = Point(Key("tower", 0, "out0"), "tower", "output", exact[None], candidate[None])
        return Evidence(point, baseline[None], torch.ones(1, len(exact))).status == FAULT

    # An engine is free to take the patches in another order.
    values = exact, candidate, baseline
    return is_fault(*values) and is_fault(*(each.sort(0).values for each in values))


def place_in_tower(replay: Replay, fault: Point) -> str | None:
    """Only a fault in what enters the first layer can come from there. Nothing in the tower is forced."""
    reference, trace = replay.reference, replay.trace
    first_norm = next((site.label for site in trace.sites if site.role == Role.NORM and "/" in site.label), None)
    if request_with_image(trace) is None or fault.key != Key(first_norm or "", 0, "in"):
        return None
    baseline, exact = (_collect(replay, kind, fault) for kind in (Pass.BASELINE, Pass.EXACT))
    previous = "the pixels"
    for site in tower_sites(reference):
        for part, place in (("in", f"the code between {previous} and {site.module}"), ("out", site.module)):
            name = f"{site.label}:{part}"
            candidate = trace.attachments.get(name)
            if candidate is not None and name in exact and candidate.numel() == exact[name].numel():
                if _is_wrong(exact[name], candidate.reshape(exact[name].shape), baseline[name]):
                    return place
                previous = site.module
    return f"the code between {previous} and the first layer"
