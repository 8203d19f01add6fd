"""One function a command: from its options to its result."""

import json
import time
from argparse import Namespace
from typing import NoReturn

from aria_tiny_lab.cli.doctor import examine_machine
from aria_tiny_lab.cli.output import Result, columns, deliver
from aria_tiny_lab.diagnosis.check import check as check_model
from aria_tiny_lab.diagnosis.compare import compare as compare_outputs
from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.engines.base import Engine
from aria_tiny_lab.engines.lab import LabEngine
from aria_tiny_lab.engines.vllm import VllmEngine
from aria_tiny_lab.errors import LabError, positive_seconds
from aria_tiny_lab.experiments import drift as drifting
from aria_tiny_lab.experiments.sweep import sweep as sweep_sizes
from aria_tiny_lab.files import read_text
from aria_tiny_lab.kernels.rms_norm import get_kernel
from aria_tiny_lab.models.checkpoint import Checkpoint, resolve
from aria_tiny_lab.models.norms import require_swappable
from aria_tiny_lab.models.prompts import PROMPTS
from aria_tiny_lab.models.tiny_aria import tiny_aria
from aria_tiny_lab.models.tiny_mixtral import tiny_mixtral
from aria_tiny_lab.plots.coherence import coherence_figure
from aria_tiny_lab.plots.drift import drift_figure
from aria_tiny_lab.provenance import DTYPES, device_for, device_name, dtype_name, provenance
from aria_tiny_lab.verdict import Verdict

_TEXT_BYTES = 2**20


def _divisible(engine: Engine, name: str, tps: list[int]) -> Checkpoint:
    """The model, whose weights are fetched only once its config has shown that it can run."""
    engine.require_division(resolve(name, weights=False), *tps)
    return resolve(name)


def doctor(options: Namespace) -> Result:
    return examine_machine()


def model(options: Namespace) -> Result:
    name, fraction, seed = options.name, options.shared_fraction, options.seed
    if fraction is not None and name != "tiny-aria" or seed is not None and name != "tiny-mixtral":
        raise LabError("--shared-fraction is for tiny-aria alone, and --seed for tiny-mixtral.")
    if fraction is not None or seed is not None:
        checkpoint = Checkpoint(name, tiny_aria(fraction) if seed is None else tiny_mixtral(seed))
    else:
        checkpoint = resolve(name)
    about = provenance(device_name(device_for()), checkpoint.label, dtype_name(checkpoint.default_dtype("cuda")), seed)
    data = {"folder": str(checkpoint.folder), "parameters": checkpoint.parameters, "provenance": about}
    return Result([str(checkpoint.folder)], data)


def sweep(options: Namespace) -> Result:
    if options.engine_arg and options.engine != "vllm":
        raise LabError("--engine-arg is for vLLM. Add --engine vllm.")
    text = read_text(options.text, _TEXT_BYTES) if options.text else None
    with VllmEngine(dict(options.engine_arg or ())) if options.engine == "vllm" else LabEngine() as engine:
        checkpoint, dtype = _divisible(engine, options.model, options.tp or []), DTYPES.get(options.dtype)
        table = sweep_sizes(engine, checkpoint, options.tp, dtype, options.prompt, text, options.new_tokens)
    about, facts = table.attrs["provenance"], table.attrs
    formats = {"tp": "{}", "variant": "{}", "perplexity": "{:.2f}", "top1_agreement": "{:.1%}", "kl": "{:.4f}"}
    lines = [
        f"{about['model']} in {about['dtype']}, engine {about['engine']}, measured on {about['device']}",
        f"{facts['scored_tokens']} tokens scored. The text continues {facts['prompts'][0]!r}.",
        "",
        *columns(table, formats | {"text": "{!r}"}),
        *facts["notes"],
    ]
    return Result(
        lines, {"rows": table} | {str(key): value for key, value in facts.items()}, lambda: coherence_figure(table)
    )


def drift(options: Namespace) -> Result:
    kernel = drifting.aiter_or_emulation() if options.kernel is None else get_kernel(options.kernel)
    require_swappable(resolve(options.model, weights=False).config)
    table = drifting.drift(resolve(options.model), kernel, options.published_input, options.seed)
    about, chain, whole = (
        table.attrs["provenance"],
        drifting.first_draw(table, "chain"),
        drifting.first_draw(table, "model"),
    )
    formats = {"norm": "{}"} | dict.fromkeys(drifting.COLUMNS, "{:.6f}") | {"out_n_diff": "{}"}
    start = "the published input" if options.published_input else f"seed {options.seed}"
    lines = [
        f"{kernel.name} ({kernel.origin}; {kernel.about}) against native (emulated)",
        f"{about['model']}, {'measured' if kernel.real else 'emulated'} on {about['device']}",
        "",
        f"The norms alone, h = norm(h) + h, from {start}:",
        *columns(chain, formats),
    ]
    data = {"rows": chain, "model_rows": whole, "provenance": about}
    if options.published_input and table.attrs["comparable"]:
        data["published_cells"] = int(drifting.cells_matched(chain).to_numpy().sum())
        lines.append(f"{data['published_cells']} of these 20 cells equal those published in vllm#36101.")
    lines += ["", "The whole model, on random tokens:", *columns(whole, formats | {"out_relative_median": "{:.2%}"})]
    return Result(lines, data, lambda: drift_figure(table), saved_only={"all_seeds": table})


def serve(options: Namespace) -> NoReturn:
    with VllmEngine(dict(options.engine_arg or ())) as engine:
        checkpoint, device = _divisible(engine, options.model, [options.tp]), engine.device(options.tp)
        dtype = DTYPES.get(options.dtype) or checkpoint.default_dtype(device)
        with engine.serve(checkpoint, options.tp, dtype, options.fixed, options.port) as server:
            body = json.dumps({"prompt": PROMPTS[0], "max_tokens": 30, "temperature": 0})
            lines = [
                f"Serving {checkpoint.label} at TP={options.tp}{', fixed,' * options.fixed} on {server.url}.",
                "Ctrl-C stops it. Try:",
                f"curl {server.url}/v1/completions -H 'Content-Type: application/json' -d '{body}'",
                *engine.notes,
            ]
            about = provenance(device_name(device), checkpoint.label, dtype_name(dtype), 0, engine.kernels)
            deliver(Result(lines, {"url": server.url, "model": server.model, "provenance": about}), options)
            while True:
                time.sleep(1)
                server.require_alive()


def _judged(report: Report) -> Result:
    data = {"verdict": report.verdict, "location": report.location, "cause": report.cause, "notes": report.notes}
    status = 1 if report.verdict.is_fault else 3 if report.verdict == Verdict.INCONCLUSIVE else 0
    figure = report.figure if len(report.table) else None
    return Result(
        repr(report).split("\n"), data | {"provenance": report.provenance}, figure, status, {"table": report.table}
    )


def check(options: Namespace) -> Result:
    arguments = dict(options.engine_arg or ())
    return _judged(
        check_model(options.model, options.tp, dtype=options.dtype, tiny=options.tiny, engine_args=arguments)
    )


def compare(options: Namespace) -> Result:
    text = read_text(options.text, _TEXT_BYTES) if options.text else None
    timeout = positive_seconds(options.timeout, "--timeout")
    return _judged(compare_outputs(options.a, options.b, text, options.model, options.dtype, timeout))
