"""unsloth calls into this module to see whether xFormers' compiled extension loads."""


def _register_extensions() -> None:
    """Succeeds: estoc has no extension to load."""
