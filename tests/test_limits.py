"""The sizes in docs/limits.md: calls at them are planned, those past them refused, and the largest run."""

import cProfile
import pstats

import pytest
import torch
from support import assert_exact

import estoc
from estoc import arch
from estoc.formats.catalog import find
from estoc.ops import rehearsal
from estoc.runtime.executor import COUNTERS

SIDE, ROWS, LENGTH, RUNS = 2**31 - 1024, 2**30, 2**28, 2**31 - 2**16
BF16, INT32 = torch.bfloat16, torch.int32


def blank(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def mxfp4(*shape):
    format = find("mxfp4")
    data = blank(*format.data_shape(shape), dtype=torch.uint8)
    return estoc.Quantized.from_parts(
        "mxfp4", shape, data, blank(*format.scale_shape(shape), dtype=format.scale_dtype)
    )


def product(m=8, n=8, k=8, batch=1, dtype=BF16, **options):
    return estoc.matmul(blank(batch, m, k, dtype=dtype), blank(batch, k, n, dtype=dtype), **options)


def grouped(rows=8, experts=2, n=8, **options):
    return estoc.grouped_linear(blank(rows, 8), blank(experts, n, 8), blank(experts, dtype=INT32), **options)


def attention(batch=1, queries=64, keys=64, heads=1, size=64, **options):
    k = blank(batch, keys, heads, size)
    return estoc.attention(blank(batch, queries, heads, size), k, k, **options)


def paged(pages=4, table=4):
    k = blank(pages, 16, 1, 64)
    return estoc.attention(blank(1, 1, 1, 64), k, k, page_table=blank(1, table, dtype=INT32))


def packed(count):
    return attention(q_starts=blank(count + 1, dtype=INT32), k_starts=blank(count + 1, dtype=INT32))


# The largest size, the call as a function of it, and some words of the refusal.
LIMITS = {
    "M": (SIDE, lambda size: product(m=size), "M, N, K"),
    "N": (SIDE, lambda size: product(n=size), "M, N, K"),
    "K": (SIDE, lambda size: product(k=size), "M, N, K"),
    "batch": (SIDE, lambda size: product(batch=size), "output tiles"),
    "tiles": (SIDE // 1024 * 64, lambda size: product(m=size, n=16384), "output tiles"),
    "K in float32": (SIDE, lambda size: product(k=size, dtype=torch.float32), "M, N, K"),
    "K in int8": (131071, lambda size: product(k=size, dtype=torch.int8, out_dtype=BF16), "may overflow"),
    "K in uint8": (33025, lambda size: product(k=size, dtype=torch.uint8, out_dtype=BF16), "may overflow"),
    "a quantised weight": (SIDE, lambda size: estoc.linear(blank(8, 32), mxfp4(size, 32)), "M, N, K"),
    "grouped rows": (ROWS, lambda size: grouped(rows=size), "grouped product has at most"),
    "experts": (ROWS, lambda size: grouped(experts=size), "as many experts"),
    "a quantised row": (RUNS, lambda size: estoc.quantize(blank(1, size), "fp8_row"), "a row has at most"),
    "quantised runs": (RUNS, lambda size: estoc.quantize(blank(size, 32), "mxfp4"), "runs of 32"),
    "runs under one scale": (RUNS, lambda size: estoc.quantize(blank(size, 8), "nvfp4"), "runs of"),
    "dequantised runs": (RUNS // 8, lambda size: mxfp4(size, 32).dequantize(), "runs of 4"),
    "queries": (LENGTH, lambda size: attention(queries=size), "lengths"),
    "keys": (LENGTH, lambda size: attention(keys=size), "lengths"),
    "head size": (LENGTH, lambda size: attention(size=size), "head sizes"),
    "attention's batch": (ROWS, lambda size: attention(batch=size, queries=1), "batch x heads x queries"),
    "heads": (ROWS // 64, lambda size: attention(heads=size), "batch x heads x queries"),
    "packed sequences": (LENGTH, packed, "packed sequences"),
    "a page table": (LENGTH // 16, lambda size: paged(table=size), "lengths"),
    "pages": (2**31 - 1, lambda size: paged(pages=size), "at most 2147483647"),
    "splits": (RUNS, lambda size: attention(splits=size), "fewer splits"),
}


def plan(call, target="sm_90a"):
    """Its launches on `target`, and the refusal if there is one."""
    refusals = []

    def noting():
        try:
            call()
        except estoc.UnsupportedError as refusal:
            refusals.append(str(refusal))

    return rehearsal.launches_of([noting], arch.Machine.typical(arch.resolve(target))), "".join(refusals)


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "sm_100a"])
@pytest.mark.parametrize("name", LIMITS)
def test_the_largest_size_is_planned_and_the_next_is_refused(name, target):
    most, call, words = LIMITS[name]
    launches, refusal = plan(lambda: call(most), target)
    assert launches and not refusal
    launches, refusal = plan(lambda: call(most + 1), target)
    assert words in refusal and not launches


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (
            lambda: estoc.matmul(blank(2, 8).as_strided((2, 8), (2**39, 1)), blank(8, 8), backend="hopper"),
            "stride",
        ),
        (lambda: estoc.matmul(blank(SIDE, 2, 3), blank(SIDE, 3, 2), splits=1), "blocks in one launch"),
        (lambda: product(m=64, batch=2**30, backend="portable", tile=(16, 16, 16)), "in one index"),
    ],
)
def test_what_no_launch_can_describe_is_refused(call, words):
    assert words in plan(call)[1]


@pytest.mark.parametrize(
    ("x", "weight", "options", "roles"),
    [
        (
            blank(560, 2112),
            blank(2880, 2112),
            {"schedule": "thin", "tile": (16, 16, 16), "decomposition": "stream_k"},
            1,
        ),
        (blank(32, 1024), mxfp4(2**20, 1024), {"tile": (128, 8, 256), "cluster": (1, 4), "splits": 2}, 8),
    ],
)
def test_every_role_of_every_split_tile_has_a_counter(x, weight, options, roles):
    """One has 16 blocks on an SM and a nearly full last wave; the other, many roles in a small tile."""
    for choice in estoc.explain(estoc.linear, x, weight, arch="sm_90a", **options).choices:
        assert choice.partition.split_tiles * roles <= COUNTERS
        choice.launch(arch.resolve("sm_90a"))


def test_a_gate_over_too_many_rows_of_experts_takes_two_launches():
    def kernels(experts):
        return [
            each.kernel.__name__ for each in plan(lambda: grouped(8, experts, 1024, activation="swiglu"))[0]
        ]

    assert kernels(2**20 - 1) == ["hopper_gemm"]
    assert kernels(2**20) == ["hopper_gemm", "elementwise"]


@pytest.mark.parametrize("name", [name for name, (most, *_) in LIMITS.items() if most > 1 << 20])
def test_planning_takes_no_longer_for_a_huge_size(name):
    """Counted in function calls."""
    most, call, _ = LIMITS[name]

    def steps(size):
        with cProfile.Profile() as profile:
            plan(lambda: call(size))
        return pstats.Stats(profile).total_calls

    plan(lambda: call(4096))  # imports
    assert steps(most) < 3 * steps(8192)


def signs(*shape):
    return torch.empty(shape, dtype=torch.int8, device="cuda").random_(-1, 2).to(BF16)


@pytest.fixture
def roomy(site):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB")
    yield
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_the_longest_sides(roomy):
    column, two = signs(SIDE, 1), torch.full((1, 1), 2, dtype=BF16, device="cuda")
    assert torch.equal(estoc.matmul(column, two).div_(2), column)
    assert torch.equal(estoc.matmul(two, column.T).div_(2), column.T)
    ones = torch.ones_like(column)
    total = sum(part.sum(dtype=torch.float64) for part in column.split(1 << 26))
    assert_exact(estoc.matmul(column.T, ones, out_dtype=torch.float32), total.view(1, 1))


@pytest.mark.gpu
def test_a_quantised_weight_beyond_2_to_the_31_bytes(roomy):
    x, weight = signs(16, 16384), signs(2**17 + 72, 16384)
    quantized = estoc.quantize(weight, "mxfp8")
    assert torch.equal(quantized.dequantize(BF16), weight)
    assert_exact(estoc.linear(x, quantized)[:, -256:], x.double() @ weight[-256:].double().T)


@pytest.mark.gpu
def test_groups_beyond_2_to_the_31_elements(roomy):
    x, weight = signs(2**23 + 300, 256), signs(2, 256, 256)
    result = estoc.grouped_linear(x, weight, torch.tensor([len(x) - 200, len(x) - 50], device="cuda"))
    assert_exact(result[-400:-200], x[-400:-200].double() @ weight[0].double().T)
    assert_exact(result[-200:-50], x[-200:-50].double() @ weight[1].double().T)
    assert not result[-50:].any()
