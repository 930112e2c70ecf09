"""Which accesses are known to have ended before which, by vector clocks.

A race is reported when nothing orders two accesses, whether or not this run's schedule made them collide.
"""

import math
from dataclasses import dataclass, field

from estoc.sim.report import Site, current_site, quote

UNFINISHED = math.inf


class Timeline:
    """Something whose events are numbered: a role's steps, or a barrier's phases."""

    __slots__ = ()


class Clock(dict[Timeline, int]):
    """For each timeline, the last event that the holder knows to have happened."""

    def join(self, other: "Clock") -> None:
        known = self.get
        for timeline, time in other.items():
            if known(timeline, 0) < time:
                self[timeline] = time

    def follows(self, access: "Access") -> bool:
        return self.get(access.timeline, 0) >= access.time


@dataclass(slots=True, eq=False)
class Access:
    """A read or a write, which ends at `time` on `timeline`. An asynchronous one is told that later."""

    what: str
    who: str
    timeline: Timeline
    time: float = UNFINISHED
    asynchronous: bool = False
    site: Site = field(default_factory=current_site)

    def __str__(self) -> str:
        return f"the {self.what} by {self.who} at{quote(self.site)}"
