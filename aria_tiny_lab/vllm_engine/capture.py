"""The engine's side of a check, as a program: run workloads in vLLM, and write their trace.

    python -m aria_tiny_lab.vllm_engine.capture RUN.json OUT

So it can run on a GPU box while the diagnosis runs on a laptop. book/trace_format.md describes RUN.json.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from aria_tiny_lab.core.devices import parse_dtype
from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.files import checked, read_text, require_file_writable
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.core.program import exit_with, reporting_errors
from aria_tiny_lab.core.workload import EngineArguments, Workload
from aria_tiny_lab.vllm_engine import launcher
from aria_tiny_lab.vllm_engine.engine import VllmEngine
from aria_tiny_lab.vllm_engine.recording import Plan, record_plans

_MAX_BYTES = 2**24
_Prompt = Annotated[list[NonNegativeInt], Field(min_length=1)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class _Workload(_Strict):
    name: str
    prompts: list[_Prompt] = Field(min_length=1)
    decode_steps: NonNegativeInt = 0
    step_tokens: PositiveInt | None = None


class _RunFile(_Strict):
    format_version: Literal[1]
    model: str
    tp: int = 1
    dtype: str | None = None
    engine_args: EngineArguments = {}
    workloads: list[_Workload] = Field(min_length=1)


def _read_run(path: str) -> _RunFile:
    text = read_text(path, _MAX_BYTES)
    try:
        return checked(_RunFile, json.loads(text))
    except (ValueError, RecursionError) as error:
        raise LabError(f"{path} does not describe a run: {one_line(str(error))}.") from error


def capture(run_file: str, out: str) -> None:
    run = _read_run(run_file)
    require_file_writable(Path(out))
    checkpoint = resolve(run.model, for_vllm=True)
    workloads = [Workload(**each.model_dump()) for each in run.workloads]
    if max(max(prompt) for each in workloads for prompt in each.prompts) >= checkpoint.text_config.vocab_size:
        raise LabError(f"{run_file} has a token beyond the vocabulary of {checkpoint.name}.")
    tokens = max(len(prompt) + each.decode_steps + 1 for each in workloads for prompt in each.prompts)
    plan = Plan("all", lambda live: live.record(*workloads), tokens, is_essential=True)
    with launcher.meeting(Path(out), run.tp), VllmEngine(run.engine_args) as engine:
        config = engine.configure(checkpoint, run.tp, parse_dtype(run.dtype) if run.dtype else None)
        launcher.save(record_plans(engine, config, [plan]).traces[plan.name], Path(out))


@reporting_errors
def run(arguments: Sequence[str]) -> int:
    if len(arguments) != 2:
        raise LabError("Usage: python -m aria_tiny_lab.vllm_engine.capture RUN.json OUT")
    capture(*arguments)
    return 0


if __name__ == "__main__":
    exit_with(lambda: run(sys.argv[1:]))
