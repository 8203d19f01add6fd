"""What vLLM is given on each platform. The GPUs here are mocks, but for the tests marked `gpu`."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import support
import torch
from transformers import AutoConfig

from aria_tiny_lab import check
from aria_tiny_lab.core import devices, versions
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.core.processes.engine import RunConfig
from aria_tiny_lab.incidents.aria.engine import LabEngine
from aria_tiny_lab.incidents.aria.experiment import sweep
from aria_tiny_lab.tool.survey.architectures import CONFIGS
from aria_tiny_lab.tool.tiny.tiny import tiny_checkpoint
from aria_tiny_lab.vllm_engine import engine as vllm, platforms, releases
from aria_tiny_lab.vllm_engine.engine import VllmEngine

GIB = 2**30
AITER_NORMS = {"rms_norm": ["aiter"], "fused_add_rms_norm": ["aiter"]}
SWITCHES = ("TRITON_F32_DEFAULT", *(f"VLLM_ROCM_USE_AITER{part}" for part in ("", "_MOE", "_RMSNORM", "_CUSTOM_AR")))


@pytest.fixture
def box(monkeypatch):
    """Pretends to GPUs of 80 GiB with a quarter of that free."""

    def pretend(gpus, architecture=None, **environment):
        properties = SimpleNamespace(total_memory=80 * GIB, gcnArchName=f"{architecture}:sramecc+:xnack-")
        monkeypatch.setattr(devices, "gpu_count", lambda: gpus)
        monkeypatch.setattr(torch.version, "hip", architecture and "7.0")
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a mock GPU")
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (20 * GIB, 80 * GIB))
        for name in SWITCHES:
            monkeypatch.delenv(name, raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)

    return pretend


@pytest.fixture
def given(monkeypatch, small_aria):
    """The environment and the arguments with which an engine starts its ranks."""

    class Host:
        def __init__(self, runtime, environment, *_):
            self.environment = environment

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        @contextmanager
        def ranks(self, size, worker, arguments, *_):
            yield self.environment, arguments

    def start(dtype, tp=1, **arguments):
        with VllmEngine(arguments) as engine, engine.start(small_aria, tp, dtype) as running:
            return running.ranks

    monkeypatch.setattr(vllm, "new_host", Host)
    monkeypatch.setattr(vllm, "version_of", lambda name: vllm.TESTED)
    return start


def test_on_a_gpu_the_report_says_when_float32_or_a_tiny_model_changes_the_kernels(small_aria, tmp_path):
    AutoConfig.for_model("deepseek_v3", num_hidden_layers=4).save_pretrained(tmp_path / "full")
    tiny, _ = tiny_checkpoint(resolve(tmp_path / "full"), 1, tmp_path)

    def said(checkpoint, dtype, device="cuda"):
        return " ".join(platforms.other_kernels(RunConfig(checkpoint, dtype, device=device), torch.float16))

    assert "Check with --dtype float16" in said(small_aria, torch.float32)
    assert "kv_lora_rank from 512 to 128" in said(tiny, torch.bfloat16)
    assert said(small_aria, torch.bfloat16) == said(tiny, torch.float32, "cpu") == ""


def test_the_share_of_a_gpu_follows_the_model_and_fits_in_what_is_free(box, given):
    box(2, VLLM_ROCM_USE_AITER="1")
    environment, arguments = given(torch.float32, 2)
    assert not any("AITER" in name for name in environment) and "ir_op_priority" not in arguments
    assert 0 < arguments["gpu_memory_utilization"] <= 0.02
    assert arguments["worker_cls"].endswith("GpuWorker")
    longer = given(torch.float32, 2, max_model_len=2**22)[1]
    assert arguments["gpu_memory_utilization"] < longer["gpu_memory_utilization"] <= 1 / 4


@pytest.mark.triton
def test_the_installed_triton_reads_our_request_for_true_float32(box, given, monkeypatch):
    from triton import knobs

    box(1)
    assert knobs.language.fp32_default is None
    for name, value in given(torch.float32)[0].items():
        monkeypatch.setenv(name, value)
    assert knobs.language.fp32_default == "ieee"


@pytest.mark.vllm
def test_vllm_knows_every_variable_that_we_set_for_a_gpu(box, given):
    box(2, "gfx942", VLLM_ROCM_USE_AITER="1")
    ours = [name for name in given(torch.float32, 2)[0] if name.startswith("VLLM_")]
    source = (releases.overlay(releases.parse("0.35.0")) / "vllm/envs.py").read_text("utf-8")
    assert any("AITER" in name for name in ours)
    assert [name for name in ours if f'"{name}"' not in source] == []


@pytest.mark.parametrize(("dtype", "moe"), [(torch.float32, "0"), (torch.bfloat16, None)])
def test_aiter_keeps_its_norm_and_loses_what_cannot_run(box, given, dtype, moe):
    box(2, "gfx942", VLLM_ROCM_USE_AITER="True")
    environment, arguments = given(dtype, 2)
    assert arguments["enforce_eager"] and arguments["ir_op_priority"] == AITER_NORMS
    assert (environment.get("VLLM_ROCM_USE_AITER_MOE"), environment["VLLM_ROCM_USE_AITER_CUSTOM_AR"]) == (moe, "0")
    left_out = "; ".join(platforms.not_exercised(RunConfig(None, dtype, 2, "cuda"), True))
    assert "AITER's all-reduce" in left_out and ("AITER's norm" in left_out) == (dtype == torch.float32)


@pytest.mark.parametrize(
    ("architecture", "environment"),
    [
        ("gfx942", {}),
        ("gfx942", {"VLLM_ROCM_USE_AITER": "1", "VLLM_ROCM_USE_AITER_RMSNORM": "0"}),
        ("gfx90a", {"VLLM_ROCM_USE_AITER": "1"}),
    ],
)
def test_aiters_norm_is_not_forced_where_production_lacks_it(box, given, architecture, environment):
    box(1, architecture, **environment)
    assert "ir_op_priority" not in given(torch.bfloat16)[1]
    assert "AITER" in platforms.not_exercised(RunConfig(None, torch.bfloat16, 1, "cuda"), True)[0]


def test_the_users_settings_win(box, given):
    box(1, "gfx942", VLLM_ROCM_USE_AITER="1", TRITON_F32_DEFAULT="tf32")
    own = {"kernel_config": {"ir_op_priority": {"rms_norm": ["native"]}}, "gpu_memory_utilization": 0.2}
    environment, arguments = given(torch.float32, **own)
    assert "TRITON_F32_DEFAULT" not in environment and "ir_op_priority" not in arguments
    assert own.items() <= arguments.items()


def test_too_few_gpus_give_the_cpu_settings_alone(box, given):
    box(1, "gfx942", VLLM_ROCM_USE_AITER="1")
    environment, arguments = given(torch.bfloat16, 2)
    assert environment["HIP_VISIBLE_DEVICES"] == "-1" and arguments["worker_cls"].endswith("CpuWorker")
    assert not {"ir_op_priority", "gpu_memory_utilization"} & arguments.keys()


@pytest.mark.vllm
def test_the_installed_vllm_takes_the_arguments_for_rocm(box, given, monkeypatch):
    box(2, "gfx942", VLLM_ROCM_USE_AITER="1")
    arguments = given(torch.bfloat16, 2)[1]
    monkeypatch.undo()
    with VllmEngine() as engine, engine.host("cpu").ranks(1, support.parsed_by_vllm, arguments) as ranks:
        assert ranks.call("copy")[0] == AITER_NORMS


@pytest.mark.parametrize(
    ("gpus", "asked", "wanted"),
    [(1, None, {1: "cpu", 2: "cpu", 4: "cpu"}), (2, None, {1: "cuda", 2: "cuda"}), (2, [1, 4], {1: "cpu", 4: "cpu"})],
)
def test_a_sweep_runs_every_size_on_one_device(box, small_aria, gpus, asked, wanted):
    class Spy(LabEngine):
        @contextmanager
        def launch(self, config):
            used[config.tp] = config.device
            score_all, generate = (lambda texts: [torch.zeros(len(ids) - 1, 512) for ids in texts]), (lambda *_: [[1]])
            yield SimpleNamespace(config=config, apply=lambda *_, **__: True, score_all=score_all, generate=generate)

    box(gpus)
    used = {}
    sweep(Spy(), small_aria, asked)
    assert used == wanted


@pytest.mark.vllm
def test_with_one_gpu_the_control_of_a_check_stays_on_the_cpu(box):
    box(1)
    report = check(CONFIGS / "aria", tp=2, tiny=True, workloads=["single"])
    assert report.provenance["verdict_at_tp_1"] == "rounding noise" and "CPU" in report.provenance["device"]


@pytest.mark.parametrize(("folder", "version"), [("aiter/jit", "0.1.5"), ("aiter", None)])
def test_an_old_aiter_is_told_from_its_namesake(tmp_path, monkeypatch, folder, version):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "aiter/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "aiter", raising=False)
    monkeypatch.setattr(versions, "version_of", {"aiter": "0.1.5"}.get)
    assert versions.provenance("cpu")["versions"]["amd-aiter"] == version


@pytest.mark.gpu
@pytest.mark.vllm
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("tp", [1, 2])
def test_on_gpus_vllm_passes_a_sound_moe(monkeypatch, dtype, tp):
    if devices.gpu_count() < tp:
        pytest.skip(f"needs {tp} GPUs")
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "0")
    report = check(CONFIGS / "mixtral", tp, dtype=dtype, tiny=True)
    assert report.verdict == "rounding noise" and report.provenance["device"] == torch.cuda.get_device_name(), report


@pytest.mark.gpu
@pytest.mark.vllm
@pytest.mark.aiter
def test_on_gfx942_check_finds_aiters_truncation(monkeypatch):
    if devices.rocm_architecture() != "gfx942":
        pytest.skip("needs gfx942")
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    report = check(CONFIGS / "mixtral", dtype="bfloat16", tiny=True)
    assert report.verdict == "precision defect" and "truncation" in report.cause, report
