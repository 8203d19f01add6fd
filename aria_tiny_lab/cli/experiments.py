"""The commands that reproduce the two incidents."""

import json
import time
from argparse import Namespace
from typing import NoReturn

import pandas as pd

from aria_tiny_lab.cli.output import Result, deliver
from aria_tiny_lab.cli.parser import given_text
from aria_tiny_lab.core.devices import DTYPES, device_for, device_name
from aria_tiny_lab.core.dtypes import dtype_name
from aria_tiny_lab.core.errors import LabError, printable
from aria_tiny_lab.core.models.checkpoint import Checkpoint, resolve
from aria_tiny_lab.core.models.texts import PROMPTS
from aria_tiny_lab.core.versions import provenance
from aria_tiny_lab.incidents import aria, rms_norm  # their figures import matplotlib only when they are drawn
from aria_tiny_lab.incidents.aria.engine import LabEngine
from aria_tiny_lab.incidents.aria.experiment import divisible, sweep as sweep_sizes
from aria_tiny_lab.incidents.aria.fix import set_fixed
from aria_tiny_lab.incidents.aria.model import tiny_aria
from aria_tiny_lab.incidents.rms_norm import experiment as drifting
from aria_tiny_lab.incidents.rms_norm.model import tiny_mixtral
from aria_tiny_lab.vllm_engine.engine import VllmEngine


def _columns(frame: pd.DataFrame, formats: dict[str, str]) -> list[str]:
    """The columns in `formats` as aligned lines. Text goes on the left, and numbers on the right."""
    parts = []
    for name, pattern in formats.items():
        cells = [name, *(printable(pattern.format(value)) for value in frame[name])]
        pad = str.rjust if pd.api.types.is_numeric_dtype(frame[name]) else str.ljust
        parts.append([pad(cell, max(map(len, cells))) for cell in cells])
    return ["  ".join(row).rstrip() for row in zip(*parts, strict=True)]


def _vllm(options: Namespace) -> VllmEngine:
    return VllmEngine(
        dict(options.engine_args or ()), vllm=options.vllm, python=options.python, kernels=options.kernels
    )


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
    text = given_text(options)
    with _vllm(options) if options.engine == "vllm" else LabEngine() as engine:
        dtype = DTYPES.get(options.dtype)
        table = sweep_sizes(engine, options.model, options.tp, dtype, options.prompt, text, options.new_tokens)
    about, facts = table.attrs["provenance"], table.attrs
    formats = {"tp": "{}", "variant": "{}", "perplexity": "{:.2f}", "top1_agreement": "{:.1%}", "kl": "{:.4f}"}
    lines = [
        f"{about['model']} in {about['dtype']}, engine {about['engine']}, measured on {about['device']}",
        f"{facts['scored_tokens']} tokens scored. The text continues {facts['prompts'][0]!r}.",
        "",
        *_columns(table, formats | {"text": "{!r}"}),
        *facts["notes"],
    ]
    data = {"rows": table.to_dict("records")} | {str(key): value for key, value in facts.items()}
    return Result(lines, data, lambda: aria.coherence_figure(table), tables={"rows": table})


def drift(options: Namespace) -> Result:
    table = drifting.drift(options.model, options.kernel, options.published_input, options.seed)
    about, kernel, native = table.attrs["provenance"], table.attrs["kernel"], table.attrs["native"]
    chain, whole = drifting.first_draw(table, "chain"), drifting.first_draw(table, "model")
    formats = {"norm": "{}"} | dict.fromkeys(drifting.COLUMNS, "{:.6f}") | {"out_n_diff": "{}"}
    start = "the published input" if options.published_input else f"seed {options.seed}"
    lines = [
        f"{kernel} ({about['kernels'][kernel]}) against {native} ({about['kernels'][native]})",
        f"{kernel}: {table.attrs['about']}.",
        f"{about['model']}, {table.attrs['label']} on {table.attrs['ran_on']}",
        "",
        f"The norms alone, h = norm(h) + h, from {start}:",
        *_columns(chain, formats),
    ]
    data = {"rows": chain.to_dict("records"), "model_rows": whole.to_dict("records"), "provenance": about}
    data |= {"kernel": kernel, "native": native, "about": table.attrs["about"]}
    if options.published_input and table.attrs["comparable"]:
        data["published_cells"] = int(drifting.cells_matched(chain).to_numpy().sum())
        lines.append(f"{data['published_cells']} of these 20 cells equal those published in vllm#36101.")
    lines += ["", "The whole model, on random tokens:", *_columns(whole, formats | {"out_relative_median": "{:.2%}"})]
    tables = {"rows": chain, "model_rows": whole, "all_seeds": table}
    return Result(lines, data, lambda: rms_norm.drift_figure(table), tables=tables)


def serve(options: Namespace) -> NoReturn:
    with _vllm(options) as engine:
        checkpoint, device = divisible(engine, options.model, [options.tp]), engine.device(options.tp)
        dtype = DTYPES.get(options.dtype) or checkpoint.default_dtype(device)
        on_load = set_fixed if options.fixed else None
        with engine.serve(checkpoint, options.tp, dtype, on_load, options.port) as server:
            body = json.dumps({"prompt": PROMPTS[0], "max_tokens": 30, "temperature": 0})
            lines = [
                f"Serving {checkpoint.label} at TP={options.tp}{', fixed,' * options.fixed} on {server.url}.",
                "Ctrl-C stops it. Try:",
                f"curl {server.url}/v1/completions -H 'Content-Type: application/json' -d '{body}'",
                *engine.notes,
            ]
            about = provenance(device_name(device), checkpoint.label, dtype_name(dtype), 0, engine.kernels)
            about["versions"] |= engine.versions
            deliver(Result(lines, {"url": server.url, "model": server.model, "provenance": about}), options)
            while True:
                time.sleep(1)
                server.require_alive()
