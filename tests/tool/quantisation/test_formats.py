import pytest
import torch
from hypothesis import given, settings, strategies as st
from quantised_support import change_config, write_checkpoint
from safetensors.torch import load_file, save_file
from support import ROOT, small_model

from aria_tiny_lab import LabError, diagnose, record
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.core.models.prompts import random_tokens
from aria_tiny_lab.course.faults.schemes import FP8, SCHEMES, compressed
from aria_tiny_lab.tool.quantisation.declared import marked_on
from aria_tiny_lab.tool.quantisation.formats import format_of

pytest.importorskip("compressed_tensors")
MODULE = "model.layers.0.mlp.up_proj"
IDS = random_tokens(200, 1, 16, 0)


@pytest.mark.parametrize(("method", "bits"), [("gptq", 4), ("gptq", 8), ("awq", 4)])
def test_what_autogptq_and_autoawq_packed_reads_as_it_does_for_them(method, bits):
    tensors, prefix = load_file(ROOT / "tests/data/packed.safetensors"), f"{method}{bits}."
    stored = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    layout = format_of({"quant_method": method, "bits": bits, "group_size": 32, "sym": False})
    assert torch.equal(layout.read(stored, layout.usual.weights), stored["expected"].float())


@pytest.mark.parametrize("name", SCHEMES)
@settings(max_examples=8)
@given(rows=st.integers(1, 20), groups=st.integers(1, 6), seed=st.integers(0, 2**16))
def test_what_is_written_reads_back_as_a_rounding(name, rows, groups, seed):
    layout = format_of(SCHEMES[name])
    grid = layout.usual.weights
    weight = torch.randn(8 * rows, 32 * groups, generator=torch.Generator().manual_seed(seed))
    read = layout.read(layout.write(weight, grid, MODULE), grid)
    if "act-order" in name:  # its groups are others, and as good
        assert torch.dist(read, weight) < 1.3 * torch.dist(grid.quantise(weight).values(), weight)
    else:
        torch.testing.assert_close(read, grid.quantise(weight).values(), rtol=1e-3, atol=0)  # float16 scales


@pytest.mark.parametrize("preset", ["W8A8", "W4A16_ASYM", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_what_compressed_tensors_saved_loads_as_it_decompresses_it(preset, tmp_path):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = small_model(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            reach = (1 + torch.rand_like(module.weight_scale)) / 4
            scale, zero = calculate_qparams(-reach, reach + 0.1, module.quantization_scheme.weights)
            module.weight_scale.data.copy_(scale)
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    assert torch.equal(resolve(tmp_path).load().get_submodule(MODULE).weight, model.get_submodule(MODULE).weight)


def test_schemes_reach_the_modules_that_transformers_renames(tmp_path):
    model = write_checkpoint(tmp_path, SCHEMES["fp8 static"], "mixtral").load()
    schemes, layer = marked_on(model).modules, "model.layers.1"
    assert {f"{layer}.mlp.experts", f"{layer}.mlp.experts.down_proj"} < schemes.keys()
    assert not {f"{layer}.mlp.gate", "lm_head"} & schemes.keys()
    stored = load_file(tmp_path / "model.safetensors")
    scales = [scale.item() for name, scale in stored.items() if layer in name and name.endswith("w2.input_scale")]
    assert schemes[f"{layer}.mlp.experts.down_proj"].input_scale == max(scales) > min(scales)


def test_a_dequantised_checkpoint_declares_itself(tmp_path):
    original = write_checkpoint(tmp_path / "original").load()
    candidate = write_checkpoint(tmp_path / "awq", SCHEMES["awq"]).load()
    report = diagnose(original, record(candidate, IDS))
    assert report.verdict == "rounding noise" and "int4 in groups of 32" in str(report)


def without(part):
    return lambda tensors: tensors.pop(f"{MODULE}.{part}")


def transposed_scales(tensors):
    tensors[f"{MODULE}.scales"] = tensors[f"{MODULE}.scales"].T.contiguous()


@pytest.mark.parametrize(
    ("scheme", "damage", "message"),
    [
        ("awq", without("qzeros"), "up_proj is damaged: it has no qzeros"),
        ("fp8 static", without("input_scale"), "it has no input_scale"),
        ("fp8 tensor", without("weight_scale"), "holds codes and has no scales"),
        ("gptq", transposed_scales, r"it has \[8, 256\] scales"),
        ("gptq", lambda tensors: tensors[f"{MODULE}.g_idx"].zero_(), "g_idx does not make groups"),
    ],
)
def test_a_damaged_module_is_named(scheme, damage, message, tmp_path):
    checkpoint = write_checkpoint(tmp_path, SCHEMES[scheme], num_hidden_layers=1)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    damage(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(LabError, match=message):
        checkpoint.load()


@pytest.mark.parametrize(
    ("given_settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "cannot dequantise the method 'bitsandbytes'"),
        (compressed("nvfp4-pack-quantized", FP8 | {"num_bits": 4}), "nvfp4"),
        (SCHEMES["int4"] | {"transform_config": {"config_groups": {}}}, "rotated weights"),
        (SCHEMES["awq"] | {"version": "gemv"}, "gemv"),
        (SCHEMES["gptq"] | {"group_size": "32"}, "quantization_config is damaged"),
        (SCHEMES["gptq"], "none of the weights is stored in that format"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(given_settings, message, tmp_path):
    write_checkpoint(tmp_path, num_hidden_layers=1)
    change_config(tmp_path, quantization_config=given_settings)
    with pytest.raises(LabError, match=message):
        resolve(tmp_path).load()


@pytest.mark.parametrize("scheme", ["int8", "int4", "fp8 channel"])
def test_a_model_that_transformers_runs_quantised_is_judged_by_its_config(scheme, tmp_path):
    from transformers import AutoModelForCausalLM

    original = write_checkpoint(tmp_path / "original").load()
    write_checkpoint(tmp_path / "quantised", SCHEMES[scheme])
    candidate = AutoModelForCausalLM.from_pretrained(tmp_path / "quantised", dtype=torch.float32)
    report = diagnose(original, record(candidate, IDS))
    assert report.verdict == "rounding noise" and "Cost of the quantisation" in str(report)
    candidate.get_submodule(MODULE).register_forward_hook(lambda _, args, output: output * 1.01)
    assert diagnose(original, record(candidate, IDS)).location == MODULE
