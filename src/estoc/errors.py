"""The exceptions that estoc adds to Python's and PyTorch's."""

import contextlib
from collections.abc import Iterator


class UnsupportedError(NotImplementedError):
    """A well-formed request that no kernel can serve. Names the rule and the nearest thing that works."""

    def __init__(self, rule: str, nearest: str) -> None:
        super().__init__(rule, nearest)
        self.rule = rule
        self.nearest = nearest

    def __str__(self) -> str:
        return f"{self.rule}. Nearest that works: {self.nearest}."


class ArgumentError(ValueError, RuntimeError):
    """Arguments that do not fit together. Also a RuntimeError, which is what PyTorch raises for them."""


class CheckpointError(ValueError):
    """A checkpoint that is damaged, or does not say how to read it. Names the tensor or the file."""


@contextlib.contextmanager
def blaming(tensor: str) -> Iterator[None]:
    """Report what is wrong inside the block as a fault of a checkpoint's `tensor`."""
    try:
        yield
    except ArgumentError as error:
        raise CheckpointError(f"{tensor}: {error}") from None
