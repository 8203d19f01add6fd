"""Mysteries: a seed hides one entry of the catalogue, and the reader has to find it."""

import copy
import itertools
import random
import re
from collections.abc import Sequence
from typing import TypeVar

import pandas as pd
import torch
from torch import Tensor

from aria_tiny_lab.core.devices import DTYPES
from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.models.parts import DoesNotApply, Target
from aria_tiny_lab.core.models.prompts import random_tokens
from aria_tiny_lab.course.bench import Bench
from aria_tiny_lab.course.checker import Feedback
from aria_tiny_lab.course.faults import quantised
from aria_tiny_lab.course.faults.catalogue import CATALOGUE, DECODE_STEPS
from aria_tiny_lab.course.faults.fault import NOISE, Fault, InModel, InVllm, InWeights
from aria_tiny_lab.course.faults.in_vllm import Switches
from aria_tiny_lab.course.faults.subjects import LAYERS, SUBJECTS, TRAINED, subject
from aria_tiny_lab.course.figures import request_name
from aria_tiny_lab.course.page import choices
from aria_tiny_lab.tool.findings import Verdict
from aria_tiny_lab.tool.quantisation.grid import Grid

Kind = TypeVar("Kind", bound=Fault)
WRONG = 1e-3  # a relative error of the logits that float32 rounding is far below
SOUND = "Nothing is wrong"
_OUT_OF_LINE = 1.5  # times the error of plain rounding
_EXPERIMENTS = {
    "single": "Send one short request",
    "batch": "Send four requests at about the same time",
    "chunked": "Allow only 8 tokens a step",
    "prefix": "Send five prompts in turn, cut from one text",
    "reuse": "Send three in turn, and preempt the second",
    "long": "Send one long request",
}


def _words(text: object) -> set[str]:
    return set(re.findall("[a-z]+", str(text).lower())) - {"a"}


def _hideable(kind: type[Kind]) -> list[Kind]:
    return [fault for fault in CATALOGUE if isinstance(fault, kind) and fault.tell]


class Puzzle:
    """A story, the experiments that were run on it beforehand, and the `causes` to choose from."""

    def __init__(self, story: str, fault: Fault, causes: Sequence[str], experiments: dict[str, str]) -> None:
        self.story, self.causes, self.experiments, self._fault = story, list(causes), experiments, fault

    def __repr__(self) -> str:
        return self.story

    def _named(self, answer: str) -> str:
        """As a person types it: "Logic bug", "a logic-bug." and "LOGIC_BUG" are one answer."""
        meant = [cause for cause in self.causes if _words(answer) and _words(answer) <= _words(cause)]
        if len(meant) != 1:
            raise LabError(f"The answer must be one of: {'; '.join(self.causes)}.")
        return meant[0]

    def submit(self, cause: str) -> Feedback:
        if self._named(cause) == self._fault.name:
            return Feedback(True, self._fault.tell)
        return Feedback(False, "If that were the cause, which experiment would show it? Open that one, and see.")

    def show(self) -> None:
        choices(f"{self.story} Choose an experiment:", self.experiments)
        choices("Open your answer:", {cause: str(self.submit(cause)) for cause in self.causes})


class Mystery(Puzzle):
    """A puzzle whose experiments the reader runs. `reference` is trusted, `candidate` is in doubt, and `ids` suit both.

    `next_ids` continue them. Pass those as `decode_tokens`, so that both models decode the same tokens.
    """

    def __init__(self, seed: int) -> None:
        draw = random.Random(seed)
        fault = draw.choice(_hideable(InModel))
        dtype = "float32" if fault.needs_float32 else draw.choice(["float32", "bfloat16"])
        names, layer = [name for name in SUBJECTS if name != TRAINED], draw.randrange(LAYERS)
        for name in itertools.cycle(draw.sample(names, len(names))):
            model, self.ids = subject(name, draw.randrange(2**31))
            self.reference: Model = fault.reference(model.to(DTYPES[dtype]), layer)
            self.candidate: Model = copy.deepcopy(self.reference)
            try:
                self._place = fault.inject(Target(self.candidate, layer))
            except DoesNotApply:
                continue
            break
        self.next_ids = random_tokens(model.config.vocab_size, len(self.ids), DECODE_STEPS)
        story = f"Mystery {seed}: a random {name} stand-in with {LAYERS} layers, in {dtype}. Is the candidate sound?"
        super().__init__(story, fault, list(Verdict), {})

    def submit(self, verdict: str, place: str | None = None) -> Feedback:  # type: ignore[override]
        """`place` is the module's name, such as "model.layers.1.mlp". Rounding noise has none."""
        verdict, fault = self._named(verdict), self._fault
        if verdict == Verdict.INCONCLUSIVE:
            return Feedback(False, "There is enough evidence to decide this case. Choose one of the other verdicts.")
        if verdict != fault.verdict:
            return Feedback(False, f"It is not {'' if verdict == NOISE else 'a '}{verdict}. {fault.tell}")
        if verdict == NOISE:
            return Feedback(True, f"The change was harmless: {fault.name}. {fault.tell}")
        if mistake := self._mistake_in(str(place or "").strip()):
            return Feedback(False, f"The verdict is right, but {mistake}. {fault.tell}")
        found = f"The fault was: {fault.name}, at {self._place} (modelled on {fault.source})."
        return Feedback(True, f"{found} {fault.tell}")

    def _mistake_in(self, place: str) -> str | None:
        """The faulty module counts, and so does the attention or MLP block around it."""
        block = ".".join(str(self._place).split(".")[:4])
        if place in (self._place, block):
            return None
        if not place or place not in dict(self.reference.named_modules()):
            return "the place must be a name from reference.named_modules()"
        if block.startswith(f"{place}."):
            return f"{place} contains several modules. Name the one inside it that goes wrong"
        if place.startswith(f"{block}."):
            return f"{place} itself computes correctly. Look at the modules beside it, and the code between them"
        return f"the fault does not start in {place}. Find the first module with a right input and a wrong output"


def _hidden(kind: type[Fault], if_sound: str, count: int, seed: int) -> tuple[list[Fault], list[str]]:
    """Some faults of that kind, among which one case may be sound, and the names of all that they could be."""
    faults = [*_hideable(kind), Fault(name=SOUND, verdict=NOISE, tell=if_sound)]
    if not 1 <= count <= len(faults):
        raise LabError(f"There are 1 to {len(faults)} cases of this kind, and not {count}.")
    return random.Random(seed).sample(faults, count), [fault.name for fault in faults]


def _of_request(rows: pd.DataFrame) -> str:
    cached, wrong = rows["position"].min(), rows[~(rows["error"] <= WRONG)]
    about = f"{rows['position'].max() + 1} tokens" + (f", {cached} of them from the cache" if cached else "")
    if wrong.empty:
        return f"({about}) is right to {rows['error'].max():.0e}"
    return f"({about}) is wrong from position {wrong['position'].min()}, by up to {wrong['error'].max():.0%}"


def _result(rows: pd.DataFrame) -> str:
    return " ".join(f"{request_name(number)} {_of_request(own)}." for number, own in rows.groupby("request"))


def cases_in_vllm(count: int, seed: int) -> list[Puzzle]:
    """One engine serves them all, since each fault has a switch."""
    faults, causes = _hidden(InVllm, "No experiment shows more than rounding.", count, seed)
    puzzles = []
    with (
        Switches() as switches,
        Bench(edits=switches.edits) as vllm,
        vllm.start("llama", list(_EXPERIMENTS)) as running,
    ):
        for number, fault in enumerate(faults, 1):
            with switches.on(fault.switch if isinstance(fault, InVllm) else "none"):
                results = {title: _result(running.play(name)) for name, title in _EXPERIMENTS.items()}
            story = f"Server {number} passed its smoke test, and a user says that some answers are off."
            puzzles.append(Puzzle(story, fault, causes, results))
    return puzzles


def _error(got: Tensor, right: Tensor) -> float:
    return ((got - right).norm() / right.norm()).item()


def _weight_results(original: Model, candidate: Model, grid: Grid) -> dict[str, str]:
    right, got = quantised.matrices(original), quantised.matrices(candidate)
    plain = {name: _error(grid.quantise(weight).values(), weight) for name, weight in right.items()}
    ratios = pd.Series({name: _error(got[name], right[name]) / plain[name] for name in right})
    worst = ratios.round(2).idxmax()
    weight, error = right[worst], got[worst] - right[worst]
    scales = (got[worst] * weight).sum(1) / weight.square().sum(1)
    large = weight.abs() > weight.abs().amax(1, keepdim=True) / 2
    return {
        "Compare each matrix with plain rounding": (
            f"Out of line: {(ratios > _OUT_OF_LINE).sum()} of the {len(ratios)} matrices. "
            f"The worst is {worst}, with {ratios[worst]:.1f} times the error of plain rounding."
        ),
        "Fit each row of the worst matrix": (
            f"Its rows are between {scales.min():.2f} and {scales.max():.2f} times the original rows."
        ),
        "Count the signs of its errors": f"{(error > 0).float().mean():.0%} of its weights were moved upward.",
        "Split its errors by the weight's size": (
            f"The {large.float().mean():.0%} of the weights that are over half as large as their row's largest hold "
            f"{error[large].square().sum() / error.square().sum():.0%} of the squared error."
        ),
    }


@torch.no_grad()
def quantised_cases(count: int, seed: int) -> list[Puzzle]:
    faults, causes = _hidden(InWeights, "Every matrix has the error that its bits predict.", count, seed)
    original, ids = subject(TRAINED)
    right, draw, puzzles = original(ids).logits, random.Random(seed), []
    for number, fault in enumerate(faults, 1):
        candidate = copy.deepcopy(original)
        if isinstance(fault, InWeights):
            grid = fault.grid
            quantised.quantise_wrongly(candidate, fault, draw.choice(list(quantised.matrices(original))))
        else:
            grid = quantised.INT4
            quantised.quantise(candidate, grid)
        off = _error(candidate(ids).logits, right)
        story = f"Checkpoint {number} is {grid}. Its logits differ from the original's by {off:.0%}."
        puzzles.append(Puzzle(story, fault, causes, _weight_results(original, candidate, grid)))
    return puzzles
