"""The one cache of all that depends only on a call's shapes, strides, types and options."""

from collections.abc import Callable
from typing import Any

from estoc.runtime import executor

_REMEMBERED = 4096
plans: dict[tuple[Any, ...], Any] = {}


def remember[Plan](key: tuple[Any, ...], make: Callable[..., Plan], *arguments: Any) -> Plan:
    """Make a plan, and keep it unless its key is empty. A plan must keep no tensor alive."""
    executor.check_not_traced()
    plan = make(*arguments)
    if len(plans) >= _REMEMBERED:
        for stale in list(plans)[: _REMEMBERED // 4]:
            plans.pop(stale, None)
    if key:
        plans[key] = plan
    return plan


def forget() -> None:
    """Plan every call afresh."""
    plans.clear()
