"""The interpreter on assembly that is written here. Python's own integers and fractions give the right answers."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, strategies as st

from aria_tiny_lab import LabError
from aria_tiny_lab.incidents.rms_norm.machine_code.assembly import (
    SCC,
    Argument,
    NotModelled,
    Program,
    read_code,
    read_operand,
)
from aria_tiny_lab.incidents.rms_norm.machine_code.interpreter import Grid, launch, run_snippet
from aria_tiny_lab.incidents.rms_norm.machine_code.memory import Memory
from aria_tiny_lab.incidents.rms_norm.machine_code.opcodes import OPCODES

LANE = np.arange(64, dtype=np.uint32)
WORDS = st.sampled_from([0, 1, 31, 32, 2**31 - 1, 2**31, 2**32 - 1]) | st.integers(0, 2**32 - 1)


def result(code, out="v0", dtype=np.uint32, memory=None, **registers):
    waves = run_snippet(code, registers, memory)
    return waves.spread(waves.read(read_operand(out), dtype))[0]


def signed(value, bits=32):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


VECTOR = {
    "v_mov_b32": lambda a: a,
    "v_bfrev_b32": lambda a: int(f"{a:032b}"[::-1], 2),
    "v_and_b32": lambda a, b: a & b,
    "v_or_b32": lambda a, b: a | b,
    "v_xor_b32": lambda a, b: a ^ b,
    "v_add_u32": lambda a, b: a + b,
    "v_sub_u32": lambda a, b: a - b,
    "v_mul_lo_u32": lambda a, b: a * b,
    "v_max_i32": lambda a, b: max(signed(a), signed(b)),
    "v_lshlrev_b32": lambda a, b: b * 2 ** (a % 32),
    "v_lshrrev_b32": lambda a, b: b // 2 ** (a % 32),
    "v_ashrrev_i32": lambda a, b: signed(b) // 2 ** (a % 32),
    "v_add3_u32": lambda a, b, c: a + b + c,
    "v_or3_b32": lambda a, b, c: a | b | c,
    "v_and_or_b32": lambda a, b, c: a & b | c,
    "v_lshl_or_b32": lambda a, b, c: a * 2 ** (b % 32) | c,
    "v_lshl_add_u32": lambda a, b, c: a * 2 ** (b % 32) + c,
    "v_add_lshl_u32": lambda a, b, c: (a + b) * 2 ** (c % 32),
    "v_bfe_u32": lambda a, b, c: a // 2 ** (b % 32) % 2 ** (c % 32),
    "v_alignbit_b32": lambda a, b, c: (a * 2**32 + b) // 2 ** (c % 32),
}
SCALAR = {  # the result, and SCC
    "s_add_u32": lambda a, b: (a + b, a + b >= 2**32),
    "s_add_i32": lambda a, b: (a + b, signed(a) + signed(b) != signed(a + b)),
    "s_sub_i32": lambda a, b: (a - b, signed(a) - signed(b) != signed(a - b)),
    "s_lshl1_add_u32": lambda a, b: (2 * a + b, 2 * a + b >= 2**32),
    "s_lshl2_add_u32": lambda a, b: (4 * a + b, 4 * a + b >= 2**32),
    "s_lshl3_add_u32": lambda a, b: (8 * a + b, 8 * a + b >= 2**32),
    "s_min_i32": lambda a, b: (min(signed(a), signed(b)), signed(a) < signed(b)),
    "s_and_b32": lambda a, b: (a & b, a & b != 0),
    "s_lshr_b32": lambda a, b: (a >> b % 32, a >> b % 32 != 0),
    "s_ashr_i32": lambda a, b: (signed(a) >> b % 32, signed(a) >> b % 32 != 0),
    "s_mul_i32": lambda a, b: (a * b, None),
    "s_mul_hi_u32": lambda a, b: (a * b >> 32, None),
    "s_mul_hi_i32": lambda a, b: (signed(a) * signed(b) >> 32, None),
}


@given(WORDS, WORDS, WORDS)
def test_integer_opcodes_give_what_pythons_integers_do(a, b, c):
    for opcode, wanted in VECTOR.items():
        inputs = (a, b, c)[: wanted.__code__.co_argcount]
        assert result(f"{opcode} v0, {', '.join(map(hex, inputs))}")[5] == wanted(*inputs) % 2**32, opcode
    for opcode, wanted in SCALAR.items():
        waves, (value, flag) = run_snippet(f"{opcode} s0, {a:#x}, {b:#x}", {}), wanted(a, b)
        assert waves.word(read_operand("s0")).item() == value % 2**32, opcode
        assert flag is None or waves.word(SCC).item() == flag, opcode


@given(WORDS, WORDS, st.integers(0, 2**64 - 1))
def test_wide_sums_carry_from_the_lower_word(a, b, c):
    def wide(code):
        waves = run_snippet(code, {"v[2:3]": np.array([c], np.uint64), "s[2:3]": np.array([c], np.uint64)})
        return int(waves.read(read_operand("v[0:1]"), np.uint64)[0, 0])

    assert wide(f"v_mad_u64_u32 v[0:1], vcc, {a}, {b}, v[2:3]") == (a * b + c) % 2**64
    assert wide(f"v_mad_i64_i32 v[0:1], vcc, {a}, {b}, v[2:3]") == (signed(a) * signed(b) + c) % 2**64
    assert wide("v_lshl_add_u64 v[0:1], v[2:3], 2, -1") == (4 * c - 1) % 2**64
    assert wide(f"s_add_u32 s2, s2, {a}\ns_addc_u32 s3, s3, 0\nv_mov_b64 v[0:1], s[2:3]") == (c + a) % 2**64


def test_the_selector_picks_bytes_and_the_gfx950_cast_rounds():
    for selector, wanted in ((0x07060302, 0x77663322), (0x05040100, 0x55441100), (0x0C0D0007, 0x00FF0077)):
        assert result(f"v_perm_b32 v0, 0x77665544, 0x33221100, {selector:#x}")[0] == wanted
    assert result("v_cvt_pk_bf16_f32 v0, 0x3f808000, 0x3f818000")[0] == 0x3F82_3F80  # both ties go to even


def nearest_float32(exact):
    near = np.float32(float(exact))
    options = [near, np.nextafter(near, np.float32(np.inf)), np.nextafter(near, np.float32(-np.inf))]
    return min(options, key=lambda each: (abs(Fraction(float(each)) - exact), int(each.view(np.uint32)) % 2))


def test_a_fused_multiply_add_rounds_once():
    a, b, c = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)
    a[0], b[0], c[0] = 1 + 2**-12, 1 + 2**-12, 2**-80  # just above a tie, which a float64 sum would land on
    exact = [Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)) for x, y, z in zip(a, b, c, strict=True)]
    got = result("v_fma_f32 v0, v1, v2, v3", dtype=np.float32, v1=a, v2=b, v3=c)
    assert list(got) == list(map(nearest_float32, exact))
    assert got[0] != np.float32(float(a[0]) * float(b[0]) + float(c[0]))


DIVIDE = """
v_div_scale_f32 v3, s[0:1], v2, v2, v1
v_rcp_f32 v4, v3
v_div_scale_f32 v5, vcc, v1, v2, v1
v_fma_f32 v6, -v3, v4, 1.0
v_fmac_f32 v4, v6, v4
v_mul_f32 v6, v5, v4
v_fma_f32 v7, -v3, v6, v5
v_fmac_f32 v6, v7, v4
v_fma_f32 v3, -v3, v6, v5
v_div_fmas_f32 v3, v3, v4, v6
v_div_fixup_f32 v0, v3, v2, v1
"""


@given(st.integers(0, 2**32))
def test_the_division_sequence_is_ieee_division_over_all_of_float32(seed):
    generator = np.random.default_rng(seed)
    a, b = generator.integers(0, 2**32, (2, 64), np.uint32).view(np.float32)
    a[:6], b[3:9] = generator.choice([0, -0.0, np.inf, 1e-40, 3e38, np.nan], (2, 6))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(result(DIVIDE, dtype=np.float32, v1=a, v2=b), a / b)


def test_denormals_are_flushed_only_in_that_mode():
    code = "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 4, 2), {}\nv_mul_f32 v0, 0.5, 0x80800000"
    assert (result(code.format(3))[0], result(code.format(0))[0]) == (0x8040_0000, 0x8000_0000)


def test_a_packed_instruction_takes_the_halves_that_it_is_told_to():
    floats = {f"v{index}": np.full(64, value, np.float32) for index, value in enumerate((2, 3, 5, 7))}
    for modifiers, wanted in (("", [10, 21]), ("op_sel_hi:[0,1]", [10, 14]), ("op_sel:[1,0]", [15, 21])):
        code = f"v_pk_mul_f32 v[0:1], v[0:1], v[2:3] {modifiers}"
        assert [result(code, out, np.float32, **floats)[0] for out in ("v0", "v1")] == wanted


def test_an_inactive_lane_keeps_its_value_and_offers_none():
    only_low = "v_cmp_gt_u32 vcc, 8, v1\ns_and_saveexec_b64 s[0:1], vcc\n{}\ns_mov_b64 exec, s[0:1]"
    assert list(result(only_low.format("v_mov_b32 v0, 99"), v0=LANE, v1=LANE)) == [99] * 8 + list(range(8, 64))
    pulled = result(only_low.format("ds_bpermute_b32 v0, v2, v1"), v0=LANE, v1=LANE, v2=4 * (LANE + 4))
    assert list(pulled[:10]) == [4, 5, 6, 7, 0, 0, 0, 0, 8, 9]


@pytest.mark.parametrize(
    ("modifiers", "wanted"),
    [
        ("quad_perm:[1,0,3,2]", lambda lane: lane ^ 1),
        ("row_shr:2", lambda lane: lane - 2 if lane % 16 >= 2 else 77),
        ("row_shl:4 bound_ctrl:1", lambda lane: lane + 4 if lane % 16 < 12 else 0),
        ("row_bcast:15 row_mask:0xa", lambda lane: lane // 16 * 16 - 1 if lane // 16 % 2 else 77),
        ("row_bcast:31 bank_mask:0x1", lambda lane: 31 if lane >= 32 and lane % 16 < 4 else 77),
    ],
)
def test_a_lane_reads_its_neighbour(modifiers, wanted):
    got = result(f"v_mov_b32 v0, 77\nv_mov_b32_dpp v0, v1 {modifiers}", v1=LANE)
    assert list(got) == [wanted(lane) for lane in range(64)]


def test_each_lane_can_count_its_own_number():
    assert list(result("v_mbcnt_lo_u32_b32 v0, -1, 0\nv_mbcnt_hi_u32_b32 v0, -1, v0")) == list(LANE)


def test_a_buffer_ends_where_its_description_says_and_a_pointer_where_its_memory_does():
    memory, data = Memory(), np.arange(100, 110, dtype=np.uint32)
    address = np.array([memory.add(data)], np.uint64)
    registers = {"s[0:1]": address, "v2": 8 * LANE}
    describe = "s_mov_b32 s2, 20\ns_mov_b32 s3, 0\n"
    loaded = result(describe + "buffer_load_dwordx2 v[0:1], v2, s[0:3], 0 offen", "v1", memory=memory, **registers)
    assert list(loaded[:4]) == [101, 103, 0, 0]  # lane 2 has its first word in range, and not its second
    run_snippet(describe + "buffer_store_dword v2, v2, s[0:3], 0 offen", registers, memory)
    assert list(data) == [0, 101, 8, 103, 16, 105, 106, 107, 108, 109]
    with pytest.raises(NotModelled, match="past the end of a buffer of 40 bytes"):
        run_snippet("global_load_dword v0, v2, s[0:1]", registers, memory)


# Each wave loops as often as its number says, and leaves its count for the wave at the other end of the block.
SWAP_COUNTS = """
s_load_dwordx2 s[4:5], s[0:1], 0x0
v_lshrrev_b32 v1, 6, v0
v_readfirstlane_b32 s6, v1
v_mov_b32 v2, s2
.Lagain:
v_add_u32 v2, 10, v2
s_sub_i32 s6, s6, 1
s_cmp_gt_i32 s6, -1
s_cbranch_scc1 .Lagain
v_lshlrev_b32 v3, 2, v1
ds_write_b32 v3, v2
s_barrier
v_sub_u32 v4, 8, v3
ds_read_b32 v2, v4
s_mul_i32 s7, s2, 12
v_add_u32 v3, s7, v3
global_store_dword v3, v2, s[4:5]
s_endpgm
"""
SETTINGS = {"kernarg_size": 8, "group_segment_fixed_size": 12, "float_denorm_mode_32": 3, "user_sgpr_count": 2}


def launched(code, grid, **settings):
    memory, out = Memory(), np.zeros((grid.blocks, 3), np.uint32)
    program = Program(*read_code(code), SETTINGS | settings, [Argument("global_buffer", 0, 8)])
    launch(program, memory, [memory.add(out).to_bytes(8, "little")], grid)
    return out


def test_waves_that_branch_apart_meet_at_a_barrier_in_every_block():
    blocks = 700  # more than run at once
    wanted = np.arange(blocks)[:, None] + [30, 20, 10]
    assert (launched(SWAP_COUNTS, Grid(blocks, threads=130)) == wanted).all()


def test_a_launch_that_asks_for_more_than_is_modelled_raises():
    with pytest.raises(NotModelled, match="8 bytes of shared memory"):
        launched(SWAP_COUNTS, Grid(1, 192), group_segment_fixed_size=8)
    with pytest.raises(NotModelled, match="private_segment_fixed_size"):
        launched(SWAP_COUNTS, Grid(1, 192), private_segment_fixed_size=16)
    with pytest.raises(LabError, match="has not ended"):
        launched(".Lagain:\ns_branch .Lagain", Grid(1, 64))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("s_endpgm\nv_sin_f32 v0, v0", "opcode of `v_sin_f32"),
        ("v_add_f32 v0, v0, v0 clamp", "modifier clamp"),
        ("v_pk_add_f32 v[0:1], v[0:1], v[0:1] neg_lo:[1,0]", "modifier neg_lo"),
        ("v_mov_b32_dpp v0, v0 row_bcast:7", "movement between lanes"),
        ("v_or_b32_sdwa v0, v0, v0 src0_sel:BYTE_1", "BYTE_1"),
        ("v_or_b32_sdwa v0, v0, v0 dst_sel:WORD_1", "part of a register"),
        ("v_perm_b32 v0, v0, v0, 0x08000000", "Selectors 8 to 11"),
        ("v_mov_b32 v0, a0", "operand 'a0'"),
        ("v_mov_b32 v0", "should have 2 operands"),
        ("v_mov_b32 3, v0", "destination"),
        ("v_and_b32 v0, -v0, v0", "sign modifier"),
        ("s_branch .Lnowhere", "label that does not exist"),
        ("s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 1", "hardware's settings"),
        ("global_load_dword v0, v[0:1], off", "outside every buffer"),
        (".long 0xbf810000", "directive"),
    ],
)
def test_what_is_not_modelled_raises(code, message):
    with pytest.raises(NotModelled, match=message):
        run_snippet(code, {})


PIECES = st.sampled_from(["v0", "v[0:1]", "v[3:1]", "s1", "s[0:3]", "vcc", "off", "-1", "1.0", "|v0|", "-", "", " "])


@given(st.sampled_from(sorted(OPCODES)), st.lists(PIECES | st.text("vs[]:0x|-, ", max_size=5), max_size=5))
def test_any_line_either_runs_or_gets_a_lab_error(opcode, operands):
    try:
        waves = run_snippet(f"{opcode} {', '.join(operands)}", {})
    except LabError:
        return
    assert all(bits.dtype == np.uint32 and bits.shape in ((1, 1), (1, 64)) for bits in waves.registers.values())
