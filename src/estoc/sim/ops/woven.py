"""The model of `estoc.device.woven`."""

import copy
import math
from dataclasses import replace
from typing import Any

from estoc.device import woven
from estoc.sim.ops import team
from estoc.sim.report import SimulationError
from estoc.sim.translate import models


@models(woven.load_for_team)
def load_for_team(
    tma: Any, row: Any, col: Any, barrier: Any, buffer: Any, line: Any, receivers: Any, run: int
) -> None:
    """A box lands in the order of the map's axes, so the first three are one axis of lines."""
    map, lines = tma.descriptor.map, copy.copy(tma.descriptor)
    counts = (int(row), int(line), map.block[2] // map.parts)
    if not map.woven or map.shape[1:3] != (2, run) or any(count % (2 * run) for count in counts):
        raise SimulationError(
            "invalid", f"row, line and length {counts} are not whole pairs of runs of {map}"
        )
    lines.map = replace(map, shape=(1, 1, math.prod(map.shape[:3]), map.shape[3]))
    lines.bits = lines.bits.reshape(lines.map.shape)
    team.load_for_team(tma._replace(descriptor=lines), (0, 0, row, col), barrier, buffer, line, receivers)
