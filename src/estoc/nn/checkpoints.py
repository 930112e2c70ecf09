"""Fill a model from a quantised checkpoint, whose weights are never made dense."""

import collections
import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from estoc.errors import CheckpointError, UnsupportedError
from estoc.formats import files, loading, saving
from estoc.formats.markers import Packing
from estoc.nn import conversion, experts, layers, weight
from estoc.nn.weight import PackedWeight
from estoc.ops.packed import PACKINGS

# Calibration for quantising activations and the key cache, which no value of a weight depends on.
_UNUSED = ("input_scale", "input_global_scale", "k_scale", "v_scale", "q_scale", "comfy_quant")


@contextlib.contextmanager
def empty_weights() -> Iterator[None]:
    """Modules made in the block have their parameters on "meta". Buffers, which may be computed, are real."""

    def emptied(module: Module, name: str, parameter: Parameter) -> Any:
        return None if parameter.is_meta else Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(emptied):
        yield


def load_model[Model: Module](
    model: Model,
    source: str | os.PathLike[str] | Mapping[str, Any],
    *,
    device: torch.device | str = "cpu",
    strict: bool = True,
    activations: str | None = None,
    **options: Any,
) -> Model:
    """Give `model` the tensors of a checkpoint, or of what `load_quantized` returned, on `device`.

    Layers with a quantised or sparse weight become `PackedLinear`, and the other linear ones `Linear`.
    gpt-oss's experts stay packed too.
    With `strict` off, tensors that have no place in the model are ignored, and so are missing ones that the
    model has values for.
    """
    conversion.check_model(model)
    if not isinstance(source, str | os.PathLike | Mapping):
        raise TypeError(f"source must be a path or a dict of tensors, not {type(source).__name__}")
    layers.checked(options)
    layers.read_activations(activations)
    state = _gathered(source if isinstance(source, Mapping) else _read(Path(source).expanduser()))
    groups = [each for group in _places(model) for each in _still_tied(model, group, state)]
    known = {name for group in groups for name in group}
    unexpected = [name for name in state if name not in known and name.rpartition(".")[2] not in _UNUSED]
    if strict and unexpected:
        hint = _prefix_hint(unexpected, known - state.keys())
        if hasattr(model, "save_pretrained"):
            hint += ". save_pretrained keeps a model's own names only with save_original_format=False"
        raise CheckpointError(
            f"{unexpected[0]}: the model has no place for it ({len(unexpected)} in all){hint}"
        )
    # Everything is checked before anything is changed.
    found = [(group, _find(model, group, state, strict)) for group in groups]
    taken: set[int] = set()
    for group, value in found:
        if value is not None:
            value = value.to(device) if isinstance(source, Mapping) else loading.off_the_file(value, device)
            _assign(model, group, _unshared(value, taken), activations, options)
    return conversion.convert(model.to(device), **options)


def _prefix_hint(unexpected: list[str], missing: set[str]) -> str:
    """A head, torch.compile or DistributedDataParallel puts one more name before all of a model's."""
    tails = {name.partition(".")[2]: name for name in missing}
    for name in unexpected:
        if own := tails.get(name) or (tail if (tail := name.partition(".")[2]) in missing else None):
            return f". The model calls {name} {own}; pass a dict with the keys renamed"
    return ""


def _read(path: Path) -> Mapping[str, Any]:
    """A saved state dict describes its own packed weights. In any other file they have to be recognised."""
    shards = files.read_shards(path)
    if any(saving.KEY not in shard.metadata and any(map(_is_format, shard.tensors)) for shard in shards):
        return loading.as_stored(path, shards)
    return loading.joined(path, shards, Packing())


def _is_format(key: str) -> bool:
    return key.split(".")[-2:] in ([name, weight.FORMAT_KEY] for name in ("weight", *experts.WEIGHTS))


def _gathered(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """With the parts that `state_dict` wrote for a packed weight put together again."""
    state = dict(tensors)
    for key in filter(_is_format, tensors):
        value, keys = weight.read(state, prefix := key.removesuffix(weight.FORMAT_KEY))
        for each in keys:
            del state[each]
        state[prefix[:-1]] = value
    return state


def _places(model: Module) -> list[list[str]]:
    """The names of what a checkpoint fills. Those that are tied are in one list."""
    groups = collections.defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, PackedWeight):
            groups[id(module)].append(path)
            continue
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                groups[id(tensor)].append(f"{path}.{name}" if path else name)
            elif tensor is not None and tensor.is_meta:
                rule = f"{path}.{name} is on meta, and is a buffer that checkpoints do not hold"
                raise UnsupportedError(rule, "a model made under estoc.nn.empty_weights()")
    return list(groups.values())


def _still_tied(model: Module, group: list[str], state: Mapping[str, Any]) -> list[list[str]]:
    """`group`, divided where the checkpoint has different values for it. Names that it lacks stay tied."""
    first = next((name for name in group if name in state), group[0])
    divided: dict[str, list[str]] = {}
    places: dict[tuple[Module, str], str] = {}
    for name in sorted(group, key=lambda name: name not in state):
        like = places.get(place := _owner(model, name), first)
        if name in state:
            like = next((each for each in divided if _are_equal(state[each], state[name])), name)
        if places.setdefault(place, like) != like:
            raise CheckpointError(f"{name}: it differs from {places[place]}, but the model has one for both")
        divided.setdefault(like, []).append(name)
    return list(divided.values())


def _are_equal(a: Any, b: Any) -> bool:
    if type(a) in PACKINGS or type(b) in PACKINGS:
        alike = type(a) is type(b) and weight.outline(a) == weight.outline(b) and a.shape == b.shape
        return alike and all(map(_are_equal, a.parts.values(), b.parts.values()))
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    # As bytes, for the sake of NaNs and 8-bit floats.
    pair = (each.detach().to(a.device).contiguous().view(-1).view(torch.uint8) for each in (a, b))
    return a.is_meta or torch.equal(*pair)


def _unshared(value: Any, taken: set[int]) -> Any:
    """What the model keeps apart must not change together, even if the source has it tied."""
    first = next(iter(value.parts.values())) if type(value) in PACKINGS else value
    if type(first) not in (Tensor, Parameter) or first.layout != torch.strided:
        return value
    if first.data_ptr() in taken:
        return loading.cloned(value)
    taken.add(first.data_ptr())
    return value


def _owner(model: Module, name: str) -> tuple[Any, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def _find(model: Module, group: list[str], state: Mapping[str, Any], strict: bool) -> Any:
    name = next((name for name in group if name in state), None)
    own = getattr(*_owner(model, name or group[0]))
    if name is None:
        if strict or own.device.type == "meta":
            raise CheckpointError(f"{group[0]}: the checkpoint does not have it")
        return None
    value, shape = state[name], tuple(own.shape)
    if isinstance(value, Tensor):
        if isinstance(own, PackedWeight):
            raise CheckpointError(f"{name}: it is dense, but the model's is packed; convert after loading")
        if value.is_floating_point() != own.is_floating_point() or (value.itemsize == 1 < own.itemsize):
            raise CheckpointError(f"{name}: it is {value.dtype}, but the model's is {own.dtype}")
    elif all(experts.takes(*_owner(model, each)) for each in group):
        shape = shape if isinstance(own, PackedWeight) else (shape[0], shape[2], shape[1])
    else:
        for each in group:
            layer, attribute = _owner(model, each)
            if attribute != "weight" or not (
                isinstance(own, PackedWeight) or conversion.is_dense_layer(layer)
            ):
                rule = f"{name} is packed, but {each} belongs to a {type(layer).__name__}, not a linear layer"
                raise UnsupportedError(
                    rule, "load_quantized's result with that entry dequantised, as the source"
                )
        shape = shape[::-1] if conversion.is_transposed(_owner(model, name)[0]) else shape
    if tuple(value.shape) != shape:
        raise CheckpointError(f"{name}: it has shape {tuple(value.shape)}, but the model's has {shape}")
    return value


def _assign(
    model: Module, group: list[str], value: Any, activations: str | None, options: dict[str, Any]
) -> None:
    owners = [_owner(model, name) for name in group]
    own = getattr(*owners[0])
    if not isinstance(value, Tensor):
        shared = PackedWeight(value, own.dtype, len(own.shape))
        for layer, attribute in owners:
            if experts.takes(layer, attribute):
                experts.give(layer, attribute, shared, options)
            else:
                conversion.make_packed(layer, shared, activations, options)
        return
    value = value.detach().to(own.dtype)
    value = Parameter(value, own.requires_grad) if isinstance(own, Parameter) else value
    for module, attribute in owners:
        setattr(module, attribute, value)
