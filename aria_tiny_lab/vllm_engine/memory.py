"""How much memory a run in vLLM needs. Left to itself, vLLM would take most of the machine."""

from aria_tiny_lab.models.features import attention_heads, has_latent_attention, is_hybrid
from aria_tiny_lab.processes.run_config import RunConfig

SEQUENCES, BLOCK_TOKENS = 8, 16
_STATE_SIZES = ("state_size", "ssm_state_size", "mamba_d_state", "linear_key_head_dim")
_LEAST_STATE, _STATE_CHANNELS = 16, 8  # the second as a multiple of the hidden size, with room for drafts
_SPARE_BLOCKS = 6  # for each sequence
_SPARE_CACHE_BYTES = 2**22
_ENGINE_BYTES, _RANK_BYTES = 2**30, 2**28  # what vLLM takes besides
_LOGITS_IN_CALLER, _LOGITS_IN_RANK = 5, 3  # copies


def _state_bytes(config: RunConfig) -> int:
    """A generous bound on one sequence's recurrent states, in float32."""
    text = config.checkpoint.text_config
    if not is_hybrid(text):
        return 0
    size = max(getattr(text, name, None) or _LEAST_STATE for name in _STATE_SIZES)
    return 4 * _STATE_CHANNELS * text.hidden_size * size * text.num_hidden_layers


def kv_cache_bytes(config: RunConfig) -> int:
    """One rank's, with room to spare."""
    text = config.checkpoint.text_config
    fields = text.to_dict()
    layers = [fields, *(fields.get("per_layer_config") or {}).values()]
    largest_head = max(layer.get(name) or 0 for layer in layers for name in ("head_dim", "qk_head_dim"))
    head_dim = largest_head or text.hidden_size // attention_heads(text)
    kv_heads = max(1, (fields.get("num_key_value_heads") or attention_heads(text)) // config.tp)
    per_token = 2 * text.num_hidden_layers * kv_heads * head_dim * config.dtype.itemsize
    tokens = 2 * config.max_tokens + SEQUENCES * _SPARE_BLOCKS * BLOCK_TOKENS
    if has_latent_attention(text):  # every rank holds the whole of it
        per_token = max(per_token, 2 * text.num_hidden_layers * text.kv_lora_rank * config.dtype.itemsize)
    return per_token * tokens + SEQUENCES * _state_bytes(config) + _SPARE_CACHE_BYTES


def needed_bytes(config: RunConfig) -> tuple[int, int]:
    """Those that the ranks share out, and those that each needs besides."""
    weights = config.checkpoint.parameters * config.dtype.itemsize
    logits = 4 * config.max_tokens * config.checkpoint.text_config.vocab_size
    shared_out = weights + _LOGITS_IN_CALLER * logits + _ENGINE_BYTES
    return shared_out, kv_cache_bytes(config) + _LOGITS_IN_RANK * logits + _RANK_BYTES
