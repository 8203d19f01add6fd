"""`check` on quantised checkpoints. benchmarks/quantised_checks.py runs every scheme at both sizes."""

import pytest
from quantised_support import change_config, write_checkpoint
from safetensors.torch import load_file, save_file

from aria_tiny_lab import LabError
from aria_tiny_lab.course.bench import Bench
from aria_tiny_lab.course.faults.in_vllm import first_ranks_scales, patched
from aria_tiny_lab.course.faults.schemes import SCHEMES
from aria_tiny_lab.tool.check.check import check_in
from aria_tiny_lab.tool.check.run import require_possible
from aria_tiny_lab.tool.check.saved import diagnose_file
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.tiny.tiny import tiny_checkpoint
from aria_tiny_lab.vllm_engine.engine import VllmEngine

pytest.importorskip("compressed_tensors")
MISREAD_WIDTH = 512
MODULE = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """One import serves all, since only an MLP of that width is sharded wrongly."""
    edits = first_ranks_scales(f"{MISREAD_WIDTH} in loaded_weight.shape")
    with VllmEngine(python=patched("0.24.0", edits, tmp_path_factory.mktemp("vllm"))) as started:
        yield started


def check(engine, folder, tp=1, keep_trace=None, **options):
    return check_in(engine, Settings(folder, tp, workloads=["single"], **options), False, keep_trace)


def config_of(folder, settings, kind="llama", **changes):
    checkpoint = write_checkpoint(folder, None, kind, **changes)
    change_config(folder, quantization_config=settings)
    return type(checkpoint)(checkpoint.name, folder)


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("scheme", "kind", "product"),
    [
        ("fp8 static", "llama", "cutlass_scaled_mm"),
        ("fp8 block", "mixtral", "w8a8_triton_block_scaled_mm"),
        ("int8", "mixtral", "triton_scaled_mm"),
        ("gptq act-order", "llama", "marlin_gemm"),
        ("awq", "mixtral", "marlin_gemm"),
    ],
)
def test_a_sound_tiny_checkpoint_passes_and_its_stand_in_is_named(engine, scheme, kind, product, tmp_path):
    config_of(tmp_path, SCHEMES[scheme], kind)
    report = check(engine, tmp_path, 2, tiny=True)
    assert report.verdict == "rounding noise"
    assert report.table["floor"].median() < 1e-5  # float32's, and not that of 8 bits
    assert product in report.provenance["stood_in"]
    assert "quantisation" not in report.coverage.not_exercised


@pytest.mark.vllm
@pytest.mark.parametrize("scheme", ["fp8 channel", "int4"])
def test_scales_that_are_sharded_wrongly_are_placed_and_named(engine, scheme, tmp_path):
    config_of(tmp_path, SCHEMES[scheme], intermediate_size=MISREAD_WIDTH)
    report = check(engine, tmp_path, 2, tiny=True)
    assert (report.verdict, report.site) == ("logic bug", "model.layers.0.mlp.gate_proj")
    assert report.cause_kind == "repeated scales"


@pytest.mark.vllm
def test_a_scale_that_is_nan_is_a_fault_and_does_not_spoil_the_reference(tmp_path):
    """A scale that was never loaded holds whatever was in its memory."""
    file = "model_executor/layers/quantization/compressed_tensors/schemes/compressed_tensors_w8a8_int8.py"
    unloaded = "torch.empty((sum(output_partition_sizes), 1), dtype=torch.float32)"
    forget = "model_executor/models/llama.py", '"gate_up_proj": ["gate_proj", "up_proj"],', ""
    ignored = ["lm_head", "model.layers.1.mlp.gate_proj", MODULE]
    with Bench(edits=[forget, (file, unloaded, f"{unloaded}.fill_(torch.nan)")]) as vllm:
        config = {"quantization_config": SCHEMES["int8"] | {"ignore": ignored}}
        report = vllm.check("llama", config, workloads=["single"])
    assert (report.verdict, report.location, report.cause_kind) == ("logic bug", "model.layers.1.mlp", "NaN"), report


@pytest.mark.vllm
def test_weights_that_vllm_rounds_itself_are_rounded_alike(engine, tmp_path, monkeypatch):
    write_checkpoint(tmp_path)
    monkeypatch.setattr(engine, "arguments", {"quantization": "fp8"})
    assert check(engine, tmp_path, 2, engine_args=engine.arguments).verdict == "rounding noise"


@pytest.mark.vllm
def test_a_fault_in_the_file_needs_the_original(engine, tmp_path):
    original, folder, trace = tmp_path / "original", tmp_path / "int8", tmp_path / "trace"
    write_checkpoint(original)
    write_checkpoint(folder, SCHEMES["int8"])
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors[f"{MODULE}.weight_scale"] = tensors[f"{MODULE}.weight_scale"].roll(1, 0)
    save_file(tensors, folder / "model.safetensors")

    report = check(engine, folder, keep_trace=trace, original=original)
    assert (report.verdict, report.location, report.cause_kind) == ("logic bug", MODULE, "shifted scales")
    assert "computes what its quantised weights say" in str(report)
    assert "Next: look at that matrix's scales" in str(report)
    assert diagnose_file(folder, trace, original).cause == report.cause
    alone = diagnose_file(folder, trace)
    assert alone.verdict == "rounding noise" and "was not judged: that needs --original" in str(alone)


@pytest.mark.vllm
def test_a_head_of_its_own_that_the_config_calls_tied_is_named(engine, tmp_path):
    write_checkpoint(tmp_path)
    change_config(tmp_path, tie_word_embeddings=True)
    report = check(engine, tmp_path)
    assert (report.location, report.cause_kind) == ("lm_head", "tied head")


def test_a_tiny_model_keeps_its_scheme_in_groups_that_the_ranks_can_share(tmp_path):
    full = config_of(tmp_path / "full", SCHEMES["gptq"] | {"group_size": 128})
    tiny, dropped = tiny_checkpoint(full, 4, tmp_path)
    assert tiny.config.quantization_config["group_size"] == 64
    assert tiny.shapes[f"{MODULE}.scales"] == (4, 256)
    assert "groups of 64 ran" in dropped[0]


def test_a_tiny_model_says_when_it_cannot_keep_the_scheme(tmp_path):
    tiny, dropped = tiny_checkpoint(config_of(tmp_path / "full", {"quant_method": "mxfp4"}), 1, tmp_path)
    assert not hasattr(tiny.config, "quantization_config")
    assert "mxfp4" in dropped[0]


def test_what_has_no_reference_is_refused_from_the_config(tmp_path):
    plain, awq, other = (tmp_path / name for name in ("plain", "awq", "other"))
    write_checkpoint(plain, num_hidden_layers=1)
    config_of(awq, SCHEMES["awq"])
    config_of(other, {"quant_method": "bitsandbytes"})
    refused = {
        "cannot dequantise the method 'bitsandbytes'": dict(model=other),
        "cannot repeat quantization=bitsandbytes": dict(model=plain, engine_args={"quantization": "bitsandbytes"}),
        "not a quantised checkpoint": dict(model=plain, original=plain),
        "num_hidden_layers is 1, and not 2": dict(model=awq, original=plain),
        "Leave out --tiny or --original": dict(model=awq, original=plain, tiny=True),
    }
    for message, options in refused.items():
        with pytest.raises(LabError, match=message):
            require_possible(Settings(**options))
