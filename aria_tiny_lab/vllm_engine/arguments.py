"""Engine arguments that can be refused without importing vLLM."""

import difflib
import re
from pathlib import Path
from typing import Any

from aria_tiny_lab.core.errors import LabError

_SET_BY_THE_LAB = ("model", "tensor_parallel_size", "dtype", "worker_cls", "host", "port")
_DEFINED_IN = ("engine/arg_utils.py", "entrypoints/llm.py")
_CPU_ATTENTION = ("TRITON_ATTN", "TRITON_MLA")


def require_usable(arguments: dict[str, Any]) -> None:
    for name in _SET_BY_THE_LAB:
        if name in arguments:
            raise LabError(f"The engine argument {name} is set by the lab. Use the command's own option.")
    if not isinstance(arguments.get("max_num_batched_tokens") or 0, int):
        raise LabError("The engine argument max_num_batched_tokens must be a whole number.")


def require_known(arguments: dict[str, Any], vllm_folder: Path | None) -> None:
    """By the words in the files that define them."""
    files = [vllm_folder / name for name in _DEFINED_IN] if vllm_folder and arguments else []
    if not files or not all(file.is_file() for file in files):
        return
    words = {word for file in files for word in re.findall(r"\w+", file.read_text("utf-8"))}
    for name in arguments.keys() - words:
        advice = "".join(f" Did you mean {word}?" for word in difflib.get_close_matches(name, words, 1))
        raise LabError(f"This vLLM has no engine argument {name}.{advice}")


def require_for_a_cpu(arguments: dict[str, Any]) -> None:
    backend = arguments.get("attention_backend")
    needs_a_gpu = {
        "enforce_eager": arguments.get("enforce_eager") is False,
        "attention_backend": backend is not None and str(backend).upper() not in _CPU_ATTENTION,
        "data_parallel_size": arguments.get("data_parallel_size", 1) != 1,
    }
    for name in filter(needs_a_gpu.get, needs_a_gpu):
        raise LabError(f"The lab's CPU plugin cannot run {name}={arguments[name]}. Use a GPU.")


def last_release_with(architectures: list[str], vllm_folder: Path | None) -> str | None:
    """For an architecture that this release has dropped, by its registry's own list of those."""
    registry = vllm_folder and vllm_folder / "model_executor/models/registry.py"
    if not (registry and registry.is_file()):
        return None
    dropped = dict(re.findall(r'"(\w+)": "([0-9.]+)"', registry.read_text("utf-8")))
    return next((dropped[name] for name in architectures if name in dropped), None)
