"""estoc's own safetensors layout. docs/formats.md defines it, and every version of it must stay readable."""

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from estoc.errors import ArgumentError, CheckpointError, UnsupportedError, blaming
from estoc.formats.catalog import find
from estoc.formats.quantized import Quantized

KEY = "estoc"  # in the file's metadata
VERSION = 1


def save_quantized(tensors: Mapping[str, Quantized | Tensor], path: str | os.PathLike[str]) -> None:
    """Write one safetensors file, which `load_quantized` opens. It appears whole or not at all."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a dict from names to tensors, not {type(tensors).__name__}")
    stored: dict[str, Tensor] = {}
    entries = {}
    for name, value in tensors.items():
        if not isinstance(name, str) or not isinstance(value, Quantized | Tensor):
            raise TypeError(f"{name!r} must be a string that names a Quantized or a Tensor")
        if name == "__metadata__":
            raise ArgumentError("safetensors keeps the name '__metadata__' for itself")
        if isinstance(value, Tensor):
            stored[name] = value
            continue
        with blaming(name):
            value.check_scales()
        entries[name] = _entry(value)
        for role, part in value.parts.items():
            if (key := f"{name}.{role}") in tensors:
                raise ArgumentError(f"the name {key!r} is needed for a part of {name!r}")
            stored[key] = part.view(torch.uint8) if part.element_size() == 1 else part

    # safetensors refuses tensors that share memory, as tied weights do.
    seen = set()
    for key, tensor in stored.items():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        address = tensor.untyped_storage().data_ptr()
        stored[key] = tensor.clone() if address in seen else tensor
        seen.add(address)
    header = json.dumps({"version": VERSION, "quantized": entries}, sort_keys=True)
    draft = Path(path).with_name(f".{uuid.uuid4().hex}.part")
    if not draft.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {draft.parent}")
    try:
        draft.touch()
        mode = draft.stat().st_mode  # by the umask, which safetensors ignores
        save_file(stored, draft, {"format": "pt", KEY: header})
        draft.chmod(mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _entry(value: Quantized) -> dict[str, Any]:
    entry = {"format": value.format.name, "element": value.format.element.name, "shape": list(value.shape)}
    if value.format.has_global_scale:
        entry["global_scale"] = "divide" if value.global_divides else "multiply"
    return entry


def restore(path: Path, header: Any, tensors: Mapping[str, Tensor]) -> dict[str, Quantized | Tensor]:
    """What was saved in one file, given the JSON under its `KEY`."""
    if not isinstance(header, dict) or type(header.get("version")) is not int:
        raise CheckpointError(f"{path}: its {KEY!r} metadata has no version")
    if header["version"] != VERSION:
        rule = f"{path} has layout version {header['version']}, and this release reads version {VERSION}"
        raise UnsupportedError(rule, "a later release of estoc")
    if not isinstance(header.get("quantized"), dict):
        raise CheckpointError(f"{path}: its {KEY!r} metadata does not list the quantised tensors")
    rest, restored = dict(tensors), {}
    for name, entry in header["quantized"].items():
        with blaming(name):
            restored[name] = _assemble(name, entry, rest)
            restored[name].check_scales()
    if clashes := restored.keys() & rest.keys():
        raise CheckpointError(f"{min(clashes)}: {path} holds it both quantised and plain")
    return {**rest, **restored}


def _assemble(name: str, entry: Any, tensors: dict[str, Tensor]) -> Quantized:
    """Takes its parts out of `tensors`."""
    shape = entry.get("shape") if isinstance(entry, dict) else None
    if not isinstance(shape, list) or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise ArgumentError(f"its entry has no valid shape: {entry}")
    format = find(entry.get("format"), entry.get("element"))
    roles = ("data", "scales", "global_scale")[: 2 + format.has_global_scale]
    if missing := [f"{name}.{role}" for role in roles if f"{name}.{role}" not in tensors]:
        raise ArgumentError(f"{missing[0]} is missing")
    data, scales, *factor = (tensors.pop(f"{name}.{role}") for role in roles)
    if scales.dtype == torch.uint8 and format.scale_dtype.itemsize == 1:
        scales = scales.view(format.scale_dtype)
    divides = entry.get("global_scale") == "divide"
    value = Quantized(format, torch.Size(shape), data, scales, factor[0] if factor else None, divides)
    # A field that this release does not know could change what the bytes mean.
    if entry != _entry(value):
        raise ArgumentError(f"its entry is {entry}, but version {VERSION} would be {_entry(value)}")
    return value
