"""What a config says that its model has."""

import re
import sys

from aria_tiny_lab.core.models.checkpoint import Config, model_class

EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_STATE_SETTINGS = re.compile(r"^mamba_|^linear_conv|^conv_L_cache$|^state_size$|^ssm_|^lightning")


def is_hybrid(text: Config) -> bool:
    """Whether any layer carries a recurrent or convolution state."""
    fields = text.to_dict()
    return any(map(_STATE_SETTINGS.search, fields)) or "linear_attention" in (fields.get("layer_types") or ())


def has_latent_attention(text: Config) -> bool:
    return bool(getattr(text, "kv_lora_rank", None))


def has_alibi(config: Config) -> bool:
    """Whether attention is biased by distance, with a slope for each head. BLOOM's config has no word for it."""
    source = sys.modules[model_class(config).__module__]
    return any("alibi" in name for name in vars(source)) and getattr(config.get_text_config(), "alibi", True)


def has_experts(text: Config) -> bool:
    settings = (text, getattr(text, "ffn_config", None))
    return any(getattr(part, name, None) not in (None, 0, 1) for part in settings for name in EXPERT_COUNTS)


def attention_heads(text: Config) -> int:
    """A pure state-space model shards its own heads, or its channels if it has none."""
    if heads := text.to_dict().get("num_attention_heads"):  # as an attribute, it is refused if layers differ
        return heads
    return getattr(text, "num_attention_heads", None) or getattr(text, "num_heads", None) or text.hidden_size
