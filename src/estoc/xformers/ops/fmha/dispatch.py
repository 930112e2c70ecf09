"""xFormers' switch for FlashAttention-3, which programs turn off to keep Hopper kernels from other GPUs.

estoc runs those on Hopper alone, so the setting is remembered and changes nothing.
"""

_switch = {"fa3": True}


def _set_use_fa3(use_flash_attention3: bool) -> None:
    _switch["fa3"] = use_flash_attention3


def _get_use_fa3() -> bool:
    return _switch["fa3"]
