"""Triton's interpreter, made to run vLLM's kernels, and to run them faster. No kernel's own code is changed."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import autotuner, interpreter

from aria_tiny_lab.vllm_engine.cpu import ledger, narrow_floats, philox, shortcuts

Triton = Any  # one of Triton's objects
_NOTHING_TO_RESTORE = SimpleNamespace(restore=lambda: None)
_DRAWS_A_TOKEN = "_gumbel_sample_kernel"
_LOOPS_OVER_THE_VOCABULARY = ("_topk_log_softmax_kernel", "_ranks_kernel", "_min_p_kernel")
_LIBDEVICE = {"tanh": np.tanh, "exp": np.exp, "log1p": np.log1p, "expm1": np.expm1, "rint": np.rint}


def _tensor_range(*bounds: int, **_: object) -> Iterator[Triton]:
    """Compiled, a loop's variable is a tensor and has `.to`. Interpreted, it would be a bare int."""
    return map(interpreter.interpreter_semantic.to_tensor, range(*bounds))


def _either_range(*bounds: Triton) -> object:
    """A module's kernels and its host code share the name `range`. Only a kernel passes it tensors."""
    if any(isinstance(bound, tl.tensor) for bound in bounds):
        return _tensor_range(*bounds)
    return range(*bounds)


def _elementwise(function: np.ufunc) -> Callable[[Triton], Triton]:
    return lambda x: tl.tensor(interpreter.interpreter_builder.unary_op(x.handle, function), x.type)


def _patch_language_once() -> None:
    """The interpreter swaps every function of the language at each launch, and at each call inside a kernel."""
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda kernel: _NOTHING_TO_RESTORE
    tl.tensor.__index__ = lambda self: self.handle.data.item()
    tl.range = _tensor_range
    for name, function in _LIBDEVICE.items():
        setattr(libdevice, name, _elementwise(function))


def _skip_needless_work() -> None:
    builder = interpreter.interpreter_builder
    # The check does every integer operation twice, and its result is looked at only in debug mode.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    numpy_dtype, by_name = interpreter._get_np_dtype, {}

    def known_numpy_dtype(dtype: Triton) -> np.dtype:
        name = dtype.scalar.name
        if name not in by_name:
            by_name[name] = numpy_dtype(dtype)
        return by_name[name]

    interpreter._get_np_dtype = known_numpy_dtype
    interpreter.TensorHandle.__post_init__ = lambda handle: None


def _widen_block(executor: Triton, args: tuple, kwargs: dict[str, Any]) -> None:
    """The sampler's kernels cut a vocabulary into blocks that suit a GPU. One block is far quicker to interpret."""
    given = dict(zip(executor.arg_names, args, strict=False)) | kwargs
    if not {"vocab_size", "BLOCK_SIZE"} <= given.keys() or "BLOCK_SIZE" not in kwargs:
        return
    if executor.fn.__name__ == _DRAWS_A_TOKEN and "local_max_ptr" in given and len(executor.grid) == 2:
        given["local_max_ptr"].fill_(-np.inf)  # it has a place for each block's best, and the launcher reads them all
        executor.grid = (executor.grid[0], 1)
    elif executor.fn.__name__ not in _LOOPS_OVER_THE_VOCABULARY:
        return
    kwargs["BLOCK_SIZE"] = triton.next_power_of_2(given["vocab_size"])


def _watch_launches() -> None:
    launch = interpreter.GridExecutor.__call__

    def watched(executor: Triton, *args: object, **kwargs: object) -> None:
        ledger.interpreted.add(executor.fn.__name__)
        executor.fn.__globals__["range"] = _either_range
        if callable(grid := executor.grid):  # some of vLLM's grid functions change the dict that they are given
            executor.grid = lambda arguments: tuple(grid(dict(arguments)))
        else:
            executor.grid = tuple(grid)
            _widen_block(executor, args, kwargs)
        with np.errstate(all="ignore"):  # masked lanes overflow freely
            launch(executor, *args, **kwargs)

    interpreter.GridExecutor.__call__ = watched


def _take_first_configuration() -> None:
    """Tuning needs a GPU to time on."""
    tuned = autotuner.Autotuner.run

    def run(tuner: Triton, *args: object, **kwargs: object) -> object:
        tuner.configs = tuner.configs[:1]
        return tuned(tuner, *args, **kwargs)

    autotuner.Autotuner.run = run


@functools.cache
def install() -> None:
    """Call it before vLLM's kernels are imported: some keep their own name for `tl.exp` and the like."""
    narrow_floats.install()
    _patch_language_once()
    _skip_needless_work()
    shortcuts.install()
    philox.install()
    _watch_launches()
    _take_first_configuration()
