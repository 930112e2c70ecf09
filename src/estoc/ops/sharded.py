"""Sharding rules for DTensors. Each rank computes its share, and DTensor does all the communication.

Every axis of every tensor has a label, as in einsum. Each dimension of the mesh splits one label, or none.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from estoc.errors import ArgumentError
from estoc.fmha.request import Operands, Settings
from estoc.ops.lowering import Form
from estoc.ops.packed import Share

Labels = Sequence[str | None]


@dataclass(frozen=True)
class _Split:
    mesh: Any
    labels: list[str | None]  # for each of the mesh's dimensions

    def placements(self, labels: Labels, otherwise: Any) -> list[Any]:
        """`otherwise` is for where the mesh splits a label that is not among these."""
        return [
            Replicate() if label is None else Shard(labels.index(label)) if label in labels else otherwise
            for label in self.labels
        ]

    def local(self, tensor: Any, labels: Labels, summed: str | None = None) -> Tensor:
        """This rank's share. If `summed` is split, every rank gets the whole gradient."""
        wanted = self.placements(labels, Replicate())
        of_gradient = [
            Replicate() if label == summed else placement
            for label, placement in zip(self.labels, self.placements(labels, Partial()), strict=True)
        ]
        return tensor.redistribute(self.mesh, wanted).to_local(grad_placements=of_gradient)

    def whole(self, local: Tensor, labels: Labels, shape: Sequence[int]) -> Tensor:
        strides, step = [0] * len(shape), 1
        for axis in _fastest_first(local):
            strides[axis], step = step, step * shape[axis]
        placements = self.placements(labels, Partial())
        return DTensor.from_local(
            local, self.mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
        )

    def rank_along(self, *labels: str) -> int:
        rank = 0
        for dim, label in enumerate(self.labels):
            if label in labels:
                rank = rank * self.mesh.size(dim) + self.mesh.get_local_rank(dim)
        return rank


def _fastest_first(local: Tensor) -> list[int]:
    """A result is contiguous, or is attention's with its rows before its heads."""
    return list(range(local.dim()))[::-1] if local.is_contiguous() else [3, 1, 2, 0]


def _split_label(placement: Any, labels: Labels) -> str | None:
    return labels[placement.dim] if type(placement) is Shard else None


def _broadcasting(shape: Sequence[int], labels: Labels, sizes: dict[Any, int]) -> list[str | None]:
    """The labels of a tensor that is broadcast to axes with these."""
    own = list(labels)[len(labels) - len(shape) :]
    return [label if size == sizes[label] else None for label, size in zip(own, shape, strict=True)]


class _Zero(torch.autograd.Function):
    """An addend on the ranks that do not add it, where it still gets its gradient."""

    @staticmethod
    def forward(ctx: Any, addend: Tensor) -> Tensor:
        return torch.zeros_like(addend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def product(
    multiply: Callable[[tuple[Any, ...]], Tensor], form: Form, inputs: Sequence[Any], shape: Sequence[int]
) -> Tensor:
    """`multiply` takes the local inputs, and `shape` is that of the whole result."""
    a, b, *addends = inputs
    for name, each in zip(form.names, inputs, strict=True):
        if not isinstance(each, DTensor | Share):
            raise ArgumentError(f"{name} must be a DTensor, as another argument is")
        if each.device_mesh != a.device_mesh:
            raise ArgumentError(f"{name} and {form.names[0]} are on different meshes")
    rank = max(len(a.shape), len(b.shape), 2) - 2
    batch = [f"batch {axis}" for axis in range(rank)]
    result = batch + ["m"] * (len(a.shape) > 1) + ["n"] * (len(b.shape) > 1)
    sizes = {**dict(zip(result, shape, strict=True)), "k": a.shape[-1]}
    a_labels = _broadcasting(a.shape, [*batch, "m", "k"], sizes)
    b_labels = _broadcasting(
        b.shape, [*batch, "n", "k"] if form.transposed or len(b.shape) == 1 else [*batch, "k", "n"], sizes
    )
    # The second operand is taken for the weight, which stays where it is. A packed one cannot be moved.
    chosen = []
    for ours, theirs in zip(b.placements, a.placements, strict=True):
        label = _split_label(ours, b_labels) or _split_label(theirs, a_labels)
        chosen.append(None if isinstance(b, Share) and label == "k" and not ours.is_shard() else label)
    split = _Split(a.device_mesh, chosen)
    weight = b.local if isinstance(b, Share) else split.local(b, b_labels)
    added = [split.local(each, _broadcasting(each.shape, result, sizes), "k") for each in addends]
    if split.rank_along("k"):
        added = [_Zero.apply(each) for each in added]
    return split.whole(multiply((split.local(a, a_labels), weight, *added)), result, shape)


def attention(attend: Callable[..., Any], operands: Operands, settings: Settings) -> tuple[Any, ...]:
    """Split by heads or by batch, where q is. Tensors that are not DTensors are the same on every rank."""
    q: Any = operands.q
    if not isinstance(q, DTensor):
        raise ArgumentError("q must be a DTensor, as another argument is")
    mesh = q.device_mesh
    axes = ["batch", "head", "row", "dim"] if settings.heads_first else ["batch", "row", "head", "dim"]
    sizes = dict(zip(axes, q.shape, strict=True))
    # A rank's query heads must find their own key heads there, and indices speak of the whole batch.
    indexed = any(each is not None for each in operands[5:9])
    room = {"head": operands.k.shape[axes.index("head")], "batch": 1 if indexed else sizes["batch"]}
    chosen: list[str | None] = []
    for dim, placement in enumerate(q.placements):
        label = _split_label(placement, axes)
        if label in room and room[label] % mesh.size(dim) == 0:
            room[label] //= mesh.size(dim)
            chosen.append(label)
        else:
            chosen.append(None)
    split, scores = _Split(mesh, chosen), ["batch", "head", "row"]

    def local(tensor: Any, labels: Labels) -> Any:
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
        return split.local(tensor, labels)

    shares: list[Any] = [local(each, axes) for each in operands[:3]]
    bias, sinks = operands.bias, operands.sinks
    shares.append(None if bias is None else local(bias, _broadcasting(bias.shape, [*scores, "dim"], sizes)))
    shares.append(None if sinks is None else local(sinks, ["head"]))
    shares += [each.full_tensor() if isinstance(each, DTensor) else each for each in operands[5:]]
    seen = Operands(*shares)
    if seen.seed is not None:  # or every share would drop the same weights
        seen = seen._replace(seed=seen.seed + (split.rank_along("batch", "head") << 32))
    out, lse = attend(seen, settings, True)[:2]
    whole = split.whole(out, axes, (*q.shape[:3], operands.v.shape[3]))
    return whole, split.whole(lse, scores, [sizes[label] for label in scores])
