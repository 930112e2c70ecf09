"""The examples run, and show what they say they do."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from support import has_gpu

FOLDER = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def example(name, *words):
        monkeypatch.setattr(sys, "argv", [name, *words])
        runpy.run_path(str(FOLDER / name), run_name="__main__")
        return capsys.readouterr().out

    return example


def numbers(text, start):
    line = next(line for line in text.splitlines() if line.startswith(start))
    return [float(each) for each in re.findall(r"\d+\.\d+", line)]


def test_builder(run):
    assert "Chosen: hopper" in run("builder.py")


def test_a_custom_epilogue(run):
    assert numbers(run("custom_epilogue.py"), "Largest")[0] < 1e-4


def test_training(run):
    text = run("training.py")
    assert numbers(text, "estoc") == pytest.approx(numbers(text, "stock"), rel=0.02)
    first, last = numbers(text, "LoRA")
    assert last < first / 2


def test_replacing_xformers(run):
    assert numbers(run("replace_xformers.py"), "Largest")[0] < 0.004


def test_a_pretrained_model(run):
    pytest.importorskip("transformers")
    try:
        text = run("quantized_llm.py", "--tokens=48", "--formats", "int8_row")
    except OSError as error:
        pytest.skip(f"the model cannot be had: {error}")
    assert has_gpu() or numbers(text, "dense")[2] < 0.002
    assert numbers(text, "int8_row")[0] == pytest.approx(numbers(text, "stock")[0], rel=0.05)
