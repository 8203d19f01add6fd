import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from aria_tiny_lab.vllm_engine.cpu import SWITCH, ops, register, stand_ins

HEADS, KV_HEADS, WIDTH, BLOCK, SCALE = 4, 2, 8, 4, 0.4
TABLE = torch.tensor([[5, 1, 3], [2, 6, 0]], dtype=torch.int32)  # each request's blocks, out of order
LENGTHS, NEW = (10, 7), (10, 2)  # a prefill, and a request that has most of its tokens in the cache


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def slots_of(request, positions):
    return [int(TABLE[request][at // BLOCK]) * BLOCK + at % BLOCK for at in positions]


def test_writing_the_cache_skips_padding():
    key, value = torch.randn(2, 3, KV_HEADS, WIDTH)
    caches, expected = torch.zeros(2, 2, 3, BLOCK, KV_HEADS, WIDTH)
    stand_ins.write_kv(key, value, *caches, torch.tensor([6, -1, 0]))
    for cache, rows in zip(expected, (key, value), strict=True):
        cache[1, 2], cache[0, 0] = rows[0], rows[2]
    assert torch.equal(caches, expected)


def paged(**options):
    """The op's output, and each request's queries, keys and values. Unused slots hold NaN."""
    caches = torch.full((2, 7, BLOCK, KV_HEADS, WIDTH), torch.nan)
    requests = [
        (torch.randn(new, HEADS, WIDTH), *torch.randn(2, length, KV_HEADS, WIDTH))
        for length, new in zip(LENGTHS, NEW, strict=True)
    ]
    for index, (_, k, v) in enumerate(requests):
        stand_ins.write_kv(k, v, *caches, torch.tensor(slots_of(index, range(len(k)))))
    query = torch.cat([q for q, *_ in requests])
    output = torch.empty_like(query)
    starts = torch.tensor([0, NEW[0], sum(NEW)])
    options = {"causal": True, "block_table": TABLE} | options
    stand_ins.attention(query, *caches, output, starts, torch.tensor(LENGTHS), SCALE, **options)
    return output, requests


def by_definition(q, k, v, window_size=None, softcap=None, alibi_slopes=None, sinks=None):
    """One token and one head at a time, in float64."""
    output = torch.zeros(q.shape, dtype=torch.float64)
    for row, at in enumerate(range(len(k) - len(q), len(k))):
        for head in range(HEADS):
            group, total = head // (HEADS // KV_HEADS), 0.0 if sinks is None else sinks[head].double().exp()
            for seen in range(at + 1)[-(window_size[0] + 1 if window_size else len(k)) :]:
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
    "window_size": (2, 0),
    "softcap": 1.5,
    "alibi_slopes": torch.tensor([0.5, 0.25, 0.125, 0.0625]),
    "sinks": torch.tensor([1.0, -1.0, 0.0, 2.0]),
}


@pytest.mark.parametrize("names", [[], *([name] for name in OPTIONS), list(OPTIONS)], ids="+".join)
def test_attention_follows_its_definition(names):
    options = {name: OPTIONS[name] for name in names}
    output, requests = paged(**options)
    torch.testing.assert_close(output, torch.cat([by_definition(*request, **options) for request in requests]))


def test_remembered_indices_follow_the_numbers_in_buffers_that_are_used_again():
    """vLLM keeps one tensor for each of these, and writes every step's numbers into it."""
    caches = torch.full((2, 7, BLOCK, KV_HEADS, WIDTH), torch.nan)
    table, length, slot = torch.zeros(1, 3, dtype=torch.int32), torch.zeros(1, dtype=torch.int32), torch.tensor([0])
    for request, options in ((0, {}), (1, {}), (1, {"window_size": (2, 0)})):
        table[0] = TABLE[request]
        q, (k, v) = torch.randn(6, HEADS, WIDTH), torch.randn(2, 6, KV_HEADS, WIDTH)
        output = torch.empty_like(q)
        for at in range(len(q)):
            new = slice(at, at + 1)
            length[0], slot[0] = at + 1, slots_of(request, [at])[0]
            stand_ins.write_kv(k[new], v[new], *caches, slot)
            stand_ins.attention(q[new], *caches, output[new], torch.arange(2), length, SCALE, True, table, **options)
        torch.testing.assert_close(output, by_definition(q, k, v, **options))


@pytest.mark.parametrize("causal", [False, torch.tensor([True, False])])
def test_attention_leaves_other_masks_to_the_kernel(causal):
    with pytest.raises(stand_ins.NeedsTheKernel):
        paged(causal=causal)


@pytest.mark.parametrize("expert_map", [None, torch.tensor([-1, 0, -1, 1])])
def test_aligned_blocks_and_products_give_each_token_its_own_experts(expert_map):
    x, weights, gates = torch.randn(7, WIDTH), torch.randn(4, 5, WIDTH), torch.rand(7, 2)
    chosen = torch.rand(7, 4).topk(2).indices
    pairs, experts, count = (torch.empty(size, dtype=torch.int32) for size in (14 + 4 * BLOCK, 8, 1))
    ops.moe_align_block_size(chosen, 4, BLOCK, pairs, experts, count, expert_map)
    products, total = torch.full((7, 2, 5), torch.nan), torch.empty(7, 5)
    local = weights if expert_map is None else weights[expert_map >= 0]
    stand_ins.expert_products(x, local, products, None, gates, pairs, experts, count, True, 2, {"BLOCK_SIZE_M": BLOCK})
    ops.moe_sum(products, total, chosen, expert_map)
    if expert_map is not None:
        gates = gates * (expert_map[chosen] >= 0)
    torch.testing.assert_close(total, torch.einsum("tk,tkow,tw->to", gates, weights[chosen], x))


@pytest.mark.parametrize(("is_neox", "real", "imaginary"), [(True, [0, 1], [2, 3]), (False, [0, 2], [1, 3])])
def test_the_fused_norm_and_rope_turn_each_pair_of_channels_and_leave_the_values(is_neox, real, imaginary):
    qkv, weights, angles = torch.randn(3, 4, WIDTH), torch.rand(2, WIDTH), torch.rand(9, 2)
    positions, expected = torch.tensor([8, 0, 3]), qkv.clone()
    expected[:, :3] *= (qkv[:, :3].square().mean(-1, keepdim=True) + 0.1).rsqrt() * weights[[0, 0, 1]]
    turned = torch.complex(expected[:, :3, real], expected[:, :3, imaginary]) * (1j * angles[positions, None]).exp()
    expected[:, :3, real], expected[:, :3, imaginary] = turned.real, turned.imag
    cache = torch.cat([angles.cos(), angles.sin()], -1)
    ops.fused_qk_norm_rope(qkv.view(3, -1), 2, 1, 1, WIDTH, 0.1, *weights, cache, is_neox, positions)
    torch.testing.assert_close(qkv, expected)


def test_each_token_gets_its_own_adapter_or_none():
    x, adapters = torch.randn(3, WIDTH), torch.tensor([1, -1, 0])
    down, up = torch.randn(2, 1, 2, WIDTH), torch.randn(2, 1, 5, 2)
    shrunk, out = torch.empty(1, 3, 2), torch.ones(3, 5)
    stand_ins.lora_shrink(x, [down], shrunk, adapters, 0.5)
    stand_ins.lora_expand(shrunk, [up], out, adapters, add_inputs=True)
    added = [up[1, 0] @ down[1, 0] @ x[0], torch.zeros(5), up[0, 0] @ down[0, 0] @ x[2]]
    torch.testing.assert_close(out, 1 + 0.5 * torch.stack(added))


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("is_second_product", [False, True])
def test_each_pair_gets_its_own_adapter_of_its_own_expert(in_blocks, is_second_product):
    adapters, enabled = torch.tensor([1, -1, 0, 1, 2]), torch.tensor([1, 1, 0, 0])
    chosen, gates, x = torch.rand(5, 4).topk(2).indices, torch.rand(5, 2), torch.randn(5, 2, WIDTH)
    down, up = torch.randn(2, 3, 4, 2, WIDTH), torch.randn(2, 3, 4, 3, 2)  # two slices, three adapters, four experts
    blocks = None, chosen.flatten(), None
    if in_blocks:
        blocks = [torch.empty(size, dtype=torch.int32) for size in ((3, 26), (3, 8), 3)]
        ops.moe_lora_align_block_size(chosen, adapters, 4, BLOCK, 3, 26, 8, *blocks, enabled, torch.arange(3))
    out, rows = torch.ones(5, 2, 6), x.flatten(0, 1) if is_second_product else x[:, 0]
    stand_ins.expert_adapters(out, rows, down, up, gates, *blocks, adapters, 2, enabled, BLOCK, is_second_product)
    expected = torch.ones(5, 2, 6)
    for token in (0, 2, 3):
        for choice, expert in enumerate(chosen[token]):
            row = x[token, choice] * gates[token, choice] if is_second_product else x[token, 0]
            expected[token, choice] += (
                up[:, adapters[token], expert] @ down[:, adapters[token], expert] @ row
            ).flatten()
    torch.testing.assert_close(out, expected)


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
