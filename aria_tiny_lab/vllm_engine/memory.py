"""How much memory a run in vLLM needs. Left to itself, vLLM would take most of the machine."""

from aria_tiny_lab.processes.run_config import RunConfig

SEQUENCES, BLOCK_TOKENS = 8, 32
_SPARE_BLOCKS = 3  # for each sequence
_SPARE_CACHE_BYTES = 2**22
_ENGINE_BYTES, _RANK_BYTES = 2**30, 2**28  # what vLLM takes besides
_LOGITS_IN_CALLER, _LOGITS_IN_RANK = 5, 3  # copies


def kv_cache_bytes(config: RunConfig) -> int:
    """One rank's, with room to spare."""
    text = config.checkpoint.text_config
    fields = text.to_dict()
    layers = [fields, *(fields.get("per_layer_config") or {}).values()]
    largest_head = max(layer.get(name) or 0 for layer in layers for name in ("head_dim", "qk_head_dim"))
    head_dim = largest_head or text.hidden_size // text.num_attention_heads
    kv_heads = max(1, (fields.get("num_key_value_heads") or text.num_attention_heads) // config.tp)
    per_token = 2 * text.num_hidden_layers * kv_heads * head_dim * config.dtype.itemsize
    tokens = 2 * config.max_tokens + SEQUENCES * _SPARE_BLOCKS * BLOCK_TOKENS
    return per_token * tokens + _SPARE_CACHE_BYTES


def needed_bytes(config: RunConfig) -> tuple[int, int]:
    """Those that the ranks share out, and those that each needs besides."""
    weights = config.checkpoint.parameters * config.dtype.itemsize
    logits = 4 * config.max_tokens * config.checkpoint.text_config.vocab_size
    shared_out = weights + _LOGITS_IN_CALLER * logits + _ENGINE_BYTES
    return shared_out, kv_cache_bytes(config) + _LOGITS_IN_RANK * logits + _RANK_BYTES
