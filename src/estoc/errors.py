"""The exceptions that estoc adds to Python's and PyTorch's."""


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
