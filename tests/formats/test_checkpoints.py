"""Other libraries' checkpoints load as stored, or not at all."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import estoc
from estoc import CheckpointError, UnsupportedError

E4M3 = torch.float8_e4m3fn
MODELOPT = {"hf_quant_config.json": {"producer": {"name": "modelopt"}}}


def write(folder, tensors, metadata=None, **files):
    save_file({name: part.contiguous() for name, part in tensors.items()}, folder / "m.safetensors", metadata)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def fp4(*shape):
    """Packed bytes, with even indices in the low nibble, and their values."""
    codes = np.random.default_rng(0).integers(16, size=shape, dtype=np.uint8)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    return torch.from_numpy(codes[..., ::2] + 16 * codes[..., 1::2]), torch.from_numpy(values)


def modelopt(n=128, k=64):
    (data, values), scales, factor = fp4(n, k), (torch.rand(n, k // 16) * 400).to(E4M3), torch.tensor(0.0137)
    tensors = {"l.weight": data, "l.weight_scale": scales, "l.weight_scale_2": factor}
    return tensors, values * scales.float().repeat_interleave(16, 1) * factor


def comfy(n=128, k=64, marker=None):
    tensors, values = modelopt(n, k)
    data, scales = tensors["l.weight"], estoc.swizzle_scales(tensors["l.weight_scale"])
    padding = estoc.swizzle_scales(torch.ones(n, k // 16, dtype=torch.uint8)) == 0
    scales.view(torch.uint8)[padding] = 0x7F  # NaN
    tensors |= {"l.weight": data % 16 * 16 + data // 16, "l.weight_scale": scales}
    if marker:
        tensors["l.comfy_quant"] = torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)
    return tensors, values


def assert_loads(path, values, name="l.weight", **arguments):
    loaded = estoc.load_quantized(path, **arguments)
    assert list(loaded) == [name] and torch.equal(loaded[name].dequantize(), values)


@pytest.mark.parametrize(("name", "joint"), [("block.0.mlp.mlp1_weight", "."), ("experts.down_proj", "_")])
def test_gpt_oss(tmp_path, name, joint):
    (data, values), scales = fp4(2, 6, 90, 32), torch.randint(110, 130, (2, 6, 90), dtype=torch.uint8)
    write(tmp_path, {f"{name}{joint}blocks": data, f"{name}{joint}scales": scales})
    assert_loads(tmp_path, torch.ldexp(values, scales[..., None].int() - 127).flatten(2), name)
    with pytest.raises(CheckpointError, match=f"{name}{joint}scales is missing"):
        estoc.load_quantized(write(tmp_path, {f"{name}{joint}blocks": data}))


@pytest.mark.parametrize(
    "files",
    [MODELOPT, {"config.json": {"text_config": {"quantization_config": {"quant_method": "modelopt"}}}}],
)
def test_modelopt_by_its_configuration(tmp_path, files):
    tensors, values = modelopt()
    assert_loads(write(tmp_path, tensors, **files), values)
    assert_loads(tmp_path / "m.safetensors", values)


@pytest.mark.parametrize("shape", [(128, 64), (32, 512), (144, 80)])
def test_comfyui_by_its_marker_whatever_the_padding_holds(tmp_path, shape):
    tensors, values = comfy(*shape, {"format": "nvfp4"})
    assert_loads(write(tmp_path, tensors, **MODELOPT), values)


def test_what_is_ambiguous_is_asked_for(tmp_path):
    tensors, values = comfy()
    with pytest.raises(CheckpointError, match=r"l\.weight: .*nibble_order=.*scale_layout="):
        estoc.load_quantized(write(tmp_path, tensors))
    assert_loads(tmp_path, values, nibble_order="high_first", scale_layout="swizzled")
    with pytest.raises(ValueError, match="nibble_order must be"):
        estoc.load_quantized(tmp_path, nibble_order="high")
    for make, order in ((modelopt, "low_first"), (comfy, "high_first")):  # here the shape tells the layout
        tensors, values = make(48, 64)
        with pytest.raises(CheckpointError, match="nibble_order="):
            estoc.load_quantized(write(tmp_path, tensors))
        assert_loads(tmp_path, values, nibble_order=order)


def test_a_configuration_is_not_trusted_beyond_what_it_says(tmp_path):
    tensors, _ = comfy()
    with pytest.raises(CheckpointError, match="nibble_order="):
        estoc.load_quantized(write(tmp_path, tensors, {"_quantization_metadata": "{}"}, **MODELOPT))
    with pytest.raises(CheckpointError, match="Pass scale_layout="):
        estoc.load_quantized(write(tmp_path, tensors, **{"config.json": {"_diffusers_version": "1"}}))
    save_file(tensors, tmp_path / "stray.safetensors")
    with pytest.raises(CheckpointError, match="nibble_order="):
        estoc.load_quantized(tmp_path / "stray.safetensors")


def test_compressed_tensors_divides_by_its_global_scale(tmp_path):
    (data, values), scales, divisor = fp4(8, 64), (torch.rand(8, 4) * 400).to(E4M3), torch.tensor([73.1])
    write(tmp_path, {"l.weight_packed": data, "l.weight_scale": scales, "l.weight_global_scale": divisor})
    assert_loads(tmp_path, values * scales.float().repeat_interleave(16, 1) / divisor)
    with pytest.raises(CheckpointError, match=r"l\.weight_global_scale is missing"):
        estoc.load_quantized(write(tmp_path, {"l.weight_packed": data, "l.weight_scale": scales}))
    write(tmp_path, {"l.weight_packed": data, "l.weight_scale": torch.full((8, 2), 125, dtype=torch.uint8)})
    assert_loads(tmp_path, values / 4)


@pytest.mark.parametrize(
    ("preset", "tag", "format"),
    [
        ("NVFP4A16", "nvfp4-pack-quantized", "nvfp4"),
        ("MXFP4A16", "mxfp4-pack-quantized", "mxfp4"),
        ("MXFP6A16", "mxfp6-pack-quantized", "mxfp6"),
        ("MXFP8A16", "mxfp8-quantized", "mxfp8"),
        ("FP8_DYNAMIC", "float-quantized", "fp8_row"),
        ("FP8_BLOCK", "float-quantized", "fp8_block"),
        ("W8A8", "int-quantized", "int8_row"),
    ],
)
def test_files_written_by_compressed_tensors(tmp_path, preset, tag, format):
    peer = pytest.importorskip("compressed_tensors")
    scheme = peer.quantization.preset_name_to_scheme(preset, ["Linear"])
    weight, utils = torch.randn(128, 256), peer.quantization.utils
    rows, cols = scheme.weights.block_structure or (1, scheme.weights.group_size or 256)
    groups, state = weight.view(-1, rows, 256 // cols, cols), {"weight": weight}
    if preset == "NVFP4A16":
        state["weight_global_scale"] = utils.generate_gparam(weight.min(), weight.max())
    ends, factor = (groups.amin((1, 3)), groups.amax((1, 3))), state.get("weight_global_scale")
    state["weight_scale"], _ = utils.calculate_qparams(*ends, scheme.weights, factor)
    compressor = peer.compressors.BaseCompressor.get_value_from_registry(tag)
    stored = compressor.compress(state, scheme)
    config = peer.quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=tag)
    files = {"config.json": {"quantization_config": config.model_dump(mode="json")}}
    write(tmp_path, {f"l.{name}": part for name, part in stored.items()}, **files)
    loaded, theirs = (
        estoc.load_quantized(tmp_path)["l.weight"],
        compressor.decompress(stored, scheme)["weight"],
    )
    assert loaded.format.name == format and torch.equal(loaded.dequantize(theirs.dtype), theirs)


@pytest.mark.parametrize(
    ("name", "format", "error"),
    [
        ("modelopt_nvfp4", "nvfp4", 0.12),
        ("modelopt_nvfp4_by_32", "nvfp4", 0.12),
        ("modelopt_mxfp4", "mxfp4", 0.14),
        ("modelopt_fp8_block", "fp8_block", 0.03),
        ("modelopt_int8", "int8_row", 0.01),
        ("comfy_nvfp4", "nvfp4", 0.12),
        ("comfy_mxfp8", "mxfp8", 0.03),
    ],
)
def test_layers_written_by_modelopt_and_comfy_kitchen(name, format, error):
    """By nvidia-modelopt 0.49 and comfy-kitchen 0.2.44. `ends` has two of the rows that they were given.

    The error allowed is that of the format. A wrong nibble order or scale layout gives several times as much.
    """
    arguments = {"nibble_order": "high_first", "scale_layout": "swizzled"} if "comfy" in name else {}
    loaded = estoc.load_quantized(Path(__file__).with_name("golden") / name, **arguments)
    weight, ends = loaded["l.weight"], loaded["ends"].float()
    assert weight.format.name == format
    assert (weight.dequantize()[[0, -1]] - ends).norm() < error * ends.norm()


def test_int8_needs_a_configuration_that_vouches_for_it(tmp_path):
    write(tmp_path, {"l.weight": torch.ones(4, 8).char(), "l.weight_scale": torch.tensor([3.0])})
    with pytest.raises(UnsupportedError, match=r"l\.weight is int8, and no configuration"):
        estoc.load_quantized(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(MODELOPT["hf_quant_config.json"]))
    assert_loads(tmp_path, torch.full((4, 8), 3.0))


@pytest.mark.parametrize(
    ("suffix", "shape", "dtype", "block"),
    [
        ("scale_inv", (2, 3), torch.float32, (128, 128)),
        ("scale_inv", (2, 3), torch.bfloat16, (128, 128)),
        ("scale", (2, 1, 3, 1), torch.float32, (128, 128)),
        ("scale", (1,), torch.float32, (130, 320)),
        ("scale", (130, 1), torch.float16, (1, 320)),
        ("scale", (130, 10), torch.float8_e8m0fnu, (1, 32)),
    ],
)
def test_fp8(tmp_path, suffix, shape, dtype, block):
    weight, scales = torch.randn(130, 320).to(E4M3), torch.rand(shape).to(dtype)
    spread = torch.kron(scales.float().view(shape[0], -1), torch.ones(block))[:130, :320]
    write(tmp_path, {"l.weight": weight, f"l.weight_{suffix}": scales})
    assert_loads(tmp_path, weight.float() * spread)


def test_other_fp8_blocks_are_refused_even_where_the_shapes_agree(tmp_path):
    tensors = {"l.weight": torch.ones(200, 200).to(E4M3), "l.weight_scale_inv": torch.ones(2, 2)}
    write(tmp_path, tensors, **{"config.json": {"quantization_config": {"weight_block_size": [100, 100]}}})
    with pytest.raises(UnsupportedError, match=r"l\.weight has FP8 blocks of \[100, 100\]"):
        estoc.load_quantized(tmp_path)


def test_shards_may_part_a_weight_from_its_scales(tmp_path):
    tensors, values = modelopt()
    tensors |= {"l.bias": torch.ones(128), "l.input_scale": torch.tensor(2.0)}
    homes = {name: f"m-0000{1 + ('scale' in name)}-of-00002.safetensors" for name in tensors}
    for home in homes.values():
        save_file({name: tensors[name] for name in homes if homes[name] == home}, tmp_path / home)
    index = tmp_path / "m.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": homes}))
    write(tmp_path, {"l.bias": torch.zeros(1)}, **MODELOPT)  # which the index leaves out
    for path in (tmp_path, index):
        loaded = estoc.load_quantized(path)
        assert list(loaded) == ["l.bias", "l.input_scale", "l.weight"] and loaded["l.bias"].all()
        assert torch.equal(loaded["l.weight"].dequantize(), values)
    (tmp_path / homes["l.weight_scale"]).unlink()
    with pytest.raises(CheckpointError, match=r"l\.weight_scale: its shard .* is missing"):
        estoc.load_quantized(tmp_path)
    index.unlink()
    with pytest.raises(CheckpointError, match="only 1 of the shards"):
        estoc.load_quantized(tmp_path)


def nan_at(row, col, byte):
    scales = torch.zeros(128, 4, dtype=torch.uint8)
    scales[row, col] = byte
    return scales.view(E4M3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"l.weight_scale": None}, r"l\.weight_scale is missing"),
        ({"l.weight_scale_2": None}, r"l\.weight_scale_2 is missing"),
        ({"l.weight": None}, r"l\.weight_scale\w*: it scales no weight"),
        ({"l.weight_scale": torch.ones(128, 3).to(E4M3)}, r"l\.weight: its scales have shape \(128, 3\)"),
        ({"l.weight_scale": torch.ones(128, 4)}, r"l\.weight_scale is torch\.float32"),
        ({"l.weight_scale_2": torch.ones(2)}, r"l\.weight: .*needs global_scale"),
        ({"l.weight_scale": nan_at(5, 2, 0x7F)}, r"l\.weight: scales\[5, 2\] is NaN"),
        ({"l.weight_scale": nan_at(0, 1, 0xFF)}, r"l\.weight: scales\[0, 1\] is NaN"),
        ({"l.weight_scale_2": torch.tensor(torch.inf)}, r"l\.weight: global_scale is infinite"),
        ({"f.weight": torch.ones(4, 4).to(E4M3)}, r"f\.weight: .*both missing"),
        ({"l.pre_quant_scale": torch.ones(64)}, r"l\.pre_quant_scale, which estoc does not apply"),
        ({"i.weight_packed": torch.ones(4, 4).int()}, r"i\.weight_packed is torch\.int32"),
        ({"i.weight": torch.ones(4, 4).char()}, r"i\.weight_scale is missing"),
        (
            {"i.weight": torch.ones(4, 4).char(), "i.weight_scale": torch.ones(4, 2)},
            r"i\.weight: .*needs scales",
        ),
        ({"l.svdquant_lora_a": torch.ones(2, 64)}, r"l\.svdquant_lora_a, which estoc does not apply"),
        ({"l.weight_scale": torch.ones(128, 2).to(E4M3)}, r"l\.weight: its scales have shape \(128, 2\)"),
        (comfy(marker={"format": "int4"})[0], r"l\.weight is marked"),
    ],
)
def test_a_fault_names_its_tensor(tmp_path, change, message):
    tensors = {name: part for name, part in (modelopt()[0] | change).items() if part is not None}
    with pytest.raises((CheckpointError, UnsupportedError), match=message):
        estoc.load_quantized(write(tmp_path, tensors, **MODELOPT))


def test_damaged_and_pickled_files(tmp_path):
    torch.save({}, tmp_path / "model.bin")
    with pytest.raises(CheckpointError, match="pickled"):
        estoc.load_quantized(tmp_path)
    with pytest.raises(CheckpointError, match="a zip archive"):
        estoc.load_quantized(tmp_path / "model.bin")
    with pytest.raises(FileNotFoundError):
        estoc.load_quantized(tmp_path / "absent")
    whole = (write(tmp_path, modelopt()[0]) / "m.safetensors").read_bytes()
    for size, message in ((-1, r"l\.weight: .*truncated"), (20, "within its header"), (0, "truncated")):
        (tmp_path / "cut").write_bytes(whole[:size])
        with pytest.raises(CheckpointError, match=message):
            estoc.load_quantized(tmp_path / "cut")
    save_file(modelopt()[0], tmp_path / "twin.safetensors")
    with pytest.raises(CheckpointError, match=r"l\.weight: more than one file"):
        estoc.load_quantized(tmp_path)
