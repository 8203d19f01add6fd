"""The flags of a user's own `vllm serve` line, as a check's settings."""

from collections.abc import Sequence
from dataclasses import replace

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.vllm_engine.engine import VllmEngine

_OWN_OPTIONS = {
    "tensor_parallel_size": "tp",
    "pipeline_parallel_size": "pp",
    "enable_expert_parallel": "ep",
    "dtype": "dtype",
}
# These say where a server listens, what it logs and how much of its machine it takes. None changes an answer.
_OF_THE_DEPLOYMENT = [
    "model",
    "model_tag",
    "config",
    "host",
    "port",
    "uds",
    "api_key",
    "root_path",
    "middleware",
    "served_model_name",
    "download_dir",
    "api_server_count",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "swap_space",
    "allowed_local_media_path",
    "allowed_media_domains",
    "max_logprobs",
    "logprobs_mode",
]
_DEPLOYMENT_PREFIXES = ("ssl_", "uvicorn_", "otlp_")


def _with_adapter(settings: Settings, adapters: list[dict[str, str]]) -> Settings:
    named = {body.get("model") for body in settings.requests}
    used = [each for each in adapters if each["name"] in named] if settings.requests else adapters
    if len(used) + (settings.lora is not None) > 1:
        raise LabError("One adapter is checked at a time. Keep only its requests, or only its entry in --lora-modules.")
    return replace(settings, lora=used[0]["path"], adapter_name=used[0]["name"]) if used else settings


def with_flags(engine: VllmEngine, settings: Settings, flags: Sequence[str]) -> Settings:
    """An option that was given to the lab itself wins over a flag."""
    if not flags:
        return settings
    for_engine, for_server = (
        {
            name: value
            for name, value in part.items()
            if name not in _OF_THE_DEPLOYMENT and not name.startswith(_DEPLOYMENT_PREFIXES)
        }
        for part in engine.read_flags(flags)
    )
    own = {option: for_engine.pop(name) for name, option in _OWN_OPTIONS.items() if name in for_engine}
    own = {option: value for option, value in own.items() if getattr(settings, option) == getattr(Settings, option)}
    if "dtype" in own:
        own["dtype"] = {"half": "float16", "float": "float32"}.get(own["dtype"], own["dtype"])
    if for_engine.get("max_model_len", 1) < 1:  # "auto"
        del for_engine["max_model_len"]
    adapters = for_server.pop("lora_modules", [])
    settings = replace(settings, **own, engine_args=for_engine | settings.engine_args, server_args=for_server)
    return _with_adapter(settings, adapters)
