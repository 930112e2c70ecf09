"""What importing estoc costs, and what it needs installed. Times follow from the modules that load."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import estoc

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def imported_by(program):
    """The modules that `program` adds to a fresh interpreter's."""
    start = f"import sys; sys.path[:0] = {sys.path!r}; before = set(sys.modules)"
    script = f"{start}\n{program}\nprint(*set(sys.modules) - before, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stderr.split())


def packages(modules):
    return {name.partition(".")[0] for name in modules} - sys.stdlib_module_names


def test_importing_estoc_loads_nothing_else():
    assert {name for name in imported_by("import estoc") if packages([name])} == {"estoc"}


def test_help_loads_nothing_heavy():
    program = """
from estoc.cli import app
for words in [[], *([each.callback.__name__] for each in app.registered_commands)]:
    assert app([*words, "--help"], standalone_mode=False) == 0
"""
    heavy = {"torch", "triton", "numpy", "cuda", "safetensors", "rich", "matplotlib"}
    assert not packages(imported_by(program)) & heavy


@pytest.mark.parametrize("modules", ["estoc.__main__", "estoc.bench.suites, estoc.__main__"])
def test_a_command_leaves_no_noise_at_exit(modules):
    command = [sys.executable, "-c", f"import {modules}", "build", "--arch", "7.5"]
    done = subprocess.run(command, cwd=ROOT / "src", capture_output=True, text=True, check=True)
    assert "leaked" not in done.stderr


def test_no_public_name_touches_cuda():
    program = """
import estoc, estoc.xformers.ops, torch
for name in dir(estoc):
    getattr(estoc, name)
assert not torch.cuda.is_initialized() and estoc.sim.SimulationError
"""
    assert "estoc.runtime.driver" not in imported_by(program)


def test_every_import_is_a_declared_dependency():
    found = set()
    for file in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                found |= {each.name for each in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found.add(node.module)
    declared = {each.partition(">")[0].removesuffix("-bindings") for each in PROJECT["dependencies"]}
    assert packages(found) - {"estoc", "matplotlib", "transformers"} == declared


def test_the_version_is_the_same_everywhere():
    newest = next(line for line in (ROOT / "CHANGELOG.md").read_text().splitlines() if line.startswith("## "))
    assert PROJECT["version"] == estoc.__version__ == newest.removeprefix("## ")
