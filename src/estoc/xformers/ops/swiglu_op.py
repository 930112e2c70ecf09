"""The gated feed-forward block, with xFormers' parameter names so that its checkpoints load."""

from torch import Tensor, nn


class SwiGLU(nn.Module):
    """`w3(silu(w1(x)) * w2(x))`. Packed, w1 and w2 are the two halves of `w12`."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None,
        out_features: int | None = None,
        bias: bool = True,
        *,
        _pack_weights: bool = True,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.hidden_features = hidden = hidden_features or in_features
        self.out_features = out_features or in_features
        self.w12 = nn.Linear(in_features, 2 * hidden, bias) if _pack_weights else None
        if not _pack_weights:
            self.w1, self.w2 = (nn.Linear(in_features, hidden, bias) for _ in range(2))
        self.w3 = nn.Linear(hidden, self.out_features, bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = (self.w1(x), self.w2(x)) if self.w12 is None else self.w12(x).chunk(2, -1)
        return self.w3(nn.functional.silu(gate) * up)
