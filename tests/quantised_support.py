"""Small quantised checkpoints, one of each scheme."""

import json

from support import small_model

from aria_tiny_lab.models.checkpoint import resolve
from aria_tiny_lab.models.quiet import quiet_transformers
from aria_tiny_lab.models.tiny_quantised import quantise_file


def compressed(layout, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": {"symmetric": True} | weights, "input_activations": inputs}
    settings = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "format": layout}
    return settings | {"config_groups": {"group_0": group}, "ignore": ["lm_head", "re:.*gate$"]}


INT8, INT4, FP8 = ({"num_bits": bits, "type": kind} for bits, kind in [(8, "int"), (4, "int"), (8, "float")])
CHANNELS, GROUPS = {"strategy": "channel"}, {"strategy": "group", "group_size": 32}
TOKENS = {"strategy": "token", "dynamic": True, "symmetric": True}
STATIC = {"strategy": "tensor", "dynamic": False, "symmetric": True}
SCHEMES = {
    "fp8 tensor": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "fp8 static": {"quant_method": "fp8", "activation_scheme": "static"},
    "fp8 channel": compressed("float-quantized", FP8 | CHANNELS, FP8 | TOKENS),
    "fp8 block": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "fp8 weights": compressed("float-quantized", FP8 | CHANNELS),
    "int8": compressed("int-quantized", INT8 | CHANNELS, INT8 | TOKENS),
    "int8 static": compressed("int-quantized", INT8 | {"strategy": "tensor"}, INT8 | STATIC),
    "int8 asymmetric": compressed("int-quantized", INT8 | CHANNELS, INT8 | TOKENS | {"symmetric": False}),
    "int8 weights": compressed("pack-quantized", INT8 | CHANNELS),
    "int4": compressed("pack-quantized", INT4 | GROUPS),
    "int4 asymmetric": compressed("pack-quantized", INT4 | GROUPS | {"symmetric": False}),
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False},
    "gptq act-order": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"},
}


@quiet_transformers()
def write_checkpoint(folder, settings=None, kind="llama", **changes):
    """The same weights for any `settings`, so the one without is the original of the others."""
    small_model(kind, **dict(hidden_size=256, intermediate_size=256, num_key_value_heads=4) | changes).save_pretrained(
        folder
    )
    if settings:
        settings, dropped = quantise_file(folder / "model.safetensors", settings, tp=2, spread=False)
        assert not dropped
        change_config(folder, quantization_config=settings)
    return resolve(folder)


def change_config(folder, **changes):
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | changes))
