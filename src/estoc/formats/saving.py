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
from estoc.formats.sparse import Sparse

KEY = "estoc"  # in the file's metadata
# Version 2 adds sparse tensors. A file has the lowest version that holds it, so earlier releases open it too.
VERSIONS = (1, 2)

Stored = Quantized | Sparse | Tensor


def save_quantized(tensors: Mapping[str, Stored], path: str | os.PathLike[str]) -> None:
    """Write one safetensors file, which `load_quantized` opens. It appears whole or not at all."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a dict from names to tensors, not {type(tensors).__name__}")
    path = Path(path).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name the file, as in {path / 'model.safetensors'}")
    stored: dict[str, Tensor] = {}
    sections: dict[str, dict[str, Any]] = {"quantized": {}}
    for name, value in tensors.items():
        if not isinstance(name, str) or not isinstance(value, Stored):
            raise TypeError(f"{name!r} must be a string that names a Quantized, a Sparse or a Tensor")
        if name == "__metadata__":
            raise ArgumentError("safetensors keeps the name '__metadata__' for itself")
        if isinstance(value, Tensor):
            stored[name] = value
            continue
        with blaming(name):
            _check(value)
        sections.setdefault("sparse" if isinstance(value, Sparse) else "quantized", {})[name] = _entry(value)
        for role, part in value.parts.items():
            if (key := f"{name}.{role}") in tensors:
                raise ArgumentError(f"the name {key!r} is needed for a part of {name!r}")
            stored[key] = part.view(torch.uint8) if role == "scales" and part.element_size() == 1 else part

    # safetensors refuses tensors that share memory, as tied weights do.
    seen = set()
    for key, tensor in stored.items():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        address = tensor.untyped_storage().data_ptr()
        stored[key] = tensor.clone() if address in seen else tensor
        seen.add(address)
    header = json.dumps({"version": 2 if "sparse" in sections else 1, **sections}, sort_keys=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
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


def _check(value: Quantized | Sparse) -> None:
    if isinstance(value, Sparse):
        value.check()
    else:
        value.check_scales()


def _entry(value: Quantized | Sparse) -> dict[str, Any]:
    if isinstance(value, Sparse):
        return {"shape": list(value.shape), "scaled": value.scales is not None}
    entry = {"format": value.format.name, "element": value.format.element.name, "shape": list(value.shape)}
    if value.format.has_global_scale:
        entry["global_scale"] = "divide" if value.global_divides else "multiply"
    return entry


def restore(path: Path, header: Any, tensors: Mapping[str, Tensor]) -> dict[str, Stored]:
    """What was saved in one file, given the JSON under its `KEY`."""
    if not isinstance(header, dict) or type(header.get("version")) is not int:
        raise CheckpointError(f"{path}: its {KEY!r} metadata has no version")
    if header["version"] not in VERSIONS:
        rule = f"{path} has layout version {header['version']}, and this release reads up to {VERSIONS[-1]}"
        raise UnsupportedError(rule, "a later release of estoc")
    sections = ("quantized", "sparse")[: header["version"]]
    if header.keys() != {"version", *sections} or not all(type(header[each]) is dict for each in sections):
        listed = f"a version and the {' and '.join(sections)} tensors"
        raise CheckpointError(f"{path}: its {KEY!r} metadata must list just {listed}, not {sorted(header)}")
    rest, restored = dict(tensors), {}
    for section in sections:
        for name, entry in header[section].items():
            with blaming(name):
                if name in restored:
                    raise ArgumentError(f"{path} holds it both quantised and sparse")
                restored[name] = _assemble(name, entry, rest, section == "sparse")
    if clashes := restored.keys() & rest.keys():
        raise CheckpointError(f"{min(clashes)}: {path} holds it both in parts and plain")
    return {**rest, **restored}


def _assemble(name: str, entry: Any, tensors: dict[str, Tensor], sparse: bool) -> Quantized | Sparse:
    """Takes its parts out of `tensors`."""
    shape = entry.get("shape") if isinstance(entry, dict) else None
    if not isinstance(shape, list) or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise ArgumentError(f"its entry has no valid shape: {entry}")

    def take(role: str) -> Tensor:
        if f"{name}.{role}" not in tensors:
            raise ArgumentError(f"{name}.{role} is missing")
        return tensors.pop(f"{name}.{role}")

    value: Quantized | Sparse
    if sparse:
        parts = take("values"), take("metadata"), take("scales") if entry.get("scaled") else None
        value = Sparse.from_parts(shape, *parts)
    else:
        format = find(entry.get("format"), entry.get("element"))
        data, scales = take("data"), take("scales")
        if scales.dtype == torch.uint8 and format.scale_dtype.itemsize == 1:
            scales = scales.view(format.scale_dtype)
        factor = take("global_scale") if format.has_global_scale else None
        value = Quantized(
            format, torch.Size(shape), data, scales, factor, entry.get("global_scale") == "divide"
        )
    # A field that this release does not know could change what the bytes mean.
    if entry != _entry(value):
        raise ArgumentError(f"its entry is {entry}, but this release would write {_entry(value)}")
    _check(value)
    return value
