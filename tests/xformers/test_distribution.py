"""The opt-in distribution, in processes of its own: diffusers looks for xFormers once, on import.

This folder has no __init__.py, so it never wins over a package named xformers.
"""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import estoc.xformers

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PACKAGE = ROOT / "packages" / "xformers"
PROJECT = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]


@pytest.fixture
def python(tmp_path):
    """Runs Python with the package on its path, and the metadata that installing it writes."""
    metadata = tmp_path / "{name}-{version}.dist-info".format(**PROJECT) / "METADATA"
    metadata.parent.mkdir()
    metadata.write_text("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n".format(**PROJECT))
    path = [HERE.parent, tmp_path, PACKAGE, ROOT / "src", *sys.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), "HF_HUB_OFFLINE": "1"}

    def run(*arguments):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_estoc_itself_provides_no_xformers():
    assert not list((ROOT / "src").glob("xformers*"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "xformers" not in str([project["dependencies"], project["optional-dependencies"]])


def test_the_metadata_has_the_version_of_the_interface():
    assert (PROJECT["name"], PROJECT["version"]) == ("xformers", f"{estoc.xformers.__version__}+estoc")


def test_the_usual_paths_lead_to_the_same_objects(python):
    program = """
import importlib, pkgutil, sys
import xformers.ops.fmha.flash, xformers.ops.unbind, xformers.version
from xformers._cpp_lib import _register_extensions
from xformers.ops.fmha.common import Inputs
from estoc.xformers import ops

_register_extensions()
for found in pkgutil.walk_packages(ops.__path__, "xformers.ops."):
    assert importlib.import_module(found.name) is importlib.import_module("estoc." + found.name), found.name
assert xformers.ops is ops and callable(ops.unbind) and Inputs is ops.fmha.Inputs
print(xformers.__version__, xformers.version.__version__, xformers._has_cpp_library)
"""
    assert python("-c", program).split() == ["0.0.35", "0.0.35", "True"]


def test_info(python):
    title, *lines = python("-m", "xformers.info").splitlines()
    rows = {line[:50].strip(): line[51:] for line in lines}
    assert title.startswith("xFormers 0.0.35")
    assert rows["memory_efficient_attention.cutlassF:"] == "available"
    assert rows["estoc.version:"] == estoc.__version__
    assert ("gpu.name:" in rows) == (rows["pytorch.cuda:"] == "available")


def test_diffusers_agrees_with_its_default_attention(python):
    pytest.importorskip("diffusers")
    assert python(HERE / "run_diffusers.py").strip() == "8 comparisons"
