"""`convert` fuses the gate of a block only if that is all that the block computes."""

import copy
import pickle

import pytest
import torch
from torch import nn

import estoc
from estoc.ops import activations


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = nn.Linear(16, 24), nn.Linear(16, 24), nn.Linear(24, 16)
        self.act_fn, self.factor = nn.SiLU(), 3

    def forward(self, hidden):
        return self.down_proj(self.act_fn(self.gate_proj(hidden)) * self.up_proj(hidden))


class Swapped(Block):
    def forward(self, hidden):
        return self.down_proj(self.act_fn(self.up_proj(hidden)) * self.gate_proj(hidden))


class Scaled(Block):
    def forward(self, hidden):
        result = self.down_proj(self.act_fn(self.gate_proj(hidden)) * self.up_proj(hidden))
        return result * self.factor if hasattr(self, "factor") else result


class Residual(Block):
    def forward(self, hidden):
        return self.down_proj(self.act_fn(self.gate_proj(hidden)) * self.up_proj(hidden)) + hidden


class Sliced(Block):
    def forward(self, hidden):
        return self.down_proj(self.act_fn(self.gate_proj(hidden[:2])) * self.up_proj(hidden[:2]))


class Indexed(Block):
    def forward(self, hidden):
        return self.down_proj(self.act_fn(self.gate_proj(hidden[3])) * self.up_proj(hidden[3]))


@pytest.fixture
def gates(monkeypatch):
    seen, gate = [], activations.gate
    monkeypatch.setattr(activations, "gate", lambda name, *sides: seen.append(name) or gate(name, *sides))
    return seen


def assert_same(ours, stock, x):
    results = [block(hidden=x) for block in (ours, stock)]
    torch.testing.assert_close(*results)
    pairs = zip(results, (ours, stock), strict=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), list(block.parameters())) for y, block in pairs)
    )


def test_a_gated_block_is_fused_and_keeps_its_name_through_copies(hopper, gates):
    stock = Block().to(hopper.device)
    ours = estoc.convert(estoc.convert(copy.deepcopy(stock)))
    for block in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(block).__name__ == "Block" and isinstance(block, Block)
        assert_same(block, stock, hopper.normal(2, 5, 16, dtype=torch.float32))
    assert gates == ["swiglu"] * 3


@pytest.mark.parametrize("kind", [Swapped, Scaled, Residual, Sliced, Indexed])
def test_other_formulas_are_left_alone(kind, gates):
    stock = kind()
    assert_same(estoc.convert(copy.deepcopy(stock)), stock, torch.randn(5, 16))
    assert not gates


def test_another_activation_or_a_watched_one_is_still_called(gates):
    ours, calls = estoc.convert(Block()), []
    ours.act_fn.register_forward_hook(lambda *given: calls.append(given))
    ours(torch.randn(5, 16))
    ours.act_fn = nn.Tanh()
    ours(torch.randn(5, 16))
    assert len(calls) == 1 and not gates


@pytest.mark.parametrize("patched", ["the class", "the activation"])
def test_a_forward_that_is_patched_after_conversion_runs(patched, monkeypatch):
    stock = Block()
    ours = estoc.convert(copy.deepcopy(stock))
    if patched == "the class":
        monkeypatch.setattr(Block, "forward", Residual.forward)
    else:
        ours.act_fn.forward = stock.act_fn.forward = torch.tanh
    assert_same(ours, stock, torch.randn(5, 16))


def test_gpt2s_gelu_becomes_one_launch_beside_a_converted_layer(hopper):
    spelled_out = pytest.importorskip("transformers.activations").NewGELUActivation
    stock = nn.Sequential(nn.Sequential(nn.Linear(16, 24), spelled_out()), spelled_out()).to(hopper.device)
    ours, x = estoc.convert(copy.deepcopy(stock)), hopper.normal(5, 16, dtype=torch.float32)
    assert [type(each).__name__ for each in (ours[0][1], ours[1])] == ["Gelu", "NewGELUActivation"]
    torch.testing.assert_close(ours(x), stock(x))
