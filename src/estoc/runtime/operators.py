"""`torch.library` operators that cost a compiled graph one trip through the dispatcher.

`torch.library.custom_op` makes two, each into Python, with several wrappers on the way.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch._C import DispatchKey, DispatchKeySet

from estoc.errors import UnsupportedError

_library = torch.library.Library("estoc", "FRAGMENT")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)


def define(
    name: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    remember: Callable[..., None] | None = None,
    schema: str | None = None,
) -> None:
    """`torch.ops.estoc.<name>`, which changes no input. Its schema defaults to `run`'s annotations."""
    qualified = f"estoc::{name}"

    def refuse(ctx: Any, *grads: Any) -> None:
        raise RuntimeError(f"{qualified} has no derivative")

    _library.define(name + (schema or torch.library.infer_schema(run, mutates_args=())), tags=_TAGS)
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, refuse_batch, "Batched")
    torch.library.register_fake(qualified, fake, lib=_library)
    torch.library.register_autograd(qualified, backward or refuse, setup_context=remember, lib=_library)
    usual = torch.library.get_kernel(qualified, "AutogradCPU")  # one kernel serves all devices

    def enter(keys: DispatchKeySet, *arguments: Any) -> Any:
        tracked = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
        if tracked or not _is_plain(keys.raw_repr()):
            return usual.call_boxed(keys, *arguments)
        return run(*arguments)

    for key in ("AutogradCPU", "AutogradCUDA"):
        _library.impl(name, enter, key, with_keyset=True)


def refuse_batch(*arguments: Any) -> NoReturn:
    rule = "estoc's kernels take no batch of gradients, as is_grads_batched and vectorize make"
    raise UnsupportedError(rule, "one backward pass for each") from None


@functools.cache
def _is_plain(bits: int) -> bool:
    """Whether the device's kernel comes next: no tracer, mode or lazy sign has to see the call first."""
    keys = DispatchKeySet.from_raw_repr(bits) & torch._C._after_autograd_keyset
    return keys.remove(DispatchKey.ADInplaceOrView).highestPriorityTypeId() in (
        DispatchKey.CPU,
        DispatchKey.CUDA,
    )
