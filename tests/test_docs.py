"""The manual's programs and commands run, its signatures are the real ones, and its links resolve."""

import inspect
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch

import estoc
from estoc import cli
from estoc.bench import trial
from estoc.cli import check
from estoc.ops import ahead

ROOT = Path(__file__).parent.parent
PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [body for kind, body in FENCED.findall(PAGES[page]) if kind == language]


def prose(page):
    return FENCED.sub("", PAGES[page])


def spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def commands():
    """Each `estoc ...` of a shell block, and those in the text that have flags and no placeholder."""
    found = []
    for page in sorted(PAGES):
        script = "".join(blocks(page, "sh")).replace("\\\n", " ")
        found += [line for line in re.split(r"\n| && ", script) if re.match(r"(\w+=\S+ )?estoc ", line)]
        found += [span for span in spans(page) if re.match(r"estoc \w+ .*--", span) and "SUITE" not in span]
    return list(dict.fromkeys(" ".join(line.partition(" #")[0].split()) for line in found))


@pytest.mark.parametrize(
    ("page", "index"),
    [(page, index) for page in sorted(PAGES) for index in range(len(blocks(page, "python")))],
)
def test_python_blocks_run(page, index, tmp_path, monkeypatch):
    program = blocks(page, "python")[index]
    if "import " not in program:  # a quotation
        assert any(program in file.read_text() for file in (ROOT / "src").rglob("*.py"))
        return
    monkeypatch.chdir(tmp_path)
    alone = {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
    }
    for name, value in alone.items() if "torch.distributed" in program else ():  # as torchrun sets them
        monkeypatch.setenv(name, value)
    if "from_pretrained" in program:
        hub = pytest.importorskip("transformers.utils.hub")
        try:
            hub.cached_file("openai-community/gpt2", "model.safetensors")
        except OSError as error:
            pytest.skip(f"the model cannot be had: {error}")
    Path("example.py").write_text(program)  # Triton reads a function's source from its file
    runpy.run_path(str(tmp_path / "example.py"), run_name="__main__")


@pytest.mark.parametrize("command", commands())
def test_commands_run(command, tmp_path, monkeypatch, capsys):
    """As with no GPU. `build` and `check` take minutes, so here they only read their flags."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for jobs in ("product_jobs", "attention_jobs"):
        monkeypatch.setattr(ahead, jobs, lambda *args: [])
    monkeypatch.setattr(trial, "skipped", lambda names, _: dict.fromkeys(names, trial.Outcome("skipped", "")))
    monkeypatch.setattr(check, "in_child", lambda function, args, seconds: function(*args))
    words = shlex.split(command)
    if "=" in words[0]:
        monkeypatch.setenv(*words.pop(0).split("="))
    monkeypatch.setattr(sys, "argv", words)
    with pytest.raises(SystemExit) as end:
        cli.main()
    text = "".join(capsys.readouterr())
    if words[1] in ("bench", "tune"):
        assert "a GPU of sm_80 or later" in text
    elif "--backend blackwell" in command and estoc.arch.triton_version() < (3, 9):
        assert "need Triton 3.9" in text
    else:
        assert end.value.code == 0, text


def test_signatures_are_the_real_ones():
    public = {name: getattr(estoc, name) for name in estoc.__all__}
    public |= {"Linear": estoc.nn.Linear, "PackedLinear": estoc.nn.PackedLinear}
    seen = set()
    for span in (span for page in PAGES for span in spans(page)):
        match = re.fullmatch(r"(?:estoc\.)?(\w+)\(((\w+), .*=.*)\)", span)
        if not match or match[1] not in public or "..." in span:
            continue
        real = inspect.signature(public[match[1]]).parameters
        if match[3] != next(iter(real)):  # a call, not a signature
            continue
        for name, written in inspect.signature(eval(f"lambda {match[2]}: None")).parameters.items():
            assert (written.kind, written.default) == (real[name].kind, real[name].default), (
                f"{name} in {span}"
            )
        seen.add(match[1])
    assert seen >= {"matmul", "linear", "quantize", "load_quantized", "convert", "load_model"}


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.is_file(), link
        assert not anchor or anchor in anchors(str(target.resolve().relative_to(ROOT.resolve()))), link


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if page != "README.md" and f"]({page})" not in PAGES["README.md"]] == []
