"""Run a model in real vLLM, record every rank, and diagnose it against transformers."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from aria_tiny_lab.diagnosis.diagnose import diagnose
from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.engines import vllm_platforms
from aria_tiny_lab.engines.base import Running
from aria_tiny_lab.engines.vllm import VllmEngine
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.checkpoint import Checkpoint, resolve
from aria_tiny_lab.models.prompts import PASSAGES, own_or_random
from aria_tiny_lab.models.shrink import parameter_count, tiny_checkpoint
from aria_tiny_lab.parallel.capacity import require_memory
from aria_tiny_lab.provenance import device_name, dtype_name, parse_dtype, provenance
from aria_tiny_lab.tracing.trace import Trace

PREFILL, DECODE_STEPS, TOKENS = 40, 4, 64


def sample_trace(running: Running, checkpoint: Checkpoint) -> Trace:
    return running.trace(own_or_random(checkpoint, PASSAGES[:1], PREFILL)[0][:PREFILL], DECODE_STEPS)


def load_reference(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    return checkpoint.load(dtype, attn_implementation="eager")


def diagnose_in_vllm(engine: VllmEngine, checkpoint: Checkpoint, tp: int, dtype: torch.dtype) -> Report:
    with engine.start(checkpoint, tp, dtype, TOKENS) as running:
        trace = sample_trace(running, checkpoint)
    return diagnose(load_reference(checkpoint, dtype), trace)


def is_fallback(vllm_class: str) -> bool:
    """Whether vLLM ran transformers' code through its Transformers backend, which it does without being asked."""
    return ".transformers." in vllm_class


@contextmanager
def _prepared(
    engine: VllmEngine, model: str | Path, tp: int, dtype: torch.dtype | None, tiny: bool
) -> Iterator[tuple[Checkpoint, torch.dtype, list[str]]]:
    """The checkpoint to run, its dtype, and what it leaves unexercised. Nothing large is fetched in vain."""
    checkpoint = resolve(model, weights=False)
    engine.require_division(checkpoint, tp)
    dtype = dtype or checkpoint.default_dtype(engine.device(tp))
    engine.host(engine.device(tp), dtype)  # it imports vLLM meanwhile
    if tiny:
        with tempfile.TemporaryDirectory(prefix="aria-lab-") as folder:
            small, dropped = tiny_checkpoint(checkpoint, tp, Path(folder))
            yield small, dtype, ["the real weights and sizes (a shrunken stand-in with random weights ran)", *dropped]
    elif getattr(checkpoint.config, "quantization_config", None):
        raise LabError(f"{checkpoint.name} is quantised, so it has no exact reference. Check its code with --tiny.")
    else:
        # The reference is loaded on the CPU once the ranks have gone.
        need = 1.2 * parameter_count(checkpoint.config) * dtype.itemsize + 2**29
        require_memory(checkpoint.name, tp, "cpu", need, 0, "Check its code with --tiny.")
        yield resolve(model), dtype, []


def _never_exercised(checkpoint: Checkpoint, device: str) -> Iterator[str]:
    if device == "cpu" and getattr(checkpoint.text_config, "kv_lora_rank", None):
        yield "the latent KV cache (plain attention ran in its place)"
    if checkpoint.config is not checkpoint.text_config:
        yield "image and audio inputs"
    yield from ("quantisation", "compiled graphs", f"positions past {PREFILL + DECODE_STEPS}")


def check(
    model: str | Path,
    tp: int = 1,
    *,
    dtype: str | torch.dtype | None = None,
    tiny: bool = False,
    engine_args: dict[str, Any] | None = None,
) -> Report:
    """Check `model` in vLLM at tensor-parallel size `tp`. Raises LabError, with the reason, if it cannot run.

    `dtype` defaults to float32 on a CPU and to the checkpoint's own on a GPU. With `tiny`, only config.json is
    fetched, and a shrunken model with random weights is checked. `engine_args` go to `vllm.LLM`.
    """
    asked = parse_dtype(dtype) if dtype else None
    with VllmEngine(engine_args) as engine, _prepared(engine, model, tp, asked, tiny) as (checkpoint, chosen, dropped):
        device = engine.device(tp)
        report = diagnose_in_vllm(engine, checkpoint, tp, chosen)
        at_tp_1 = report.verdict if tp == 1 else None
        if report.verdict.is_fault and tp > 1:
            try:
                with engine.on_one_device([tp]):
                    single = diagnose_in_vllm(engine, checkpoint, 1, chosen)
                at_tp_1, place = single.verdict, f" at {single.location}" if single.location else ""
                shows = "also shows" if at_tp_1.is_fault else "does not show"
                report.notes.append(f"A fault {shows} at TP=1, which gives: {at_tp_1}{place}.")
            except LabError as error:
                report.notes.append(f"TP=1 could not be tried: {error}")

    ran = report.provenance["vllm_class"]
    fallback = " That is its Transformers backend, not a model file of its own." if is_fallback(ran) else ""
    dropped += vllm_platforms.not_exercised(device, chosen, tp, engine.local)
    skipped = dict.fromkeys([*dropped, *_never_exercised(checkpoint, device)])
    report.notes += [f"vLLM ran {ran} at TP={tp}.{fallback}", f"Not exercised: {'; '.join(skipped)}.", *engine.notes]
    more = {"tp": tp, "tiny": tiny, "vllm_class": ran, "verdict_at_tp_1": at_tp_1}
    report.provenance = provenance(device_name(device), checkpoint.label, dtype_name(chosen), 0, engine.kernels, **more)
    return report
