"""float32 products: their accuracy, their special values, the choice of method, and their temporaries."""

import math

import pytest
import torch
from support import assert_exact, assert_product, column_major

import estoc
from estoc import arch
from estoc.gemm import slabs
from estoc.runtime import cache

F32, INF, NAN = torch.float32, math.inf, math.nan
LARGEST = torch.finfo(F32).max
SIX = {"precision": "bf16x6"}


def operands(kind, m, n, k, device):
    a, b = torch.randn(m, k, device=device), torch.randn(k, n, device=device)
    if kind == "positive":
        return a.abs(), b.abs()
    if kind == "cancelling":
        a[:, 1::2], b[1::2] = a[:, ::2], -b[::2] * (1 + 1e-4 * b[1::2])
    if kind == "wide":  # every term is of ordinary size, though its factors are not
        scales = 10 ** torch.empty(k, device=device).uniform_(-30, 30)
        return a * scales, b / scales[:, None]
    if kind == "wide rows":
        return a * 10 ** torch.empty(m, 1, device=device).uniform_(-30, 30), b
    return a, b


def errors(result, a, b):
    """In norm, and the worst element's over |A||B|."""
    exact, size = a.double() @ b.double(), a.double().abs() @ b.double().abs()
    return float((result - exact).norm() / exact.norm()), float(((result - exact).abs() / size).max())


def meta(*shape):
    return torch.empty(shape, device="meta")


KINDS = ["normal", "positive", "cancelling", "wide", "wide rows"]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("k", [16, 64, 256, 1024, 4096, 65536])
def test_the_default_is_as_accurate_as_pytorch(site, kind, k):
    a, b = operands(kind, 1024, 1024, k, site.device)
    ours, theirs = errors(estoc.matmul(a, b), a, b), errors(a @ b, a, b)
    assert ours[0] <= theirs[0]
    assert ours[1] <= theirs[1]


@pytest.mark.parametrize("kind", KINDS)
def test_each_precision_has_its_error(site, kind):
    a, b = operands(kind, 40, 24, 200, site.device)
    for precision, low, high in (("bf16x9", 0, 2**-21), ("bf16x6", 0, 2**-21), ("bf16x3", 2**-22, 2**-15)):
        assert low < errors(estoc.matmul(a, b, precision=precision), a, b)[1] < high


def test_error_does_not_grow_with_k(site):
    a, b = operands("positive", 16, 16, 8192, site.device)
    assert errors(estoc.matmul(a, b, batch_invariant=True, **SIX), a, b)[0] < 2**-23


@pytest.mark.parametrize("swap", [False, True])
def test_the_identity_gives_back_every_bit(site, swap):
    a = torch.randint(-(2**31), 2**31, (72, 72), dtype=torch.int32).view(F32).nan_to_num(1.0)
    a[0, :4] = torch.tensor([LARGEST, -LARGEST, 2.0**-149, 2.0**-126 - 2.0**-149])
    # Rows without a huge value stay on the tensor cores.
    a[8:] = torch.where(a[8:].abs() < 2.0**80, a[8:], a[8:] * 2.0**-100 * 2.0**-120)
    a, one = a.to(site.device), torch.eye(72, device=site.device)
    assert torch.equal(estoc.matmul(a, one, swap=swap, **SIX), a)
    assert torch.equal(estoc.matmul(one, a.T, swap=swap, **SIX), a.T)


@pytest.mark.parametrize("how", [{}, {"splits": 3}, {"swap": True}])
@pytest.mark.parametrize("precision", ["bf16x3", "bf16x6", "bf16x9"])
def test_special_values_are_those_of_ieee(site, precision, how):
    a, b = site.integers(70, 100, dtype=F32), site.integers(100, 40, dtype=F32)
    a[0, 3], a[1, 99], a[2, 50], a[3, 7], a[3, 80] = INF, -INF, NAN, INF, -INF
    b[20, 5], b[70, 37] = INF, NAN
    a[4], a[5], a[69] = 0, a[5] * 2.0**-149, a[69] * 2.0**100
    a[4, 40] = LARGEST
    assert_product(estoc.matmul(a, b, precision=precision, **how), a, b)


def test_products_overflow_and_underflow_as_in_float32(site):
    sizes = torch.tensor([2.0**e for e in (-140, -100, -75, -70, -30, 0, 39, 40, 41, 42, 63, 64, 100, 104)])
    a = torch.zeros(len(sizes), 96)
    a[:, 0], a[:, 40], a[:, 80] = sizes, sizes, sizes
    a = a.to(site.device)
    assert_product(estoc.matmul(a, a.T, batch_invariant=True, **SIX), a, a.T)
    b = a.clone()  # the scaled sum leaves the range, and would come back
    b[:, 40] *= -1
    small = slice(0, 11)
    assert_product(estoc.matmul(a[small], b[small].T, batch_invariant=True, **SIX), a[small], b[small].T)


@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
@pytest.mark.parametrize("shape", [(136, 72, 96), (37, 131, 45)])
def test_layouts_with_alpha_and_beta(site, layout, shape):
    m, n, k = shape
    a, b, c = (site.integers(*sizes, dtype=F32) for sizes in ((m, k), (k, n), (m, n)))
    a += 2**-9  # which takes a second piece
    a, b = (
        column_major(side) if letter == "N" else side for side, letter in zip((a, b), layout, strict=True)
    )
    assert_exact(estoc.addmm(c, a, b, alpha=2, beta=-3, **SIX), 2 * a.double() @ b.double() - 3 * c.double())


def test_every_tile_on_the_menu(site):
    for m in (150, 12):
        a, b = site.integers(m, 136, dtype=F32) + 2**-9, site.integers(136, 140, dtype=F32)
        choices = estoc.explain(estoc.matmul, a, b, **SIX).choices
        for config in {choice.config.tile: choice.config for choice in choices}.values():
            assert_product(estoc.matmul(a, b, **SIX, **config.options()), a, b)


def test_batches_and_broadcasts(site):
    a, b = site.integers(2, 1, 20, 40, dtype=F32), site.integers(3, 40, 48, dtype=F32)[..., ::2]
    a[1, 0, 2, 3] = INF
    assert_product(estoc.matmul(a, b, **SIX), a, b)
    assert_product(estoc.matmul(a[..., :0], b[:, :0], **SIX), a[..., :0], b[:, :0])


def test_a_repair_in_place_reads_the_old_output(site):
    a, b, c = (site.integers(40, 40, dtype=F32) for _ in range(3))
    a[3] *= 2.0**110
    expected = a.double() @ b.double() + c.double()
    assert_exact(estoc.addmm(c, a, b, out=c, **SIX), expected)


def test_a_row_does_not_depend_on_its_batch(site):
    x, weight = site.normal(150, 160, dtype=F32), site.normal(100, 160, dtype=F32)
    x[1, 5], x[140, 9] = INF, 1e37
    rows = [estoc.linear(x[:m], weight, batch_invariant=True)[0] for m in (1, 2, 17, 150)]
    assert all(torch.equal(row, rows[0]) for row in rows)


@pytest.mark.parametrize(
    ("target", "shape", "precision"),
    [
        ("sm_90a", (4096, 4096, 4096), "bf16x6"),
        ("sm_90a", (16, 4096, 4096), "bf16x6"),
        ("sm_80", (4096, 4096, 4096), "bf16x6"),
        ("sm_100a", (4096, 4096, 4096), "bf16x6"),
        ("sm_90a", (64, 64, 64), None),
        ("sm_90a", (4096, 4096, 16), None),
        ("sm_80", (4096, 4096, 64), None),
        ("sm_86", (4096, 4096, 4096), None),
        ("sm_89", (4096, 4096, 4096), None),
        ("sm_120a", (4096, 4096, 4096), None),
    ],
)
def test_the_default_splits_where_that_gains(target, shape, precision):
    m, n, k = shape
    assert (
        estoc.explain(estoc.linear, meta(m, k), meta(n, k), arch=target).choice.problem.precision == precision
    )


def test_options_that_suit_only_fma_get_it():
    a = meta(1024, 1024)
    choice = estoc.explain(estoc.matmul, a, a, arch="sm_90a", tile=(128, 64, 16)).choice
    assert (choice.config.backend, choice.problem.precision) == ("portable", None)


@pytest.mark.parametrize(
    "shapes",
    [
        [(4096, 4096), (4096, 4096)],
        [(32768, 32768), (32768, 32768)],
        [(40001, 16385), (16385, 30001)],
        [(300, 2048, 2048), (300, 2048, 2048)],
        [(128, 1 << 22), (1 << 22, 128)],
    ],
)
def test_temporaries_are_bounded(shapes):
    a, b = (meta(*shape) for shape in shapes)
    whole = estoc.explain(estoc.matmul, a, b, arch="sm_90a").choice
    assert whole.problem.precision == "bf16x6"
    for choice in [each for _, each in whole.parts] or [whole]:
        size = sum(choice.problem.span(copy) * copy.dtype.itemsize for _, copy in choice.copies)
        assert size + choice.partition.workspace_bytes <= min(1 << 30, 1.5 * (a.nbytes + b.nbytes))


@pytest.mark.parametrize("shapes", [[(300, 97), (97, 270)], [(3, 131, 97), (3, 97, 65)]])
def test_slabs_make_up_the_whole(hopper, shapes, monkeypatch):
    monkeypatch.setattr(slabs, "MOST_BYTES", 260_000)
    a, b = (hopper.integers(*shape, dtype=F32) for shape in shapes)
    assert len(estoc.explain(estoc.matmul, a, b, **SIX).choice.parts) > 1
    assert_product(estoc.matmul(a, b, **SIX), a, b)
    if a.dim() == 2:
        bias = hopper.integers(271, dtype=F32)[1:]
        assert_exact(estoc.addmm(bias, a, b, **SIX), a.double() @ b.double() + bias.double())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_wider_types_are_refused(dtype):
    a = torch.ones(8, 8, dtype=dtype, device="cuda")
    with pytest.raises(estoc.UnsupportedError, match=str(dtype).removeprefix("torch.")):
        estoc.matmul(a, a)


@pytest.mark.compiles
@pytest.mark.parametrize(("target", "instruction"), [("sm_90a", "wgmma.mma_async"), ("sm_80", "mma.sync")])
def test_kernels_compile_to_the_tensor_cores(target, instruction):
    target = arch.resolve(target)
    choice = estoc.explain(estoc.matmul, meta(4096, 4096), meta(4096, 4096), arch=target).choice
    *_, binary = (cache.binary_for(each.launch(target)) for each in (*choice.passes, choice))
    assert instruction in binary.ptx
    assert "tf32" not in binary.ptx
    assert "serialized" not in binary.log
    assert binary.resources.spill_bytes <= 256
