"""Every use of a name that vLLM does not promise to keep. Each tests for a feature, and never for a version.

vLLM is imported inside the functions, so that a process without it can import this file.
"""

import dataclasses
import functools
import importlib.metadata
import itertools
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.processes.rendezvous import Log

Vllm = Any  # one of vLLM's objects


class Step(NamedTuple):
    """What a forward pass holds, by the model runner's own record."""

    request_ids: list[str]  # one for each row
    positions: Tensor


def _public(request_id: str) -> str:
    return request_id.partition("-")[0]  # the engine adds a random suffix


def _step(request_ids: list[str], query_start_loc: Vllm, positions: Tensor) -> Step:
    rows: list[str] = []
    for index, request_id in enumerate(request_ids):
        rows += [_public(request_id)] * int(query_start_loc[index + 1] - query_start_loc[index])
    return Step(rows, positions[: len(rows)].clone())


@contextmanager
def reading_steps(worker: Vllm) -> Iterator[Callable[[], Step]]:
    """Yields a function that describes the forward pass that is running."""
    runner = worker.model_runner
    if not hasattr(runner, "prepare_inputs"):  # the first model runner keeps its batch
        yield lambda: _step(runner.input_batch.req_ids, runner.query_start_loc.np, runner.positions)
        return
    steps, prepare_inputs = [], runner.prepare_inputs

    def keep_step(*args: object, **kwargs: object) -> object:
        batch = prepare_inputs(*args, **kwargs)
        steps.append(_step(batch.req_ids, batch.query_start_loc_np, batch.positions))
        return batch

    with patch.object(runner, "prepare_inputs", keep_step):
        yield lambda: steps[-1]


def version() -> str:
    """Of the code that was imported, whatever is installed."""
    import vllm

    return str(vllm.__version__)


def all_logits(model: Vllm, hidden: Tensor) -> Tensor | None:
    """For every row. LoRA's step on the head knows the adapters of the sampled rows, so it is given all rows'."""
    processor = getattr(getattr(model, "language_model", model), "logits_processor", None)
    with ExitStack() as stack:
        if wrapper := getattr(processor, "punica_wrapper", None):
            stack.enter_context(patch.object(wrapper, "prompt_mapping_meta", wrapper.token_mapping_meta))
        return model.compute_logits(hidden)


def drafter_with_weights(worker: Vllm) -> Vllm | None:
    """Such as MTP or EAGLE. The two model runners have it under different names."""
    drafters = (getattr(worker.model_runner, name, None) for name in ("drafter", "speculator"))
    return next((drafter for drafter in drafters if hasattr(drafter, "model")), None)


def place_of_worker() -> tuple[int, int]:
    """This worker's pipeline stage, and its rank within that."""
    from vllm.distributed import get_pp_group, get_tp_group

    return get_pp_group().rank_in_group, get_tp_group().rank_in_group


def _scheduler(llm: Vllm) -> Vllm:
    return llm.llm_engine.engine_core.engine_core.scheduler


def block_tokens(llm: Vllm) -> int:
    """A hybrid model's blocks grow until they can hold a recurrent state."""
    return int(_scheduler(llm).block_size)


def blocks_held(llm: Vllm) -> dict[str, set[int]]:
    """By each running request. A state slot is a block too."""
    manager, held = _scheduler(llm).kv_cache_manager, {}
    for request in _scheduler(llm).running:
        blocks = {block for group in manager.get_block_ids(request.request_id) for block in group}
        held[_public(request.request_id)] = blocks - {manager.block_pool.null_block.block_id}
    return held


def drop_drafts(llm: Vllm, name: str) -> None:
    """The request's next step is then as if the drafter had found nothing to propose."""
    for request in _scheduler(llm).running:
        if _public(request.request_id) == name:
            request.spec_token_ids = []


def hand_out_first(llm: Vllm, wanted: Collection[int]) -> None:
    """Move these blocks to the front of the free list, where they would be if the cache were full."""
    queue = _scheduler(llm).kv_cache_manager.block_pool.free_block_queue
    free = queue.popleft_n(queue.num_free_blocks)
    queue.append_n(sorted(free, key=lambda block: block.block_id not in wanted))


@contextmanager
def limiting_steps(llm: Vllm, tokens: int | None) -> Iterator[None]:
    """Have the scheduler put at most that many tokens in a step, so that no new engine is needed for it."""
    if tokens is None:
        yield
        return
    scheduler = _scheduler(llm)
    with patch.object(scheduler, "max_num_scheduled_tokens", min(tokens, scheduler.max_num_scheduled_tokens)):
        yield


def _caller(frame: FrameType) -> FrameType:
    while frame.f_back and frame.f_globals["__name__"].startswith("vllm.distributed"):
        frame = frame.f_back
    return frame


def log_collectives(model: torch.nn.Module, folder: Path, rank: int) -> None:
    """From now on, with the module and the function that make each call."""
    from vllm.distributed import get_tp_group

    group, log = get_tp_group(), Log(folder, rank)
    names = {id(module): name for name, module in model.named_modules()}

    def logged(op: str, collective: Callable[..., Tensor], tensor: Tensor, *args: object, **kwargs: object) -> Tensor:
        frame = _caller(sys._getframe(1))
        owner = frame.f_locals.get("self")
        module = names.get(id(owner)) or getattr(owner, "layer_name", None) or type(owner).__name__
        log.add(op, module, tensor.numel(), frame.f_code.co_qualname)
        return collective(tensor, *args, **kwargs)

    if group.world_size > 1:
        for op in ("all_reduce", "all_gather"):
            setattr(group, op, functools.partial(logged, op, getattr(group, op)))


def choose_kernel(op_name: str, provider: str, kernel: Callable[..., object] | None = None) -> None:
    """Make vLLM's own dispatch call that provider for an op. A `kernel` is registered under its name first."""
    from vllm import ir

    op = getattr(ir.ops, op_name)
    if kernel and provider not in op.impls:
        op.register_impl(provider)(kernel)
    if not op.impls[provider].supported:
        raise LabError(f"vLLM cannot use its {provider} implementation of {op_name} here.")
    op.set_default([provider, "native"])


def _as_json(value: object) -> object:
    """A config object of vLLM's becomes the fields in which it differs from its defaults."""
    if isinstance(value, list | tuple | set):
        return list(map(_as_json, value))
    if isinstance(value, Enum):
        return value.value
    if not dataclasses.is_dataclass(value):
        return value
    own = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value) if each.init}
    with suppress(TypeError, ValueError):  # some have no defaults
        default = type(value)()  # type: ignore[misc]
        own = {name: each for name, each in own.items() if each != getattr(default, name, None)}
    return {name: _as_json(each) for name, each in own.items()}


def read_serve_flags(flags: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that differ from vLLM's defaults: the arguments of `vllm.LLM`, and those that only a server has."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(_: object, message: str) -> None:
        raise LabError(f"vLLM does not take the flags after --: {message}")

    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    words = list(itertools.dropwhile(lambda word: not word.startswith("-"), flags))  # "vllm serve MODEL" may come first
    with patch.object(FlexibleArgumentParser, "error", refuse):
        defaults, given = (vars(parser.parse_args(["serve", "MODEL", *each])) for each in ([], words))
    changed = {name: _as_json(value) for name, value in given.items() if value != defaults.get(name)}
    of_the_engine = {each.name for each in dataclasses.fields(EngineArgs)}
    for_engine = {name: value for name, value in changed.items() if name in of_the_engine}
    return for_engine, {name: value for name, value in changed.items() if name not in of_the_engine}


def run_command(arguments: list[str]) -> None:
    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", *arguments]
    main()


def require_plugins() -> None:
    """vLLM goes on without a plugin that fails to import, and would run its own model class in that one's place."""
    allowed = os.environ.get("VLLM_PLUGINS")
    for plugin in importlib.metadata.entry_points(group="vllm.general_plugins"):
        is_wanted = allowed is None or plugin.name in allowed.split(",")
        if is_wanted and not plugin.module.startswith("vllm."):
            try:
                plugin.load()
            except Exception as error:
                advice = "Mend it, or leave it out of VLLM_PLUGINS."
                raise RuntimeError(f"vLLM's plugin {plugin.name} cannot be imported ({error!r}). {advice}") from None
