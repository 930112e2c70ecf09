"""`estoc.load_quantized`: a safetensors checkpoint, as stored."""

import os
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from estoc.errors import CheckpointError
from estoc.formats import files, saving
from estoc.formats.foreign import Reader
from estoc.formats.markers import Markers, NibbleOrder, Packing, ScaleLayout


def load_quantized(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | int = "cpu",
    nibble_order: NibbleOrder | None = None,
    scale_layout: ScaleLayout | None = None,
) -> dict[str, saving.Stored]:
    """Every tensor of a file, an index or a folder, with each quantised weight's parts joined.

    ModelOpt and ComfyUI give different packings the same names. `nibble_order` and `scale_layout` say which
    it is; an error asks for them if the checkpoint does not say.
    """
    given, source = Packing(nibble_order, scale_layout), Path(path).expanduser()
    loaded = joined(source, files.read_shards(source), given)
    return {name: off_the_file(loaded.pop(name), device) for name in sorted(loaded)}


def off_the_file(value: saving.Stored, device: torch.device | str | int) -> saving.Stored:
    """A shard's tensors are mapped. Were its file rewritten they would change, or end the process."""
    value = value.to(device)
    return cloned(value) if value.device.type == "cpu" else value


def cloned(value: saving.Stored) -> saving.Stored:
    if isinstance(value, Tensor):
        return value.clone()
    return replace(value, **{name: part.clone() for name, part in value.parts.items()})  # type: ignore[arg-type]


def as_stored(source: Path, shards: list[files.Shard]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        _add(tensors, shard.tensors, source)
    return tensors


def joined(source: Path, shards: list[files.Shard], given: Packing) -> dict[str, saving.Stored]:
    loaded: dict[str, saving.Stored] = {}
    foreign: dict[str, Tensor] = {}
    for shard in shards:
        if saving.KEY in shard.metadata:
            header = files.parse_json(shard.metadata[saving.KEY], f"the metadata of {shard.path}")
            _add(loaded, saving.restore(shard.path, header, shard.tensors), source)
        else:
            _add(foreign, shard.tensors, source)
    if foreign:  # a weight and its scales may lie in different shards
        markers = Markers.read(files.read_configs(source), [shard.metadata for shard in shards])
        _add(loaded, Reader(foreign, markers, given).read(), source)
    return loaded


def _add(known: dict, new: dict, source: Path) -> None:
    if twice := known.keys() & new.keys():
        raise CheckpointError(f"{min(twice)}: more than one file of {source} holds it")
    known.update(new)
