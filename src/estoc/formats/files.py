"""Find and open the safetensors files of a checkpoint, and the configuration beside them."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from estoc.errors import CheckpointError

_INDEX = ".safetensors.index.json"
_LONGEST_HEADER = 100_000_000  # safetensors' own limit
# What people most often hold in place of a safetensors file, by how it starts.
_IMPOSTORS = {
    b"version https://git-lfs": "only a Git LFS pointer; `git lfs pull` fetches the file",
    b"PK\x03\x04": "a zip archive, as torch.save writes, and estoc does not open pickled files",
    b"GGUF": "a GGUF file, and estoc opens only safetensors",
}


@dataclass(frozen=True)
class Shard:
    path: Path
    metadata: dict[str, str]
    tensors: dict[str, Tensor]


def read_shards(path: Path) -> list[Shard]:
    """`path` is a file, an index or a folder."""
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}")
    indexes = _named(path, _INDEX) if path.is_dir() else [path] * path.name.endswith(_INDEX)
    if len(indexes) > 1:
        raise CheckpointError(f"{path} has several indexes; pass one of {[each.name for each in indexes]}")
    if not indexes:
        return [_read_shard(file) for file in (_unindexed(path) if path.is_dir() else [path])]
    homes, shards = _weight_map(indexes[0]), {}
    # When transformers saves one file over several, it removes them but not their index.
    whole = indexes[0].with_name(indexes[0].name.removesuffix(".index.json"))
    if path.is_dir() and _named(path, ".safetensors") == [whole] and whole.name not in homes.values():
        return [_read_shard(whole)]
    for name, home in homes.items():
        if home not in shards:
            if not (file := indexes[0].parent / home).is_file():
                raise CheckpointError(f"{name}: its shard {file} is missing")
            shards[home] = _read_shard(file)
        if name not in shards[home].tensors:
            raise CheckpointError(f"{name}: the index places it in {home}, which does not hold it")
    return list(shards.values())


def read_configs(path: Path) -> list[dict[str, Any]]:
    """The configuration files that describe `path`. Those beside a stray file describe something else."""
    folder = path if path.is_dir() else path.parent
    if path.is_file() and not path.name.endswith(_INDEX):
        listed = {home for index in _named(folder, _INDEX) for home in _weight_map(index).values()}
        if path.name not in listed and _named(folder, ".safetensors") != [folder / path.name]:
            return []
    files = (folder / name for name in ("config.json", "hf_quant_config.json"))
    return [parse_json(file.read_bytes(), file) for file in files if file.is_file()]


def parse_json(text: str | bytes, source: object) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except ValueError as error:
        raise CheckpointError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise CheckpointError(f"{source} is not a JSON object")
    return parsed


def _named(folder: Path, ending: str) -> list[Path]:
    """Without the ._ twin that macOS leaves beside each file in archives and on shared disks."""
    return sorted(file for file in folder.glob(f"*{ending}") if not file.name.startswith("._"))


def _weight_map(index: Path) -> dict[str, str]:
    homes = parse_json(index.read_bytes(), index).get("weight_map")
    if not isinstance(homes, dict) or not homes:
        raise CheckpointError(f"{index} has no weight_map")
    for name, home in homes.items():
        if not isinstance(home, str) or Path(home).name != home:
            raise CheckpointError(f"{name}: its shard must be a file beside {index}, not {home!r}")
    return homes


def _unindexed(folder: Path) -> list[Path]:
    files = _named(folder, ".safetensors")
    if not files:
        raise CheckpointError(f"{folder} has no .safetensors file, and estoc does not open pickled ones")
    for file in files:
        if match := re.fullmatch(r"(.*)-\d+-of-(\d+)\.safetensors", file.name):
            found = sum(each.name.startswith(f"{match[1]}-") for each in files)
            if found < int(match[2]):
                raise CheckpointError(f"{folder} has only {found} of the shards that go with {file.name}")
    return files


def _read_shard(path: Path) -> Shard:
    try:
        with safe_open(path, "pt") as file:
            return Shard(path, file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()})
    except SafetensorError as error:
        cause = _impostor(path) or _truncation(path)
        raise CheckpointError(cause or f"{path} is no valid safetensors file: {error}") from None


def _impostor(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(32)
    return next((f"{path} is {what}" for mark, what in _IMPOSTORS.items() if start.startswith(mark)), None)


def _truncation(path: Path) -> str | None:
    """Where the file was cut short, if it was. safetensors does not say."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _LONGEST_HEADER:
            return None
        if size < 8 + length:
            return f"{path} is truncated: it ends within its header, at {size} bytes"
        try:
            entries = json.loads(file.read(length))
            entries.pop("__metadata__", None)
            ends = sorted((8 + length + entry["data_offsets"][1], name) for name, entry in entries.items())
        except (ValueError, TypeError, LookupError, AttributeError):
            return None
    lost = [name for end, name in ends if end > size]
    return f"{lost[0]}: {path} is truncated there, at {size} of {ends[-1][0]} bytes" if lost else None
