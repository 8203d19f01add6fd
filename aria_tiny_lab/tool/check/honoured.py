"""What the user handed in and the run did not cover. Each is a doubt, so the verdict cannot be clean.

How much of the model was covered is measured on the reference, with the tokens that the engine really ran.
"""

import re
from dataclasses import replace

from torch import Tensor

from aria_tiny_lab.core.models import hub, lengths
from aria_tiny_lab.core.models.checkpoint import Checkpoint, Model, model_class, unused_tensors
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.core.workload import EngineArguments
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.findings import Coverage, Finding, doubt
from aria_tiny_lab.tool.quantisation.dequantised import TOWER
from aria_tiny_lab.tool.report import Report
from aria_tiny_lab.tool.tiny.limits import Limit, idle_limits

NOT_HONOURED = "not honoured"

_EAGER = "a check runs no compiled graph"
_TOKENS = "a check hands vLLM token ids, and tries only the checkpoint's own tokenizer. `compare` tries a server's"
_ONE_REVISION = "the lab fetches the main revision itself. Download the one that you want, and give its folder"
# Engine arguments that vLLM accepts and that change nothing in a check, each with the reason.
_WITHOUT_EFFECT = {
    **dict.fromkeys(("compilation_config", "cudagraph_capture_sizes", "max_cudagraph_capture_size"), _EAGER),
    **dict.fromkeys(("tokenizer", "tokenizer_mode", "tokenizer_revision"), _TOKENS),
    **dict.fromkeys(("revision", "code_revision"), _ONE_REVISION),
    "optimization_level": _EAGER,
}
_DEFAULTS: tuple[object, ...] = (None, "auto", "main", 0, {})  # with one of these, an argument asks for nothing
_OWN_MODEL = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModel")

# Tensors that no plain forward pass uses: a draft model's, and constants that old releases of transformers saved.
_NOT_WEIGHTS = re.compile(r"(^|\.)mtp|inv_freq$|masked_bias$|(attn|attention)\.bias$|position_ids$")
_LAYER = re.compile(r"layers\.(\d+)\.")


def not_honoured(sentence: str) -> Finding:
    return doubt(NOT_HONOURED, sentence)


def _own_code(checkpoint: Checkpoint, arguments: EngineArguments) -> list[Finding]:
    """Many checkpoints still name code that transformers has since taken in, under the same name."""
    named = getattr(checkpoint.config, "auto_map", None) or {}
    own = next((str(named[key]) for key in (*_OWN_MODEL, "AutoConfig") if key in named), None)
    ours = model_class(checkpoint.config).__name__
    if own is None:
        return []
    is_taken_in = own.rpartition(".")[2].lower() in (ours.lower(), type(checkpoint.config).__name__.lower())
    if is_taken_in and not arguments.get("trust_remote_code"):
        return []
    sentence = (
        f"The model's own code ({own}) is never run: the reference is transformers' {ours}, "
        "and the lab cannot tell whether the two compute the same."
    )
    return [not_honoured(sentence)]


def _mistral_format(checkpoint: Checkpoint, settings: Settings) -> list[Finding]:
    """Of a hub model, `--tiny` fetches no weights, so there its params.json is the only sign."""
    has_weights = hub.mistral_files(checkpoint.folder) or not checkpoint.is_local
    is_mistrals = has_weights and (checkpoint.folder / hub.MISTRAL_CONFIG).exists()
    if not (settings.tiny and is_mistrals) or settings.engine_args.get("config_format") == "hf":
        return []
    sentence = (
        f"vLLM serves this model from Mistral's own {hub.MISTRAL_CONFIG} and weights, and --tiny shrinks config.json. "
        "Leave out --tiny, or add --engine-arg config_format=hf if that is how you serve it."
    )
    return [not_honoured(sentence)]


def _settings(arguments: EngineArguments, switched_off: list[str]) -> list[Finding]:
    reasons = {name: "vLLM turned it off for this model or this machine" for name in switched_off} | _WITHOUT_EFFECT
    given = [name for name in reasons if arguments.get(name) not in _DEFAULTS]
    return [not_honoured(f"The engine argument {name} was not exercised: {reasons[name]}.") for name in given]


def _overrides(checkpoint: Checkpoint, arguments: EngineArguments) -> list[Finding]:
    """Naming another of vLLM's classes does not change the model."""
    overrides, config = arguments.get("hf_overrides") or {}, checkpoint.config.to_dict()
    if isinstance(overrides, dict):
        changed = {name for name, value in overrides.items() if config.get(name) != value}
        if changed <= {"architectures"}:
            return []
    sentence = "hf_overrides changed the config for vLLM and not for the reference. Put the changed config in a folder."
    return [not_honoured(sentence)]


def doubts_about(checkpoint: Checkpoint, settings: Settings, switched_off: list[str]) -> list[Finding]:
    """`checkpoint` is as the user gave it. `switched_off` are the arguments that the started engine had as False."""
    arguments = settings.engine_args
    of_the_model = _own_code(checkpoint, arguments) + _mistral_format(checkpoint, settings)
    return of_the_model + _overrides(checkpoint, arguments) + _settings(arguments, switched_off)


def _is_of_the_model(name: str, checkpoint: Checkpoint) -> bool:
    """Layers for multi-token prediction are numbered on from the last one."""
    text, layer = checkpoint.text_config, _LAYER.search(name)
    is_draft = layer and int(layer[1]) >= text.num_hidden_layers and getattr(text, "num_nextn_predict_layers", 0)
    is_other_tower = checkpoint.config is text and TOWER.search(name)
    return not (is_draft or is_other_tower or _NOT_WEIGHTS.search(name))


def _unused(checkpoint: Checkpoint, reference: Model) -> list[Finding]:
    names = [name for name in unused_tensors(reference) if _is_of_the_model(name, checkpoint)]
    sentence = f"The reference has no use for {len(names)} of the checkpoint's tensors, such as {names and names[0]}."
    return [not_honoured(f"{sentence} So config.json may not describe the model that was trained.")] if names else []


def _sequences(traces: dict[str, Trace]) -> list[Tensor]:
    """The first sequence without an image, and the longest."""
    rows = [
        ids[is_token.bool()][None]
        for trace in traces.values()
        for ids, is_token, request in zip(trace.input_ids, trace.attention_mask, trace.requests, strict=True)
        if not request.has_image
    ]
    longest = max(rows, key=Tensor.numel, default=None)
    return rows[:1] if longest is None or longest is rows[0] else [rows[0], longest]


def _idle(checkpoint: Checkpoint, reference: Model, traces: dict[str, Trace]) -> list[Limit]:
    """A window that is as long as the model's longest sequence cannot bind in production either."""
    longest, dtype = lengths.longest(checkpoint.text_config.to_dict()), next(iter(traces.values())).dtype
    idle = idle_limits(reference, _sequences(traces), dtype)
    return [limit for limit in idle if not limit.is_window or limit.value < longest]


def with_model_coverage(report: Report, checkpoint: Checkpoint, reference: Model, traces: dict[str, Trace]) -> Report:
    """A real model's limits bind as its weights make them, so an idle one is only named. A tiny model's must bind."""
    doubts = _unused(checkpoint, reference)
    idle = [] if report.verdict.is_fault else _idle(checkpoint, reference, traces)
    if checkpoint.shrunken:
        doubts += [not_honoured(f"The shrunken model lacks {lost}.") for lost in checkpoint.shrunken.lost]
        required = [limit for limit in idle if ("long" in traces if limit.is_window else _sequences(traces))]
        sentence = "The shrunken model gives nearly the same output without {}, so vLLM could ignore it unseen."
        doubts += [not_honoured(sentence.format(limit.name)) for limit in required]
    never_reached = [f"{limit.name}, which these tokens do not reach" for limit in idle]
    return replace(report.adding(*doubts), coverage=report.coverage + Coverage(not_exercised=never_reached))
