"""Mysteries that show only under one workload, or under quantisation. Every experiment is run beforehand."""

import copy
import random
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from aria_tiny_lab.course.bench import Bench
from aria_tiny_lab.course.checker import Feedback
from aria_tiny_lab.course.faults import quantised
from aria_tiny_lab.course.faults.in_vllm import Switches
from aria_tiny_lab.course.faults.subjects import TRAINED, subject
from aria_tiny_lab.course.load_figures import request_name
from aria_tiny_lab.course.page import choices
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.quantisation.grid import Grid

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
# Under each planted fault's name: its cause, and what gives it away.
_IN_VLLM = {
    "batch": ("All requests in a step read the same blocks", "Nothing goes wrong until requests share a step."),
    "chunked": ("A chunk's context is cut to whole blocks", "It starts where a chunk first begins inside a block."),
    "prefix": ("A block's hash ignores what came before it", "A hit was granted for tokens from another position."),
    "reuse": ("A preempted request trusts a block that it lost", "Only the request that was preempted goes wrong."),
    "long": ("Attention has a window that the model lacks", "It starts at a round position, with no other request."),
    "none": (SOUND, "No experiment shows more than rounding."),
}
_IN_WEIGHTS = {
    quantised.shifted_scales: ("Each row has its neighbour's scale", "Each row is a multiple of the right one."),
    quantised.zero_point_off_by_one: ("The zero point is off by one", "Every error has the same sign."),
    quantised.saturation: ("Large weights are clipped", "Only the largest weights are off, and toward zero."),
    None: (SOUND, "Every matrix has the error that its bits predict."),
}


@dataclass(frozen=True, repr=False)
class Case:
    story: str
    experiments: dict[str, str]  # each with its result
    causes: list[str]
    _truth: str
    _tell: str

    def __repr__(self) -> str:
        return self.story

    def submit(self, cause: str) -> Feedback:
        if cause not in self.causes:
            raise LabError(f"The cause must be one of: {'; '.join(self.causes)}.")
        if cause == self._truth:
            return Feedback(True, self._tell)
        return Feedback(False, "Ask what that cause would do in each experiment, and open the one that would show it.")

    def show(self) -> None:
        choices(f"{self.story} Choose an experiment:", self.experiments)
        choices("Open your answer:", {cause: str(self.submit(cause)) for cause in self.causes})


def _of_request(rows: pd.DataFrame) -> str:
    cached, wrong = rows["position"].min(), rows[~(rows["error"] <= WRONG)]
    about = f"{rows['position'].max() + 1} tokens" + (f", {cached} of them from the cache" if cached else "")
    if wrong.empty:
        return f"({about}) is right to {rows['error'].max():.0e}"
    return f"({about}) is wrong from position {wrong['position'].min()}, by up to {wrong['error'].max():.0%}"


def _result(rows: pd.DataFrame) -> str:
    return " ".join(f"{request_name(number)} {_of_request(own)}." for number, own in rows.groupby("request"))


def _hidden(causes: dict, count: int, seed: int) -> list:
    if not 1 <= count <= len(causes):
        raise LabError(f"There are 1 to {len(causes)} cases of this kind, and not {count}.")
    return random.Random(seed).sample(list(causes), count)


def cases_in_vllm(count: int, seed: int) -> list[Case]:
    """One engine serves them all, since each fault has a switch."""
    faults, cases, causes = _hidden(_IN_VLLM, count, seed), [], [cause for cause, _ in _IN_VLLM.values()]
    with (
        Switches() as switches,
        Bench(edits=switches.edits) as vllm,
        vllm.start("llama", list(_EXPERIMENTS)) as running,
    ):
        for number, fault in enumerate(faults, 1):
            with switches.on(fault):
                results = {title: _result(running.play(name)) for name, title in _EXPERIMENTS.items()}
            story = f"Server {number} passed its smoke test, and a user says that some answers are off."
            cases.append(Case(story, results, causes, *_IN_VLLM[fault]))
    return cases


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
            f"Out of line: {(ratios > _OUT_OF_LINE).sum()} of {len(ratios)}. "
            f"The worst is {worst}, with {ratios[worst]:.1f} times the error of plain rounding."
        ),
        "Fit each row of the worst matrix": f"Rows are {scales.min():.2f} to {scales.max():.2f} times the right ones.",
        "Count the signs of its errors": f"{(error > 0).float().mean():.0%} are upward.",
        "Split its errors by the weight's size": (
            f"The largest {large.float().mean():.0%} of the weights hold "
            f"{error[large].square().sum() / error.square().sum():.0%} of the squared error."
        ),
    }


@torch.no_grad()
def quantised_cases(count: int, seed: int) -> list[Case]:
    mistakes, cases, causes = _hidden(_IN_WEIGHTS, count, seed), [], [cause for cause, _ in _IN_WEIGHTS.values()]
    original, ids = subject(TRAINED)
    right, draw = original(ids).logits, random.Random(seed)
    for number, mistake in enumerate(mistakes, 1):
        grid = quantised.INT4 if mistake in (None, quantised.zero_point_off_by_one) else quantised.INT8
        candidate = quantised.quantise(copy.deepcopy(original), grid)
        if mistake:
            name = draw.choice(list(quantised.matrices(original)))
            quantised.matrices(candidate)[name].copy_(mistake(quantised.matrices(original)[name], grid))
        off = _error(candidate(ids).logits, right)
        story = f"Checkpoint {number} is {grid}. Its logits are {off:.0%} from the original's."
        cases.append(Case(story, _weight_results(original, candidate, grid), causes, *_IN_WEIGHTS[mistake]))
    return cases
