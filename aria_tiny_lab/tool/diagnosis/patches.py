"""Has this process replaced any of the code that the reference runs?

Kernel libraries often work by replacing a function or a class of transformers or torch, for the whole process. The
reference would then run the candidate's own code, and agree with any fault in it.
"""

import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import cache, partial
from types import CodeType, FunctionType, ModuleType

import torch
from torch import nn

from aria_tiny_lab.tool.findings import Finding, doubt

_LIBRARIES = ("transformers", "torch")
_DECORATORS = ("huggingface_hub", "kernels", "typing_extensions")  # the libraries wrap their own code with these
_SHARED_CODE = (
    "torch.nn.functional",
    "transformers.activations",
    "transformers.masking_utils",
    "transformers.modeling_rope_utils",
    "transformers.integrations.sdpa_attention",
)
_TORCH_FUNCTIONS = ("matmul", "bmm", "softmax", "rsqrt", "sigmoid", "tanh", "topk", "einsum", "addmm", "baddbmm")
_LISTED = 3


@cache
def _is_library_code(file: str) -> bool:
    packages = [
        sys.modules[name].__path__[0] for name in _LIBRARIES + _DECORATORS if hasattr(sys.modules.get(name), "__path__")
    ]
    is_standard = os.path.dirname(file) == sysconfig.get_path("stdlib")
    return is_standard or file.startswith(tuple(package + os.sep for package in packages))


def _wrappers(function: object) -> Iterator[CodeType]:
    """The code of each layer of a function, from the outermost decorator in."""
    while function is not None:
        if isinstance(function, FunctionType):
            yield function.__code__
        function = function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)


def _is_foreign(value: object) -> bool:
    if not callable(value):
        return False
    codes = list(_wrappers(value))
    if codes:
        return not all(_is_library_code(code.co_filename) for code in codes)
    owner = value if isinstance(value, type) else type(value)
    return owner.__module__.partition(".")[0] not in ("builtins", "functools", *_LIBRARIES, *_DECORATORS)


@cache
def _definitions(module: ModuleType) -> dict[str, CodeType]:
    """The functions and classes that the module's source defines, at its top level."""
    code = getattr(module.__loader__, "get_code", lambda _: None)(module.__name__)
    constants = code.co_consts if code else ()
    return {each.co_name: each for each in constants if isinstance(each, CodeType) and each.co_name.isidentifier()}


def _is_replaced(value: object, module: ModuleType) -> bool:
    """By foreign code, or by another of the library's own functions, such as a second model's RoPE."""
    if _is_foreign(value):
        return True
    innermost = inspect.unwrap(value) if isinstance(value, FunctionType) else None
    if not isinstance(innermost, FunctionType) or "<locals>" in innermost.__qualname__:
        return False
    return module.__name__.startswith("transformers.models.") and innermost.__module__ != module.__name__


def _replaced_names(module: ModuleType, shared: set[str]) -> Iterator[str]:
    own = _definitions(module)
    for name, value in vars(module).items():
        if (
            name in own
            and _is_replaced(value, module)
            or (name in shared or module is nn.functional)
            and name[0].islower()
            and _is_foreign(value)
        ):
            yield f"{module.__name__}.{name}"


def _replaced_entries(table: Mapping[str, object], name: str, keys: list[str]) -> Iterator[str]:
    yield from (f"{name}[{key!r}]" for key in keys if key in table and _is_foreign(table[key]))


def patched_code(reference: nn.Module) -> list[str]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    classes = {base for kind in set(map(type, reference.modules())) for base in kind.__mro__}
    classes = {kind for kind in classes if kind.__module__.partition(".")[0] in _LIBRARIES and "forward" in vars(kind)}
    shared = [sys.modules[name] for name in _SHARED_CODE if name in sys.modules]
    models = {sys.modules[kind.__module__] for kind in classes if kind.__module__.startswith("transformers.models.")}
    shared_names = {name for module in shared for name in _definitions(module)}
    found = [name for module in (*models, *shared) for name in _replaced_names(module, shared_names)]
    found += [f"{kind.__module__}.{kind.__name__}.forward" for kind in classes if _is_foreign(vars(kind)["forward"])]
    found += [f"torch.{name}" for name in _TORCH_FUNCTIONS if _is_foreign(getattr(torch, name))]
    found += _replaced_entries(ALL_ATTENTION_FUNCTIONS, "ALL_ATTENTION_FUNCTIONS", ["eager", "sdpa"])
    found += _replaced_entries(ROPE_INIT_FUNCTIONS, "ROPE_INIT_FUNCTIONS", list(ROPE_INIT_FUNCTIONS))
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        found.append("a hook on every nn.Module")
    return sorted(set(found))


def patch_findings(reference: nn.Module) -> list[Finding]:
    found = patched_code(reference)
    if not found:
        return []
    more = f" and {len(found) - _LISTED} more" if len(found) > _LISTED else ""
    sentence = (
        f"This process has replaced {', '.join(found[:_LISTED])}{more}. The reference runs the replacement too, so it "
        "would share any fault in it. Save the trace, and diagnose it in a process without the patch."
    )
    return [doubt("patched reference", sentence, patches=len(found))]
