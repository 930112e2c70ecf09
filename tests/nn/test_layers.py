"""Layers, conversion, state dicts and checkpoints."""

import copy
import gc
import weakref

import pytest
import safetensors.torch
import torch
from support import assert_exact
from torch import nn
from torch.utils.checkpoint import checkpoint

import estoc
from estoc.formats.catalog import FORMATS
from estoc.ops import gradients, packed, samples

BF16 = torch.bfloat16


class Model(nn.Module):
    """With a head tied to the embedding, two layers tied to each other, and a computed buffer."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 64), nn.Linear(64, 50, bias=False)
        self.first, self.second, self.third = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64)
        self.head.weight, self.third.weight = self.embedding.weight, self.second.weight
        self.register_buffer("ramp", torch.arange(64.0) / 64, persistent=False)

    def forward(self, tokens):
        return self.head(self.third(self.second(self.first(self.embedding(tokens) + self.ramp).relu_())))


TOKENS = torch.arange(12).view(2, 6)


def unpacked(converted):
    """The stock model with the values that `converted` has."""
    stock = Model().to(converted.ramp.dtype)
    state = {name: each for name, each in converted.state_dict().items() if name in stock.state_dict()}
    for name, module in converted.named_modules(remove_duplicate=False):
        if isinstance(module, estoc.nn.PackedWeight):
            state[name] = module.local().dequantize()
    stock.load_state_dict(state)
    return stock


def test_dense_conversion_keeps_parameters_hooks_and_values():
    model, seen = Model(), []
    model.first.register_forward_hook(lambda *_: seen.append(1))
    before, parameters = model(TOKENS), list(model.parameters())
    assert estoc.convert(model, filter=lambda name, layer: name != "second", deterministic=False) is model
    assert (type(model.first), type(model.second)) == (estoc.nn.Linear, nn.Linear)
    torch.testing.assert_close(model(TOKENS), before)
    assert list(map(id, model.parameters())) == list(map(id, parameters)) and len(seen) == 2


@pytest.mark.parametrize("weights", ["nvfp4", "mxfp8:e5m2", "int8_row", "sparse"])
def test_packed_conversion(weights):
    model = Model()
    dense = weakref.ref(model.first.weight)
    estoc.convert(model, weights, prune=weights == "sparse")
    gc.collect()
    assert dense() is None and model.third.weight is model.second.weight
    assert model.head.weight is model.embedding.weight
    stock = unpacked(model)
    found, wanted = checkpoint(model, TOKENS, use_reentrant=False), stock(TOKENS)
    torch.testing.assert_close(found, wanted)
    grads = [
        torch.autograd.grad(y.mean(), [m.embedding.weight, m.first.bias])
        for y, m in ((found, model), (wanted, stock))
    ]
    torch.testing.assert_close(*grads)
    torch.testing.assert_close(copy.deepcopy(model)(TOKENS), found, rtol=0, atol=0)


def test_casting_a_model_leaves_its_packed_weights_alone():
    model = estoc.convert(Model(), "nvfp4")
    values = model.first.weight.local().dequantize()
    assert model.bfloat16()(TOKENS).dtype == model.first.weight.dtype == BF16
    assert torch.equal(model.first.weight.local().dequantize(), values)
    assert model.to("meta").first.weight.local().device.type == "meta"


@pytest.mark.parametrize(
    ("weights", "activations"), [("fp8_block", "fp8_group"), ("sparse_int8_row", "int8_row")]
)
def test_quantised_activations_pass_the_gradient_straight_through(weights, activations):
    layer = estoc.convert(nn.Linear(200, 24), weights, activations=activations, prune="sparse" in weights)
    x, dense = torch.randn(2, 3, 200, requires_grad=True), layer.weight.local().dequantize()
    torch.compiler.reset()
    for call in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)):
        y = call(x)
        torch.testing.assert_close(y, estoc.quantize(x, activations).dequantize() @ dense.T + layer.bias)
        torch.testing.assert_close(torch.autograd.grad(y, x, y)[0], y @ dense)


def test_a_converted_model_compiles_and_exports():
    model = estoc.convert(Model(), "nvfp4")
    torch.compiler.reset()
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(TOKENS), model(TOKENS))
    assert torch.equal(torch.export.export(model, (TOKENS,)).module()(TOKENS), model(TOKENS))


def test_pytorchs_encoder_calls_its_layers():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 5, 32), torch.zeros(2, 5, dtype=torch.bool)
    with torch.no_grad():
        before = encoder(x)
        after = estoc.convert(encoder, "int8_row")(x, src_key_padding_mask=padding)
    assert 0 < (after - before).abs().max() < 0.05


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": "fp5"}, "weights: 'fp5' is not a type.*nvfp4"),
        ({"weights": "bf16"}, r"model.to\(torch.bfloat16\)"),
        ({"weights": "sparse"}, r"first: weight is not 1:2 sparse.*prune=True"),
        ({"weights": "nvfp4", "prune": True}, "prune does not go with"),
        ({"activations": "fp8"}, "activations does not go with"),
        ({"weights": "sparse_fp8", "prune": True}, "pass activations='fp8_row'"),
        ({"splits": 0}, "splits must be"),
    ],
)
def test_bad_conversions(arguments, message):
    with pytest.raises(ValueError, match=message):
        estoc.convert(Model(), **arguments)


@pytest.mark.parametrize(("saved", "built"), [("nvfp4", "nvfp4"), ("mxfp8:e5m2", "mxfp8"), ("sparse", "fp8")])
def test_state_dicts(saved, built, tmp_path):
    model, path = estoc.convert(Model(), saved, prune=saved == "sparse"), tmp_path / "model.safetensors"
    safetensors.torch.save_file({name: each.clone() for name, each in model.state_dict().items()}, path)
    other = estoc.convert(Model(), built)
    other(TOKENS)
    other.load_state_dict(safetensors.torch.load_file(path))
    with estoc.nn.empty_weights():
        empty = Model()
    for loaded in (other, estoc.load_model(empty, path)):
        assert torch.equal(loaded(TOKENS), model(TOKENS))
    assert other.third.weight is other.second.weight


def test_damaged_state_dicts():
    model = estoc.convert(Model(), "fp8_row")
    state = model.state_dict()
    for change, message in (
        ({"first.weight.scales": torch.full((64, 1), torch.nan)}, r"first.weight: scales\[0, 0\] is NaN"),
        ({"first.weight.scales": torch.ones(64)}, "first.weight: .* needs scales"),
        ({"first.weight.format": torch.ones(3, dtype=torch.uint8)}, "does not describe a packed weight"),
    ):
        with pytest.raises(estoc.CheckpointError, match=message):
            model.load_state_dict(state | change)
    with pytest.raises(RuntimeError, match=r"Missing key.*first\.weight\.format"):
        model.load_state_dict(Model().state_dict())


def foreign_checkpoint(model):
    """As DeepSeek writes one: no head, since it is tied, and block FP8."""
    state = {
        name: each.clone()
        for name, each in model.state_dict().items()
        if name not in ("head.weight", "third.weight")
    }
    for name in ("first.weight", "second.weight"):
        weight = estoc.quantize(state[name], "fp8_block")
        state |= {name: weight.data.view(torch.float8_e4m3fn), f"{name}_scale_inv": weight.scales}
    return state | {"first.input_scale": torch.ones(())}


def test_a_checkpoint_loads_with_no_dense_copy(tmp_path, monkeypatch):
    model = Model()
    safetensors.torch.save_file(foreign_checkpoint(model), path := tmp_path / "model.safetensors")
    with estoc.nn.empty_weights():
        empty = Model()
    assert all(each.is_meta for each in empty.parameters())
    with monkeypatch.context() as patch:
        patch.delattr(estoc.Quantized, "dequantize")
        estoc.load_model(empty, path)
    assert empty.head.weight is empty.embedding.weight and empty.third.weight is empty.second.weight
    assert torch.equal(empty(TOKENS), estoc.convert(model, "fp8_block")(TOKENS))


def test_checkpoints_that_do_not_fit_change_nothing():
    model = Model()
    state, narrow = dict(model.state_dict()), estoc.quantize(torch.ones(50, 64), "mxfp4")
    state["first.weight"] = estoc.quantize(state["first.weight"], "mxfp4")
    for change, message in (
        ({"extra": torch.ones(1)}, "extra: the model has no place"),
        ({"second.weight": narrow}, r"second.weight: it has shape \(50, 64\)"),
        ({"second.bias": torch.ones(64, dtype=torch.int8)}, r"second\.bias: it is torch\.int8"),
        ({"embedding.weight": narrow}, "belongs to a Embedding"),
    ):
        with pytest.raises((estoc.CheckpointError, estoc.UnsupportedError), match=message):
            estoc.load_model(model, state | change)
    del state["third.bias"]
    with pytest.raises(estoc.CheckpointError, match=r"third\.bias: the checkpoint does not have it"):
        estoc.load_model(model, state)
    assert type(model.first) is nn.Linear
    assert type(estoc.load_model(model, state, strict=False).first) is estoc.nn.PackedLinear
    with torch.device("meta"), pytest.raises(estoc.UnsupportedError, match="empty_weights"):
        estoc.load_model(Model(), state)


@pytest.mark.parametrize("type", [*FORMATS, samples.SparseType(BF16)], ids=str)
def test_the_input_gradient_unpacks_a_slab_at_a_time(type, monkeypatch):
    monkeypatch.setattr(gradients, "SLAB_BYTES", 1)
    weight, x = (
        samples.exact(301, 40, "T", type, "cpu"),
        torch.zeros(2, 3, 40, dtype=BF16, requires_grad=True),
    )
    grad, expected, rows = torch.randint(-4, 5, (2, 3, 301)).to(BF16), weight.dequantize(torch.float64), []
    y = estoc.linear(x, weight)
    packing = packed.PACKINGS[weight.__class__]
    dense = packing.dense
    monkeypatch.setattr(
        packing, "dense", lambda slab, dtype: rows.append(slab.shape[0]) or dense(slab, dtype)
    )
    assert y.grad_fn.saved_tensors == (None, None)
    y.backward(grad)
    assert rows == [128, 128, 45]
    assert_exact(x.grad, grad.double() @ expected)


@pytest.mark.parametrize("name", ["nvfp4", "sparse_bf16"])
def test_the_input_gradient_on_kernels(hopper, name, monkeypatch):
    monkeypatch.setattr(gradients, "SLAB_BYTES", 1)
    weight = samples.exact(192, 64, "T", samples.read_type("weight", name), hopper.device)
    x, grad = hopper.integers(24, 64).requires_grad_(), hopper.integers(24, 192)
    estoc.linear(x, weight).backward(grad)
    assert_exact(x.grad, grad.double() @ weight.dequantize(torch.float64))


def test_converting_or_loading_keeps_a_layers_own_options():
    layer = estoc.nn.Linear(32, 16, batch_invariant=True, precision="bf16x3")
    estoc.load_model(layer, layer.state_dict(), backend="portable")
    assert layer.options == {"batch_invariant": True, "precision": "bf16x3", "backend": "portable"}
    assert estoc.convert(layer, "fp8_row").options == {"batch_invariant": True}


def test_a_packed_weight_takes_its_layers_mode():
    layer = estoc.convert(torch.nn.Linear(32, 16).eval(), "fp8_row")
    assert not any(each.training for each in layer.modules())
