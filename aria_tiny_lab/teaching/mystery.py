"""Mystery cases: a seed gives a small model with a hidden fault, or with a change that is harmless."""

import copy
import itertools
import random
from typing import Any

from aria_tiny_lab.errors import LabError
from aria_tiny_lab.faults.cases import CASES, NOISE
from aria_tiny_lab.faults.places import DoesNotApply, Target
from aria_tiny_lab.faults.subjects import LAYERS, SUBJECTS, TRAINED, subject
from aria_tiny_lab.provenance import DTYPES
from aria_tiny_lab.teaching.checker import Feedback
from aria_tiny_lab.verdict import Verdict

_UNBIASED = "The errors are as large as an honest run's, and lean no way."
# What gives each case away.
_TELLS = {
    "routed scale applied twice": "The error is one fixed multiple of the routed experts' output.",
    "top-k not renormalised": "Each token's expert weights shrink by a factor of its own.",
    "RoPE channels paired wrongly": "Position 0 can attend only to itself, so it alone is right.",
    "eps ten times too small": "Each token is scaled a little, and the small ones most: tiny, but a different formula.",
    "positions restart in decoding": "The prefill is right, and every decoded token is wrong.",
    "float16 overflow": "Values beyond 65,504 become infinite, though the formula is right.",
    "router logits in bfloat16": "The router's scores keep 8 significant bits, though the formula is right.",
    "truncating cast": "Every error is under one bfloat16 step, and every one points toward zero.",
    "another chunking of sums": _UNBIASED,
    "another sum order at a tie": "Any token that changes experts does so on a margin within rounding.",
    "eager attention": _UNBIASED,
    "norms that cast once": _UNBIASED,
}
_ONLY_IN_FLOAT32 = ("eps ten times too small", "router logits in bfloat16")  # bfloat16 would hide them


class Mystery:
    """`reference` is trusted, `candidate` is in doubt, and `ids` are tokens for both."""

    def __init__(self, seed: int) -> None:
        draw, self._seed = random.Random(seed), seed
        self._case = case = CASES[draw.choice(list(_TELLS))]
        dtype = "float32" if case.name in _ONLY_IN_FLOAT32 else draw.choice(["float32", "bfloat16"])
        names, layer = [name for name in SUBJECTS if name != TRAINED], draw.randrange(LAYERS)
        for name in itertools.cycle(draw.sample(names, len(names))):
            model, self.ids = subject(name, draw.randrange(2**31))
            self.reference: Any = case.reference(model.to(DTYPES[dtype]), layer)
            self.candidate: Any = copy.deepcopy(self.reference)
            try:
                self._place = case.inject(Target(self.candidate, layer))
            except DoesNotApply:
                continue
            self._about = f"a random {name} stand-in with {LAYERS} layers, in {dtype}"
            break

    def __repr__(self) -> str:
        return f"Mystery {self._seed}: {self._about}. Is the candidate sound?"

    def submit(self, verdict: str, place: str | None = None) -> Feedback:
        """`place` is the module's name, such as "model.layers.1.mlp". Rounding noise has none."""
        if verdict not in list(Verdict):
            raise LabError(f"The verdict must be one of: {', '.join(Verdict)}.")
        name, truth, tell = self._case.name, self._case.verdict, _TELLS[self._case.name]
        if verdict == Verdict.INCONCLUSIVE:
            return Feedback(False, "This case can be decided. Record more, and include some decode steps.")
        if verdict != truth:
            return Feedback(False, f"It is not {'' if verdict == NOISE else 'a '}{verdict}. {tell}")
        if truth == NOISE:
            return Feedback(True, f"The change was harmless: {name}. {tell}")
        # The faulty module counts, and so does a part of it or the block around it, but not the whole layer.
        block = ".".join(str(self._place).split(".")[:4])
        if place in dict(self.reference.named_modules()) and (
            place == block or f"{place}.".startswith(f"{self._place}.")
        ):
            return Feedback(True, f"The fault was: {name}, at {self._place} (after {self._case.source}). {tell}")
        return Feedback(False, f"The verdict is right, but {self._wrong_place(place, block)}. {tell}")

    def _wrong_place(self, place: str | None, block: str) -> str:
        if place not in dict(self.reference.named_modules()) or not place:
            return "the place must be a name from reference.named_modules()"
        if block.startswith(f"{place}."):
            return f"{place} is too wide: name a module inside it"
        return f"the fault does not start in {place}. Find the first module that is wrong on a right input"
