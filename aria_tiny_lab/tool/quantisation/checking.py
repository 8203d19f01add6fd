"""What quantisation adds to a check: what it refuses, what it says of it, and the comparison with the original."""

from pathlib import Path

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import Checkpoint, Model, quantization_config_of, resolve
from aria_tiny_lab.core.processes.engine import RunConfig
from aria_tiny_lab.core.traces.contents import identity
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.core.workload import EngineArguments
from aria_tiny_lab.tool.quantisation.declared import marked_on, method_of, usual_scheme
from aria_tiny_lab.tool.quantisation.formats import format_of
from aria_tiny_lab.tool.reference import load_mapped
from aria_tiny_lab.tool.report import Report


def require_original(checkpoint: Checkpoint, original: str | Path) -> None:
    if not quantization_config_of(checkpoint.config):
        raise LabError(f"{checkpoint.name} is not a quantised checkpoint, so it has no original to be compared with.")
    ours, theirs = identity(checkpoint.config), identity(resolve(original, weights=False).config)
    for name in [name for name in ours if ours[name] != theirs.get(name)]:
        raise LabError(f"{original} is not its original: {name} is {theirs.get(name)}, and not {ours[name]}.")


def require_reference(
    checkpoint: Checkpoint, tiny: bool, engine_args: EngineArguments, original: str | Path | None
) -> None:
    """Without an exact reference, sound quantisation would look like a fault."""
    settings, on_load = quantization_config_of(checkpoint.config), engine_args.get("quantization")
    if settings and not tiny:
        format_of(settings)
    if not settings and on_load not in (None, "fp8"):
        raise LabError(f"The lab cannot repeat quantization={on_load}. Use fp8, or a checkpoint that is quantised.")
    if original is not None:
        require_original(checkpoint, original)


def quantisation_notes(config: RunConfig) -> list[str]:
    """There are none if nothing is quantised."""
    if settings := quantization_config_of(config.checkpoint.config):
        grid = usual_scheme(settings).weights
        return [f"The weights are {grid} ({method_of(settings)}), and the reference has them dequantised."]
    if config.engine_args.get("quantization"):
        return ["vLLM rounds the weights to fp8 as it loads them, and so does the reference."]
    return []


def with_original(report: Report, reference: Model, original: str | Path | None, trace: Trace) -> Report:
    """Judge a quantised reference's own weights. Their cost is measured on the trace's tokens."""
    declared = marked_on(reference)
    if declared is None:
        return report
    if original is None:
        unjudged = "Whether the weights are a sound rounding was not judged: that needs --original."
        return report.adding(remarks=[unjudged])
    from aria_tiny_lab.tool.quantisation.judge import logprobs_of, weights_of, with_soundness
    from aria_tiny_lab.tool.quantisation.soundness import judge_rounding

    model = load_mapped(resolve(original), reference.dtype)
    soundness = judge_rounding(weights_of(model), weights_of(reference), declared)
    logprobs = logprobs_of(model, trace), logprobs_of(reference, trace)
    return with_soundness(report, soundness, logprobs, is_declared=True)
