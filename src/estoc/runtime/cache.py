"""Binaries, remembered in memory and on disk.

An entry is one zip file, published by rename. There are no locks to go stale: processes that race each
build the same bytes, and the zip's checksums turn a damaged entry into a miss.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import json
import os
import sys
import threading
import uuid
import zipfile
import zlib
from pathlib import Path

import triton

from estoc.runtime.compiler import Binary, Resources, compile_launch, signature
from estoc.runtime.launch import Launch, leaves

_binaries: dict[str, Binary] = {}
_compiling = threading.Lock()  # Triton's front end is not thread-safe


def folder() -> Path:
    if chosen := os.environ.get("ESTOC_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "estoc")


def binary_for(launch: Launch) -> Binary:
    name = key(launch)
    if name not in _binaries:
        with _compiling:
            if name not in _binaries:
                _binaries[name] = _load_or_build(launch, folder() / f"{launch.kernel.__name__}-{name}.zip")
    return _binaries[name]


def key(launch: Launch) -> str:
    """Equal for two launches exactly when one binary serves both."""
    described = signature(launch)
    functions = [launch.kernel, *(leaf for _, leaf in leaves(described) if hasattr(leaf, "cache_key"))]
    # Triton's own hash parses every callee, so only functions from outside the package pay for it.
    sources = [
        _source_hash(fn.__module__) if fn.__module__.startswith("estoc.") else fn.cache_key
        for fn in functions
    ]
    options = (launch.target.sm, launch.warps, launch.stages, launch.registers, launch.cluster)
    parts = (sources, triton.__version__, launch.kernel, described, options)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def _source_hash(module: str) -> str:
    """Of the compiler, a kernel's module, and every module of ours that they import."""
    found, waiting = {}, [module, Binary.__module__]
    while waiting:
        name = waiting.pop()
        if name.startswith("estoc.") and name not in found:
            found[name] = Path(inspect.getfile(sys.modules[name])).read_bytes()
            for value in vars(sys.modules[name]).values():
                waiting.append(
                    value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None) or ""
                )
    return hashlib.sha256(b"".join(found[name] for name in sorted(found))).hexdigest()


def _load_or_build(launch: Launch, path: Path) -> Binary:
    with contextlib.suppress(
        OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error
    ):
        return _read(path)
    binary = compile_launch(launch)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        _write(binary, draft)
        draft.replace(path)
    except OSError:  # read-only or full: work from memory
        with contextlib.suppress(OSError):
            draft.unlink()
    return binary


def _read(path: Path) -> Binary:
    with zipfile.ZipFile(path) as entry:
        facts = json.loads(entry.read("facts.json"))
        ptx, cubin = entry.read("kernel.ptx").decode(), entry.read("kernel.cubin")
    return Binary(facts["name"], ptx, cubin, Resources(**facts["resources"]), facts["log"])


def _write(binary: Binary, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    facts = {"name": binary.name, "resources": dataclasses.asdict(binary.resources), "log": binary.log}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as entry:
        entry.writestr("facts.json", json.dumps(facts))
        entry.writestr("kernel.ptx", binary.ptx)
        entry.writestr("kernel.cubin", binary.cubin)
