"""Stage 3: is each token one that the settings allow, and do the draws fit them?

The settings are applied in vLLM's order: bans and biases, penalties, temperature, and then min-p, top-k and top-p.
A single draw cannot be wrong, but many can be too unlikely. So the draws are held to some rival settings, each by the
ratio of its likelihood to that of the right settings. If the right ones were used, the chance that a rival is ever R
times as likely is at most 1/R, however many tokens there are. That bounds the false alarms with no measurement.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aria_tiny_lab.tool.findings import Finding, logic_bug
from aria_tiny_lab.tool.request.reading import Request

_GREEDY_BELOW = 1e-5  # vLLM's own limit for the temperature
_FALSE_ALARMS = 1e-6  # for each sequence, and for all of them together
_TEMPERATURE_FACTORS = (0.25, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9, 1.1, 1.25, 1.43, 1.67, 2, 2.5, 3.33, 5)
_COMMON_CUTS = {"top_k": (5, 20, 50), "top_p": (0.5, 0.8, 0.9, 0.95), "min_p": (0.05, 0.1)}  # as servers' defaults
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_RIVALS = 40  # at most, for one sequence
_DECISIVE = math.log(_RIVALS / _FALSE_ALARMS)  # in nats
_MASS_SLACK = 1e-3  # a float32 sum over a whole vocabulary is no more exact than this


@dataclass(frozen=True)
class Sampling:
    """The defaults are those that change nothing."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    @classmethod
    def of(cls, request: Request, models_own: dict[str, Any]) -> "Sampling":
        """What a request leaves out should come from the model's generation_config.json."""
        names = {each.name for each in fields(cls)}
        defaults = {name: value for name, value in models_own.items() if name in names and value is not None}
        return cls(**defaults | request.model_dump(include=names, exclude_none=True))

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW


@dataclass(frozen=True)
class Step:
    """One generated token, and what the sampler had to choose it from."""

    logits: Tensor  # with the banned tokens at minus infinity, and any bias added
    token: int
    prompt: Tensor
    earlier: Tensor  # the tokens that were generated before it
    margin: float  # how far the server's own logits may be from these


def _penalised(step: Step, sampling: Sampling) -> Tensor:
    logits, seen = step.logits.clone(), torch.cat([step.prompt, step.earlier]).unique()
    penalty = sampling.repetition_penalty
    logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    counts = torch.bincount(step.earlier, minlength=len(logits))
    return logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)


def _kept(ranked: Tensor, sampling: Sampling) -> tuple[int, str]:
    """How many of the ranked logits survive, and which setting makes the last cut."""
    if sampling.is_greedy:
        return 1, "temperature"
    count, cut = len(ranked), "min_p"
    if sampling.min_p > 0:
        count = int((ranked >= ranked[0] + sampling.temperature * math.log(sampling.min_p)).sum())
    if 0 < sampling.top_k < count:
        count, cut = sampling.top_k, "top_k"
    if sampling.top_p < 1:
        mass = (ranked[:count] / sampling.temperature).softmax(0).cumsum(0)
        nucleus = int((mass < sampling.top_p).sum()) + 1
        if nucleus < count:
            count, cut = nucleus, "top_p"
    return count, cut


class _Choice(NamedTuple):
    """The sampler's choice at one step, under some settings."""

    logprob: float  # of the token that was returned; minus infinity if they rule it out
    cut: str  # the setting that keeps fewest tokens
    rank: int  # of that token, from 0


class _Ranked:
    """One step's logits, sorted once for all the settings that share their penalties."""

    def __init__(self, step: Step, sampling: Sampling) -> None:
        logits = _penalised(step, sampling)
        self.own, self.values = logits[step.token].item(), logits.sort(descending=True).values
        self.margin = step.margin * max(sampling.repetition_penalty, 1 / sampling.repetition_penalty)
        self.rank = int((self.values > self.own + self.margin).sum())  # the best that it can have on the server
        self.plain_rank = int((self.values > self.own).sum())

    def choice(self, sampling: Sampling, is_doubted: bool = False) -> _Choice:
        """Where rounding could have moved a cut, the token is given the benefit of the doubt, unless `is_doubted`."""
        count, cut = _kept(self.values, sampling)
        most = count
        if not (sampling.is_greedy or is_doubted):
            slack = math.exp(self.margin / sampling.temperature) if self.margin < sampling.temperature else math.e
            top_p = 1 - (1 - sampling.top_p) / slack + _MASS_SLACK
            most, cut = _kept(self.values, replace(sampling, top_p=top_p, min_p=sampling.min_p / slack))
        rank = self.plain_rank if is_doubted else self.rank
        if rank >= most or self.own == -math.inf:
            return _Choice(-math.inf, cut, self.rank)
        if sampling.is_greedy:
            return _Choice(0.0, cut, self.rank)
        total = (self.values[:count] / sampling.temperature).logsumexp(0).item()
        return _Choice(min(self.own / sampling.temperature - total, 0), cut, self.rank)

    def information(self, sampling: Sampling, factors: Sequence[float]) -> list[float]:
        """For each factor on the temperature, how much one draw at it is expected to tell against the right one."""
        kept = self.values[: _kept(self.values, sampling)[0]]
        kept = kept[kept.isfinite()] / sampling.temperature
        right, theirs = kept.log_softmax(0), (kept / torch.tensor(factors)[:, None]).log_softmax(1)
        return torch.linalg.vecdot(theirs.exp(), theirs - right).tolist()


def _rivals(sampling: Sampling) -> dict[tuple[str, float], Sampling]:
    """Each differs in one setting. The temperature is given as a factor, so that requests can be pooled."""
    rivals = {
        ("temperature", each): replace(sampling, temperature=each * sampling.temperature)
        for each in (0, *_TEMPERATURE_FACTORS)
    }
    for name, values in _COMMON_CUTS.items():
        rivals |= {(name, value): replace(sampling, **{name: value}) for value in values}  # type: ignore[arg-type]
    for name in _PENALTIES:
        neutral = getattr(Sampling, name)
        rivals[name, neutral] = replace(sampling, **{name: neutral})
    return rivals


@dataclass
class Draws:
    """The evidence of some sampled tokens: for each rival, the log of how much likelier it makes them."""

    tokens: int = 0
    against: dict[tuple[str, float], float] = field(default_factory=lambda: defaultdict(float))
    expected: dict[float, float] = field(default_factory=lambda: defaultdict(float))  # by a factor on the temperature

    def add(self, other: "Draws") -> None:
        self.tokens += other.tokens
        for rival, evidence in other.against.items():
            self.against[rival] += evidence
        for factor, information in other.expected.items():
            self.expected[factor] += information

    @property
    def better_rival(self) -> tuple[str, float] | None:
        best = max(self.against, key=self.against.__getitem__, default=None)
        return best if best and self.against[best] > _DECISIVE else None

    @property
    def sensitivity(self) -> str:
        seen = [factor for factor, information in self.expected.items() if information > _DECISIVE]
        colder, hotter = [each for each in seen if each < 1], [each for each in seen if each > 1]
        limits = [f"{max(colder):g} times" if colder else "", f"{min(hotter):g} times" if hotter else ""]
        if not seen:
            return f"The {self.tokens} sampled tokens are too few, or too certain, to show a wrong temperature."
        factors = " or ".join(filter(None, limits))
        return f"The {self.tokens} sampled tokens would have shown a temperature of {factors} the right one."


def _source(name: str, request: Request, sampling: Sampling) -> tuple[str, str]:
    """The kind of cause, and where the right value of that setting comes from."""
    value = getattr(sampling, name)
    if getattr(request, name) is not None:
        return "", f"the request's {name} is {value:g}"
    source = f"the request gives no {name}, so it should be the model's own, {value:g}"
    return "server defaults", f"{source}. The server may have defaults of its own"


def _neutralised(sampling: Sampling) -> Iterator[tuple[str, Sampling]]:
    for name in _PENALTIES:
        if getattr(sampling, name) != getattr(Sampling, name):
            yield name, replace(sampling, **{name: getattr(Sampling, name)})


def _not_allowed(step: Step, choice: _Choice, sampling: Sampling, request: Request, where: str) -> Finding:
    if step.logits[step.token] == -math.inf:
        return logic_bug("banned token", f"{where} is one that the request rules out.")
    for name, without in _neutralised(sampling):
        if _Ranked(step, without).choice(without).logprob > -math.inf:
            kind, source = _source(name, request, sampling)
            return logic_bug(kind or "penalty", f"{where} could be chosen only without the {name}, but {source}.")
    kind, source = _source(choice.cut, request, sampling)
    sentence = f"{where} has {choice.rank} likelier tokens ahead of it, and cannot be chosen: {source}."
    return logic_bug(kind or ("wrong token" if sampling.is_greedy else "token not allowed"), sentence, rank=choice.rank)


def misfit(draws: Draws, sampling: Sampling, request: Request, what: str) -> Finding | None:
    if draws.better_rival is None:
        return None
    name, value = draws.better_rival
    kind, source = _source(name, request, sampling)
    fitted = value * sampling.temperature if name == "temperature" else value
    odds = draws.against[name, value] / math.log(10)
    sentence = f"the draws in {what} fit a {name} of {fitted:.2g}, by odds of 10^{odds:.0f} to 1, but {source}."
    return logic_bug(kind or ("temperature" if name == "temperature" else "draws"), sentence, **{name: fitted})


def _draws_of(step: Step, ranked: _Ranked, sampling: Sampling, right: float) -> Draws:
    draws, with_others = Draws(tokens=1), {each: _Ranked(step, each) for _, each in _neutralised(sampling)}
    for name, rival in _rivals(sampling).items():
        if rival != sampling:
            draws.against[name] = with_others.get(rival, ranked).choice(rival, is_doubted=True).logprob - right
    draws.expected.update(zip(_TEMPERATURE_FACTORS, ranked.information(sampling, _TEMPERATURE_FACTORS), strict=True))
    return draws


def judge_steps(
    steps: Sequence[Step], sampling: Sampling, request: Request, tokenizer: Any, what: str
) -> tuple[Finding | None, Draws]:
    """The first fault in one sequence, and its draws, to be pooled with those of other sequences."""
    draws = Draws()
    for number, step in enumerate(steps):
        ranked = _Ranked(step, sampling)
        choice = ranked.choice(sampling)
        if choice.logprob == -math.inf:
            where = f"generated token {number} of {what}, {tokenizer.decode([step.token])!r},"
            return _not_allowed(step, choice, sampling, request, where), draws
        if not sampling.is_greedy:
            draws.add(_draws_of(step, ranked, sampling, choice.logprob))
    return misfit(draws, sampling, request, what), draws


def steered(
    logits: Tensor, earlier: list[int], request: Request, stop_ids: set[int], bad_words: list[list[int]]
) -> Tensor:
    """The logits after the request's bans and biases."""
    logits = logits.clone()
    if request.allowed_token_ids:
        is_allowed = torch.isin(torch.arange(len(logits)), torch.tensor(request.allowed_token_ids))
        logits[~is_allowed] = -math.inf
    for *start, last in bad_words:
        if not start or earlier[-len(start) :] == start:
            logits[last] = -math.inf
    if len(earlier) < request.min_tokens:
        logits[[token for token in stop_ids if token < len(logits)]] = -math.inf
    for token, bias in (request.logit_bias or {}).items():
        if token < len(logits):
            logits[token] += min(max(bias, -100), 100)  # as OpenAI's API limits it
    return logits


def bad_word_ids(request: Request, tokenizer: Any) -> list[list[int]]:
    """vLLM bans a word with a space in front too, if that has as many tokens and starts with another."""
    banned = []
    for word in request.bad_words or ():
        bare, spaced = (tokenizer.encode(each + word.lstrip(), add_special_tokens=False) for each in ("", " "))
        banned += [bare, spaced] if len(spaced) == len(bare) and spaced[:1] != bare[:1] else [bare]
    return list(filter(None, banned))
