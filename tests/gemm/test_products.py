"""The kernels give the exact product, whatever the shape, layout or decomposition."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_exact, assert_product, column_major

import estoc

F32 = torch.float32


def guarded(site, m, n, dtype, margin, by_columns=False):
    """An output in the middle of a field of sevens, and a check that the field is untouched."""
    field = torch.full((m + 2 * margin, n + 2 * margin), 7, dtype=dtype, device=site.device)
    field = column_major(field) if by_columns else field
    out = field[margin:-margin, margin:-margin]
    out.fill_(torch.nan)

    def untouched():
        out.fill_(7)
        return bool((field == 7).all())

    return out, untouched


@pytest.mark.parametrize("layout", ["TN", "TT", "NN", "NT"])
@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize(("m", "n", "k", "margin"), [(200, 328, 136, 8), (131, 77, 203, 3), (70, 138, 64, 8)])
def test_layouts_and_output_orders(site, layout, by_columns, m, n, k, margin):
    a, b = site.integers(m, k), site.integers(k, n)
    a, b = (x if letter == "T" else column_major(x) for x, letter in zip((a, b), layout, strict=True))
    out, untouched = guarded(site, m, n, a.dtype, margin, by_columns)
    assert estoc.matmul(a, b, out=out, splits=1) is out  # which keeps the thin schedule out
    assert_product(out, a, b)
    assert untouched()


SPLITS = ({"decomposition": "data_parallel"}, {"decomposition": "stream_k"}, {"splits": 2}, {"splits": 5})


def menu(site):
    """One configuration for each binary that the builder picks from, for narrow weights and for wide ones."""
    x, sizes = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta"), (16, 4096)
    choices = [c for m in sizes for c in estoc.explain(estoc.linear, x[:m], x, arch=site.target).choices]
    choices += estoc.explain(estoc.linear, x, x[:1024], arch=site.target).choices
    configs = {choice.config for choice in choices}
    return sorted((c for c in configs if c.backend != "hopper" or c.cluster == (1, 1)), key=str)


@pytest.mark.parametrize("share", range(4))
def test_every_kernel_on_the_menu_under_every_decomposition(site, share):
    a, b = site.integers(296, 1352), site.integers(328, 1352).T
    configs = menu(site)[share::4]
    assert configs
    for config, how in itertools.product(configs, SPLITS):
        assert_product(estoc.matmul(a, b, **config.options(), **how), a, b)


@pytest.mark.parametrize("cluster", [(1, 2), (2, 1), (2, 2), (4, 1), (1, 4), (2, 4)], ids=str)
@pytest.mark.parametrize(
    ("tile", "schedule", "stages"),
    [((128, 96, 64), "cooperative", 4), ((128, 128, 64), "pingpong", 3), ((64, 64, 128), "cooperative", 3)],
    ids=str,
)
def test_clusters_share_loads_in_either_order(hopper, cluster, tile, schedule, stages):
    a, b = hopper.integers(328, 712), hopper.integers(712, 408)
    for how, (left, right) in zip(SPLITS, [(a, b), (column_major(a), column_major(b))] * 2, strict=True):
        result = estoc.matmul(
            left, right, tile=tile, schedule=schedule, stages=stages, cluster=cluster, **how
        )
        assert_product(result, a, b)


@pytest.mark.parametrize(
    ("tile", "schedule"),
    [((256, 128, 32), "cooperative"), ((64, 224, 64), "pingpong"), ((128, 96, 128), "pingpong")],
)
def test_tiles_off_the_menu(hopper, tile, schedule):
    a, b = column_major(hopper.integers(520, 520)), hopper.integers(520, 456)
    result = estoc.matmul(a, b, tile=tile, schedule=schedule, decomposition="stream_k", out_dtype=F32)
    assert_product(result, a, b)


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [(torch.float16, None), (torch.float16, F32), (torch.bfloat16, torch.float16), (F32, None)],
)
def test_types(site, dtype, out_dtype):
    a, b = site.integers(136, 200, dtype=dtype), site.integers(200, 72, dtype=dtype)
    result = estoc.matmul(a, b, out_dtype=out_dtype)
    assert result.dtype == (out_dtype or dtype)
    assert_product(result, a, b)


def test_float32_is_not_rounded_to_tf32(site):
    a = site.normal(40, 48, dtype=F32)
    assert torch.equal(estoc.matmul(a, torch.eye(48, device=site.device)), a)


def test_real_values_are_as_accurate_as_float32_sums(site):
    a, b = site.normal(72, 4096), site.normal(4096, 88)
    error = (estoc.matmul(a, b, out_dtype=F32) - a.double() @ b.double()).abs()
    assert (error <= 2**-20 * (a.double().abs() @ b.double().abs())).all()


@pytest.mark.parametrize("how", [{"decomposition": "data_parallel"}, {"splits": 2}, {"splits": 6}])
@pytest.mark.parametrize("c_shape", [(72, 136), (136,), (72, 1), ()])
def test_alpha_and_beta(site, how, c_shape):
    a, b, c = site.integers(72, 1024), site.integers(1024, 136), site.integers(*c_shape)
    expected = 0.5 * a.double() @ b.double() - 3 * c.double()
    assert_exact(estoc.addmm(c, a, b, alpha=0.5, beta=-3, **how), expected)


def test_accumulating_in_place(site):
    a, b, c = site.integers(72, 2048), site.integers(2048, 136), site.integers(72, 136, dtype=F32)
    expected = c.double() + a.double() @ b.double()
    estoc.addmm(c, a, b, out=c)
    assert_exact(c, expected)


@pytest.mark.parametrize("m", [1, 9, 300])
def test_linear_with_a_bias_off_a_16_byte_boundary_and_a_residual(site, m):
    x, weight, residual = site.integers(m, 256), site.integers(200, 256), site.integers(m, 200)
    bias = site.integers(201)[1:]
    expected = x.double() @ weight.double().T + bias.double() + residual.double()
    assert_exact(estoc.linear(x, weight, bias, residual=residual), expected)


def test_terms_scaled_by_zero_are_not_read(site):
    a, b, c = site.integers(16, 64), site.integers(64, 24), site.integers(16, 24)
    assert_product(estoc.addmm(torch.full_like(c, torch.nan), a, b, beta=0), a, b)
    assert_exact(estoc.addmm(c, torch.full_like(a, torch.nan), b, alpha=0, beta=2), 2 * c.double())


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((0, 8), (8, 8)),
        ((8, 8), (8, 0)),
        ((0, 8, 8), (8, 8)),
        ((8, 0), (0, 8)),
        ((0,), (0,)),
        ((1, 1), (1, 1)),
        ((24, 1), (1, 40)),
        ((72,), (72,)),
        ((72,), (3, 72, 16)),
        ((3, 16, 72), (72,)),
        ((5, 24, 72), (72, 16)),
        ((24, 72), (5, 72, 16)),
        ((3, 1, 24, 72), (1, 4, 72, 16)),
        ((3, 1, 21, 33), (1, 4, 33, 15)),
        ((2, 1, 3, 8, 16), (1, 4, 1, 16, 8)),
    ],
    ids=str,
)
def test_shapes_follow_torch(site, left, right):
    a, b = site.integers(*left), site.integers(*right)
    assert_product(estoc.matmul(a, b), a, b)


def test_an_empty_sum_leaves_beta_times_c(site):
    c = site.integers(8, 24)
    assert_exact(estoc.addmm(c, site.integers(8, 0), site.integers(0, 24), beta=2), 2 * c.double())


def test_heads_of_a_packed_tensor_need_no_copy(site):
    q, k, _ = site.integers(2, 40, 3, 4, 64).permute(2, 0, 3, 1, 4)
    assert not estoc.explain(estoc.matmul, q, k.mT, arch=site.target).choice.copies
    assert_product(estoc.matmul(q, k.mT), q, k.mT)


def test_float32_with_odd_strides(site):
    scale = 1 if site.device == "cuda" else 8
    m, k, n = 1024 // scale, 2048 // scale, 1953 // scale
    a, b = site.integers(k, m, dtype=F32).T, site.integers(k, 7920 // scale, dtype=F32)[:, :n]
    assert_product(estoc.matmul(a, b), a, b)


CUTS = st.tuples(st.booleans(), st.integers(0, 9), st.integers(0, 9), st.sampled_from([1, 1, 1, 0, 3]))


def cut(site, rows, cols, transposed, offset, padding, step):
    lines, length = (cols, rows) if transposed else (rows, cols)
    pitch = length * step + padding
    storage = torch.full(
        (offset + lines * pitch + length + 9,), torch.nan, dtype=torch.bfloat16, device=site.device
    )
    view = storage.as_strided((lines, length), (pitch, step), offset)
    places = torch.arange(len(storage), device=site.device).as_strided(view.shape, view.stride(), offset)
    storage[places.unique()] = site.integers(len(places.unique()))
    return view.T if transposed else view


@pytest.mark.parametrize("how", [{"splits": 1}, {"schedule": "thin"}], ids=str)
def test_views_with_any_strides_among_nans(site, how):
    sizes = st.integers(1, 70) | st.integers(250, 300)

    @settings(max_examples=25)
    @given(sizes, sizes, sizes, CUTS, CUTS)
    def check(m, n, k, left, right):
        a, b = cut(site, m, k, *left), cut(site, k, n, *right)
        assert_product(estoc.matmul(a, b, **how), a, b)

    check()


def test_infinities_and_nans_stay_in_their_rows(site):
    a, b = site.integers(40, 333), site.integers(333, 50).abs() + 1
    a[3, 332], a[20, 0] = torch.inf, torch.nan
    assert_product(estoc.matmul(a, b, splits=3), a, b)


@pytest.mark.parametrize("how", [{"decomposition": "stream_k"}, {"splits": 3}, {"splits": 6}], ids=str)
def test_split_sums_repeat_bit_for_bit(site, how):
    a, b = site.normal(136, 3072), site.normal(3072, 120)
    first = estoc.matmul(a, b, out_dtype=F32, **how)
    for _ in range(200 if site.device == "cuda" else 4):
        assert torch.equal(estoc.matmul(a, b, out_dtype=F32, **how), first)


@pytest.mark.parametrize("how", [{"decomposition": "stream_k"}, {"splits": 3}], ids=str)
def test_nondeterministic_reduction(site, how):
    a, b = site.integers(136, 3072), site.integers(3072, 120)
    assert_product(estoc.matmul(a, b, out_dtype=F32, deterministic=False, **how), a, b)


def test_a_row_has_the_same_bits_in_any_batch(site):
    n, k = (4096, 4096) if site.device == "cuda" else (264, 512)
    x, weight, bias = site.normal(1024, k), site.normal(n, k), site.normal(n)
    rows = [
        estoc.linear(x[:m], weight, bias, out_dtype=F32, batch_invariant=True)[0]
        for m in (1, 2, 17, 128, 1024)
    ]
    assert all(torch.equal(row, rows[0]) for row in rows)
