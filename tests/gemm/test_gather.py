"""Split-K whose parts meet in a cluster's shared memory."""

import pytest
import torch
from conftest import visit
from formats.exact import expected, operand
from support import assert_exact

import estoc


@pytest.fixture
def roomy():
    with visit("sm_90a", sms=66) as place:
        yield place


@pytest.mark.parametrize(
    ("types", "tile", "cluster", "parts"),
    [
        *(("bf16 nvfp4", (64, 8, 512), (1, 1), parts) for parts in (2, 3, 8)),
        ("bf16 mxfp8", (128, 96, 128), (1, 1), 3),
        ("bf16 bf16", (64, 64, 128), (2, 1), 2),
        ("bf16 bf16", (64, 64, 128), (1, 2), 4),
        ("bf16 bf16", (128, 96, 64), (1, 1), 7),
        ("int8 int8", (64, 64, 256), (1, 1), 5),
    ],
    ids=str,
)
def test_parts_meet_in_a_cluster(roomy, types, tile, cluster, parts):
    sizes = (8 if tile[1] == 8 else 77, 136)
    x, weight = (
        roomy.integers(rows, 4096) if name == "bf16" else operand(roomy, name, rows, 4096)
        for name, rows in zip(types.split(), sizes, strict=True)
    )
    dtype = torch.int32 if x.dtype == torch.int8 else torch.float32
    bias = roomy.integers(136, dtype=dtype)
    options = {"tile": tile, "cluster": cluster, "splits": parts, "out_dtype": dtype}
    if not isinstance(weight, estoc.Quantized):
        options["swap"] = False
    choice = estoc.explain(estoc.linear, x, weight, bias, **options).choice
    assert choice.launch(roomy.target).team == parts * choice.config.blocks
    for _ in range(200 if roomy.device == "cuda" else 1):
        assert_exact(estoc.linear(x, weight, bias, **options), expected(x, weight) + bias)
