import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from aria_tiny_lab.errors import LabError
from aria_tiny_lab.incidents.survey.findings import CONFIGS
from aria_tiny_lab.models.checkpoint import resolve
from aria_tiny_lab.models.tiny import tiny_checkpoint
from aria_tiny_lab.vllm_engine.cpu import SWITCH, ops, register
from aria_tiny_lab.vllm_engine.engine import VllmEngine

HEADS, KV_HEADS, WIDTH, BLOCK, SCALE = 4, 2, 8, 4, 0.4
TABLE = torch.tensor([[5, 1, 3], [2, 6, 0]], dtype=torch.int32)  # each request's blocks, out of order
LENGTHS, NEW = (10, 7), (10, 2)  # a prefill, and a request that has most of its tokens in the cache


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def slots_of(request, positions):
    return [int(TABLE[request][at // BLOCK]) * BLOCK + at % BLOCK for at in positions]


def test_slots_follow_the_block_table_and_leave_padding_alone():
    slots = torch.full((6,), -1)
    ops.slot_mapping(torch.tensor([0, 3, 5]), torch.tensor([3, 4, 9, 0, 5, 0]), TABLE, slots, BLOCK)
    assert slots.tolist() == [23, 4, 13, 8, 25, -1]


def test_writing_the_cache_skips_padding():
    key, value = torch.randn(2, 3, KV_HEADS, WIDTH)
    caches, expected = torch.zeros(2, 2, 3, KV_HEADS, BLOCK, WIDTH)
    ops.write_kv(key, value, *caches, torch.tensor([6, -1, 0]))
    for cache, rows in zip(expected, (key, value), strict=True):
        cache[1, :, 2], cache[0, :, 0] = rows[0], rows[2]
    assert torch.equal(caches, expected)


def paged(**options):
    """The op's output, and each request's queries, keys and values. Unused slots hold NaN."""
    caches = torch.full((2, 7, KV_HEADS, BLOCK, WIDTH), torch.nan)
    requests = [
        (torch.randn(new, HEADS, WIDTH), *torch.randn(2, length, KV_HEADS, WIDTH))
        for length, new in zip(LENGTHS, NEW, strict=True)
    ]
    for index, (_, k, v) in enumerate(requests):
        ops.write_kv(k, v, *caches, torch.tensor(slots_of(index, range(len(k)))))
    query = torch.cat([q for q, *_ in requests])
    output = torch.empty_like(query)
    ops.attention(
        query=query,
        key_cache=caches[0],
        value_cache=caches[1],
        output=output,
        query_start_loc=torch.tensor([0, NEW[0], sum(NEW)]),
        seq_lens=torch.tensor(LENGTHS),
        scale=SCALE,
        block_table=TABLE,
        **{"causal": True} | options,
    )
    return output, requests


def by_definition(q, k, v, sliding_window=None, softcap=None, alibi_slopes=None, s_aux=None):
    """One token and one head at a time, in float64."""
    output = torch.zeros(q.shape, dtype=torch.float64)
    for row, at in enumerate(range(len(k) - len(q), len(k))):
        for head in range(HEADS):
            group, total = head // (HEADS // KV_HEADS), 0.0 if s_aux is None else s_aux[head].double().exp()
            for seen in range(at + 1)[-(sliding_window or len(k)) :]:
                score = SCALE * q[row, head].double().dot(k[seen, group].double())
                score = softcap * (score / softcap).tanh() if softcap else score
                weight = (score if alibi_slopes is None else score + alibi_slopes[head] * (seen - at)).exp()
                output[row, head] += weight * v[seen, group]
                total = total + weight
            output[row, head] /= total
    return output.float()


def test_a_paged_prefill_is_torchs_attention():
    output, [request, _] = paged()
    q, k, v = (tensor.transpose(0, 1) for tensor in request)
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=SCALE, enable_gqa=True)
    torch.testing.assert_close(output[: NEW[0]], expected.transpose(0, 1))


OPTIONS = {
    "sliding_window": 3,
    "softcap": 1.5,
    "alibi_slopes": torch.tensor([0.5, 0.25, 0.125, 0.0625]),
    "s_aux": torch.tensor([1.0, -1.0, 0.0, 2.0]),
}


@pytest.mark.parametrize("names", [[], *([name] for name in OPTIONS), list(OPTIONS)], ids="+".join)
def test_attention_follows_its_definition(names):
    options = {name: OPTIONS[name] for name in names}
    output, requests = paged(**options)
    torch.testing.assert_close(output, torch.cat([by_definition(*request, **options) for request in requests]))


@pytest.mark.parametrize("options", [{"causal": False}, {"dynamic_causal": torch.tensor([True, False])}])
def test_attention_refuses_masks_that_it_lacks(options):
    with pytest.raises(NotImplementedError, match="only causal"):
        paged(**options)


@pytest.mark.parametrize(
    ("score", "scores"),
    [(lambda logits: logits.softmax(-1), [0.1, 0.4, 0.3, 0.2]), (torch.sigmoid, [1 / 2, 4 / 5, 3 / 4, 2 / 3])],
    ids=["softmax", "sigmoid"],
)
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("bias", "chosen"), [(None, [1, 2]), (torch.tensor([1.0, 0, 0, 0]), [0, 1])])
def test_a_routers_bias_steers_the_choice_and_not_the_weights(score, scores, renormalize, bias, chosen):
    weights, ids = torch.empty(1, 2), torch.empty(1, 2, dtype=torch.int32)
    ops.top_k(score)(weights, ids, torch.empty(1, 2), torch.tensor([[1.0, 4, 3, 2]]).log(), renormalize, bias)
    picked = [scores[expert] for expert in chosen]
    assert ids[0].tolist() == chosen
    assert weights[0].tolist() == pytest.approx([value / (sum(picked) if renormalize else 1) for value in picked])


@pytest.mark.parametrize(("value", "active"), [(None, False), ("0", False), ("", False), ("1", True)])
def test_the_plugin_is_opt_in(monkeypatch, value, active):
    monkeypatch.delenv(SWITCH, raising=False)
    if value is not None:
        monkeypatch.setenv(SWITCH, value)
    assert (register() is not None) == active


@pytest.mark.vllm
def test_another_programs_vllm_finds_the_plugin_and_is_not_taken_over():
    program = (
        "import os, sys; from vllm.platforms import current_platform as platform; "
        "print(type(platform).__module__, *(name for name in sys.modules if 'vllm_engine.' in name), flush=True); "
        "os._exit(0)"
    )
    env = {key: value for key, value in os.environ.items() if key != SWITCH}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, check=True)
    platform, *ours = done.stdout.splitlines()[-1].split()
    assert platform.startswith("vllm.")
    assert ours == ["aria_tiny_lab.vllm_engine.cpu"]


@pytest.mark.vllm
def test_the_plugin_refuses_what_it_does_not_implement(tmp_path):
    checkpoint, _ = tiny_checkpoint(resolve(CONFIGS / "mixtral"), 1, tmp_path)
    refused = {
        "compilation": {"enforce_eager": False},
        "a quantised KV cache": {"kv_cache_dtype": "fp8"},
        "LoRA": {"enable_lora": True},
        "expert parallelism": {"enable_expert_parallel": True},
    }
    with VllmEngine() as engine:
        for feature, arguments in refused.items():
            engine.arguments = arguments
            with pytest.raises(LabError, match=f"does not implement {feature}"):
                engine.start(checkpoint, 1, torch.float32, 64).__enter__()
    assert SWITCH not in os.environ
