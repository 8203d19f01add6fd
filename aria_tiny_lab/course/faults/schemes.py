"""A `quantization_config` of each kind that `check` takes, and edits that make vLLM shard their scales wrongly."""

from aria_tiny_lab.course.faults.patched import Edit
from aria_tiny_lab.quantisation.declared import Settings


def compressed(layout: str, weights: Settings, inputs: Settings | None = None) -> Settings:
    group: Settings = {"targets": ["Linear"], "weights": {"symmetric": True} | weights, "input_activations": inputs}
    settings: Settings = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "format": layout}
    return settings | {"config_groups": {"group_0": group}, "ignore": ["lm_head", "re:.*gate$"]}


INT8: Settings = {"num_bits": 8, "type": "int"}
INT4: Settings = {"num_bits": 4, "type": "int"}
FP8: Settings = {"num_bits": 8, "type": "float"}
CHANNELS: Settings = {"strategy": "channel"}
GROUPS: Settings = {"strategy": "group", "group_size": 32}
TOKENS: Settings = {"strategy": "token", "dynamic": True, "symmetric": True}
STATIC: Settings = {"strategy": "tensor", "dynamic": False, "symmetric": True}
SCHEMES: dict[str, Settings] = {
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


def first_ranks_scales(condition: str = "True") -> list[Edit]:
    """For vLLM 0.24.0. Where the condition holds, each rank loads the first one's scales for the gate and up."""
    is_right = f"(loaded_weight.itemsize == 1 or not loaded_weight.is_floating_point() or not ({condition}))"
    dense = "* shard_size, shard_size\n        )\n        assert param_data.shape"
    routed = ", narrow_size)\n        # Narrow parameter and load."
    return [
        ("model_executor/parameter.py", f"self.tp_rank {dense}", f"self.tp_rank * {is_right} {dense}"),
        ("model_executor/layers/fused_moe/routed_experts.py", routed, f" * {is_right}{routed}"),
    ]
