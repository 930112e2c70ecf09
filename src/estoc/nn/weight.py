"""A quantised or sparse weight as a module, so that it moves, saves and loads with its model."""

import json
import operator
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from estoc.errors import ArgumentError, CheckpointError, blaming
from estoc.formats.quantized import Quantized
from estoc.ops import packed
from estoc.ops.packed import PACKINGS, Packed, Share

FORMAT_KEY = "format"
_VERSION = 1
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class PackedWeight(torch.nn.Module):
    """Its buffers are the weight's parts. Layers that are tied share the one module.

    `dtype` is that of the dense weight which it stands for. Casting the model changes only that.
    """

    def __init__(
        self, weight: Packed | Share, dtype: torch.dtype = torch.bfloat16, dimensions: int = 2
    ) -> None:
        super().__init__()
        self._sharding = (weight.device_mesh, weight.placements) if isinstance(weight, Share) else None
        local = weight.local if isinstance(weight, Share) else weight
        if type(local) not in PACKINGS:
            raise TypeError(f"weight must be a Quantized or a Sparse, not {type(weight).__name__}")
        self.dtype, self.shape = dtype, weight.shape
        if len(self.shape) != dimensions:
            raise ArgumentError(
                f"weight must have {dimensions} dimensions, but has shape {tuple(self.shape)}"
            )
        self._hold(local)

    def _hold(self, weight: Packed) -> None:
        self._buffers.clear()
        for name, part in weight.parts.items():
            self.register_buffer(name, part)
        self._names = tuple(weight.parts)
        self._spelling, self._k = PACKINGS[type(weight)].spelling(weight), weight.shape[-1]
        self._known: tuple[tuple[Tensor, ...], Any] = ((), None)

    def local(self) -> Packed:
        """What this process holds, around the buffers as they are now."""
        if torch.compiler.is_compiling():
            return packed.assemble(self._spelling, self._k, [getattr(self, name) for name in self._names])
        parts, weight = self._known
        if weight is None or not all(map(operator.is_, parts, self._buffers.values())):
            parts = tuple(getattr(self, name) for name in self._names)
            self._known = parts, (weight := packed.assemble(self._spelling, self._k, parts))
        return weight

    def operand(self) -> Any:
        """For `estoc.linear`."""
        return (
            self.local()
            if self._sharding is None
            else Share(self.local(), torch.Size(self.shape), *self._sharding)
        )

    @property
    def device(self) -> torch.device:
        return getattr(self, self._names[0]).device

    def extra_repr(self) -> str:
        return f"{packed.type_name(self.local())}, shape={tuple(self.shape)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Parts pass as integers, which `half()` and its like leave alone."""
        self._known = ((), None)
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.device)).dtype
        for name in self._names:
            part = getattr(self, name)
            bits = part.view(_INTEGERS[part.itemsize])
            if (moved := fn(bits)).dtype != bits.dtype:
                raise ArgumentError("type() would change a packed weight's parts; use to(dtype)")
            setattr(self, name, part if moved is bits else moved.view(part.dtype))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        facts = {"version": _VERSION, "format": self._spelling, "k": self._k, "parts": self._names}
        text = list(json.dumps(facts).encode())
        destination[prefix + FORMAT_KEY] = torch.tensor(text, dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """The state's own format wins. If it is this one, the parts stay where they are."""
        if prefix + FORMAT_KEY not in state:
            missing.append(prefix + FORMAT_KEY)
            return
        (found, keys), own = read(state, prefix), self.local()
        unexpected += [key for key in state if key.startswith(prefix) and key not in keys]
        if found.shape != own.shape:
            errors.append(f"{prefix[:-1]} is {tuple(found.shape)} in the checkpoint, not {tuple(own.shape)}")
        elif metadata.get("assign_to_params_buffers"):
            self._hold(found)
        elif outline(found) == outline(own):
            for name, part in found.parts.items():
                getattr(self, name).copy_(part)
        else:
            copies = [part.to(self.device, copy=True) for part in found.parts.values()]
            self._hold(packed.assemble(outline(found)[0], self._k, copies))


def outline(weight: Packed) -> tuple[Any, ...]:
    return PACKINGS[type(weight)].spelling(weight), *(
        (part.shape, part.dtype) for part in weight.parts.values()
    )


def read(state: Mapping[str, Any], prefix: str) -> tuple[Packed, list[str]]:
    """The weight that a `PackedWeight` left in a state dict, and its keys there."""
    name = prefix[:-1]
    try:
        facts = json.loads(bytes(state[prefix + FORMAT_KEY].tolist()))
        if facts["version"] != _VERSION:
            raise CheckpointError(
                f"{name}: its version is {facts['version']}, and this estoc reads {_VERSION}"
            )
        keys = [prefix + part for part in facts["parts"]]
        for key in set(keys) - state.keys():
            raise CheckpointError(f"{key}: it is missing")
        with blaming(name):
            weight = packed.assemble(facts["format"], facts["k"], [state[key] for key in keys])
            if weight.device.type != "meta":
                weight.check_scales() if isinstance(weight, Quantized) else weight.check()
    except CheckpointError:
        raise
    except (LookupError, TypeError, ValueError):
        raise CheckpointError(f"{prefix}{FORMAT_KEY}: it does not describe a packed weight") from None
    return weight, [*keys, prefix + FORMAT_KEY]
