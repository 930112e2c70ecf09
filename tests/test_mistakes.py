"""A newcomer's plausible mistakes get an error that names the cause."""

import pytest
import torch
from safetensors.torch import save_file

import estoc

X, WEIGHT = torch.ones(8, 64), torch.ones(32, 64)


def model():
    return torch.nn.Sequential(torch.nn.Linear(64, 32))


def simulate(*args, **kwargs):
    with estoc.simulate(*args, **kwargs):
        pass


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: estoc.linear(X, WEIGHT, out_dtype="float32"), "out_dtype must be a torch.dtype"),
        (lambda: estoc.attention(*[X[None, None]] * 3, out_dtype="f32"), "such as torch.float32, not 'f32'"),
        (lambda: estoc.sparsify(WEIGHT, prune=True).dequantize("float32"), "dtype must be a torch.dtype"),
        (lambda: estoc.quantize(WEIGHT.to_sparse(), "fp8"), "must be dense"),
        (lambda: estoc.swizzle_scales(estoc.quantize(WEIGHT, "mxfp4")), "not Quantized"),
        (lambda: estoc.explain(estoc.linear, X, WEIGHT, arch=(9, 0)), "arch must be a string"),
        (lambda: estoc.build(90), "arch must be a string"),
        (lambda: estoc.build("sm_90a", shape=4096), "shape must be M, N and K"),
        (lambda: estoc.build("sm_90a", shape=(1e3, 1e3, 1e3)), "shape must be M, N and K"),
        (lambda: estoc.build("sm_90a", alignment="16"), "alignment is in bytes"),
        (lambda: estoc.build("sm_90a", layout=None), "layout is 2 or 3 letters"),
        (lambda: simulate("sm_90a", sms=2.5), "an integer"),
        (lambda: estoc.convert(model(), "int4"), r"nvfp4\), not 'int4'$"),
        (lambda: estoc.convert(model(), "fp8", filter=["0"]), "filter must be a function"),
        (lambda: estoc.nn.PackedLinear(64, 32), "weight must be a Quantized or a Sparse"),
        (lambda: estoc.nn.PackedLinear(estoc.quantize(WEIGHT, "fp8"), True), "bias must be a torch.Tensor"),
        (lambda: estoc.load_model("folder", model()), "model must be a torch.nn.Module"),
        (lambda: estoc.load_model(model(), model()), "source must be a path or a dict"),
        (lambda: estoc.load_model(model(), {"weight": WEIGHT}), "calls weight 0.weight"),
        (lambda: estoc.load_model(model(), {"module.0.weight": WEIGHT}), "calls module.0.weight 0.weight"),
        (lambda: estoc.save_quantized({"w": WEIGHT}, "."), "is a folder"),
    ],
)
def test_the_error_names_the_cause(call, message):
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        call()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: torch.save({"w": WEIGHT}, path), "as torch.save writes"),
        (lambda path: path.write_bytes(b"GGUF\3\0\0\0" + bytes(64)), "a GGUF file"),
        (lambda path: path.write_text("<html>Not found</html>"), "no valid safetensors file"),
    ],
)
def test_a_file_of_another_kind_is_named(tmp_path, write, message):
    write(tmp_path / "model.safetensors")
    with pytest.raises(estoc.CheckpointError, match=message):
        estoc.load_quantized(tmp_path)


def test_a_folder_that_came_from_a_mac_loads(tmp_path):
    save_file({"w": WEIGHT}, tmp_path / "model.safetensors")
    for name in ("._model.safetensors", "._model.safetensors.index.json"):
        (tmp_path / name).write_bytes(b"\0\5\26\7" + bytes(64))
    assert torch.equal(estoc.load_quantized(tmp_path)["w"], WEIGHT)


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    estoc.save_quantized({"w": WEIGHT}, "~/w.safetensors")
    assert torch.equal(estoc.load_quantized("~/w.safetensors")["w"], WEIGHT)


def test_a_tensors_format_can_be_passed_on():
    first = estoc.quantize(WEIGHT, "mxfp8", element="e5m2")
    again = estoc.Quantized.from_parts(first.format, first.shape, first.data, first.scales)
    assert first.format == again.format == estoc.quantize(X, first.format).format


def test_an_explanation_reads_as_its_report_at_a_prompt():
    assert "Chosen: " in repr(estoc.explain(estoc.linear, X, WEIGHT, arch="sm_90a"))
    assert "Forward: " in repr(estoc.explain(estoc.attention, *[X[None, None]] * 3, arch="sm_90a"))
