"""What an epilogue does beyond adding, as the builder sees it. The functions are in `functions.py`."""

from dataclasses import dataclass
from typing import Any

PLAIN = ("relu", "gelu", "gelu_tanh", "silu")
GATED = ("swiglu", "geglu", "geglu_tanh", "swiglu_clamped")

# A weight in two halves reaches the tensor cores in alternate runs of this many rows from each. An
# accumulator has rows, and columns, that are this far apart in one thread.
RUN = 8


@dataclass(frozen=True)
class Activation:
    """out = function(scales * sums + biases, *extras) + residuals, which are the addends in that order.

    A gated function takes a gate and an up, which are two sums along `axis`. So the sums, the scales and
    the biases are twice as long as the output there.
    """

    function: Any = None  # a name, or a jit function
    scales: int = 0
    biases: int = 0
    extras: int = 0
    interleaved: bool = False  # each gate lies before its up; otherwise all gates come first
    axis: int = 1

    @property
    def gated(self) -> bool:
        return isinstance(self.function, str) and self.function in GATED

    @property
    def woven(self) -> bool:
        """Whether the mainloop must fetch the weight's rows out of order."""
        return self.gated and not self.interleaved

    @property
    def before(self) -> int:
        """How many addends have the shape of the sums."""
        return self.scales + self.biases

    def pairing(self, axis: int) -> int:
        """Sums for each output along `axis`."""
        return 2 if self.gated and axis == self.axis else 1

    def __str__(self) -> str:
        name = getattr(self.function, "__name__", self.function or "scaled")
        return "interleaved " * self.interleaved + name
