"""The engine's side of a check, as a program: run workloads in vLLM, and write their trace.

    python -m aria_tiny_lab.vllm_engine.capture RUN.json OUT

So it can run on a GPU box while the diagnosis runs on a laptop. book/trace_format.md describes RUN.json.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from aria_tiny_lab.devices import parse_dtype
from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.files import read_text, require_file_writable
from aria_tiny_lab.models.checkpoint import resolve
from aria_tiny_lab.processes.workload import Workload
from aria_tiny_lab.program import exit_with, reporting_errors
from aria_tiny_lab.servers.replies import Json
from aria_tiny_lab.vllm_engine import launcher
from aria_tiny_lab.vllm_engine.engine import VllmEngine

VERSION = 1
_MAX_BYTES = 2**24
_FIELDS = {"format_version": int, "model": str, "tp": int, "dtype": str, "engine_args": dict, "workloads": list}
_WORKLOAD_FIELDS = {"name", "prompts", "decode_steps", "step_tokens"}
_REQUIRED = ("format_version", "model", "workloads")


def _is_count(value: object, least: int = 0) -> bool:
    return type(value) is int and value >= least


def _workload(fields: Json) -> Workload:
    workload = Workload(**fields)
    if unknown := fields.keys() - _WORKLOAD_FIELDS:
        raise ValueError(f"a workload has no field {min(unknown)!r}")
    if not workload.prompts or not all(prompt and all(map(_is_count, prompt)) for prompt in workload.prompts):
        raise ValueError("a workload's prompts must be lists of token ids")
    if not _is_count(workload.decode_steps) or not (workload.step_tokens is None or _is_count(workload.step_tokens, 1)):
        raise ValueError("decode_steps must be 0 or more, and step_tokens 1 or more")
    return workload


def _read_run(path: str) -> tuple[Json, list[Workload]]:
    text = read_text(path, _MAX_BYTES)
    try:
        run = json.loads(text)
        if run["format_version"] != VERSION:
            raise ValueError(f"its format_version is {run['format_version']!r}, and this release reads {VERSION}")
        for name in {*run, *_REQUIRED}:
            if type(run.get(name)) is not _FIELDS.get(name):
                raise ValueError(f"the field {name!r} is unknown, missing or of the wrong type")
        if not run["workloads"]:
            raise ValueError("it has no workload")
        return run, list(map(_workload, run["workloads"]))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise LabError(f"{path} does not describe a run: {one_line(error)}.") from error


def capture(run_file: str, out: str) -> None:
    run, workloads = _read_run(run_file)
    require_file_writable(Path(out))
    checkpoint = resolve(run["model"], for_vllm=True)
    if max(max(prompt) for each in workloads for prompt in each.prompts) >= checkpoint.text_config.vocab_size:
        raise LabError(f"{run_file} has a token beyond the vocabulary of {checkpoint.name}.")
    dtype = parse_dtype(run["dtype"]) if "dtype" in run else None
    tokens = max(len(prompt) + each.decode_steps + 1 for each in workloads for prompt in each.prompts)
    with launcher.meeting(Path(out), run.get("tp", 1)), VllmEngine(run.get("engine_args")) as engine:
        config = engine.configure(checkpoint, run.get("tp", 1), dtype, tokens)
        with engine.launch(config) as live:
            trace = live.record(*workloads)
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        launcher.save(trace, Path(out))


@reporting_errors
def run(arguments: Sequence[str]) -> int:
    if len(arguments) != 2:
        raise LabError("Usage: python -m aria_tiny_lab.vllm_engine.capture RUN.json OUT")
    capture(*arguments)
    return 0


if __name__ == "__main__":
    exit_with(lambda: run(sys.argv[1:]))
