"""The thin schedule: where it is chosen, and each of its tiles."""

import pytest
import torch
from support import assert_exact, assert_product, column_major

import estoc
from estoc import arch
from estoc.gemm.portable import thin


def choice(*shapes, dtype=torch.bfloat16, target="sm_90a", **options):
    operands = (torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
    return estoc.explain(estoc.matmul, *operands, arch=target, **options).choice


@pytest.mark.parametrize("target", ["sm_90a", "sm_86"])
def test_it_takes_products_with_little_arithmetic_and_copies_nothing(target):
    for shapes in (
        ((10**6,), (10**6,)),
        ((9000, 3, 5), (9000, 5, 7)),
        ((10**6, 9), (9, 9)),
        ((9, 10**6 + 1), (10**6 + 1, 11)),
        ((1, 4097), (4097, 4097)),
    ):
        chosen = choice(*shapes, target=target)
        assert chosen.config.schedule == "thin" and not chosen.passes


def test_it_leaves_layers_and_any_fixed_choice_to_the_usual_kernels():
    assert all(choice((m, 1024), (1024, 1024)).config.backend == "hopper" for m in (1, 8, 64))
    for options in ({"batch_invariant": True}, {"backend": "hopper"}, {"splits": 1}, {"tile": (64, 64, 64)}):
        assert choice((10**6, 9), (9, 9), **options).config.schedule != "thin"


def test_what_it_cannot_do_is_refused():
    for options in ({"batch_invariant": True}, {"backend": "hopper"}, {"tile": (128, 128, 64)}):
        with pytest.raises(estoc.UnsupportedError, match="thin schedule"):
            choice((99, 9), (9, 9), schedule="thin", **options)
    with pytest.raises(estoc.UnsupportedError, match="without precision"):
        choice((99, 9), (9, 9), dtype=torch.float32, schedule="thin", precision="tf32")


@pytest.mark.parametrize("tile", thin.TILES | thin.FLOAT32_TILES, ids=str)
def test_each_tile_whole_and_split(hopper, tile):
    dtype = torch.float32 if tile in thin.FLOAT32_TILES else torch.bfloat16
    m, n, k = tile[0] + 3 * (tile[0] > 1), tile[1] + 1, 2 * tile[2] + 5
    a, b = hopper.integers(2, m, k, dtype=dtype), column_major(hopper.integers(2, k, n | 1, dtype=dtype))
    for how in ({"splits": 1}, {"splits": 3}, {"decomposition": "stream_k"}):
        result = estoc.matmul(a, b, out_dtype=torch.float32, schedule="thin", tile=tile, swap=False, **how)
        assert_product(result, a, b)


def test_more_parts_than_the_fix_up_loads_at_once(site):
    a = site.integers(40 * 8192)
    assert_product(estoc.matmul(a, a, out_dtype=torch.float32, schedule="thin", splits=40), a, a)


@pytest.mark.parametrize(("m", "n"), [(1, 70), (70, 1), (9, 70)])
def test_the_epilogue(site, m, n):
    x, weight, bias, residual = (site.integers(*shape) for shape in ((m, 33), (n, 33), (n,), (m, n)))
    result = estoc.linear(x, weight, bias, activation="relu", residual=residual, schedule="thin")
    assert_exact(result, (x.double() @ weight.double().T + bias).relu() + residual)


def test_float32_sums_each_step_by_itself(hopper):
    """One chain of FMAs would lose every 1 after 2^24."""
    a, b = torch.ones(3, 1040, device=hopper.device), torch.ones(1040, 5, device=hopper.device)
    a[:, 0], a[:, 1:16] = 2**24, 0
    assert_product(estoc.matmul(a, b, schedule="thin", tile=(8, 8, 16), splits=1), a, b)


def test_tiles_and_blocks_together_fit_an_int32():
    shares = choice(*[(2**31 - 1024, 1, 1)] * 2).partition
    assert 1024 >= shares.blocks > 132


def test_short_products_load_through_the_l1_and_leave_the_fix_up_out():
    tall, deep = choice((10**6, 16), (16, 8)), choice((13, 10**6), (10**6, 16), schedule="thin")
    target = arch.resolve("sm_90a")
    assert (tall.config.stages, tall.launch(target).args[0].splits) == (1, False)
    assert (deep.config.stages, deep.launch(target).args[0].splits) == (3, True)


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_more_tiles_than_blocks(hopper, stages):
    count = 12000 if hopper.device == "cuda" else 600
    a, b = hopper.integers(count, 3, 5), hopper.integers(count, 5, 2)
    options = {"schedule": "thin", "tile": (16, 16, 16), "stages": stages, "splits": 1}
    launch = estoc.explain(estoc.matmul, a, b, **options).choice.launch(hopper.target)
    assert launch.blocks < count
    assert_product(estoc.matmul(a, b, **options), a, b)


@pytest.mark.parametrize("options", [{"schedule": "thin"}, {"backend": "portable", "tile": (64, 64, 16)}])
@pytest.mark.parametrize(("n", "k"), [(27, 44), (36, 7)])
def test_a_float32_weight_is_turned(site, options, n, k):
    x, weight = (site.integers(rows, k, dtype=torch.float32) for rows in (70, n))
    chosen = estoc.explain(estoc.linear, x, weight, **options).choice
    assert chosen.launch(site.target).args[0].format.turns
    assert_product(estoc.linear(x, weight, **chosen.config.options()), x, weight.T)


@pytest.mark.parametrize("m", [1, 5])
def test_an_empty_sum(site, m):
    a, b = site.integers(m, 0), site.integers(0, 7)
    assert not estoc.matmul(a, b, schedule="thin").any()
