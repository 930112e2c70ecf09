"""xFormers' bias classes, with its fields and its tree of subclasses. Each is a choice of `parts`.

Below, i and j count queries and keys within a sequence, and d is its keys less its queries.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from estoc.errors import ArgumentError
from estoc.ops.attention_checks import require_tensor
from estoc.xformers.ops.fmha.parts import AttentionBias as AttentionBias
from estoc.xformers.ops.fmha.parts import LastKeys, NearKeys, Pages, Sequences, in_blocks, page_room
from estoc.xformers.ops.fmha.seqinfo import (
    Device,
    _GappySeqInfo,
    _PaddedSeqLenInfo,
    _SeqLenInfo,
    integer,
    integers,
)


class LowerTriangularMask(AttentionBias):
    """j <= i."""

    _causal, _align = True, "top_left"

    def __init__(self, device: Device = None) -> None:
        """It holds no tensor, so it serves every device."""

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    """j <= i, and `bias` is added to the scores."""

    def __init__(self, bias: Tensor) -> None:
        require_tensor("bias", bias)
        self._bias = bias

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return super().add_bias(self._bias + bias)

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        return super().materialize(shape, dtype, device) + self._bias.to(device, dtype)


class LowerTriangularFromBottomRightMask(AttentionBias):
    """j <= i + d."""

    _causal = True

    def make_local_attention(self, window_size: int) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LastKeys, LowerTriangularFromBottomRightMask):
    """i + d - window_size < j <= i + d."""

    _window_size: int


@dataclass
class LocalAttentionFromBottomRightMask(NearKeys):
    """i + d - window_left <= j <= i + d + window_right."""

    window_left: int
    window_right: int


def _queries(
    q_seqlen: Iterable[int], kv_seqlen: Iterable[int], device: Device
) -> tuple[_SeqLenInfo, list[int]]:
    """The packed queries, and as many lengths of keys."""
    lengths = integers("q_seqlen", q_seqlen)
    return _SeqLenInfo.from_seqlens(lengths, device=device), integers("kv_seqlen", kv_seqlen, len(lengths))


def _pack(name: str, tensors: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    """[batch, length, ...] tensors as one of [1, total, ...], and the length of each sequence."""
    if not tensors or any(each.dim() < 2 or each.shape[2:] != tensors[0].shape[2:] for each in tensors):
        shapes = [list(each.shape) for each in tensors]
        raise ArgumentError(f"{name} must hold [batch, length, ...] tensors that end alike, not {shapes}")
    lengths = [each.shape[1] for each in tensors for _ in range(len(each))]
    return torch.cat([each.flatten(0, 1) for each in tensors])[None], lengths


@dataclass(eq=False)
class BlockDiagonalMask(Sequences):
    """Packed queries and packed keys."""

    k_seqinfo: _SeqLenInfo
    _batch_sizes: Sequence[int] | None = None  # how `split` stacks the sequences

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Iterable[int], kv_seqlen: Iterable[int] | None = None, *, device: Device = None
    ) -> Self:
        lengths = integers("q_seqlen", q_seqlen)
        queries, keys = _queries(lengths, lengths if kv_seqlen is None else kv_seqlen, device)
        return cls(queries, queries if keys == lengths else _SeqLenInfo.from_seqlens(keys, device=device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        """The mask for [batch, length, ...] tensors, and the tensors packed. `split` undoes this."""
        packed, lengths = _pack("tensors", tensors)
        mask = cls.from_seqlens(lengths, device=packed.device)
        mask._batch_sizes = [len(each) for each in tensors]
        return mask, packed

    @classmethod
    def from_tensor_lists_qkv(
        cls,
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple[Self, Tensor, Tensor, Tensor | None]:
        (q, q_lengths), (k, k_lengths) = _pack("tensors_q", tensors_q), _pack("tensors_k", tensors_k)
        v, v_lengths = (None, k_lengths) if tensors_v is None else _pack("tensors_v", tensors_v)
        batch_sizes = [len(each) for each in tensors_q]
        if batch_sizes != [len(each) for each in tensors_k]:
            raise ArgumentError(f"tensors_k must have the batch sizes of tensors_q, {batch_sizes}")
        if v_lengths != k_lengths:
            raise ArgumentError(f"tensors_v has lengths {v_lengths}, but tensors_k has {k_lengths}")
        mask = cls.from_seqlens(q_lengths, k_lengths, device=q.device)
        mask._batch_sizes = batch_sizes
        return mask, q, k, v

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def split(self, tensor: Tensor) -> list[Tensor]:
        if self.q_seqinfo.seqstart_py != self.k_seqinfo.seqstart_py:
            raise ArgumentError("queries and keys have different lengths; use split_queries or split_kv")
        return self.split_queries(tensor)

    def _layout(self) -> tuple[_SeqLenInfo, _SeqLenInfo, Sequence[int] | None]:
        return self.q_seqinfo, self.k_seqinfo, self._batch_sizes

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(*self._layout())

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        return BlockDiagonalCausalFromBottomRightMask(*self._layout())

    def make_local_attention(self, window_size: int) -> "BlockDiagonalCausalLocalAttentionMask":
        return BlockDiagonalCausalLocalAttentionMask(*self._layout(), window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionFromBottomRightMask":
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(*self._layout(), window_size)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    """Packed; j <= i."""

    _causal, _align = True, "top_left"


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    """Packed; j <= i + d."""

    _causal = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for queries, keys in self._lengths():
            if keys < queries:
                raise ArgumentError(f"kv_seqlen must be at least q_seqlen, but has {keys} for {queries}")


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionMask(LastKeys, BlockDiagonalCausalMask):
    """Packed; i - window_size < j <= i."""

    _window_size: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        for queries, keys in self._lengths():
            if queries - self._window_size >= keys:
                raise ArgumentError(
                    f"with window_size {self._window_size}, the last of {queries} queries "
                    f"sees none of {keys} keys"
                )


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(LastKeys, BlockDiagonalCausalFromBottomRightMask):
    """Packed; i + d - window_size < j <= i + d."""

    _window_size: int = 0


def _padded(
    q_seqlen: Iterable[int], kv_padding: int, kv_seqlen: Iterable[int], device: Device
) -> tuple[_SeqLenInfo, _PaddedSeqLenInfo]:
    queries, keys = _queries(q_seqlen, kv_seqlen, device)
    padding = integer("kv_padding", kv_padding)
    return queries, _PaddedSeqLenInfo.from_seqlens_padded(keys, padding, device=device)


def _check_paged_type(paged_type: Any, base: type) -> None:
    if not (isinstance(paged_type, type) and issubclass(paged_type, base)):
        raise TypeError(f"paged_type must be {base.__name__} or its causal form, not {paged_type!r}")


class BlockDiagonalPaddedKeysMask(Sequences):
    """Packed queries. Sequence b has the first `kv_seqlen[b]` keys from row `b * kv_padding`."""

    k_seqinfo: _PaddedSeqLenInfo

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Iterable[int],
        kv_padding: int,
        kv_seqlen: Iterable[int],
        causal_diagonal: Any = None,  # xFormers keeps it for old callers, and does not read it
        *,
        device: Device = None,
    ) -> Self:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, device))

    def make_local_attention(
        self, window_left: int, window_right: int
    ) -> "BlockDiagonalLocalAttentionPaddedKeysMask":
        return BlockDiagonalLocalAttentionPaddedKeysMask(
            self.q_seqinfo, self.k_seqinfo, window_left, window_right
        )

    def make_paged[Paged: Pages](
        self, block_tables: Tensor, page_size: int, paged_type: type[Paged]
    ) -> Paged:
        """The same lengths in pages. The band is that of `paged_type`."""
        _check_paged_type(paged_type, PagedBlockDiagonalPaddedKeysMask)
        keys = replace(self.k_seqinfo, padding=page_room(block_tables, page_size))
        return paged_type(self.q_seqinfo, keys, block_tables, page_size)

    def _lower_keys(self, k: Tensor, v: Tensor, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
        keys = self.k_seqinfo
        count = len(keys.seqlen_py)
        if not k.shape[1] == count * keys.padding == keys.seqstart_py[-1]:
            return super()._lower_keys(k, v, arguments)
        # As batch entries the sequences cannot overlap, so their gradients need no atomic additions.
        arguments["k_lengths"] = keys.seqlen
        return in_blocks(k, v, count, keys.padding)


@dataclass(eq=False)
class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    """Padded; j <= i + d."""

    _causal = True
    causal_diagonal: Any = None


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(LastKeys, BlockDiagonalPaddedKeysMask):
    """Padded; i + d - window_size < j <= i + d."""

    _window_size: int

    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: Iterable[int],
        kv_padding: int,
        kv_seqlen: Iterable[int],
        window_size: int,
        *,
        device: Device = None,
    ) -> Self:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, device), window_size)


@dataclass(eq=False)
class BlockDiagonalLocalAttentionPaddedKeysMask(NearKeys, BlockDiagonalPaddedKeysMask):
    """Padded; i + d - window_left <= j <= i + d + window_right."""

    window_left: int
    window_right: int

    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: Iterable[int],
        kv_padding: int,
        kv_seqlen: Iterable[int],
        window_left: int,
        window_right: int,
        *,
        device: Device = None,
    ) -> Self:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, device), window_left, window_right)


class BlockDiagonalGappyKeysMask(Sequences):
    """Packed queries. Sequence b has `kv_seqlen[b]` keys from row `kv_seqstarts[b]`."""

    k_seqinfo: _GappySeqInfo

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Iterable[int],
        kv_seqstarts: Iterable[int],
        kv_seqlen: Iterable[int],
        *,
        device: Device = None,
    ) -> Self:
        """`kv_seqstarts` has one more entry, the number of rows of keys."""
        queries, keys = _queries(q_seqlen, kv_seqlen, device)
        return cls(queries, _GappySeqInfo.from_seqlens_gappy(kv_seqstarts, keys, False, device=device))

    def make_paged[Paged: Pages](
        self, block_tables: Tensor, page_size: int, notional_padding: int, paged_type: type[Paged]
    ) -> Paged:
        """The same keys in pages, where row b of the table stands for rows from `b * notional_padding`."""
        _check_paged_type(paged_type, PagedBlockDiagonalGappyKeysMask)
        if integer("notional_padding", notional_padding) % integer("page_size", page_size, 1):
            raise ArgumentError(
                f"notional_padding {notional_padding} is no multiple of page_size {page_size}"
            )
        keys = self.k_seqinfo
        spans = [[row - b * notional_padding for row in span] for b, span in enumerate(keys.intervals())]
        # From the tensors, which a caller may have changed since the lists were made.
        numbers = torch.arange(len(spans) + 1, dtype=torch.int32, device=keys.seqstart.device)
        starts = keys.seqstart - numbers * notional_padding
        paged = replace(
            keys,
            seqstart=starts,
            seqstart_py=[*(first for first, _ in spans), -1],
            seqlen=starts[:-1] + keys.seqlen,
            seqlen_py=[end for _, end in spans],
        )
        return paged_type(self.q_seqinfo, paged, block_tables, page_size)


class BlockDiagonalCausalWithOffsetGappyKeysMask(BlockDiagonalGappyKeysMask):
    """Gappy; j <= i + d."""

    _causal = True


class PagedBlockDiagonalPaddedKeysMask(Pages):
    """Packed queries. Sequence b has the first `kv_seqlen[b]` positions of its pages."""

    k_seqinfo: _PaddedSeqLenInfo

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Iterable[int],
        kv_seqlen: Iterable[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Device = None,
    ) -> Self:
        room = page_room(block_tables, page_size)
        layout = _padded(q_seqlen, room, kv_seqlen, device or block_tables.device)
        return cls(*layout, block_tables, page_size)

    def _key_spans(self) -> Iterable[tuple[int, int]]:
        return ((0, length) for length in self.k_seqinfo.seqlen_py)


class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(PagedBlockDiagonalPaddedKeysMask):
    """Paged; j <= i + d."""

    _causal = True


class PagedBlockDiagonalGappyKeysMask(Pages):
    """Packed queries. Sequence b has the positions from `seqstart[b]` up to `seqlen[b]`, which is an end."""

    k_seqinfo: _GappySeqInfo

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Iterable[int],
        kv_seqstarts: Iterable[int],
        kv_seqlen: Iterable[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Device = None,
    ) -> Self:
        """`kv_seqlen` holds lengths. They become ends in `k_seqinfo.seqlen`."""
        require_tensor("block_tables", block_tables)
        device = device or block_tables.device
        queries, lengths = _queries(q_seqlen, kv_seqlen, device)
        keys = _GappySeqInfo.from_seqlens_gappy(kv_seqstarts, lengths, True, device=device)
        return cls(queries, keys, block_tables, page_size)

    def _key_spans(self) -> Iterable[tuple[int, int]]:
        return zip(self.k_seqinfo.seqstart_py, self.k_seqinfo.seqlen_py, strict=False)

    def _lower_keys(self, k: Tensor, v: Tensor, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
        pages = super()._lower_keys(k, v, arguments)
        starts = self.k_seqinfo.seqstart[: len(self.k_seqinfo.seqlen_py)]
        arguments["k_starts"], arguments["k_lengths"] = starts, self.k_seqinfo.seqlen - starts
        return pages


class PagedBlockDiagonalCausalWithOffsetGappyKeysMask(PagedBlockDiagonalGappyKeysMask):
    """Paged and gappy; j <= i + d."""

    _causal = True


VARLEN_BIASES = (
    BlockDiagonalMask,
    BlockDiagonalGappyKeysMask,
    BlockDiagonalPaddedKeysMask,
    PagedBlockDiagonalPaddedKeysMask,
    PagedBlockDiagonalGappyKeysMask,
)

# These exact types. A subclass may mean another mask, which a kernel could not know of.
ALL_BIASES = frozenset(
    each
    for each in list(globals().values())
    if isinstance(each, type) and issubclass(each, AttentionBias) and each.__module__ == __name__
)
