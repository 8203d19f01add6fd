"""The child process that holds a `vllm.LLM` and plays workloads to it, or runs `vllm serve`. Only hosts import this.

On a CPU each forked rank is a driver, under vLLM's external launcher, so vLLM is imported once for a whole sweep.
On GPUs, or when the user names an executor, there is one driver and vLLM starts its own workers.
"""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from PIL import Image
from vllm import LLM, RequestOutput, SamplingParams
from vllm.lora.request import LoRARequest

from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.processes import small_sums
from aria_tiny_lab.core.processes.engine import save_logits
from aria_tiny_lab.core.processes.rendezvous import Rendezvous
from aria_tiny_lab.core.reply import Reply
from aria_tiny_lab.core.versions import provenance
from aria_tiny_lab.core.workload import LATER, EngineArguments, Request, Workload
from aria_tiny_lab.vllm_engine import compat, crashes
from aria_tiny_lab.vllm_engine.cpu import SWITCH
from aria_tiny_lab.vllm_engine.probe import RENDEZVOUS

_IDLE_STEPS = 1000  # in which no request gets a token, before the engine counts as stuck
_RELOADED = 1000  # an adapter's number that no other workload uses


def _greedy(new_tokens: int, **more: object) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, **more)


class Traffic:
    """Requests are named by number, from `first_id`."""

    def __init__(self, llm: LLM, workload: Workload, first_id: int) -> None:
        self.llm, self.engine, self.workload, self.first_id = llm, llm.llm_engine, workload, first_id
        self.waiting = list(range(len(workload.prompts)))
        self.answers: dict[str, RequestOutput] = {}
        self.tokens_so_far: dict[str, int] = {}  # kept apart, since vLLM extends an answer's list in place
        self.owners: dict[int, str] = {}  # the request that held each block last
        self.inherited: dict[str, set[int]] = {}  # the blocks that each request took over from another
        self.loaded: str | None = None  # the adapter that has the one name, in a workload that reloads
        self.link = Path(tempfile.mkdtemp(), "adapter") if workload.overwrites else None  # the host removes it

    def _name(self, number: int) -> str:
        return str(self.first_id + number)

    def _adapter(self, folder: str) -> LoRARequest:
        """A reload is asked for as vLLM's server asks for it: with the old name and number, and `load_inplace`."""
        if not self.workload.reloads:
            return LoRARequest(folder, 1 + sorted(set(self.workload.adapters.values())).index(folder), folder)
        is_new, self.loaded = folder != self.loaded, folder
        if self.link:
            self.link.unlink(missing_ok=True)
            self.link.symlink_to(folder)
        return LoRARequest("reloaded", _RELOADED, str(self.link or folder), load_inplace=is_new)

    def _submit(self, number: int) -> None:
        workload = self.workload
        greedy = _greedy(workload.decode_steps + 1, allowed_token_ids=workload.allowed_for(number))
        prompt: dict[str, object] = {"prompt_token_ids": workload.prompts[number]}
        if picture := workload.pictures.get(number):
            image = Image.frombytes("RGB", picture.size, picture.pixels)
            prompt = {"prompt": picture.text, "multi_modal_data": {"image": image}}
        adapter = self._adapter(workload.adapters[number]) if number in workload.adapters else None
        self.engine.add_request(self._name(number), prompt, greedy, lora_request=adapter)

    def _admit(self, step: int) -> None:
        while self.waiting:
            arrival, is_idle = self.workload.arrivals.get(self.waiting[0], 0), not self.engine.has_unfinished_requests()
            if not is_idle and (arrival == LATER or arrival > step):
                return
            self._submit(self.waiting.pop(0))

    def _note_blocks(self) -> None:
        for name, blocks in compat.blocks_held(self.llm).items():
            for block in blocks:
                if self.owners.get(block, name) != name:
                    self.inherited.setdefault(name, set()).add(block)
                self.owners[block] = name

    def _withhold_drafts(self, answers: list[RequestOutput]) -> None:
        """From those draftless requests that got several tokens in this step, and so accepted a draft."""
        for answer in answers:
            name = answer.request_id
            new_tokens = len(answer.outputs[0].token_ids) - self.tokens_so_far.get(name, 0)
            if new_tokens > 1 and int(name) - self.first_id in self.workload.draftless:
                compat.drop_drafts(self.llm, name)

    def _step(self, step: int) -> bool:
        """Returns whether any request got a token."""
        if step == self.workload.preempt_at:
            self.llm.reset_prefix_cache(reset_running_requests=True)
        self._admit(step)
        if self.workload.recycles:
            compat.hand_out_first(self.llm, self.owners.keys())
        answers = self.engine.step()
        if self.workload.recycles:
            self._note_blocks()
        self._withhold_drafts(answers)
        self.answers |= {answer.request_id: answer for answer in answers}
        self.tokens_so_far |= {answer.request_id: len(answer.outputs[0].token_ids) for answer in answers}
        return bool(answers)

    def _request(self, number: int) -> tuple[list[int], Request]:
        answer, reused = self.answers[self._name(number)], len(self.inherited.get(self._name(number), ()))
        return self.workload.request(list(answer.prompt_token_ids), list(answer.outputs[0].token_ids), reused, number)

    def run(self) -> dict[str, tuple[list[int], Request]]:
        step = last_progress = 0
        with compat.limiting_steps(self.llm, self.workload.step_tokens):
            while self.waiting or self.engine.has_unfinished_requests():
                if self._step(step):
                    last_progress = step
                step += 1
                if step - last_progress > _IDLE_STEPS + max(map(len, self.workload.prompts)):
                    raise RuntimeError("vLLM's scheduler makes no progress. Is its cache too small?")
        return {self._name(number): self._request(number) for number in range(len(self.workload.prompts))}


if os.environ.get(SWITCH) == "1":
    from aria_tiny_lab.vllm_engine.cpu.compat import prepare_to_fork

    prepare_to_fork()
    provenance("cpu")  # which reads the installed versions, once for all ranks


def _sampled(answer: RequestOutput) -> list[int]:
    return list(answer.outputs[0].token_ids)


def _prepare_process(rendezvous: Rendezvous, environment: dict[str, str], local: bool) -> None:
    """`local` says that every rank is on this machine."""
    os.environ.update(environment)
    if local:
        os.environ[RENDEZVOUS] = str(rendezvous.folder)
    if local and os.environ.get(SWITCH) == "1":
        # vLLM's communicator stays its own. This changes only the call to gloo that it ends in.
        torch.distributed.all_reduce = small_sums.all_reduce  # type: ignore[assignment]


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
        _prepare_process(rendezvous, environment, local)
        if local and arguments.get("distributed_executor_backend") == "external_launcher":
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(rendezvous.size))
        self.rank, self.rendezvous, self.identity = rank, rendezvous, identity
        compat.require_plugins()
        self.llm = LLM(**arguments)

    def _run(self, prompts: list[list[int]], new_tokens: int, top: int | None = None) -> list[RequestOutput]:
        requests = [{"prompt_token_ids": ids} for ids in prompts]
        return self.llm.generate(requests, _greedy(new_tokens, logprobs=top), use_tqdm=False)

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

    def logits(self, passages: list[list[int]]) -> None:
        """Taken from the worker, since the public API would build a Python object for every vocabulary entry."""
        self.llm.reset_prefix_cache()  # a cached token has no logits, so each passage also gets a salt of its own
        self.llm.collective_rpc("lab_watch_logits")
        prompts = [{"prompt_token_ids": ids[:-1], "cache_salt": f"passage {n}"} for n, ids in enumerate(passages)]
        answers = self.llm.generate(prompts, _greedy(1), use_tqdm=False)
        lengths = {answer.request_id: len(answer.prompt_token_ids) for answer in answers}
        if found := self.llm.collective_rpc("lab_logits", args=(lengths,))[0]:
            save_logits(list(map(torch.from_numpy, found)), self.rendezvous)

    def record(self, workloads: Sequence[Workload]) -> list[str]:
        """Returns the trace file of each worker that this driver has."""
        self.llm.reset_prefix_cache()
        has_pictures = any(workload.pictures for workload in workloads)
        allowed = next((workload.allowed_tokens for workload in workloads if workload.allowed_tokens), None)
        self.llm.collective_rpc("lab_start_recording", args=(self.identity, has_pictures, allowed))
        requests: dict[str, object] = {}
        for workload in workloads:
            requests |= Traffic(self.llm, workload, len(requests)).run()
        files = []
        for rank, content in enumerate(self.llm.collective_rpc("lab_end_recording", args=(requests,)), self.rank):
            files.append(self.rendezvous.trace_file(rank))
            files[-1].write_bytes(content)
        return list(map(str, files))


class FlagReader:
    """Has vLLM's own parser read the flags of a `vllm serve` line."""

    def __init__(self, rank: int, rendezvous: Rendezvous, path: list[str]) -> None:
        sys.path += path

    def read(self, flags: list[str]) -> tuple[EngineArguments, EngineArguments]:
        return compat.read_serve_flags(flags)


def _serve(arguments: list[str], folder: Path) -> None:
    crashes.keep_logged_errors(folder)
    try:
        compat.run_command(arguments)
    except Exception as error:
        crashes.keep(folder, error)
        raise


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
        _prepare_process(rendezvous, environment, local)
        del os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"]  # a server always has a separate engine process
        self.folder = rendezvous.folder
        self.process = multiprocessing.get_context("fork").Process(target=_serve, args=(arguments, self.folder))
        self.process.start()

    def exit_status(self) -> int | None:
        return self.process.exitcode

    def crash(self) -> str | None:
        return crashes.cause(self.folder, self.process.pid or 0)
