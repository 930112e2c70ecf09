"""What a checkpoint says about itself, and what the caller says where it is silent."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args

from estoc.errors import ArgumentError, UnsupportedError

NibbleOrder = Literal["low_first", "high_first"]
ScaleLayout = Literal["plain", "swizzled"]


@dataclass(frozen=True)
class Packing:
    """The two things that names, types and shapes may not tell. None is unknown."""

    nibble_order: NibbleOrder | None = None
    scale_layout: ScaleLayout | None = None

    def __post_init__(self) -> None:
        for name, kind in (("nibble_order", NibbleOrder), ("scale_layout", ScaleLayout)):
            if (value := getattr(self, name)) not in (None, *get_args(kind)):
                raise ArgumentError(f"{name} must be {' or '.join(map(repr, get_args(kind)))}, not {value!r}")

    def over(self, other: "Packing") -> "Packing":
        return Packing(self.nibble_order or other.nibble_order, self.scale_layout or other.scale_layout)


@dataclass(frozen=True)
class Markers:
    packing: Packing
    blocks: list[Any]  # every size of FP8 block that the configuration names
    groups: list[Any]  # and every length of a group along K
    formats: list[Any]  # as compressed-tensors tags them
    known_maker: bool  # ModelOpt or compressed-tensors

    @staticmethod
    def read(configs: list[dict[str, Any]], metadata: list[dict[str, str]]) -> "Markers":
        if any(_values(configs, "transform_config")):
            rule = "the checkpoint has a transform_config, so its weights are rotated"
            raise UnsupportedError(rule, "a checkpoint without transforms")
        producers = [each.get("name") for each in _values(configs, "producer") if isinstance(each, dict)]
        makers = [*producers, *_values(configs, "quant_method")]
        packing = Packing()
        # Files made for ComfyUI carry this key in either nibble order, whatever configuration is beside them.
        if not any("_quantization_metadata" in each for each in metadata):
            if "modelopt" in makers:
                # ModelOpt swizzles a diffusion model's scales on request.
                diffusion = any(_values(configs, "_diffusers_version")) or any(
                    _values(configs, "_class_name")
                )
                packing = Packing("low_first", None if diffusion else "plain")
            elif "compressed-tensors" in makers:
                packing = Packing("low_first", "plain")
        blocks = [*_values(configs, "weight_block_size")]
        blocks += _values(list(_values(configs, "weights")), "block_structure")
        groups, formats = (list(_values(configs, key)) for key in ("group_size", "format"))
        known = "modelopt" in makers or "compressed-tensors" in makers
        return Markers(packing, [block for block in blocks if block], groups, formats, known)


def comfy_packing(name: str, marker: dict[str, Any]) -> Packing:
    """What the `comfy_quant` marker of the weight `name` says."""
    if marker.get("format") not in ("nvfp4", "mxfp8", "float8_e4m3fn", "float8_e5m2") or marker.get(
        "convrot"
    ):
        raise UnsupportedError(f"{name} is marked {marker}", "ComfyUI's unrotated nvfp4, mxfp8 or float8")
    return Packing("high_first", "swizzled")


def _values(tree: Any, key: str) -> Iterator[Any]:
    """Everything under `key` at any depth, since multimodal models nest their configurations."""
    if isinstance(tree, dict):
        if key in tree:
            yield tree[key]
        tree = list(tree.values())
    for child in tree if isinstance(tree, list) else ():
        yield from _values(child, key)
