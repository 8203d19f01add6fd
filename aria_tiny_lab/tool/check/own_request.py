"""What a user's own request, and the flags of their own server, add to a check."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from aria_tiny_lab.core.dtypes import dtype_name
from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models import lengths
from aria_tiny_lab.core.models.checkpoint import Checkpoint, Model, quantization_config_of
from aria_tiny_lab.core.models.features import is_hybrid
from aria_tiny_lab.core.models.prompts import MAX_TOKENS, random_tokens
from aria_tiny_lab.core.processes.engine import RunConfig
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.core.workload import Workload, has_fp8_cache
from aria_tiny_lab.tool.check.inputs import Inputs
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.check.workloads import RECIPES
from aria_tiny_lab.tool.diagnosis.inputs import with_adapters
from aria_tiny_lab.tool.logprobs.client import Client
from aria_tiny_lab.tool.logprobs.documents import Json
from aria_tiny_lab.tool.report import Report
from aria_tiny_lab.tool.request.asking import ask_all
from aria_tiny_lab.tool.request.prompt import Prompter
from aria_tiny_lab.tool.request.reading import image_parts, request_of
from aria_tiny_lab.tool.request.stages import MODEL, PROMPT, Exchange, judge_exchanges
from aria_tiny_lab.vllm_engine.engine import VllmEngine

_TRACED_TOKENS, _TRACED_STEPS = 512, 15  # a trace holds every activation. The server's logprobs cover the rest
_UNLIMITED_TOKENS = 256  # for a request that sets no limit, and the most for a tiny model, which never stops
_PATIENCE = 3600  # seconds for one request, since a CPU is slow
_BASE, _ADAPTER = "base", "adapter"  # the names under which the lab's server has the model and an adapter


def _prompt_lengths(checkpoint: Checkpoint, body: Json) -> Iterator[int]:
    request, prompter = request_of(body), Prompter(checkpoint)
    for which in range(max(len(request.prompts), 1)):
        yield from (len(prompt.ids) for prompt in prompter.prompts(request, body, which))


def require_answerable(checkpoint: Checkpoint, settings: Settings) -> None:
    """Before any weight is fetched."""
    for body in settings.requests:
        if settings.tiny and any(image_parts(body)):
            raise LabError("A request's image needs the real vision tower and its processor. Leave out --tiny.")
        if body.get("tools") and "tool_call_parser" not in settings.server_args and body.get("tool_choice") != "none":
            flags = "--enable-auto-tool-choice --tool-call-parser NAME"
            raise LabError(f"The request has tools. After --, give your server's flags, such as {flags}.")
        _fitted(checkpoint, settings, body)


def own_workload(checkpoint: Checkpoint, settings: Settings) -> Workload | None:
    """The first request, greedily. A request with an image is traced as random text: the workload `image` has one."""
    if not settings.requests:
        return None
    body, request = settings.requests[0], request_of(settings.requests[0])
    prompt = Prompter(checkpoint).prompts(request, body)[0]
    longest = settings.engine_args.get("max_model_len") or lengths.longest(checkpoint.text_config.to_dict())
    steps = min(max((request.token_limit or _UNLIMITED_TOKENS) - 1, 1), _TRACED_STEPS)
    ids = (
        random_tokens(checkpoint.text_config.vocab_size, 1, _TRACED_STEPS)[0].tolist() if prompt.pixels else prompt.ids
    )
    return Workload(
        "request",
        [ids[: int(min(_TRACED_TOKENS, longest - 2 * _TRACED_STEPS - 2))]],
        steps,
        allowed_tokens=request.allowed_token_ids,
    )


def _fitted(checkpoint: Checkpoint, settings: Settings, body: Json) -> tuple[Json, int]:
    """The request with a limit on its reply that can be judged, and the context that it then needs."""
    prompt = max(_prompt_lengths(checkpoint, body))
    longest = int(min(lengths.longest(checkpoint.text_config.to_dict()), MAX_TOKENS))
    if prompt >= longest:
        raise LabError(f"A request's prompt has {prompt} tokens, and at most {longest - 1} can be judged. Shorten it.")
    asked = request_of(body).token_limit
    limit = min(asked or _UNLIMITED_TOKENS, _UNLIMITED_TOKENS if settings.tiny else longest, longest - prompt)
    if limit != asked and (asked or "messages" in body):
        body = body | {"max_tokens": limit, "max_completion_tokens": None}
    if settings.lora is not None and settings.adapter_name in (None, body.get("model")):
        body = body | {"model": _ADAPTER}
    return body, prompt + limit


def ask_own_server(engine: VllmEngine, settings: Settings, config: RunConfig, inputs: Inputs) -> list[dict[str, Any]]:
    """Start `vllm serve`, and put the requests to it. Returns the exchanges as JSON."""
    fitted = [_fitted(config.checkpoint, settings, body) for body in settings.requests]
    defaults: dict[str, Any] = {
        "enable_prefix_caching": not is_hybrid(config.checkpoint.text_config)
    }  # as in production
    arguments = {"served_model_name": _BASE} | settings.server_args
    if images := max(len(list(image_parts(body))) for body in settings.requests):
        limits = {"image": images, "video": 0, "audio": 0}
        defaults |= {"language_model_only": False, "limit_mm_per_prompt": limits, "skip_mm_profiling": True}
    if settings.lora is not None:
        defaults |= RECIPES["lora"].needs(inputs)
        arguments["lora_modules"] = [f"{_ADAPTER}={settings.lora}"]
    tokens = max(context for _, context in fitted)
    with engine.serving(
        replace(config, max_tokens=tokens, engine_args=defaults | config.engine_args), arguments
    ) as server:
        client = Client(server.url, "", _PATIENCE, preferred=_BASE)
        adapter = _ADAPTER if settings.lora is not None else None
        return [asdict(exchange) for exchange in ask_all(client, [body for body, _ in fitted], adapter)]


def _with_users_adapter(network: Model, adapted: Trace) -> AbstractContextManager[None]:
    request = replace(adapted.requests[0], adapter=next(iter(adapted.adapters)))
    return with_adapters(network, replace(adapted, requests=[request]))


def with_stages(
    report: Report, exchanges: Sequence[dict[str, Any]], config: RunConfig, adapted: Trace | None, reference: Model
) -> Report:
    """`report` is of the traces, which belong to the model's stage and can say more than its logprobs do.

    `adapted` is the trace of the workload lora, which holds the user's adapter.
    """
    checkpoint = config.checkpoint
    network = reference if reference.dtype == config.dtype else checkpoint.load(config.dtype)
    arguments = config.engine_args
    quantised = bool(
        quantization_config_of(checkpoint.config) or arguments.get("quantization") or has_fp8_cache(arguments)
    )

    saved = [Exchange(**fields) for fields in exchanges]
    if adapted is None:  # if the workload lora failed, the report already says so
        saved = [exchange for exchange in saved if not exchange.has_adapter]
    with_adapter = partial(_with_users_adapter, network, adapted) if adapted else nullcontext
    stages = judge_exchanges(checkpoint, network, saved, dtype_name(config.dtype), quantised, with_adapter=with_adapter)
    before = [finding for finding in stages.findings if finding.place == PROMPT]
    after = [finding for finding in stages.findings if finding.place != PROMPT]
    report = replace(report, stages=stages.stages | ({MODEL: str(report.verdict)} if report.verdict.is_fault else {}))
    joined = report.preceded_by(*before).adding(*after, remarks=stages.remarks)
    return joined if joined.fault is report.fault else replace(joined, trigger=None)
