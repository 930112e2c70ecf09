"""DTensors, on two gloo ranks."""

import os
import subprocess
import sys
from pathlib import Path


def test_two_ranks(tmp_path):
    command = [sys.executable, Path(__file__).with_name("two_ranks.py"), tmp_path / "meeting"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
