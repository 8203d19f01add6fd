"""The kinds of model and of draft that a check cannot run. Each is refused in one line, before vLLM starts."""

import re

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models import hub
from aria_tiny_lab.core.models.checkpoint import Checkpoint, Config, model_class
from aria_tiny_lab.core.workload import EngineArguments

_POOLS = re.compile(r"(Classification|Reward(Model(ing)?)?|Retrieval|Embedding(Model)?|QuestionAnswering|Ranking)$")
_OF_SOUND = re.compile(r"audio|speech|mel_bins|conv_stride|sampling_rate")
_WITHOUT_WEIGHTS = ("ngram", "[ngram]", "ngram_gpu", "suffix", "custom_class")  # ways to draft
_LAYER = re.compile(r"layers\.(\d+)\.")


def _is_causal(config: Config) -> bool:
    """transformers can put a causal head on BERT and its relatives, which their checkpoints do not have."""
    import transformers

    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return False
    try:
        model_class(config)
    except LabError:
        return False
    return True


def _pools(checkpoint: Checkpoint, arguments: EngineArguments) -> bool:
    """As vLLM decides: by its arguments, by the files of sentence-transformers, or by the class's name."""
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    if arguments.get("runner") == "pooling" or arguments.get("convert") not in (None, "auto", "none"):
        return True
    if arguments.get("runner") == "generate":
        return False
    overrides, config = arguments.get("hf_overrides"), checkpoint.config
    names = (isinstance(overrides, dict) and overrides.get("architectures")) or config.architectures or []
    base = MODEL_MAPPING_NAMES.get(config.model_type)  # for a few types, such as Llama 4, that is the one with a head
    has_no_head = base in names and _is_causal(config) and base != model_class(config).__name__
    return has_no_head or any(map(_POOLS.search, names)) or (checkpoint.folder / hub.POOLING_MODULES).exists()


def _other_kind(checkpoint: Checkpoint, arguments: EngineArguments) -> str | None:
    config = checkpoint.config
    generates = _is_causal(config) and not config.is_encoder_decoder
    if not generates and any(map(_OF_SOUND.search, config.to_dict())):
        return "an audio model"
    if config.is_encoder_decoder:
        return "an encoder-decoder model"
    if _pools(checkpoint, arguments):
        return "run as a pooling model, which gives embeddings or scores"
    return None if generates else f"of the type {config.model_type!r}, which transformers does not run as a decoder"


def require_a_decoder(checkpoint: Checkpoint, arguments: EngineArguments) -> None:
    if kind := _other_kind(checkpoint, arguments):
        raise LabError(
            f"{checkpoint.name} is {kind}. This kind of model is not checked: "
            "the lab checks decoders that write text, from text and images."
        )


def _draft(arguments: EngineArguments) -> tuple[str | None, str | None]:
    """The method and the draft's own model, where they are named."""
    settings = arguments.get("speculative_config") or {}
    if not isinstance(settings, dict):
        raise LabError('speculative_config must be a JSON object, such as {"method": "ngram"}.')
    return settings.get("method") or arguments.get("spec_method"), settings.get("model") or arguments.get("spec_model")


def require_drafts_fit_tiny(arguments: EngineArguments) -> None:
    method, model = _draft(arguments)
    if (method or model) not in (None, *_WITHOUT_WEIGHTS):
        raise LabError(
            f"Drafts from {method or model} need weights that go with the real model, and --tiny makes none. "
            "Leave out --tiny, or leave out speculative_config to check the model with n-gram drafts."
        )


def require_draft_weights(checkpoint: Checkpoint, arguments: EngineArguments) -> None:
    """Layers for multi-token prediction are named for it, or are numbered on from the model's last layer."""
    method, model = _draft(arguments)
    if model or not str(method).endswith("mtp"):
        return
    layers = [int(match[1]) for name in checkpoint.shapes if (match := _LAYER.search(name))]
    is_numbered_on = max(layers, default=0) >= checkpoint.text_config.num_hidden_layers
    if not is_numbered_on and not any("mtp" in name for name in checkpoint.shapes):
        raise LabError(f"{checkpoint.name} has no weights for multi-token prediction, so {method} cannot draft.")
