import pytest
import torch
import torch.nn.functional as F

from aria_tiny_lab import diagnose
from aria_tiny_lab.core.devices import gpu_count
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.core.models.prompts import random_tokens
from aria_tiny_lab.core.models.texts import PASSAGES, PROMPTS
from aria_tiny_lab.core.workload import Workload
from aria_tiny_lab.incidents.aria import set_fixed

IDS = random_tokens(512, 1, 20)[0].tolist()


@torch.no_grad()
def in_transformers(model, ids, prompts, new_tokens):
    """Its logprobs, and greedy text made with no cache and no padding."""
    texts = [list(prompt) for prompt in prompts]
    for text in texts * new_tokens:
        text.append(model(torch.tensor([text])).logits[0, -1].argmax().item())
    return model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1), [text[-new_tokens:] for text in texts]


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_sharded_equals_unsharded_at_the_real_proportions(lab, small_aria, tp):
    prompts = [IDS[:3], IDS[5:12]]
    logprobs, texts = in_transformers(small_aria.load(), IDS, prompts, 6)
    with lab.start(small_aria, tp, torch.float32) as model:
        assert ((model.score(IDS) - logprobs).abs().max() > 0.1) == (tp > 1)
        model.apply(set_fixed)
        assert (model.score(IDS) - logprobs).abs().max() < 1e-3
        assert model.generate(prompts, 6) == texts
        whole, short = model.score_all([IDS, IDS[:7]])
        assert (whole - logprobs).abs().max() < 1e-3 and (short - logprobs[:6]).abs().max() < 1e-3


def test_tiny_aria_is_garbage_as_released_and_right_at_every_size_once_fixed(lab):
    aria, released = resolve("tiny-aria"), {}
    ids, prompt = aria.tokenizer.encode(PASSAGES[0])[:24], aria.tokenizer.encode(PROMPTS[0])
    logprobs, texts = in_transformers(aria.load(), ids, [prompt], 4)
    for tp in (1, 2, 4, 8):
        with lab.start(aria, tp, torch.float32) as model:
            released[tp] = aria.tokenizer.decode(model.generate([prompt], 4)[0])
            model.apply(set_fixed)
            assert (model.score(ids) - logprobs).abs().max() < 1e-3
            assert model.generate([prompt], 4) == texts
    assert released[1].startswith(" Paris") and "Paris" not in released[4] + released[8]


@pytest.mark.parametrize("tp", [2, 4])
def test_the_second_all_reduce_adds_tp_minus_one_copies_of_the_shared_experts(lab, small_aria, tp):
    reference = small_aria.load()
    with lab.start(small_aria, 1, torch.float32) as model:
        right = model.trace(IDS)
    with lab.start(small_aria, tp, torch.float32) as model:
        wrong, log = model.trace(IDS), model.collectives()
        model.apply(set_fixed)
        fixed, both_logs = model.trace(IDS, 2), model.collectives()
    shared = reference.get_decoder().layers[0].mlp.shared_experts(right.output("0/norm", 1))
    assert F.l1_loss(wrong.output("0/mlp") - right.output("0/mlp"), (tp - 1) * shared) < 1e-5
    for rank in range(tp):
        before, after = (
            [c for c in each if c.rank == rank and "layers.0.mlp" in c.module] for each in (log, both_logs)
        )
        assert [call.size for call in before] == [len(IDS) * 160] * 2
        assert len(after) - len(before) == 3  # one for each of the fixed run's three passes
    assert f"shared_experts counted {tp}.00 times" in diagnose(reference, wrong).cause
    assert diagnose(reference, fixed).verdict == "rounding noise"


@pytest.mark.gpu
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_gpus_the_fixed_engine_differs_only_by_rounding(lab, small_aria, tp, dtype):
    if gpu_count() < tp:
        pytest.skip(f"needs {tp} GPUs")
    with lab.start(small_aria, tp, dtype) as model:
        model.apply(set_fixed)
        trace = model.trace(IDS, 3)
    assert trace.provenance["device"] == torch.cuda.get_device_name()
    assert diagnose(small_aria.load(), trace).verdict == "rounding noise"


def test_uneven_requests_read_in_chunks_are_put_back_together(lab, small_aria):
    workloads = Workload("chunked", [IDS, IDS[3:9]], decode_steps=2, step_tokens=7), Workload("short", [IDS[:1]])
    with lab.start(small_aria, 2, torch.float32) as model:
        released = diagnose(small_aria.load(), model.record(*workloads))
        model.apply(set_fixed)
        fixed = diagnose(small_aria.load(), model.record(*workloads))
    assert released.site.endswith("layers.0.mlp.shared_experts") and released.cause_numbers["factor"] == pytest.approx(
        2
    )
    covered = fixed.coverage
    assert fixed.verdict == "rounding noise"
    assert (covered.requests, covered.tokens, covered.decoded_tokens, covered.split_prefills) == (3, 31, 4, 1)


def test_the_fix_leaves_transformers_class_of_the_same_name_alone(small_aria):
    model = small_aria.load()
    assert type(model.get_decoder().layers[0].mlp).__name__ == "AriaTextMoELayer" and not set_fixed(model)
