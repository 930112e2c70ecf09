"""Recognise the quantised weights that other libraries write, and bring them into the plain layout."""

import re

import torch
from torch import Tensor

from estoc.errors import ArgumentError, CheckpointError, UnsupportedError, blaming
from estoc.formats.catalog import E8M0, Format, find
from estoc.formats.files import parse_json
from estoc.formats.markers import Markers, Packing, comfy_packing
from estoc.formats.quantized import Quantized
from estoc.formats.swizzle import swizzled_shape, unswizzle_scales

_E4M3 = torch.float8_e4m3fn
_FP8 = {_E4M3: "e4m3", torch.float8_e5m2: "e5m2"}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)  # each widens to float32 exactly
_POWERS = (torch.uint8, E8M0)
_SCALE = re.compile(r"(weight_(scale|scale_2|global_scale)|_scale_inv)$")
_NEAREST = (
    "NVFP4, an MX format, scaled FP8 or INT8 by rows, or safetensors.torch.load_file for the raw tensors"
)


class Reader:
    """Takes each weight's parts out of `tensors`. What is left at the end is not quantised."""

    def __init__(self, tensors: dict[str, Tensor], markers: Markers, given: Packing) -> None:
        self._tensors, self._markers, self._given = tensors, markers, given

    def read(self) -> dict[str, Quantized | Tensor]:
        weights: dict[str, Quantized] = {}
        for key, tensor in list(self._tensors.items()):
            if key.endswith(("_blocks", ".blocks")) and tensor.dtype == torch.uint8:
                name, read = key[: -len("_blocks")], self._gpt_oss
            elif key.endswith("weight_packed"):
                name, read = key.removesuffix("_packed"), self._compressed
            elif key.endswith("weight") and tensor.dtype == torch.uint8:
                name, read = key, self._modelopt_fp4
            elif tensor.dtype in _FP8 and not _SCALE.search(key):
                name, read = key, self._fp8
            elif key.endswith("weight") and tensor.dtype == torch.int8:
                name, read = key, self._int8
            else:
                continue
            with blaming(name):
                self._refuse_extras(name)
                value = read(name, key)
                value.check_scales()
                if name in self._tensors or name in weights:
                    raise ArgumentError(f"the checkpoint holds both it and {key}")
            weights[name] = value
        self._refuse_leftovers()
        return {**self._tensors, **weights}

    def _gpt_oss(self, name: str, key: str) -> Quantized:
        blocks = self._tensors.pop(key)
        if blocks.dim() < 3 or blocks.shape[-1] != 16:
            raise ArgumentError(f"{key} has shape {tuple(blocks.shape)}, not [..., N, K/32, 16]")
        scales = self._take(key.removesuffix("blocks") + "scales", _POWERS).view(E8M0)
        data = blocks.flatten(-2)
        return Quantized(find("mxfp4"), _fp4_shape(data), data, scales)

    def _compressed(self, name: str, key: str) -> Quantized:
        if (dtype := self._tensors[key].dtype) != torch.uint8:
            raise UnsupportedError(f"{key} is {dtype}, which holds packed integers and not FP4", _NEAREST)
        data = self._matrix(key)
        scales = self._take(f"{name}_scale", (_E4M3, *_POWERS))
        if scales.dtype != _E4M3:
            if (
                "mxfp6-pack-quantized" in self._markers.formats
                and (data.shape[-1] / 24,) == scales.shape[-1:]
            ):
                shape = torch.Size((*data.shape[:-1], data.shape[-1] // 3 * 4))
                return Quantized(find("mxfp6"), shape, data, scales.view(E8M0))
            return Quantized(find("mxfp4"), _fp4_shape(data), data, scales.view(E8M0))
        divisor = self._global_scale(f"{name}_global_scale", data)
        return Quantized(find("nvfp4"), _fp4_shape(data), data, scales, divisor, global_divides=True)

    def _modelopt_fp4(self, name: str, key: str) -> Quantized:
        """ComfyUI uses the same names."""
        data, packing = self._matrix(key), self._packing(name)
        scales = self._take(
            f"{name}_scale", (_E4M3,) if f"{name}_scale_2" in self._tensors else (_E4M3, *_POWERS)
        )
        if scales.dtype in _POWERS:
            format, scales, factor = find("mxfp4"), scales.view(E8M0), None
        else:
            format, factor = find("nvfp4"), self._global_scale(f"{name}_scale_2", data)
            pairs = 32 in self._markers.groups and (data.shape[-1] / 16,) == scales.shape[-1:]
            if pairs and packing.scale_layout == "plain":  # beside FP8 activations, a scale serves two blocks
                scales = scales.view(torch.uint8).repeat_interleave(2, -1).view(_E4M3)
        scales = _plain(scales, format, _fp4_shape(data), packing, needs_order=True)
        if packing.nibble_order == "high_first":
            data = data << 4 | data >> 4
        return Quantized(format, _fp4_shape(data), data, scales, factor)

    def _fp8(self, name: str, key: str) -> Quantized:
        weight, packing = self._matrix(key), self._packing(name)
        shape, element, data = weight.shape, _FP8[weight.dtype], weight.view(torch.uint8)
        # Despite its name, `_scale_inv` multiplies too.
        present = [each for each in (f"{name}_scale_inv", f"{name}_scale") if each in self._tensors]
        if len(present) != 1:
            fault = "are both present" if present else "are both missing"
            raise ArgumentError(f"it is {weight.dtype}, and {name}_scale and {name}_scale_inv {fault}")
        scales, inverse = self._take(present[0], (*_FLOATS, *_POWERS)), present[0].endswith("_inv")
        if scales.dtype in _POWERS:
            scales = scales.view(E8M0)
            if not inverse:
                format = find("mxfp8", element)
                return Quantized(format, shape, data, _plain(scales, format, shape, packing))
        scales = scales.float()
        if not inverse and not self._markers.blocks:
            if scales.numel() == 1:
                return Quantized(find("fp8", element), shape, data, scales.reshape(()))
            if scales.shape in (shape[:-1], (*shape[:-1], 1)):
                return Quantized(find("fp8_row", element), shape, data, scales.reshape(*shape[:-1], 1))
        if other := [block for block in self._markers.blocks if block != [128, 128]]:
            raise UnsupportedError(f"{name} has FP8 blocks of {other[0]}", "blocks of [128, 128]")
        if len(shape) == 2 and scales.dim() == 4 and scales.shape[1::2] == (1, 1):  # ModelOpt
            scales = scales[:, 0, :, 0]
        if not scales.dim() and len(shape) == 2:  # as ModelOpt stores the scale of a lone block
            scales = scales.reshape(1, 1)
        return Quantized(find("fp8_block", element), shape, data, scales)

    def _int8(self, name: str, key: str) -> Quantized:
        self._packing(name)  # refuses ComfyUI's, which may be rotated
        if not self._markers.known_maker:
            rule = f"{key} is int8, and no configuration says that ModelOpt or compressed-tensors wrote it"
            raise UnsupportedError(rule, _NEAREST)
        weight, scales = self._matrix(key), self._take(f"{name}_scale", _FLOATS).float()
        if scales.numel() == 1:
            scales = scales.reshape(()).expand(weight.shape[:-1]).contiguous()
        if scales.shape == weight.shape[:-1]:
            scales = scales[..., None]
        return Quantized(find("int8_row"), weight.shape, weight.view(torch.uint8), scales)

    def _take(self, key: str, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        if key not in self._tensors:
            raise ArgumentError(f"{key} is missing")
        if (dtype := self._tensors[key].dtype) not in dtypes:
            raise ArgumentError(f"{key} is {dtype}, not {' or '.join(map(str, dtypes))}")
        return self._tensors.pop(key)

    def _matrix(self, key: str) -> Tensor:
        if self._tensors[key].dim() < 2:
            raise ArgumentError(f"{key} has shape {tuple(self._tensors[key].shape)}, which is no matrix")
        return self._tensors.pop(key)

    def _global_scale(self, key: str, data: Tensor) -> Tensor:
        factor = self._take(key, _FLOATS).float()
        if factor.numel() == 1:
            return factor.reshape(())
        if factor.shape == data.shape[:-2]:  # one for each expert
            return factor[..., None].expand(data.shape[:-1]).contiguous()
        return factor

    def _packing(self, name: str) -> Packing:
        key = name.removesuffix("weight") + "comfy_quant"
        if key not in self._tensors:
            return self._given.over(self._markers.packing)
        marker = parse_json(self._take(key, (torch.uint8,)).numpy().tobytes(), key)
        return self._given.over(comfy_packing(name, marker))

    def _refuse_extras(self, name: str) -> None:
        """Without these the weight would load, and be wrong."""
        layer = name.removesuffix("weight")
        for key in (
            f"{name}_zero_point",
            f"{name}_g_idx",
            f"{layer}pre_quant_scale",
            f"{layer}svdquant_lora_a",
        ):
            if key not in self._tensors:
                continue
            if not key.endswith("zero_point") or self._tensors.pop(key).float().any():
                raise UnsupportedError(f"{name} comes with {key}, which estoc does not apply", _NEAREST)

    def _refuse_leftovers(self) -> None:
        for key, tensor in self._tensors.items():
            if _SCALE.search(key) or (key.endswith(("_scales", ".scales")) and tensor.dtype in _POWERS):
                raise CheckpointError(f"{key}: it scales no weight in a format that estoc reads")


def _fp4_shape(data: Tensor) -> torch.Size:
    return torch.Size((*data.shape[:-1], 2 * data.shape[-1]))


def _plain(
    scales: Tensor, format: Format, shape: torch.Size, packing: Packing, needs_order: bool = False
) -> Tensor:
    """Scales that may be swizzled, in plain order. Their shape tells only if swizzling would pad them."""
    plain = format.scale_shape(shape)
    shapes = {"plain": plain, "swizzled": (*plain[:-2], *swizzled_shape(*plain[-2:]))}
    allowed = {layout: each for layout, each in shapes.items() if packing.scale_layout in (None, layout)}
    fitting = [layout for layout, each in allowed.items() if each == scales.shape]
    if not fitting:
        wanted = " or ".join(f"{each} ({layout})" for layout, each in allowed.items())
        raise ArgumentError(f"its scales have shape {tuple(scales.shape)}, not {wanted}")
    asks = ["nibble_order='low_first' (ModelOpt) or 'high_first' (ComfyUI)"] * (
        needs_order and not packing.nibble_order
    )
    asks += ["scale_layout='plain' (ModelOpt's default) or 'swizzled' (ComfyUI)"] * (len(fitting) > 1)
    if asks:
        raise ArgumentError(f"the checkpoint does not say how it is packed. Pass {', and '.join(asks)}")
    return scales if fitting == ["plain"] else unswizzle_scales(scales, *plain[-2:])
