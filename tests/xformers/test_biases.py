"""Every bias class against float64 attention under a mask that is written out key by key."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

from estoc.xformers.ops import fmha
from estoc.xformers.ops.fmha import attn_bias as ab

QUERIES, KEYS = [5, 1, 0, 19, 3], [9, 14, 2, 23, 3]
PADDING, PAGE, W, LEFT, RIGHT = 32, 8, 4, 3, 2
GAPPY_STARTS = [40, 3, 70, 10, 55, 80]  # out of order, and two sequences overlap
PAGED_STARTS = [7, 0, 30, 9, 16]
TABLE = torch.randperm(20, generator=torch.Generator().manual_seed(0)).view(5, 4).int() + 2
GROUPS, HEADS, SIZE = 2, 2, 16


@dataclass
class Layout:
    queries: list[int]
    rows: list[list[int]]  # for each sequence, where its keys are stored
    total: int


def in_rows(starts, total):
    return Layout(QUERIES, [list(range(s, s + n)) for s, n in zip(starts, KEYS, strict=False)], total)


def in_pages(starts):
    positions = in_rows(starts, 0).rows
    rows = [[int(TABLE[b, j // PAGE]) * PAGE + j % PAGE for j in own] for b, own in enumerate(positions)]
    return Layout(QUERIES, rows, 22 * PAGE)


DENSE = Layout([11], [list(range(18))], 18)
PACKED = in_rows([sum(KEYS[:b]) for b in range(5)], sum(KEYS))
PADDED = in_rows(range(0, 5 * PADDING, PADDING), 5 * PADDING)
GAPPY = in_rows(GAPPY_STARTS, GAPPY_STARTS[-1])
PAGED, PAGED_GAPPY = in_pages([0] * 5), in_pages(PAGED_STARTS)

RULES = {
    "all": lambda i, j, d: True,
    "top_left": lambda i, j, d: j <= i,
    "bottom_right": lambda i, j, d: j <= i + d,
    "local_top_left": lambda i, j, d: i - W < j <= i,
    "local": lambda i, j, d: i + d - W < j <= i + d,
    "both_sides": lambda i, j, d: i + d - LEFT <= j <= i + d + RIGHT,
}


@dataclass
class Case:
    layout: Layout
    rule: str
    make: Callable  # from the class

    def mask(self):
        mask = torch.full((sum(self.layout.queries), self.layout.total), -math.inf, dtype=torch.float64)
        top = 0
        for queries, rows in zip(self.layout.queries, self.layout.rows, strict=True):
            for i in range(queries):
                seen = [row for j, row in enumerate(rows) if RULES[self.rule](i, j, len(rows) - queries)]
                mask[top + i, seen] = 0
            top += queries
        return mask


def packed(kind=ab.BlockDiagonalMask):
    return kind.from_seqlens(QUERIES, KEYS, device="cpu")


def padded(kind):
    return kind.from_seqlens(QUERIES, PADDING, KEYS, device="cpu")


def padded_local(*window):
    return lambda kind: kind.from_seqlens_local(QUERIES, PADDING, KEYS, *window, device="cpu")


def gappy(kind):
    return kind.from_seqlens(QUERIES, GAPPY_STARTS, KEYS, device="cpu")


def paged(kind):
    return kind.from_seqlens(QUERIES, KEYS, TABLE, PAGE)


def paged_gappy(kind):
    return kind.from_seqlens(QUERIES, PAGED_STARTS, KEYS, TABLE, PAGE)


CASES = {
    "LowerTriangularMask": Case(DENSE, "top_left", lambda kind: kind()),
    "LowerTriangularMaskWithTensorBias": Case(DENSE, "top_left", lambda kind: kind(torch.zeros(()))),
    "LowerTriangularFromBottomRightMask": Case(DENSE, "bottom_right", lambda kind: kind()),
    "LowerTriangularFromBottomRightLocalAttentionMask": Case(DENSE, "local", lambda kind: kind(W)),
    "LocalAttentionFromBottomRightMask": Case(DENSE, "both_sides", lambda kind: kind(LEFT, RIGHT)),
    "BlockDiagonalMask": Case(PACKED, "all", packed),
    "BlockDiagonalCausalMask": Case(PACKED, "top_left", packed),
    "BlockDiagonalCausalFromBottomRightMask": Case(PACKED, "bottom_right", packed),
    "BlockDiagonalCausalLocalAttentionMask": Case(
        PACKED, "local_top_left", lambda _: packed().make_local_attention(W)
    ),
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask": Case(
        PACKED, "local", lambda _: packed().make_local_attention_from_bottomright(W)
    ),
    "BlockDiagonalPaddedKeysMask": Case(PADDED, "all", padded),
    "BlockDiagonalCausalWithOffsetPaddedKeysMask": Case(PADDED, "bottom_right", padded),
    "BlockDiagonalCausalLocalAttentionPaddedKeysMask": Case(PADDED, "local", padded_local(W)),
    "BlockDiagonalLocalAttentionPaddedKeysMask": Case(PADDED, "both_sides", padded_local(LEFT, RIGHT)),
    "BlockDiagonalGappyKeysMask": Case(GAPPY, "all", gappy),
    "BlockDiagonalCausalWithOffsetGappyKeysMask": Case(GAPPY, "bottom_right", gappy),
    "PagedBlockDiagonalPaddedKeysMask": Case(PAGED, "all", paged),
    "PagedBlockDiagonalCausalWithOffsetPaddedKeysMask": Case(PAGED, "bottom_right", paged),
    "PagedBlockDiagonalGappyKeysMask": Case(PAGED_GAPPY, "all", paged_gappy),
    "PagedBlockDiagonalCausalWithOffsetGappyKeysMask": Case(PAGED_GAPPY, "bottom_right", paged_gappy),
}


def build(name):
    return CASES[name].make(getattr(ab, name))


def by_definition(mask):
    def attend(q, k, v, bias=0):
        scores = torch.einsum("bi...d,bj...d->b...ij", q, k) * SIZE**-0.5 + mask.to(q) + bias
        return torch.einsum("b...ij,bj...d->bi...d", scores.softmax(-1), v)

    return attend


def by_estoc(mask):
    def attend(q, k, v, bias=None):
        given = mask if bias is None else ab.LowerTriangularMask().add_bias(bias)
        return fmha.memory_efficient_attention(q, k, v, given)

    return attend


def operands(name, heads, dtype=torch.float64, device="cpu"):
    """q, k, v, the bias tensor if the class has one, and last the output's gradient."""
    layout = CASES[name].layout
    batch, queries = 2 if layout is DENSE else 1, sum(layout.queries)
    shapes = [(batch, rows, *heads, SIZE) for rows in (queries, layout.total, layout.total)]
    shapes += [(batch, *heads, queries, layout.total)] * name.endswith("TensorBias") + shapes[:1]
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def with_gradients(attend, tensors):
    leaves = [each.detach().requires_grad_() for each in tensors[:-1]]
    out = attend(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, tensors[-1])


def poisoned(name, tensors):
    """With NaN in the rows of keys and values that belong to no sequence."""
    layout, tensors = CASES[name].layout, [each.clone() for each in tensors]
    unused = sorted(set(range(layout.total)).difference(*layout.rows))
    tensors[1][:, unused] = tensors[2][:, unused] = math.nan
    return tensors


def test_the_cases_are_all_twenty_classes():
    assert len(CASES) == 20
    assert {type(build(name)).__name__ for name in CASES} == set(CASES)
    assert {kind.__name__ for kind in ab.ALL_BIASES} == set(CASES)


@pytest.mark.parametrize("heads", [(HEADS,), (GROUPS, HEADS)], ids=["BMHK", "BMGHK"])
@pytest.mark.parametrize("name", CASES)
def test_output_and_gradients(name, heads):
    tensors = operands(name, heads)
    expected = with_gradients(by_definition(CASES[name].mask()), tensors)
    torch.testing.assert_close(with_gradients(by_estoc(build(name)), poisoned(name, tensors)), expected)


@pytest.mark.parametrize("name", CASES)
def test_the_explicit_passes_on_expanded_heads(name):
    q, k, v, *bias, grad = operands(name, (GROUPS, HEADS))
    k, v = (each[:, :, :, :1].expand_as(each) for each in (k, v))
    mask = ab.LowerTriangularMaskWithTensorBias(*bias) if bias else build(name)
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(q, k, v, mask)
    found = out, *fmha.memory_efficient_attention_backward(grad, out, lse, q, k, v, mask)
    expected = with_gradients(by_definition(CASES[name].mask()), [q, k, v, *bias, grad])
    torch.testing.assert_close(found, expected[:4])


@pytest.mark.parametrize(
    "name",
    [
        "LowerTriangularMaskWithTensorBias",
        "BlockDiagonalCausalLocalAttentionMask",
        "BlockDiagonalLocalAttentionPaddedKeysMask",
        "PagedBlockDiagonalCausalWithOffsetGappyKeysMask",
    ],
)
def test_kernels_are_as_exact_as_pytorch(site, name):
    tensors = operands(name, (HEADS,), torch.bfloat16, site.device)
    found = with_gradients(by_estoc(build(name).to(site.device)), poisoned(name, tensors))
    plain = with_gradients(by_definition(CASES[name].mask()), tensors)
    exact = with_gradients(by_definition(CASES[name].mask()), [each.double() for each in tensors])
    for ours, theirs, truth in zip(found, plain, exact, strict=True):
        assert (ours - truth).abs().max() <= 2 * (theirs - truth).abs().max()


@pytest.mark.parametrize("name", CASES)
def test_materialize(name):
    expected = CASES[name].mask().bfloat16().expand(2, 3, -1, -1)
    found = build(name).materialize(expected.shape, torch.bfloat16)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", CASES)
def test_no_value_is_read_back_from_the_device(name):
    """Meta tensors have no values, so whatever would wait for a GPU fails on them."""
    mask = build(name).to("meta")
    q, k, v, *bias, _ = operands(name, (GROUPS, HEADS), device="meta")
    assert type(mask).__name__ == name
    assert by_estoc(mask)(q, k, v, *bias).shape == q.shape


def test_paged_masks_materialize_from_the_size_of_the_table():
    name = "PagedBlockDiagonalCausalWithOffsetGappyKeysMask"
    found = build(name).materialize((sum(QUERIES), TABLE.numel() * PAGE), torch.float64)
    assert torch.equal(found, CASES[name].mask())


def notional_gappy():
    starts = [start + b * PADDING for b, start in enumerate([*PAGED_STARTS, 0])]
    return ab.BlockDiagonalGappyKeysMask.from_seqlens(QUERIES, starts, KEYS, device="cpu")


CONVERSIONS = {
    "LowerTriangularFromBottomRightLocalAttentionMask": lambda _: (
        ab.LowerTriangularFromBottomRightMask().make_local_attention(W)
    ),
    "BlockDiagonalCausalMask": lambda _: packed().make_causal(),
    "BlockDiagonalCausalFromBottomRightMask": lambda _: packed().make_causal_from_bottomright(),
    "BlockDiagonalLocalAttentionPaddedKeysMask": lambda _: padded(
        ab.BlockDiagonalPaddedKeysMask
    ).make_local_attention(LEFT, RIGHT),
    "PagedBlockDiagonalCausalWithOffsetPaddedKeysMask": lambda kind: padded(
        ab.BlockDiagonalPaddedKeysMask
    ).make_paged(TABLE, PAGE, kind),
    "PagedBlockDiagonalGappyKeysMask": lambda kind: notional_gappy().make_paged(TABLE, PAGE, PADDING, kind),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_conversions(name):
    mask, expected = CONVERSIONS[name](getattr(ab, name)), CASES[name].mask()
    q, k, v, _ = operands(name, (HEADS,))
    assert type(mask).__name__ == name
    assert torch.equal(mask.materialize(expected.shape, torch.float64), expected)
    torch.testing.assert_close(by_estoc(mask)(q, k, v), by_definition(expected)(q, k, v))


@pytest.mark.parametrize("name", ["BlockDiagonalCausalMask", "BlockDiagonalCausalWithOffsetPaddedKeysMask"])
def test_rows_past_the_last_sequence_are_idle(name):
    tensors = operands(name, (HEADS,))[:3]
    found = by_estoc(build(name))(*(torch.cat([each, each[:, :3]], 1) for each in tensors))
    torch.testing.assert_close(found[:, :-3], by_definition(CASES[name].mask())(*tensors))
    assert not found[:, -3:].any()


def test_lengths_that_change_in_place_are_followed():
    name = "BlockDiagonalCausalWithOffsetPaddedKeysMask"
    q, k, v, _ = operands(name, (HEADS,))
    mask = getattr(ab, name).from_seqlens([1] * 5, PADDING, [1] * 5, device="cpu")
    by_estoc(mask)(q, k, v)
    addresses = mask.q_seqinfo.seqstart.data_ptr(), mask.k_seqinfo.seqlen.data_ptr()
    mask.q_seqinfo.from_seqlens_inplace(QUERIES)
    mask.k_seqinfo.from_seqlens_padded_inplace([keys - 1 for keys in KEYS])
    mask.k_seqinfo.seqlen.add_(1)  # as a decoding loop does
    assert addresses == (mask.q_seqinfo.seqstart.data_ptr(), mask.k_seqinfo.seqlen.data_ptr())
    torch.testing.assert_close(by_estoc(mask)(q, k, v), by_definition(CASES[name].mask())(q, k, v))


def test_the_fields_that_callers_read():
    queries, keys = packed().q_seqinfo, padded(ab.BlockDiagonalPaddedKeysMask).k_seqinfo
    assert queries.seqstart.dtype == keys.seqlen.dtype == torch.int32
    assert queries.seqstart.tolist() == queries.seqstart_py == [0, 5, 6, 6, 25, 28]
    assert (queries.min_seqlen, queries.max_seqlen, keys.min_seqlen, keys.max_seqlen) == (0, 19, 2, 23)
    assert keys.seqlen.tolist() == keys.seqlen_py == KEYS
    assert keys.seqstart.tolist() == list(range(0, 161, keys.padding))
    assert paged_gappy(ab.PagedBlockDiagonalGappyKeysMask).k_seqinfo.seqlen.tolist() == [16, 14, 32, 32, 19]


def test_add_bias_keeps_an_earlier_bias():
    first, second = torch.randn(2, 3, 4)
    mask = ab.LowerTriangularMask()
    found = mask.add_bias(first).add_bias(second).materialize((3, 4))
    torch.testing.assert_close(found, mask.materialize((3, 4)) + first + second)


def test_tensor_lists_are_packed_and_split():
    qs = [torch.randn(batch, rows, HEADS, SIZE) for batch, rows in [(2, 3), (1, 7), (3, 0)]]
    ks = [torch.randn(batch, rows, HEADS, SIZE) for batch, rows in [(2, 5), (1, 4), (3, 2)]]
    attend = by_definition(torch.zeros(()))
    mask, q, k, v = ab.BlockDiagonalMask.from_tensor_lists_qkv(qs, ks, ks)
    torch.testing.assert_close(mask.split_queries(by_estoc(mask)(q, k, v)), list(map(attend, qs, ks, ks)))
    torch.testing.assert_close(mask.split_kv(k), ks)
    mask, x = ab.BlockDiagonalMask.from_tensor_list(ks)
    torch.testing.assert_close(mask.split(by_estoc(mask)(x, x, x)), list(map(attend, ks, ks, ks)))
    assert [each.shape for each in mask.make_causal().to("meta").split(x)] == [each.shape for each in ks]


Packed, Padded, Gappy = ab.BlockDiagonalMask, ab.BlockDiagonalPaddedKeysMask, ab.BlockDiagonalGappyKeysMask
Paged = ab.PagedBlockDiagonalPaddedKeysMask
BAD_MASKS = [
    ("window_size", lambda: ab.LowerTriangularFromBottomRightLocalAttentionMask(0)),
    ("window_size", lambda: packed().make_local_attention(1.5)),
    ("window_size 2.* none", lambda: Packed.from_seqlens([5], [3]).make_local_attention(2)),
    ("window_left", lambda: ab.LocalAttentionFromBottomRightMask(-1, 0)),
    ("window_right", lambda: padded(Padded).make_local_attention(0, -1)),
    ("q_seqlen", lambda: Packed.from_seqlens([2, -1])),
    ("q_seqlen", lambda: Packed.from_seqlens(torch.tensor([2, 1]))),
    ("kv_seqlen", lambda: Packed.from_seqlens([2, 1], [2])),
    ("kv_seqlen", lambda: Packed.from_seqlens([2], [1]).make_causal_from_bottomright()),
    ("kv_seqlen", lambda: Padded.from_seqlens([1], 4, [5])),
    ("kv_seqlen", lambda: Paged.from_seqlens([1], [33], TABLE[:1], PAGE)),
    ("kv_seqstarts", lambda: Gappy.from_seqlens([1], [0], [5])),
    ("kv_seqstarts", lambda: Gappy.from_seqlens([1], [2, 6], [5])),
    ("block_tables", lambda: Paged.from_seqlens([1], [3], TABLE, PAGE)),
    ("block_tables", lambda: Paged.from_seqlens(QUERIES, KEYS, TABLE.float(), PAGE)),
    ("block_tables", lambda: padded(Padded).make_paged(TABLE, 2, Paged)),
    ("page_size", lambda: Paged.from_seqlens(QUERIES, KEYS, TABLE, 0)),
    ("paged_type", lambda: notional_gappy().make_paged(TABLE, PAGE, PADDING, Paged)),
    ("notional_padding", lambda: gappy(Gappy).make_paged(TABLE, 5, 32, ab.PagedBlockDiagonalGappyKeysMask)),
    ("k_seqinfo", lambda: Packed(packed().q_seqinfo, Packed.from_seqlens([1]).k_seqinfo)),
    ("shape", lambda: packed().materialize((28, 50))),
    ("split_queries", lambda: packed().split(torch.zeros(1, 28))),
    ("tensor must", lambda: packed().split_kv(torch.zeros(1, 28))),
    ("batch_sizes", lambda: Packed.from_seqlens([1, 3]).q_seqinfo.split(torch.zeros(1, 4), [2])),
    ("tensors_k", lambda: Packed.from_tensor_lists_qkv([torch.zeros(1, 2)], [torch.zeros(2, 2)])),
]


@pytest.mark.parametrize(("named", "make"), BAD_MASKS)
def test_a_bad_mask_names_the_argument(named, make):
    with pytest.raises((ValueError, TypeError), match=named):
        make()


@pytest.mark.parametrize(
    ("name", "q", "k", "message"),
    [
        ("BlockDiagonalMask", (1, 27, 1), (1, 51, 1), "28 queries, but query has 27"),
        ("BlockDiagonalMask", (1, 28, 1), (1, 50, 1), "51 keys, but key has 50"),
        ("BlockDiagonalMask", (2, 28, 1), (2, 51, 1), "batch size 1"),
        ("BlockDiagonalMask", (1, 28), (1, 51), "not BMK"),
        ("BlockDiagonalPaddedKeysMask", (1, 28, 1), (1, 159, 1), "160 keys"),
        ("BlockDiagonalGappyKeysMask", (1, 28, 1), (1, 79, 1), "80 keys"),
        ("PagedBlockDiagonalPaddedKeysMask", (1, 28, 1), (1, 177, 1), "page_size"),
        ("PagedBlockDiagonalPaddedKeysMask", (1, 28, 1), (1, 80, 1), "page outside"),
    ],
)
def test_tensors_that_do_not_fit_the_mask(name, q, k, message):
    with pytest.raises(ValueError, match=message):
        by_estoc(build(name))(torch.zeros(*q, 8), torch.zeros(*k, 8), torch.zeros(*k, 8))


def test_a_mask_on_another_device_is_not_copied_silently():
    with pytest.raises(ValueError, match=r"attn_bias\.to"):
        by_estoc(packed())(*operands("BlockDiagonalMask", (HEADS,), device="meta")[:3])
