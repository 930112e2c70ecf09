"""What only a GPU can show: long runs, graphs, streams and memory."""

import pytest
import torch
from attention import reference
from attention.scenarios import SCENARIOS, qkv

import estoc
from estoc.runtime import cache

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_many_tiles_on_every_sm(size, causal):
    arguments = qkv("cuda", 3, 1500, 1700, heads=16, kv_heads=8, size=size) | {"causal": causal}
    out = reference.check(arguments)["out"]
    assert all(torch.equal(estoc.attention(**arguments), out) for _ in range(10))


@pytest.mark.parametrize("size", [64, 128])
def test_short_tiles_repeat_every_bit(size):
    """Their next q is on its way as soon as its buffer is released."""
    arguments = qkv("cuda", 16, 512, 512, heads=16, size=size) | {"causal": True}
    out = estoc.attention(**arguments)
    assert all(torch.equal(estoc.attention(**arguments), out) for _ in range(30))


@pytest.mark.parametrize("causal", [False, True])
def test_three_consumers(causal):
    arguments = qkv("cuda", 2, 3000, 3000, heads=16) | {"causal": causal}
    assert estoc.explain(estoc.attention, **arguments).forward.config.tile_m == 192
    reference.check(arguments, backward=False)


def test_a_new_length_compiles_nothing(monkeypatch):
    estoc.attention(**qkv("cuda", 2, 1, 70, heads=20, kv_heads=10, size=48))
    monkeypatch.setattr(cache, "_load_or_build", lambda launch, path: pytest.fail(f"{path} is built"))
    for length in (5, 20, 100, 3000):
        reference.check(qkv("cuda", 2, length, length, heads=20, kv_heads=10, size=48), backward=False)


def test_long_float32_sums_keep_their_precision():
    arguments = qkv("cuda", 1, 256, 16384, dtype=torch.float32)
    arguments["v"] = arguments["v"].abs()  # tensor cores truncate, which shows when terms share a sign
    reference.check(arguments, splits=1)


def test_memory_is_linear_in_the_length():
    q, k, v = (each.requires_grad_() for each in qkv("cuda", 1, 1 << 16, 1 << 16, heads=1, size=128).values())
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    estoc.attention(q, k, v, causal=True).backward(q.detach())
    assert torch.cuda.max_memory_allocated() - before < 8 * q.nbytes


def test_dropout_follows_the_generator_in_a_graph():
    arguments = SCENARIOS["mask and dropout"]("cuda")
    del arguments["seed"]
    torch.manual_seed(5)
    eager = [estoc.attention(**arguments) for _ in range(2)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = estoc.attention(**arguments)
    torch.manual_seed(5)
    for expected in eager:
        graph.replay()
        assert torch.equal(out, expected)
    assert not torch.equal(*eager)


def test_a_graph_reads_new_lengths():
    arguments = SCENARIOS["padded"]("cuda")
    estoc.attention(**arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = estoc.attention(**arguments)
    arguments["k_lengths"] //= 2
    graph.replay()
    assert torch.equal(out, estoc.attention(**arguments))


@pytest.mark.parametrize("name", ["packed", "padded", "pages of 128"])
def test_tensors_that_border_on_unmapped_memory(name):
    """Each gets an allocation to itself, and its neighbours go back to the driver."""
    torch.cuda.empty_cache()
    arguments = SCENARIOS[name]("cuda")
    blocks = [torch.empty(1 << 25, dtype=torch.bfloat16, device="cuda") for _ in range(7)][1::2]
    torch.cuda.empty_cache()
    for at_the_end in (False, True):
        for each, block in zip("qkv", blocks, strict=True):
            tensor = arguments[each]
            room = block[-tensor.numel() :] if at_the_end else block[: tensor.numel()]
            arguments[each] = room.view_as(tensor).copy_(tensor)
        reference.check(arguments)


def test_two_streams_at_once():
    arguments = qkv("cuda", 4, 2000, 2000, heads=8, size=128) | {"causal": True}
    expected, outs = estoc.attention(**arguments), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 4:
        with torch.cuda.stream(stream):
            outs.append(estoc.attention(**arguments))
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected) for out in outs)


def test_indices_on_the_host_are_checked_and_copied():
    arguments = SCENARIOS["padded"]("cuda")
    lengths = arguments["k_lengths"].cpu()
    assert torch.equal(estoc.attention(**arguments | {"k_lengths": lengths}), estoc.attention(**arguments))
    with pytest.raises(ValueError, match="k_lengths"):
        estoc.attention(**arguments | {"k_lengths": lengths + 1})
