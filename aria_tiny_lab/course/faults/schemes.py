"""A `quantization_config` of each kind that `check` takes."""

from aria_tiny_lab.tool.quantisation.declared import QuantizationConfig


def compressed(
    layout: str, weights: QuantizationConfig, inputs: QuantizationConfig | None = None
) -> QuantizationConfig:
    group: QuantizationConfig = {
        "targets": ["Linear"],
        "weights": {"symmetric": True} | weights,
        "input_activations": inputs,
    }
    settings: QuantizationConfig = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layout,
    }
    return settings | {"config_groups": {"group_0": group}, "ignore": ["lm_head", "re:.*gate$"]}


INT8: QuantizationConfig = {"num_bits": 8, "type": "int"}
INT4: QuantizationConfig = {"num_bits": 4, "type": "int"}
FP8: QuantizationConfig = {"num_bits": 8, "type": "float"}
CHANNELS: QuantizationConfig = {"strategy": "channel"}
GROUPS: QuantizationConfig = {"strategy": "group", "group_size": 32}
TOKENS: QuantizationConfig = {"strategy": "token", "dynamic": True, "symmetric": True}
STATIC: QuantizationConfig = {"strategy": "tensor", "dynamic": False, "symmetric": True}
SCHEMES: dict[str, QuantizationConfig] = {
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
