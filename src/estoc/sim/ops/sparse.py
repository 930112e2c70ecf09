"""Models of the 2:4 sparse MMAs."""

from typing import Any

import numpy as np

from estoc.device import sparse_mma, sparse_wgmma
from estoc.sim.formats import FP32, INT32, format_of
from estoc.sim.ops import mma, team
from estoc.sim.report import SimulationError
from estoc.sim.scheduler import current_role
from estoc.sim.tensor import Tensor, from_bits
from estoc.sim.translate import models


def multiply(values: Tensor, codes: np.ndarray, dense: Tensor, acc: Tensor | None) -> Tensor:
    """`codes` has one for each group of each row, and `dense` is K x N. Dropped places take no part."""
    wide = values.format is FP32
    places = codes[..., None] >> 3 if wide else np.stack((codes & 3, codes >> 2), -1)
    kept = values.data.reshape(places.shape)
    ordered = np.isin(codes, (0x4, 0xE)) if wide else places[..., 0] < places[..., 1]
    # The code 0 is what a copy fills in past the edge, beside values of zero.
    if not (ordered | (codes == 0) & ~kept.any(-1)).all():
        raise SimulationError("invalid", "sparse metadata has a code whose places are not in order")
    result = FP32 if values.format.is_float else INT32
    if np.isfinite(dense.data).all():
        expanded = np.zeros((*codes.shape, 2 if wide else 4), kept.dtype)
        np.put_along_axis(expanded, places, kept, -1)
        return mma.multiply(values.rearranged(expanded.reshape(len(codes), -1)), dense, acc, result, None)
    lines = (places + np.arange(codes.shape[1])[:, None] * (2 if wide else 4)).reshape(len(codes), -1)
    acc = acc if acc is None else acc[:, None]
    return mma.multiply(values[:, None], dense[lines], acc, result, None)[:, 0]


def nibbles(words: np.ndarray) -> np.ndarray:
    """Each row's codes, from its words."""
    return (words[..., None].astype(np.int64) >> np.arange(0, 8 * words.itemsize, 4) & 15).reshape(
        len(words), -1
    )


@models(sparse_mma.multiply)
def multiply_words(
    kept: Tensor, dense: Tensor, metadata: Tensor, sums: Tensor, dtype: Any, index: int
) -> Tensor:
    format = format_of(dtype)
    values, lines = (np.ascontiguousarray(each).view(format.stored) for each in (kept.data, dense.data.T))
    codes = nibbles(metadata.data.reshape(-1, 2))
    codes = codes if format.size == 1 else np.hsplit(codes, 2)[index]
    return multiply(from_bits(values, format), codes, from_bits(lines.T, format), sums)


@models(sparse_wgmma.metadata_offset)
def metadata_offset(tile: Any) -> Tensor:
    """Threads are not modelled."""
    return Tensor(0, INT32)


@models(sparse_wgmma.start)
def start(tile: Any, sums: Any, values: Any, dense: Any, metadata: Any, half: int, keep: Any) -> Any:
    role = current_role()
    role.require("wgmma")
    access = role.start("MMA")
    role.in_flight["MMA"].append(access)
    top, instructions = sparse_wgmma.share(tile.rows, tile.line_bytes, half)
    kept, words, first = team.item(values).slice(top, 64), team.item(metadata), team.item(dense)
    boxes = [team.item(int(dense) + at * first.bits.nbytes) for at in range(tile.cols // first.shape[0])]
    if len(boxes) > 1 and tile.line_bytes > 128:
        raise SimulationError("invalid", "tiles that are wider than one box cannot be read as one")
    for buffer in (kept, words, *boxes):
        buffer.read(access)

    def taken(lines: np.ndarray) -> np.ndarray:
        each = lines.shape[1] * 64 // tile.line_bytes
        return lines[:, instructions.start * each : instructions.stop * each]

    held = [each.value if isinstance(each, mma.Accumulator) else each for each in sums]
    total = multiply(
        from_bits(taken(kept.bits), kept.format),
        taken(nibbles(words.bits.T[top : top + 64])),
        from_bits(taken(np.vstack([box.bits for box in boxes])).T, first.format),
        held[0].rearranged(np.hstack([each.data for each in held])) if keep else None,
    )
    return tuple(mma.Accumulator(total.rearranged(part), access) for part in np.hsplit(total.data, len(sums)))


@models(sparse_wgmma.wait)
def wait(pending: int, sums: Any) -> Any:
    ready = mma.warpgroup_mma_wait(pending, sums)
    return ready if len(sums) > 1 else (ready,)
