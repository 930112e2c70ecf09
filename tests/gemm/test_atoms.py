"""Block scales in the tensor cores' order. The pass needs nothing of Blackwell, so an H100 runs it too."""

import pytest
import torch

import estoc
from estoc.formats.swizzle import swizzle_scales
from estoc.gemm.blackwell import atoms
from estoc.ops import samples
from estoc.runtime import executor


@pytest.mark.parametrize(("name", "k"), [("mxfp4", 2880), ("nvfp4", 1040), ("mxfp8", 32)])
def test_the_pass_gives_the_layout_that_checkpoints_have(hopper, name, k):
    types = samples.read_types(("a", "b"), name, name)
    operands = samples.layer((130, 300, k), "TN", types, hopper.device)
    for each in operands:
        each.scales.view(torch.uint8).random_(128)
    problem = estoc.explain(estoc.linear, *operands, backend="portable").problem
    (arrange,) = atoms.reading(problem).passes
    slots = {}
    for operand, (source, copy) in zip(operands, arrange.pairs, strict=True):
        slots[source.slot] = operand.scales
        slots[copy.slot] = torch.full((problem.span(copy),), -1, device=hopper.device)
    runner = executor.for_device(operands[0].device)
    tensors = [slots.get(slot, operands[0].data) for slot in range(max(slots) + 1)]
    runner.prepare(arrange.launch(hopper.target))(tensors, ())
    for operand, (_, copy) in zip(operands, arrange.pairs, strict=True):
        found = slots[copy.slot].as_strided(copy.shape, copy.strides).contiguous().view(torch.uint8)
        assert torch.equal(found.flatten(), swizzle_scales(operand.scales).view(torch.uint8).flatten())


@pytest.mark.parametrize(("rows", "count"), [(128, 4), (128, 16), (256, 8)])
def test_the_shared_layout_reads_that_order(rows, count):
    places = torch.zeros(1, 2, dtype=torch.int64)
    for basis in atoms.layout([rows, count], []).offset_bases:
        places = torch.cat([places, places ^ torch.tensor(basis)])
    scales = torch.randint(256, (rows, count), dtype=torch.uint8)
    assert torch.equal(scales[places[:, 0], places[:, 1]], swizzle_scales(scales).flatten())
