"""What the host imports once for a survey, where one check would not gain by it. Each rank would import it again."""

import importlib
from contextlib import suppress

_MODULES = (
    "vllm.model_executor.models.transformers",
    "vllm.model_executor.models.qwen2_5_vl",
    "transformers.generation.utils",
    "transformers.models.auto.processing_auto",
    "transformers.tokenization_mistral_common",  # every processor looks for it
)

for name in _MODULES:
    with suppress(ImportError):  # releases differ
        importlib.import_module(name)
