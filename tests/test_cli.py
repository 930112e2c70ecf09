"""The command line, as people type it."""

import json
import sys

import pytest
from support import has_gpu

import estoc
from estoc import cli
from estoc.ops import call

SMALL = ["--m=96", "--n", "136", "--k=2048", "--iterations=0"]


@pytest.fixture
def run(monkeypatch, capsys):
    def command(*words):
        monkeypatch.setattr(sys, "argv", ["estoc", *map(str, words)])
        with pytest.raises(SystemExit) as end:
            cli.main()
        return end.value.code, "".join(capsys.readouterr())

    return command


def test_gemm_with_its_defaults(run):
    code, text = run("gemm")
    assert code == 0 and "256x256x16384" in text and "Disposition: Passed" in text
    assert ("GFLOPS" in text) == has_gpu()
    assert ("No speed was measured" in text) != has_gpu()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--decomposition=dp", "Decomposition_mode=DataParallel"),
        ("--decomposition=Split-K --splits=4", "Split_count=4"),
        ("--splits=2", "Decomposition_mode=SplitK (asked for: Heuristic)"),
        ("--decomposition stK --tile 64x32x64 --cluster_m=1", "Decomposition_mode=StreamK"),
        ("--decomposition= --reduction=N", "Reduction_mode=Nondeterministic"),
        ("--alpha=0.3 --beta=-1.7 --dtype bf16 --out-dtype bf16 --layout nt", "hopper"),
        ("--cluster_m=2 --cluster_n=1", "Cluster shape: 2x1"),
        ("--preferred_cluster_m=4 --preferred_cluster_n=4 --fallback_cluster_m=2", "Cluster shape: 2x1"),
        ("--arch sm_86", "portable"),
        ("--k=0 --beta=2", "portable"),
        ("--cluster-m=2 --out_dtype=f16", "Cluster shape: 2x1"),
        ("-M 40 --N=72 --backend=Portable --dtype=f32 --precision=TF32", "40x72x2048"),
    ],
)
def test_gemm_takes_example_74s_flags(run, flags, expected):
    code, text = run("gemm", "--arch=90a", *SMALL, *flags.split())
    assert code == 0 and expected in text and "Disposition: Passed" in text


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--dtype=bf16 --dtype-b=nvfp4 --beta=2", "Kernel"),
        ("--dtype=mxfp6:e3m2 --dtype-b=f16 --layout=TNT", "Kernel"),
        ("--dtype=e4m3 --dtype-b=e5m2 --layout=NT --fast-accum", "Kernel"),
        ("--dtype=int8 --dtype-b=uint8 --alpha=3 --beta=-2", "Kernel"),
        ("--dtype=fp8_group --dtype-b=fp8_block", "Kernel"),
        ("--dtype=sparse_bf16", "Kernel"),
        ("--dtype=sparse_int8_row --beta=1", "Kernel"),
        ("--dtype=f32 --precision=bf16x9", "as bf16x9"),
    ],
)
def test_gemm_takes_every_format(run, flags, expected):
    code, text = run("gemm", "--arch=90a", "--m=40", "--n=72", "--k=512", "--iterations=1", *flags.split())
    assert code == 0 and expected in text and "Disposition: Passed" in text


def test_gemm_fails_on_a_wrong_result(run, monkeypatch):
    monkeypatch.setattr(call.Call, "run", lambda self, inputs, floats, out: out.zero_())
    code, text = run("gemm", *SMALL)
    assert code == 1 and "Disposition: Failed" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("gemm --decomposition=fast", "Heuristic, SplitK, StreamK, DataParallel"),
        ("gemm --layout=XY", "layout is 2 or 3 letters"),
        ("gemm --dtype=f17", "--dtype: 'f17' is not a type"),
        ("gemm --dtype=float64 --out-dtype=float64", "no GPU kernel for torch.float64"),
        ("gemm --arch=sm_75", "Nearest that works: sm_80"),
        ("gemm --arch=sm_90a --tile=128x200x64", "Nearest that works: tile="),
        ("explain --plot=missing/work.png", "not a file in an existing folder"),
        ("tune 16x4096", "like 16x4096x4096"),
        ("gemm --dtype=sparse_nvfp4", "nvfp4 has them along K"),
        ("gemm --precision=tf32", "is for float32 operands"),
        ("gemm --dtype=int4", "no GPU kernel for torch.int4"),
        ("gemm --dtype-b=float4_e2m1fn_x2", "no GPU kernel for torch.float4"),
        ("gemm --arch=8.0;9.0", "give one target"),
        ("gemm --arch=H100", "`estoc info` lists the GPUs"),
        ("gemm --m=1000000 --n=1000000 --k=1000000", "Nearest that works: smaller sizes"),
        ("explain --m=99999999999999999999", "too large"),
        ("attention --dtype=int8", "takes f16, bf16 or f32"),
        ("attention --queries=999999999999", "Nearest that works: smaller sizes"),
        ("attention --queries=8 --heads=3 --kv_heads=2", "does not divide"),
        ("build --arch=8.6 --dtype=bf16, --precision=tf32", "add f32 to --dtype"),
        ("bench everything", "there is no suite 'everything'"),
    ],
)
def test_bad_flags_say_why(run, words, message):
    code, text = run(*words.split())
    assert code == 2 and message in text


def test_explain_draws_each_decomposition(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    code, text = run("explain", "--m=1000", "--n=2100", "--k=4096", "--arch=sm_90a", "--plot=~/work.svg")
    assert code == 0 and "Chosen: hopper" in text
    picture = (tmp_path / "work.svg").read_text()
    assert all(name in picture for name in ("data_parallel", "split_k", "stream_k"))


def test_info_lists_every_target(run):
    code, text = run("info")
    assert code == 0 and "sm_121a" in text and "Cache:" in text


def test_version(run):
    assert run("--version") == (0, f"estoc {estoc.__version__}\n")


@pytest.mark.gpu
def test_tune_keeps_its_winners(run, tmp_path, monkeypatch):
    monkeypatch.setenv("ESTOC_CACHE_DIR", str(tmp_path))
    code, text = run("tune", "8,200x512x2048", "--dtype-b=nvfp4", "--bias", "--candidates=3")
    assert code == 0 and text.count("the best of 3") == len(list(tmp_path.glob("tuned/*.json"))) == 2


@pytest.mark.gpu
def test_bench_writes_its_table_json_and_chart(run, tmp_path):
    code, text = run(
        "bench", "any", "deep", "--count=2", "--json", tmp_path / "b.json", "--plot", tmp_path / "b.png"
    )
    results = json.loads((tmp_path / "b.json").read_text())["results"]
    assert code == 0 and "Geomean" in text and (tmp_path / "b.png").stat().st_size
    assert [result["suite"] for result in results] == ["any", "any", "deep", "deep"]
    assert all("estoc" not in result["wrong"] for result in results)
