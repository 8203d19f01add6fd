"""The formats in which checkpoints store quantised matrices.

compressed-tensors unpacks and dequantises all of them. vLLM's code never does: it is what is being checked.
"""

import importlib.util

from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.quantisation.declared import Settings, method_of
from aria_tiny_lab.quantisation.formats.awq import Awq
from aria_tiny_lab.quantisation.formats.base import Format, Unsupported
from aria_tiny_lab.quantisation.formats.compressed import Compressed
from aria_tiny_lab.quantisation.formats.fp8 import Fp8
from aria_tiny_lab.quantisation.formats.gptq import Gptq

_FORMATS: dict[str, type[Format]] = {"fp8": Fp8, "compressed-tensors": Compressed, "gptq": Gptq, "awq": Awq}


def format_of(settings: Settings) -> Format:
    """Raises Unsupported if the lab cannot dequantise such a checkpoint."""
    method = method_of(settings)
    if method not in _FORMATS:
        raise Unsupported(f"the method {method!r}")
    if not importlib.util.find_spec("compressed_tensors"):
        raise LabError(
            "Reading a quantised checkpoint needs compressed-tensors: pip install 'aria-tiny-lab[quantised]'."
        )
    try:
        return _FORMATS[method](settings)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise LabError(f"The quantization_config is damaged: {one_line(error)}") from error
