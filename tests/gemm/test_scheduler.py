"""The real scheduler, run in the simulator with no mainloop."""

import itertools
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from estoc.cli import trace
from estoc.gemm import partition
from estoc.gemm.partition import Grid
from estoc.runtime.executor import COUNTERS

BATCHES = st.tuples(st.integers(1, 2), st.integers(1, 3))
GRIDS = st.builds(
    Grid, st.just(128), st.just(64), st.integers(1, 9), st.integers(1, 7), st.integers(1, 40), BATCHES
)
DECOMPOSITIONS = st.sampled_from(["data_parallel", "split_k", "stream_k"])


@settings(max_examples=120)
@given(GRIDS, st.integers(1, 24), DECOMPOSITIONS, st.none() | st.integers(2, 5))
def test_every_step_of_every_tile_is_covered_once(grid, resident, decomposition, splits):
    *_, shares = partition.candidates(grid, resident, decomposition, splits)
    blocks = trace.assignments(shares)
    steps = Counter(
        (p.outer, p.inner, p.row, p.col, k)
        for block in blocks
        for p in block
        for k in range(p.k_begin, p.k_end)
    )
    rows, cols = range(0, 128 * grid.tiles_m, 128), range(0, 64 * grid.tiles_n, 64)
    assert steps == Counter(itertools.product(*map(range, grid.batch), rows, cols, range(grid.k_steps)))
    assert all(block and all(piece.k_begin < piece.k_end for piece in block) for block in blocks)


def test_stream_k_evens_out_the_last_wave():
    *_, shares = partition.candidates(Grid(128, 128, 9, 15, 32, (1, 1)), 132, "stream_k", None)
    loads = {sum(piece.k_end - piece.k_begin for piece in block) for block in trace.assignments(shares)}
    assert loads == {32, 33}


SIDES = st.sampled_from([8, 16, 64, 128, 256, 512])
LARGE_GRIDS = st.builds(
    Grid, SIDES, SIDES, st.integers(1, 999), st.integers(1, 999), st.integers(1, 2**25), BATCHES
)


@settings(max_examples=400)
@given(
    LARGE_GRIDS,
    st.integers(1, 400) | st.integers(1000, 5000),
    DECOMPOSITIONS,
    st.none() | st.integers(1, 10**6),
)
def test_workspace_and_indices_stay_within_their_limits(grid, resident, decomposition, splits):
    for shares in partition.candidates(grid, resident, decomposition, splits):
        assert shares.workspace_bytes + 4 * COUNTERS <= 32 << 20
        assert 2 * shares.split_tiles <= COUNTERS
        assert shares.units <= shares.split_tiles * grid.k_steps
        assert shares.split_tiles * grid.k_steps * (shares.units + 1) < 2**31


def test_stream_k_over_many_small_blocks_splits_no_more_tiles_than_have_counters():
    found = partition.candidates(Grid(8, 8, 89, 70, 132, (1, 1)), 2112, "stream_k", None)
    assert [shares.split_tiles for shares in found] == [2006, 0]
