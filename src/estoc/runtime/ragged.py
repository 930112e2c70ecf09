"""Tensor maps whose lines end wherever a kernel says, for groups and sequences.

TMA clips only at the end of an axis. So a ragged map, like those of Triton's `ragged_tma`, has a very long
axis of lines, entered just so far from its end as there are lines left. A second axis moves that end to the
wanted one, and a third cancels the long offset by wrapping the address round 2**64. Starting the map before
the tensor would save that axis, but loads can fault unless a map's base is mapped memory.
"""

LINES = 1 << 30
WRAP = (1 << 64) // LINES  # times LINES, a whole turn
_LONGEST = 0x7FFF0000

Axes = tuple[int, ...]


def axes(shape: Axes, strides: Axes) -> tuple[Axes, Axes]:
    """Of the ragged map over a tensor whose lines are its last axis but one.

    The `left` lines before line `end` are at (LINES, end, ..., LINES - left, column).
    """
    pitch = strides[-2]
    return (_LONGEST, _LONGEST, *shape[:-2], LINES, shape[-1]), (WRAP - pitch, pitch, *strides)
