"""One random call: its choices, its tensors among NaNs, and the comparison of its results.

A call belongs to a chunk. What selects a binary is a `trait`, which the whole chunk shares; the rest is
drawn for each call. The family, the chunk, the seed and the device settle everything.
"""

import contextlib
import math
import random
from unittest import mock

import torch

import estoc

BAND = 4096  # bytes on each side of a tensor
POISON = 0xFF  # NaN in every float type
STYLES = ("dense", "padded", "odd", "stepped")
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Draw:
    def __init__(self, family, chunk, seed, device):
        self.family, self.chunk, self.device = family, chunk, device
        self.simulated, self.large = device == "cpu", seed % 4 == 0
        self.random = random.Random(f"{family} {chunk} {seed}")
        self.call = "(not made yet)"
        self._inputs, self._outputs = [], []
        torch.manual_seed(self.random.getrandbits(63))

    def trait(self, name, *options):
        """Any run of chunks takes the options in turn, in an order of this trait's own."""
        turn, place = divmod(self.chunk, len(options))
        return random.Random(f"{self.family} {name} {turn}").sample(options, len(options))[place]

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, share):
        return self.random.random() < share

    def size(self, most):
        """From 1 to `most`, often at the edge of a tile."""
        size = int((most + 1) ** self.random.uniform(0.75 if self.large else 0, 1))
        if size > 32 and self.chance(0.3):
            size = round(size / 64) * 64 + self.pick(-1, 0, 0, 1)
        return min(size, most)

    def sizes(self, most, fits):
        sizes = [self.size(each) for each in most]
        while not fits(*sizes):
            index = self.random.randrange(len(sizes))
            sizes[index] = -(-sizes[index] // 2)
        return sizes

    def integers(self, *shape, dtype, top=4):
        """Small enough that their sums are exact in any order."""
        values = torch.randint(-top * (dtype != torch.uint8), top + 1, shape, device=self.device)
        return (values.float() if dtype.is_floating_point else values).to(dtype)

    def normal(self, *shape, dtype):
        return torch.randn(shape, device=self.device).to(dtype)

    def among(self, table, *shape):
        """Entries of a small table on the CPU, in any type."""
        places = torch.randint(len(table), (math.prod(shape),), device=self.device)
        return _bits(table).to(self.device)[places].view(table.dtype).view(shape)

    def place(self, values, style="dense", order=None, written=False):
        """`values` in a view with NaN all around. `order` has the axes from the slowest to the fastest.

        Lines are "dense", "padded" to start on 16 bytes, "odd" to start anywhere, or "stepped" with gaps.
        """
        vector, strides = 16 // values.itemsize, [0] * values.dim()
        step = self.pick(2, 3) if style == "stepped" else 1
        for axis in reversed(order or range(values.dim())):
            strides[axis] = step
            step *= max(1, values.shape[axis])
            if style == "padded":
                step += -step % vector + vector * self.pick(0, 0, 1, 5)
            elif style != "dense":
                step += self.pick(0, 1, 2, 3)
        skip = self.random.randrange(vector) if style in ("odd", "stepped") else vector * self.pick(0, 1, 3)
        raw, view = _surround(values, strides, skip)
        _bits(view).copy_(_bits(values))
        self._outputs.append((raw, view)) if written else self._inputs.append((raw, raw.clone()))
        return view

    def run(self, function, *args, **kwargs):
        """Whatever the function allocates lies between bands too, and starts as NaN."""
        given = [*map(_describe, args), *(f"{name}={_describe(each)}" for name, each in kwargs.items())]
        self.call = f"{function.__name__}({', '.join(given)})"
        makers = [(torch, name) for name in ("empty", "empty_like", "empty_strided")]
        makers += [(torch.Tensor, "new_empty"), (torch._C._dynamo.guards, "_empty_strided_cuda")]
        with contextlib.ExitStack() as patches:
            for owner, name in makers:
                patches.enter_context(mock.patch.object(owner, name, _guarded(getattr(owner, name))))
            patches.enter_context(mock.patch.object(Draw, "running", self))
            return function(*args, **kwargs)

    running = None  # plans keep their allocators, which must therefore look the draw up

    def check_memory(self):
        """Call it last: it wipes the outputs."""
        for _, view in self._outputs:
            _bits(view.detach()).fill_(-1)
        faults = [(raw != POISON).any() for raw, _ in self._outputs]
        faults += [(raw != before).any() for raw, before in self._inputs]
        names = [f"around the output {_describe(view)}" for _, view in self._outputs]
        names += [f"in or around input {index}" for index in range(len(self._inputs))]
        written = [name for name, bad in zip(names, torch.stack(faults).tolist(), strict=True) if bad]
        assert not written, f"memory was written {'; '.join(written)}"


def _bits(tensor):
    return tensor.view(_BITS[tensor.itemsize])


def _surround(like, strides, skip=0):
    """Poisoned bytes, and a tensor among them that autograd does not know for a view."""
    span = 1 + sum(max(0, size - 1) * step for size, step in zip(like.shape, strides, strict=True))
    size = 2 * BAND + (skip + span) * like.itemsize
    raw = torch.full((size,), POISON, dtype=torch.uint8, device=like.device)
    tensor = raw[: like.itemsize].view(like.dtype).detach()
    return raw, tensor.data.set_(raw.untyped_storage(), BAND // like.itemsize + skip, like.shape, strides)


def _guarded(make):
    def guarded(*args, **kwargs):
        made, draw = make(*args, **kwargs), Draw.running
        if not draw or made.is_meta or made.device.type != draw.device or not made.numel():
            return made
        raw, tensor = _surround(made, made.stride())
        draw._outputs.append((raw, tensor))
        return tensor

    return guarded


def _describe(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_describe(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, estoc.Quantized):
        return f"{value.format}{list(value.shape)} of {_describe(value.parts)}"
    if not isinstance(value, torch.Tensor):
        return getattr(value, "__name__", None) or repr(value)
    dtype = str(value.dtype).removeprefix("torch.")
    return f"{dtype}{list(value.shape)}:{value.stride()}+{value.data_ptr() % 16}"


def assert_within(result, exact, slack=0.0, name="the result"):
    """Each element is the rounding of a number within `slack` of float64's. NaN never passes."""
    assert result.shape == exact.shape, f"{name} has shape {tuple(result.shape)}, not {tuple(exact.shape)}"
    result, exact = result.detach(), exact.detach()
    low, high = ((exact + sign * slack).to(result.dtype) for sign in (-1, 1))
    wrong = ~((low <= result) & (result <= high))
    if wrong.any():
        places = wrong.nonzero()
        first, box = tuple(places[0].tolist()), (places.amin(0).tolist(), places.amax(0).tolist())
        excess = float(((result - exact).abs() / slack)[wrong].max())
        raise AssertionError(
            f"{name} has {len(places)} of {wrong.numel()} wrong, from {box[0]} to {box[1]}, by up to "
            f"{excess:.3g} slacks; at {first}, {result[first].item()} for {exact[first].item()}"
        )
