"""Follow each request from the text in to the text out, and blame the first stage that is wrong.

Each stage is judged on what the server really handed it. So a wrong prompt does not make the model look wrong too.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import Checkpoint, Model
from aria_tiny_lab.core.models.features import has_experts
from aria_tiny_lab.core.models.prompts import MAX_TOKENS
from aria_tiny_lab.core.progress import progress, quiet_transformers
from aria_tiny_lab.core.reply import UNKNOWN, Known, Reply
from aria_tiny_lab.tool.findings import Coverage, Finding, Verdict, doubt
from aria_tiny_lab.tool.logprobs.documents import Json
from aria_tiny_lab.tool.logprobs.judge import compare_logprobs
from aria_tiny_lab.tool.logprobs.replies import sequences
from aria_tiny_lab.tool.logprobs.sampler import judge_returned_ids
from aria_tiny_lab.tool.logprobs.side import TOP
from aria_tiny_lab.tool.logprobs.thresholds import CONFIDENT_LEAD, FLOAT32_STEP
from aria_tiny_lab.tool.report import Report
from aria_tiny_lab.tool.request import parser, sampler, text
from aria_tiny_lab.tool.request.prompt import Prompt, Prompter, judge_prompt, prompt_used
from aria_tiny_lab.tool.request.reading import Request, request_of

STAGES = PROMPT, MODEL, SAMPLER, TEXT, PARSER = "prompt", "model", "sampler", "text", "parser"
DOES_NOT_APPLY, NOT_JUDGED = "does not apply", "not judged"
# Fields that change neither the tokens nor the text.
_HARMLESS = [
    "logprobs",
    "top_logprobs",
    "prompt_logprobs",
    "return_token_ids",
    "return_tokens_as_token_ids",
    "stream_options",
    "user",
    "metadata",
    "store",
    "service_tier",
    "request_id",
    "priority",
    "cache_salt",
    "cache_prompt",
]
_ASKS_FOR_NOTHING: tuple[object, ...] = (False, "", [], {}, {"type": "text"})
_ASK_FOR_IDS = 'Ask with "return_token_ids": true, and with logprobs'


@dataclass(frozen=True)
class Exchange:
    """One request and its reply, as JSON, so that a trace can carry it."""

    request: Json
    reply: list[Json]  # one body, or the chunks of a stream
    prefill: list[Json] = field(default_factory=list)  # the reply to a request for the logprobs of the prompt
    context: int | None = None  # the most tokens that the server takes
    has_adapter: bool = False


@dataclass
class _Sequence:
    """One choice of one reply."""

    what: str
    request: Request
    reply: Reply
    prompt: Prompt
    tokens: list[int]  # those that were generated; none if the reply does not show them

    @property
    def listed(self) -> list[Known]:
        """The server's logprobs for each generated token, if it gave them for all."""
        known = self.reply.logprobs[len(self.reply.tokens) - len(self.reply.generated) :]
        return known if len(known) == len(self.tokens) else []


class _Judge:
    def __init__(self, checkpoint: Checkpoint, network: Model, compare: Callable[..., Report]) -> None:
        self.checkpoint, self.network, self.compare = checkpoint, network, compare
        self.prompter = Prompter(checkpoint)
        self.tokenizer = self.prompter.tokenizer
        self.findings: dict[str, list[Finding]] = {}  # by stage, for each that applied
        self.pairs: list[tuple[Reply, Reply]] = []  # of logprobs, with the reference's first
        self.places: list[
            tuple[str, int]
        ] = []  # for each pair: its name, and the position of the first generated token
        self.draws, self.seeds = sampler.Draws(), set[int | None]()
        self.last_sampled: tuple[sampler.Sampling, Request] | None = None

    def _add(self, stage: str, *findings: Finding | None) -> None:
        self.findings.setdefault(stage, []).extend(each.at(stage, each.site) for each in findings if each)

    def _not_judged(self, stage: str, what: str, why: str) -> None:
        self._add(stage, doubt(NOT_JUDGED, f"The {stage} stage of {what} was not judged: {why}."))

    @cached_property
    def _models_own(self) -> dict[str, Any]:
        """The sampling settings and stop tokens that the model's makers give."""
        file = self.checkpoint.folder / "generation_config.json"
        return dict(json.loads(file.read_bytes())) if file.exists() else {}

    def _stop_ids(self, request: Request) -> set[int]:
        own = self._models_own.get("eos_token_id", getattr(self.checkpoint.text_config, "eos_token_id", None))
        eos = {*(own if isinstance(own, list) else [own]), self.tokenizer.eos_token_id} - {None}
        return {*request.stop_token_ids, *(() if request.ignore_eos else eos)}

    def _generated(self, reply: Reply) -> list[int]:
        """Tokens that are known only by their text count if each of those texts is one token."""
        assert reply.answer
        if reply.answer.token_ids:
            return list(reply.answer.token_ids)
        tokens = [reply.tokens[at] for at in reply.generated]
        ids = [
            [token] if isinstance(token, int) else self.tokenizer.encode(token, add_special_tokens=False)
            for token in tokens
        ]
        return [each[0] for each in ids] if all(len(each) == 1 for each in ids) and not reply.merged else []

    @torch.no_grad()
    @quiet_transformers()
    def _logits(self, prompt: Prompt, tokens: list[int]) -> Tensor:
        """[positions, vocabulary]: the prediction of each token but the prompt's first."""
        ids = torch.tensor([prompt.ids + tokens[:-1]])
        if ids.shape[1] > MAX_TOKENS or ids.max() >= self.checkpoint.text_config.vocab_size:
            raise LabError(
                f"A reply has over {MAX_TOKENS} tokens with its prompt, or tokens that {self.checkpoint.name} lacks."
            )
        pixels = {}
        for name, value in prompt.pixels.items():
            is_by_token = value.shape == (1, len(prompt.ids))
            value = torch.nn.functional.pad(value, (0, len(tokens) - 1)) if is_by_token else value
            pixels[name] = value.to(self.network.dtype) if value.is_floating_point() else value
        return self.network(input_ids=ids, use_cache=False, **pixels).logits[0].float()

    def _keep_pair(
        self, what: str, first: int, logits: Tensor, listed: list[Known], names: dict, is_decoded: bool
    ) -> None:
        """The reference lists its own best tokens, and those that the server lists."""
        ours: list[Known] = []
        for row, known in zip(logits.log_softmax(-1), listed, strict=True):
            ids = [
                *row.topk(min(TOP, len(row))).indices.tolist(),
                *(each for each in known if isinstance(each, int) and 0 <= each < len(row)),
            ]
            ours.append(dict(zip(ids, row[ids].tolist(), strict=True)))
        our_names: dict = {token: self.tokenizer.decode([token]) for known in ours for token in known}
        reference = Reply([UNKNOWN] * len(ours), ours, names=our_names)
        self.pairs.append((reference, Reply([UNKNOWN] * len(listed), listed, names=names, is_decoded=is_decoded)))
        self.places.append((what, first))

    def _steps(self, sequence: _Sequence, logits: Tensor) -> Iterator[sampler.Step]:
        """The server's own logprobs stand in for the reference's, wherever it lists them by id."""
        request, prompt = sequence.request, torch.tensor(sequence.prompt.ids)
        stop_ids, bad_words = (
            self._stop_ids(request.model_copy(update={"ignore_eos": False})),
            sampler.bad_word_ids(request, self.tokenizer),
        )
        for number, (row, token) in enumerate(zip(logits, sequence.tokens, strict=True)):
            known = sequence.listed[number] if sequence.listed and sequence.reply.is_by_id else {}
            known = {each: value for each, value in known.items() if value > -torch.inf}
            margin, row = CONFIDENT_LEAD, row.clone()
            if known:
                errors = torch.tensor(list(known.values())) - row.log_softmax(-1)[list(known)]
                row[list(known)] += errors
                margin = 2 * errors.abs().max().item() + FLOAT32_STEP
            earlier = sequence.tokens[:number]
            row = sampler.steered(row, earlier, request, stop_ids, bad_words)
            yield sampler.Step(row, token, prompt, torch.tensor(earlier, dtype=torch.long), margin)

    def _judge_sampler(self, sequence: _Sequence, logits: Tensor) -> None:
        request = sequence.request
        unknown = [
            name
            for name, value in (request.model_extra or {}).items()
            if name not in _HARMLESS and value not in _ASKS_FOR_NOTHING
        ]
        unknown += ["tool_choice"] * (request.tool_choice not in (None, "auto", "none"))
        if unknown:
            self._not_judged(
                SAMPLER, sequence.what, f"the lab does not know what {unknown[0]!r} does to the choice of a token"
            )
            return
        sampling = sampler.Sampling.of(request, self._models_own)
        fault, draws = sampler.judge_steps(
            list(self._steps(sequence, logits)), sampling, request, self.tokenizer, sequence.what
        )
        self._add(SAMPLER, judge_returned_ids(sequence.reply, sequence.what), fault)
        if draws.tokens and (request.seed is None or request.seed not in self.seeds or request.n > 1):
            self.draws.add(draws)  # requests with one seed share their random numbers, so only the first is pooled
            self.seeds.add(request.seed)
            self.last_sampled = sampling, request

    def _judge_delivery(self, sequence: _Sequence, context: int | None) -> None:
        request, answer, what = sequence.request, sequence.reply.answer, sequence.what
        assert answer
        spelling = text.Spelling(self.tokenizer, request, sequence.prompt.ids, sequence.tokens, self._stop_ids(request))
        self._add(TEXT, text.judge_stop(spelling, answer, context, what))
        if answer.text is None and not answer.tool_calls:
            self._not_judged(TEXT, what, "the reply has no text")
            return
        raw, misspelt = spelling.right_texts(specials=True)[0], text.judge_text(spelling, answer.text or "", what)
        was_parsed = answer.tool_calls or answer.reasoning or (misspelt and parser.split_thinking(raw))
        if request.messages and (was_parsed or parser.is_marked_call(raw, request)):
            self._add(PARSER, parser.judge_parsed(raw, answer, request, what))
        else:
            self._add(TEXT, misspelt)

    def _judge_sequence(self, sequence: _Sequence, exchange: Exchange, prefill: list[Known]) -> None:
        what, start = sequence.what, len(sequence.prompt.ids) - 1
        if not sequence.tokens:
            for stage in (MODEL, SAMPLER, TEXT, *[PARSER] * bool(sequence.request.tools)):
                self._not_judged(stage, what, f"the reply does not say which tokens were generated. {_ASK_FOR_IDS}")
            return
        logits = self._logits(sequence.prompt, sequence.tokens)
        if prefill and len(prefill) == start:
            self._keep_pair(what, start, logits[:start], prefill, {}, is_decoded=False)
        if sequence.listed:
            self._keep_pair(what, 0, logits[start:], sequence.listed, sequence.reply.names, is_decoded=True)
        else:
            self._not_judged(MODEL, what, "the reply does not have the logprobs of all its tokens")
        self._judge_sampler(sequence, logits[start:])
        self._judge_delivery(sequence, exchange.context)

    def add(self, exchange: Exchange, name: str) -> None:
        request, replies = request_of(exchange.request), sequences(exchange.reply, f"The reply to {name}")
        choices = [reply for reply in replies if reply.answer]
        if len(choices) != request.n * max(len(request.prompts), 1):
            raise LabError(f"The reply to {name} has {len(choices)} choices, so it answers another request.")
        scored = [
            reply for reply in sequences(exchange.prefill, f"The reply to {name}") + replies if reply.holds_prompt
        ]
        for number, reply in enumerate(choices):
            what = f"choice {number} of {name}" if len(choices) > 1 else name
            right = self.prompter.prompts(request, exchange.request, number // request.n)
            prompt = prompt_used(right, reply)
            fault = judge_prompt(right, reply, self.tokenizer, bool(request.messages), what)
            self._add(PROMPT, fault)
            if not (reply.prompt_ids or reply.prompt_length or fault):
                self._not_judged(PROMPT, what, f"the reply has neither its tokens nor their number. {_ASK_FOR_IDS}")
            if fault and (prompt.pixels or not reply.prompt_ids):  # then the model's real input is not known
                continue
            prefill = scored[0].logprobs[1 : len(prompt.ids)] if scored and number == 0 and scored[0].is_by_id else []
            self._judge_sequence(_Sequence(what, request, reply, prompt, self._generated(reply)), exchange, prefill)

    def _placed(self, finding: Finding, report: Report) -> Finding:
        """A fault in the logprobs, with its first position in the request's own terms."""
        row = next((row for row in report.rows if row["status"] == "fault"), None)
        if not (finding.is_fault and row):
            return finding
        what, first = self.places[row["sequence"]]
        token = f"token {row['position'] + 1} of the prompt" if first else f"generated token {row['position']}"
        return replace(finding, site=f"{token} of {what}", numbers={**finding.numbers, "first": row["position"]})

    def report(self) -> Report:
        logits = self.compare(*zip(*self.pairs, strict=True)) if self.pairs else Report()
        if self.pairs:
            self._add(MODEL, *(self._placed(finding, logits) for finding in logits.findings))
        if self.last_sampled:
            self._add(SAMPLER, sampler.misfit(self.draws, *self.last_sampled, "all the requests together"))
        if logits.verdict.is_fault and any(each.is_fault for each in self.findings.get(SAMPLER, ())):
            self.findings[SAMPLER] = [doubt(NOT_JUDGED, "The sampler was not judged, since its logits are wrong.")]
        stages = {stage: _outcome(self.findings.get(stage)) for stage in STAGES}
        remarks = [
            "The stages of the request gave: " + "; ".join(f"{name}, {each}" for name, each in stages.items()) + "."
        ]
        remarks += [self.draws.sensitivity] * bool(self.draws.tokens)
        remarks += logits.remarks if not logits.verdict.is_fault else []
        findings = [finding for stage in STAGES for finding in _first_of_each_kind(self.findings.get(stage, []))]
        return Report(findings, logits.coverage, remarks, logits.rows, stages=stages)


def _first_of_each_kind(findings: list[Finding]) -> list[Finding]:
    first: dict[str | None, Finding] = {}
    for finding in findings:
        first.setdefault(finding.kind, finding)
    return list(first.values())


def _outcome(findings: list[Finding] | None) -> str:
    if findings is None:
        return DOES_NOT_APPLY
    report = Report(findings, Coverage(comparisons=1))
    if report.doubt and report.doubt.kind == NOT_JUDGED:
        return NOT_JUDGED
    return "sound" if report.verdict == Verdict.NOISE else str(report.verdict)


def judge_exchanges(
    checkpoint: Checkpoint,
    network: Model,
    exchanges: Sequence[Exchange],
    dtype: str | None = None,
    quantised: bool = False,
    moe: bool = False,
    with_adapter: Callable[[], AbstractContextManager] = nullcontext,
) -> Report:
    """`network` is the checkpoint in transformers, and `dtype` the narrower side's, if it is known."""

    def compare(reference: Sequence[Reply], candidate: Sequence[Reply]) -> Report:
        return compare_logprobs(reference, candidate, dtype, quantised, moe or has_experts(checkpoint.text_config))

    judge = _Judge(checkpoint, network, compare)
    for number, exchange in enumerate(progress(exchanges, "Judging", unit="request", delay=2)):
        with with_adapter() if exchange.has_adapter else nullcontext():
            judge.add(exchange, f"request {number}" if len(exchanges) > 1 else "the request")
    return judge.report()
