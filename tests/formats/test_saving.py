"""What one release saves, every later one opens."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import estoc
from estoc.formats.catalog import FORMATS

# Written by the first release. Never regenerate it: a new layout version gets a file of its own.
GOLDEN = Path(__file__).with_name("golden") / "version1.safetensors"
GOLDEN_SPARSE = GOLDEN.with_name("version2.safetensors")


def contents(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["estoc"]), load_file(path)


def test_the_golden_file_opens():
    loaded = estoc.load_quantized(GOLDEN)
    weights = {name: value for name, value in loaded.items() if isinstance(value, estoc.Quantized)}
    assert len(weights) == 16 and len(loaded) == 32
    for name, weight in weights.items():
        assert torch.equal(weight.dequantize(), loaded[f"values of {name}"]), name


def test_the_golden_file_with_sparse_tensors_opens():
    loaded = estoc.load_quantized(GOLDEN_SPARSE)
    weights = {name: value for name, value in loaded.items() if not isinstance(value, torch.Tensor)}
    assert len(weights) == 10 and len(loaded) == 20
    for name, weight in weights.items():
        assert isinstance(weight, estoc.Quantized if name == "mxfp4" else estoc.Sparse)
        assert torch.equal(weight.dequantize(), loaded[f"values of {name}"]), name


@pytest.mark.parametrize("path", [GOLDEN, GOLDEN_SPARSE], ids=lambda path: path.stem)
def test_saving_still_writes_each_version(tmp_path, path):
    estoc.save_quantized(estoc.load_quantized(path), tmp_path / "again")
    (header, tensors), (golden_header, golden) = contents(tmp_path / "again"), contents(path)
    assert header == golden_header
    torch.testing.assert_close(tensors, golden, rtol=0, atol=0)


def test_a_round_trip_keeps_ties_batches_and_plain_tensors(tmp_path):
    source, path = torch.randn(2, 130, 45), tmp_path / "model.safetensors"
    saved = {str(each): estoc.quantize(source, each.name, element=each.element.name) for each in FORMATS}
    saved |= {"tied": saved["nvfp4"], "view": source.mT, "raw.weight": source.to(torch.float8_e4m3fn)}
    estoc.save_quantized(saved, path)
    estoc.save_quantized(estoc.load_quantized(path), path)  # over the file that it maps
    loaded = estoc.load_quantized(tmp_path)
    assert loaded.keys() == saved.keys() and list(tmp_path.iterdir()) == [path]
    for name, value in saved.items():
        read = estoc.Quantized.dequantize if isinstance(value, estoc.Quantized) else torch.Tensor.float
        assert torch.equal(read(loaded[name]), read(value))


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    q = estoc.quantize(torch.ones(2, 32), "mxfp4")
    with pytest.raises(ValueError, match=r"'w\.scales' is needed"):
        estoc.save_quantized({"w": q, "w.scales": torch.ones(1)}, tmp_path / "file")
    with pytest.raises(ValueError, match=r"w: scales\[0, 0\] is NaN"):
        estoc.save_quantized({"w": estoc.quantize(torch.ones(2, 32) / 0, "mxfp4")}, tmp_path / "file")
    with pytest.raises(TypeError, match="dict"):
        estoc.save_quantized(q, tmp_path / "file")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda header, tensors: header.update(version=3), "version 3.*later release"),
        (lambda header, tensors: header.update(sparse={}), "must list just"),
        (lambda header, tensors: header.pop("version"), "no version"),
        (lambda header, tensors: header["quantized"]["nvfp4"].update(rotated=True), "nvfp4: its entry"),
        (lambda header, tensors: header["quantized"]["nvfp4"].pop("global_scale"), "nvfp4: its entry"),
        (lambda header, tensors: header["quantized"]["mxfp6"].pop("element"), "mxfp6: its entry"),
        (lambda header, tensors: header["quantized"]["mxfp6"].update(shape=[2, 8]), "mxfp6: .*needs data"),
        (lambda header, tensors: tensors.pop("fp8.scales"), r"fp8\.scales is missing"),
    ],
)
def test_an_unknown_or_damaged_layout_is_refused(tmp_path, damage, message):
    header, tensors = contents(GOLDEN)
    damage(header, tensors)
    save_file(tensors, tmp_path / "file", {"estoc": json.dumps(header)})
    with pytest.raises((estoc.CheckpointError, estoc.UnsupportedError), match=message):
        estoc.load_quantized(tmp_path / "file")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda header, tensors: tensors["float16.metadata"].fill_(0), "float16: metadata has the code 0x0"),
        (lambda header, tensors: tensors["fp8_row.scales"].fill_(torch.nan), "fp8_row: scales.*not finite"),
        (lambda header, tensors: tensors.pop("fp8_row.scales"), r"fp8_row\.scales is missing"),
        (lambda header, tensors: header["sparse"]["int8"].update(pattern="4:8"), "int8: its entry"),
        (lambda header, tensors: header.update(version=1), "must list just"),
    ],
)
def test_a_damaged_sparse_tensor_is_refused(tmp_path, damage, message):
    header, tensors = contents(GOLDEN_SPARSE)
    damage(header, tensors)
    save_file(tensors, tmp_path / "file", {"estoc": json.dumps(header)})
    with pytest.raises(estoc.CheckpointError, match=message):
        estoc.load_quantized(tmp_path / "file")
