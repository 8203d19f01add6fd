"""The child process that holds a `vllm.LLM`, or runs `vllm serve`. Only host processes import this file.

On a CPU each forked rank is a driver, under vLLM's external launcher, so vLLM is imported once for a whole sweep.
On GPUs, or when the user names an executor, there is one driver and vLLM starts its own workers.
"""

import functools
import importlib.metadata
import multiprocessing
import os
import sys
from typing import Any

import numpy as np
from vllm import LLM, SamplingParams
from vllm.model_executor.models import registry

from aria_tiny_lab.engines.replies import Reply
from aria_tiny_lab.engines.vllm_cpu import SWITCH
from aria_tiny_lab.engines.vllm_probe import FIXED, PLACE
from aria_tiny_lab.parallel.collectives import Place
from aria_tiny_lab.tracing.trace import Trace

if os.environ.get(SWITCH) == "1":
    # vLLM inspects each model class in a fresh process, to keep CUDA out of this one. A CPU can save those 10 s.
    registry._run_in_subprocess = lambda inspect: inspect()
    importlib.import_module("aria_tiny_lab.engines.vllm_cpu.worker")
    for module in ("v1.engine.core", "v1.core.sched.scheduler", "model_executor.models.llama"):
        importlib.import_module(f"vllm.{module}")
    # Each rank would read every installed package's entry points three times: a third of a small model's start.
    importlib.metadata.entry_points = functools.cache(importlib.metadata.entry_points)  # type: ignore[assignment]
    for group in ("vllm.general_plugins", "vllm.logits_processors"):
        importlib.metadata.entry_points(group=group)


class Driver:
    def __init__(self, rank: int, place: Place, arguments: dict[str, Any], local: bool, model: dict[str, Any]) -> None:
        if local:
            os.environ[PLACE] = str(place.folder)
        if arguments.get("distributed_executor_backend") == "external_launcher":
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(place.size))
        self.model, self.dtype = model, arguments["dtype"]
        self.llm = LLM(**arguments)

    def _run(self, prompts: list[list[int]], new_tokens: int, **options: Any) -> list[Any]:
        params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, **options)
        return self.llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)

    def probe(self, method: str, *args: Any) -> Any:
        return self.llm.collective_rpc(f"lab_{method}", args=args)[0]

    def set_fixed(self, fixed: bool) -> bool:
        return self.probe("set_fixed", fixed)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        return [list(answer.outputs[0].token_ids) for answer in self._run(prompts, new_tokens)]

    def replies(self, prompts: list[list[int]], new_tokens: int, top: int) -> list[Reply]:
        outputs = [answer.outputs[0] for answer in self._run(prompts, new_tokens, logprobs=top)]
        return [Reply(list(o.token_ids), [{t: e.logprob for t, e in at.items()} for at in o.logprobs]) for o in outputs]

    def logits(self, ids: list[int]) -> np.ndarray | None:
        """Taken from the worker, since the public API would build a Python object for every vocabulary entry."""
        self.probe("watch", False)
        answer = self._run([ids], 1, prompt_logprobs=0)[0]
        logits = self.probe("logits", len(ids))
        if logits is not None:  # hold the short cut to what the public API said
            public = [at[token].logprob for token, at in zip(ids[1:], answer.prompt_logprobs[1:], strict=True)]
            shifted = logits - logits.max(-1, keepdims=True)
            ours = shifted[range(len(public)), ids[1:]] - np.log(np.exp(shifted).sum(-1))
            if not np.allclose(ours, public, atol=1e-2, equal_nan=True):
                raise RuntimeError("The logits read from this vLLM's worker do not match its own prompt_logprobs.")
        return logits

    def trace(self, ids: list[int], decode_steps: int) -> list[Trace]:
        self.probe("watch", True)
        answer = self._run([ids], decode_steps + 1, prompt_logprobs=0)[0]
        whole = ids + list(answer.outputs[0].token_ids)[:decode_steps]
        return self.llm.collective_rpc("lab_trace", args=(whole, len(ids), self.model, self.dtype))


def _vllm_command(arguments: list[str]) -> None:
    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", *arguments]
    main()


class ServerProcess:
    """Runs vLLM's own command line."""

    def __init__(self, rank: int, place: Place, arguments: list[str], local: bool, fixed: bool) -> None:
        os.environ.update({FIXED: str(int(fixed))} | ({PLACE: str(place.folder)} if local else {}))
        del os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"]  # a server always has a separate engine process
        self.process = multiprocessing.get_context("fork").Process(target=_vllm_command, args=(arguments,))
        self.process.start()

    def exit_status(self) -> int | None:
        return self.process.exitcode
