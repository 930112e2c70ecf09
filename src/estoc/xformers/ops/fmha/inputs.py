"""The arguments of one attention call, and xFormers' rules for them."""

from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from estoc.errors import ArgumentError, UnsupportedError
from estoc.ops.attention_checks import require_tensor
from estoc.xformers.ops.fmha.attn_bias import ALL_BIASES, AttentionBias, LowerTriangularMaskWithTensorBias
from estoc.xformers.ops.fmha.parts import Sequences

_FLOATS = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))


@dataclass
class Inputs:
    query: Tensor
    key: Tensor
    value: Tensor
    attn_bias: Tensor | AttentionBias | None = None
    p: float = 0.0
    scale: float | None = None
    output_dtype: torch.dtype | None = None
    is_partial: bool = False

    @property
    def device(self) -> torch.device:
        return self.query.device

    @property
    def scale_float(self) -> float:
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale

    @property
    def bias_tensor(self) -> Tensor | None:
        bias = self.attn_bias
        if type(bias) is LowerTriangularMaskWithTensorBias:
            return bias._bias
        return None if bias is None or isinstance(bias, AttentionBias) else bias

    def get_output_dtype(self) -> torch.dtype:
        """Partial results are float32 at least, so that they are rounded only after the merge."""
        dtype = self.query.dtype
        return self.output_dtype or (torch.promote_types(dtype, torch.float32) if self.is_partial else dtype)

    def validate_inputs(self) -> None:
        """Runs on every call, so no message is built until a rule fails."""
        query, key, value = self.query, self.key, self.value
        if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
            for name in ("query", "key", "value"):
                require_tensor(name, getattr(self, name))
        q, k, v = query.shape, key.shape, value.shape
        dims, dtype = len(q), query.dtype
        if not (dims == len(k) == len(v) and 3 <= dims <= 5):
            raise ArgumentError(f"{self._each('shape')}: all must be BMK, BMHK or BMGHK")
        if not (dtype is key.dtype is value.dtype and dtype in _FLOATS):
            if key.dtype == value.dtype == torch.int32:
                raise UnsupportedError("key and value are quantised (int32)", f"key and value in {dtype}")
            raise ArgumentError(f"{self._each('dtype')}: all must have the same float type")
        if not query.device == key.device == value.device:
            raise ArgumentError(f"{self._each('device')}: all must be on the same device")
        same_heads = dims == 3 or (q[2] == k[2] == v[2] and q[-2] == k[-2] == v[-2])
        if not (same_heads and q[0] == k[0] == v[0] and k[1] == v[1] and q[-1] == k[-1]):
            raise ArgumentError(
                f"{self._each('shape')} do not fit together. "
                "Nothing is broadcast: for grouped queries, expand the heads of key and value"
            )
        if self.p != 0 and not (isinstance(self.p, Real) and 0 <= self.p <= 1):
            raise ArgumentError(f"p must be a number from 0 to 1, not {self.p!r}")
        if self.output_dtype is not None and self.output_dtype not in _FLOATS:
            raise ArgumentError(f"output_dtype must be a float type, not {self.output_dtype}")
        if self.attn_bias is not None:
            self._validate_bias(q, k[1])

    def _validate_bias(self, q: torch.Size, keys: int) -> None:
        kind = type(self.attn_bias)
        if kind in ALL_BIASES:
            if len(q) == 3 and issubclass(kind, Sequences):
                raise ArgumentError(f"attn_bias of type {kind.__name__} needs BMHK or BMGHK tensors, not BMK")
        elif issubclass(kind, AttentionBias):
            rule = f"attn_bias has type {kind.__name__}, which is not one of xFormers' own"
            raise UnsupportedError(rule, "the tensor from its materialize()")
        elif not issubclass(kind, Tensor):
            raise TypeError(f"attn_bias must be a tensor or an AttentionBias, not {kind.__name__}")
        if (bias := self.bias_tensor) is None:
            return
        if bias.shape != (shape := (q[0], *tuple(q)[2:-1], q[1], keys)):
            raise ArgumentError(
                f"attn_bias must have shape {list(shape)}, not {list(bias.shape)}; an expanded view will do"
            )
        if bias.dtype not in (self.query.dtype, torch.float32):
            raise ArgumentError(
                f"attn_bias must be float32 or {self.query.dtype} like query, not {bias.dtype}"
            )
        if bias.device != self.device:
            raise ArgumentError(f"attn_bias is on {bias.device}, but query is on {self.device}")

    def _each(self, attribute: str) -> str:
        found = (getattr(each, attribute) for each in (self.query, self.key, self.value))
        return "query {}, key {} and value {}".format(
            *(list(each) if attribute == "shape" else each for each in found)
        )
