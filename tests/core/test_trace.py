import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import ROOT, small_model

from aria_tiny_lab import LabError, Trace, diagnose, record
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.core.models.prompts import random_tokens

IDS = random_tokens(200, 2, 10)


def hooks(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


@pytest.fixture
def saved(tmp_path):
    record(small_model(), IDS).save(tmp_path / "run.safetensors")
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_saved_trace_comes_back_whole(tmp_path, dtype):
    model = small_model("mixtral", dtype)
    trace = record(model, IDS, decode_steps=2)
    trace.save(tmp_path / "t")
    loaded = Trace.load(tmp_path / "t")
    assert (loaded.dtype, loaded.provenance, list(loaded.rows)) == (dtype, trace.provenance, list(trace.rows))
    assert all(torch.equal(loaded.as_batch(key)[0], trace.as_batch(key)[0]) for key in trace.rows)
    assert (loaded.sites, loaded.requests, loaded.weights) == (trace.sites, trace.requests, trace.weights)
    assert diagnose(model, loaded).table.equals(diagnose(model, trace).table)
    assert [path.name for path in tmp_path.iterdir()] == ["t"]


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_file_still_opens_and_is_judged_as_before(version):
    """Recorded from the model beside it, with the MLP's output multiplied by 1.5. Never record it again."""
    report = diagnose(
        resolve(ROOT / "tests/data/model").load(), Trace.load(ROOT / f"tests/data/trace-v{version}.safetensors")
    )
    assert (report.verdict, report.location) == ("logic bug", "model.layers.0.mlp") and "1.50" in report.cause


@pytest.mark.parametrize(
    "damage", [lambda raw: raw[: len(raw) // 2], lambda raw: raw[:-1] + bytes([raw[-1] ^ 1]), lambda raw: b""]
)
def test_a_damaged_file_is_refused(saved, damage):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(LabError, match="damaged"):
        Trace.load(saved)


@pytest.mark.parametrize(("change", "message"), [({"version": "4"}, "newer"), ({"format": "pt"}, "not a trace")])
def test_another_format_is_refused(saved, change, message):
    with safe_open(saved, "pt") as file:
        save_file(load_file(saved), saved.with_name("other"), file.metadata() | change)
    with pytest.raises(LabError, match=message):
        Trace.load(saved.with_name("other"))


@pytest.mark.parametrize("other", [{"seed": 1}, {"hidden_size": 32}, {"kind": "qwen2"}])
def test_a_trace_from_another_model_is_refused(saved, other):
    with pytest.raises(LabError, match="another model"):
        diagnose(small_model(**other), Trace.load(saved))


def test_record_removes_its_hooks_when_the_model_raises():
    model = small_model().train()
    model(IDS)  # transformers may add hooks of its own on the first call
    before, model.model.layers[1].mlp.forward = hooks(model), lambda x: 1 / 0
    with pytest.raises(ZeroDivisionError):
        record(model, IDS)
    assert hooks(model) == before and model.training


@pytest.mark.parametrize(
    ("ids", "options"),
    [(IDS[0], {}), (IDS.float(), {}), (IDS + 200, {}), (IDS, {"decode_steps": -1}), (IDS, {"attention_mask": IDS[:1]})],
)
def test_bad_input_is_named(ids, options):
    with pytest.raises(LabError, match=next(iter(options), "input_ids")):
        record(small_model(), ids, **options)


def test_given_tokens_are_decoded_from_the_cache_in_place_of_greedy_ones():
    model, tokens = small_model(), random_tokens(200, 2, 3, seed=1)
    trace, whole = record(model, IDS, decode_tokens=tokens), torch.cat([IDS, tokens], 1)
    assert torch.equal(trace.input_ids, whole) and "+ 3 decoded" in repr(trace)
    torch.testing.assert_close(trace.output("logits"), model(whole).logits)


@pytest.mark.parametrize(("tokens", "steps"), [(IDS[:1], 0), (IDS + 200, 0), (IDS[0], 0), (IDS, 2)])
def test_bad_tokens_to_decode_are_named(tokens, steps):
    with pytest.raises(LabError, match="decode_tokens"):
        record(small_model(), IDS, decode_tokens=tokens, decode_steps=steps)


def test_a_routers_input_and_all_its_outputs_are_there():
    values = record(small_model("mixtral"), IDS).values("model.layers.0.mlp.gate")
    assert list(values) == ["input", "output", "output 1", "output 2"]
    torch.testing.assert_close(values["output 1"].sum(-1), torch.ones(IDS.shape))


def test_an_output_is_found_by_its_modules_name():
    model = small_model()
    trace = record(model, IDS)
    assert torch.equal(trace.output("model.embed_tokens"), model.model.embed_tokens(IDS))
    with pytest.raises(LabError, match="no output of 'nowhere'"):
        trace.output("nowhere")


def test_modules_are_listed_in_the_order_that_they_finished(saved):
    trace = Trace.load(saved)
    wanted = ["model.embed_tokens", "model.layers.0.self_attn.o_proj", "model.layers.0.self_attn", "lm_head"]
    assert [name for name in trace.modules if name in wanted] == wanted
    assert all(trace.output(name).numel() for name in trace.modules)
