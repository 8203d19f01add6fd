"""Give the reference what a trace's requests had besides tokens: an image, LoRA adapters, a cache in fp8."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.models.adapter_keys import OWN_COPY, PREFIX, meant_modules, parse_key
from aria_tiny_lab.core.models.checkpoint import Config, Model
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.core.workload import has_fp8_cache

IMAGE, ADAPTER = "image/", "adapter/"  # how the names of their attachments start
_NO_ADAPTER = "__base__"  # peft's word


def _attached(trace: Trace, prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in trace.attachments.items() if name.startswith(prefix)}


def adapter_weights(trace: Trace, name: str) -> dict[str, Tensor]:
    return _attached(trace, f"{ADAPTER}{name}/")


def request_with_image(trace: Trace) -> int | None:
    return next((number for number, request in enumerate(trace.requests) if request.has_image), None)


def image_arguments(trace: Trace, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    """Pixels are rounded as the candidate's were. What has a value for each token is padded to the trace's size."""
    number, inputs, arguments = request_with_image(trace), _attached(trace, IMAGE), {}
    if number is None:
        return {}
    for name in inputs.keys() - {"input_ids", "attention_mask"}:
        tensor = inputs[name]
        if tensor.is_floating_point():
            tensor = tensor.to(trace.dtype).to(dtype)
        elif tensor.shape == inputs["input_ids"].shape:
            # PaliGemma marks no image: its 0 is for the prompt, and 1 for what is decoded.
            decoded = int(name == "token_type_ids" and not tensor.any())
            tensor = torch.full_like(trace.input_ids, decoded)
            tensor[number, : inputs[name].shape[1]] = inputs[name][0]
        arguments[name] = tensor.to(device)
    return arguments


def _name_each_row(names: list[str], _: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """A layer may get [batch, tokens, width], or the same rows flat."""
    rows_each = len(args[0]) // len(names)
    return args, kwargs | {"adapter_names": [name for name in names for _ in range(rows_each)]}


def _peft_config(fields: dict, renamed: dict[str, str]) -> Config:
    """`renamed` has the model's name for each module that the adapter names. Its file alone says which those are."""
    import peft

    config = peft.LoraConfig.from_peft_type(**fields | {"task_type": None, "init_lora_weights": True})
    config.target_modules = {f"{PREFIX}{module}" for module in renamed.values()}
    config.ensure_weight_tying = False
    for pattern in (config.rank_pattern, config.alpha_pattern):
        pattern |= {renamed[name]: value for name, value in pattern.items() if name in renamed}
    return config


def _load_adapters(model: Model, trace: Trace, undo: ExitStack) -> None:
    import peft

    # Given the model itself, peft would take a dense MLP's weights in an MoE model for those of fused experts.
    holder = nn.ModuleDict({"base_model": nn.ModuleDict({"model": model})})
    meant = {name: meant_modules(model, list(adapter_weights(trace, name))) for name in trace.adapters}
    for number, (name, modules) in enumerate(meant.items()):
        keys = {key: parsed for key in modules if (parsed := parse_key(key)) and parsed.part != OWN_COPY}
        config = _peft_config(trace.adapters[name], {parsed.module: modules[key] for key, parsed in keys.items()})
        if number == 0:
            wrapped = peft.LoraModel(holder, config, name)
            undo.callback(wrapped.unload)
        else:
            wrapped.peft_config[name] = config
            wrapped.inject_adapter(holder, name)
        weights = adapter_weights(trace, name)
        for key, parsed in keys.items():
            part, dot, rest = parsed.part.partition(".")
            matrix = model.get_parameter(f"{modules[key]}.{part}.{name}{dot}{rest}")
            matrix.data = weights[key].to(matrix.device, trace.dtype).to(matrix.dtype)
    names = [request.adapter or _NO_ADAPTER for request in trace.requests]
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.register_forward_pre_hook(partial(_name_each_row, names), with_kwargs=True)


@contextmanager
def with_adapters(model: Model, trace: Trace) -> Iterator[None]:
    """Each request runs under its own, through peft."""
    with ExitStack() as undo:
        if any(request.adapter for request in trace.requests):
            for parameter in model.parameters():  # peft freezes them
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
            try:
                with torch.random.fork_rng(devices=[]):
                    _load_adapters(model, trace, undo)
            except (ValueError, TypeError, AttributeError) as error:
                raise LabError(f"peft cannot apply the trace's adapters: {one_line(error)}") from error
        yield


def cache_dtype(trace: Trace) -> torch.dtype | None:
    """That of the engine's KV cache, if it was told to keep it in fp8."""
    engine_args = (trace.run or {}).get("engine_args", {})
    if not has_fp8_cache(engine_args):
        return None
    return torch.float8_e5m2 if engine_args["kv_cache_dtype"] == "fp8_e5m2" else torch.float8_e4m3fn
