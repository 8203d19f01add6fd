"""Mystery cases: a seed gives a small model with a hidden fault, or with a change that is harmless."""

import copy
import itertools
import random
import re

from aria_tiny_lab.course.checker import Feedback
from aria_tiny_lab.course.faults.case import NOISE
from aria_tiny_lab.course.faults.cases import CASES, DECODE_STEPS
from aria_tiny_lab.course.faults.subjects import LAYERS, SUBJECTS, TRAINED, subject
from aria_tiny_lab.devices import DTYPES
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.models.parts import DoesNotApply, Target
from aria_tiny_lab.models.prompts import random_tokens
from aria_tiny_lab.verdict import Verdict

_UNBIASED = "The errors are as large as a sound run's, and lean no way."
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


def _verdict_named(text: str) -> Verdict:
    """As a person types it: "Logic bug", "a logic-bug." and "LOGIC_BUG" are one verdict."""
    words = [word for word in re.findall("[a-z]+", str(text).lower()) if word != "a"]
    for verdict in Verdict:
        if words and set(words) <= set(verdict.split()):
            return verdict
    raise LabError(f"The verdict must be one of: {', '.join(Verdict)}.")


class Mystery:
    """`reference` is trusted, `candidate` is in doubt, and `ids` are tokens for both.

    `next_ids` continue them. Pass those as `decode_tokens`, so that both models decode the same tokens.
    """

    def __init__(self, seed: int) -> None:
        draw, self._seed = random.Random(seed), seed
        self._case = case = CASES[draw.choice(list(_TELLS))]
        dtype = "float32" if case.name in _ONLY_IN_FLOAT32 else draw.choice(["float32", "bfloat16"])
        names, layer = [name for name in SUBJECTS if name != TRAINED], draw.randrange(LAYERS)
        for name in itertools.cycle(draw.sample(names, len(names))):
            model, self.ids = subject(name, draw.randrange(2**31))
            self.reference: Model = case.reference(model.to(DTYPES[dtype]), layer)
            self.candidate: Model = copy.deepcopy(self.reference)
            try:
                self._place = case.inject(Target(self.candidate, layer))
            except DoesNotApply:
                continue
            self._about = f"a random {name} stand-in with {LAYERS} layers, in {dtype}"
            break
        self.next_ids = random_tokens(model.config.vocab_size, len(self.ids), DECODE_STEPS)

    def __repr__(self) -> str:
        return f"Mystery {self._seed}: {self._about}. Is the candidate sound?"

    def submit(self, verdict: str, place: str | None = None) -> Feedback:
        """`place` is the module's name, such as "model.layers.1.mlp". Rounding noise has none."""
        verdict = _verdict_named(verdict)
        name, truth, tell = self._case.name, self._case.verdict, _TELLS[self._case.name]
        if verdict == Verdict.INCONCLUSIVE:
            return Feedback(False, "This case can be decided. Record more, and include some decode steps.")
        if verdict != truth:
            return Feedback(False, f"It is not {'' if verdict == NOISE else 'a '}{verdict}. {tell}")
        if truth == NOISE:
            return Feedback(True, f"The change was harmless: {name}. {tell}")
        if mistake := self._mistake_in(str(place or "").strip()):
            return Feedback(False, f"The verdict is right, but {mistake}. {tell}")
        return Feedback(True, f"The fault was: {name}, at {self._place} (after {self._case.source}). {tell}")

    def _mistake_in(self, place: str) -> str | None:
        """The faulty module counts, and so does the attention or MLP block around it."""
        block = ".".join(str(self._place).split(".")[:4])
        if place in (self._place, block):
            return None
        if not place or place not in dict(self.reference.named_modules()):
            return "the place must be a name from reference.named_modules()"
        if block.startswith(f"{place}."):
            return f"{place} is too wide: name a module inside it"
        if place.startswith(f"{block}."):
            return f"{place} does its own work rightly. Look at its neighbours, and at the code between them"
        return f"the fault does not start in {place}. Find the first module that is wrong on a right input"
