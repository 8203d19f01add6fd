"""The child process that holds a `vllm.LLM`, or runs `vllm serve`. Only host processes import this file.

On a CPU each forked rank is a driver, under vLLM's external launcher, so vLLM is imported once for a whole sweep.
On GPUs, or when the user names an executor, there is one driver and vLLM starts its own workers.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence

import numpy as np
from vllm import LLM, RequestOutput, SamplingParams

from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.processes.rendezvous import Rendezvous
from aria_tiny_lab.processes.run_config import EngineArguments
from aria_tiny_lab.processes.workload import Workload
from aria_tiny_lab.servers.replies import Reply
from aria_tiny_lab.versions import provenance
from aria_tiny_lab.vllm_engine import compat
from aria_tiny_lab.vllm_engine.cpu import SWITCH
from aria_tiny_lab.vllm_engine.probe import RENDEZVOUS
from aria_tiny_lab.vllm_engine.traffic import Traffic

if os.environ.get(SWITCH) == "1":
    from aria_tiny_lab.vllm_engine.cpu.compat import prepare_to_fork

    prepare_to_fork()
    provenance("cpu")  # which reads the installed versions, once for all ranks


def _sampled(answer: RequestOutput) -> list[int]:
    return list(answer.outputs[0].token_ids)


class Driver:
    def __init__(
        self,
        rank: int,
        rendezvous: Rendezvous,
        arguments: EngineArguments,
        environment: dict[str, str],
        local: bool,
        identity: dict[str, object],
    ) -> None:
        os.environ.update(environment)
        if local:
            os.environ[RENDEZVOUS] = str(rendezvous.folder)
        if local and arguments.get("distributed_executor_backend") == "external_launcher":
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(rendezvous.size))
        self.rank, self.rendezvous, self.identity = rank, rendezvous, identity
        self.llm = LLM(**arguments)

    def _run(self, prompts: list[list[int]], new_tokens: int, top: int | None = None) -> list[RequestOutput]:
        greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, logprobs=top)
        return self.llm.generate([{"prompt_token_ids": ids} for ids in prompts], greedy, use_tqdm=False)

    def apply(self, function: Callable[[Model], object]) -> object:
        return self.llm.apply_model(function)[0]

    def block_tokens(self) -> int:
        return compat.block_tokens(self.llm)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        return list(map(_sampled, self._run(prompts, new_tokens)))

    def replies(self, prompts: list[list[int]], new_tokens: int, top: int) -> list[Reply]:
        replies = []
        for answer in self._run(prompts, new_tokens, top):
            listed = answer.outputs[0].logprobs
            logprobs = [{token: entry.logprob for token, entry in at.items()} for at in listed]
            replies.append(Reply(list(_sampled(answer)), logprobs))
        return replies

    def logits(self, passages: list[list[int]]) -> list[np.ndarray | None]:
        return list(map(self._logits, passages))

    def _logits(self, ids: list[int]) -> np.ndarray | None:
        """Taken from the worker, since the public API would build a Python object for every vocabulary entry."""
        self.llm.reset_prefix_cache()  # a cached token has no logits
        self.llm.collective_rpc("lab_watch_logits")
        self._run([ids[:-1]], 1)
        return self.llm.collective_rpc("lab_logits")[0]

    def record(self, workloads: Sequence[Workload]) -> list[str]:
        """Returns the trace file of each worker that this driver has."""
        self.llm.reset_prefix_cache()
        has_pictures = any(workload.pictures for workload in workloads)
        self.llm.collective_rpc("lab_start_recording", args=(self.identity, has_pictures))
        requests: dict[str, object] = {}
        for workload in workloads:
            requests |= Traffic(self.llm, workload, len(requests)).run()
        files = []
        for rank, content in enumerate(self.llm.collective_rpc("lab_end_recording", args=(requests,)), self.rank):
            files.append(self.rendezvous.trace_file(rank))
            files[-1].write_bytes(content)
        return list(map(str, files))


class ServerProcess:
    """Runs vLLM's own command line."""

    def __init__(
        self,
        rank: int,
        rendezvous: Rendezvous,
        arguments: list[str],
        environment: dict[str, str],
        local: bool,
        path: list[str],
    ) -> None:
        sys.path += path
        os.environ.update(environment)
        if local:
            os.environ[RENDEZVOUS] = str(rendezvous.folder)
        del os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"]  # a server always has a separate engine process
        self.process = multiprocessing.get_context("fork").Process(target=compat.run_command, args=(arguments,))
        self.process.start()

    def exit_status(self) -> int | None:
        return self.process.exitcode
