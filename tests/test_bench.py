"""The benchmarks' own parts, which would otherwise first run on a GPU."""

import contextlib

import pytest
import torch

import estoc
from estoc import arch
from estoc.bench import attention, decoding, formats, gated, harness, peers, timing, training
from estoc.bench.shapes import Shape
from estoc.ops import rehearsal
from estoc.runtime import cache

PRODUCTS = {name: suite for name, suite in formats.SUITES.items() if isinstance(suite, formats.Products)}
ON_THE_CPU = (harness.OURS, "bf16 cuBLAS", "cuBLAS FP32", "torch._int_mm", "other 4-bit: dequantise + cuBLAS")


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_suites_check_passes_right_outputs_and_no_others(name):
    suite = PRODUCTS[name]
    for types in suite.types.split():
        case = suite.case(Shape(24, 128, 512), types, "cpu")
        inputs = case.make_inputs()
        for rival in case.rivals.keys() & ON_THE_CPU:
            entry = case.rivals[rival](*inputs)
            output = entry.call(*map(timing._clone, entry.arguments))
            assert entry.is_right(output)
            output[3, 5] += output.abs().max() // 8
            assert not entry.is_right(output)
    assert [case.label for case in suite(1, None)] == [case.label for case in suite(1, None)]


@pytest.mark.parametrize("name", ["fp8", "fp8_block", "int8_row", "mxfp8", "mxfp6", "mxfp4", "nvfp4"])
def test_the_check_of_quantising(name):
    case = formats.quantising_case(256, 1024, name, "cpu")
    (tensor,) = case.make_inputs()
    entry = case.rivals[harness.OURS](tensor)
    assert entry.is_right(entry.call(*entry.arguments))
    assert not entry.is_right(estoc.quantize(tensor.roll(1), name))


def test_a_group_of_peers_counts_as_its_fastest():
    times = {harness.OURS: 2.0, "a": 3.0, "b: one": 8.0, "b: other": 4.0}
    assert harness.Result("", "", 0, "", times, [], {}, 0).ratios() == {"a": 1.5, "b": 2}


def test_a_peer_that_refuses_is_recorded(monkeypatch):
    def refuse(*inputs):
        raise RuntimeError("no such kernel\nand more")

    monkeypatch.setattr(torch.cuda, "synchronize", contextlib.nullcontext)
    suite = formats.Products("bf16*bf16", None, 1, {"fine": peers.bf16, "unwilling": refuse}, host=True)
    with estoc.simulate("sm_80"):
        case = suite.case(Shape(1, 8, 8), "bf16*bf16", "cpu")
        monkeypatch.setattr(timing, "host_microseconds", lambda call: 1.0)
        result = harness.measure("host", case, 1)
    assert (result.refused, result.wrong, result.ratios()) == (
        {"unwilling": "no such kernel"},
        [],
        {"fine": 1},
    )


@pytest.mark.compiles
def test_a_rehearsal_compiles_the_kernels_of_peers_too():
    case = PRODUCTS["fp4-decode"].case(Shape(8, 512, 1024), "bf16*mxfp4")
    launches = rehearsal.launches_of([case.rehearse], arch.Machine.typical(arch.resolve("sm_90a")))
    launches = [launch for launch in launches if launch.kernel is peers._dot_scaled]
    rehearsal.compile_all(launches)
    assert len(launches) == 2 and all("wgmma" in cache.binary_for(launch).ptx for launch in launches)


def test_the_check_of_swiglu():
    case = gated.case(40, 64, 256, "cpu")
    for name in (harness.OURS, "eager"):
        entry = case.rivals[name](*case.make_inputs())
        output = entry.call(*entry.arguments)
        assert entry.is_right(output) and not entry.is_right(output.roll(1, 1))


def test_the_two_decoding_models_agree_and_a_swapped_gate_does_not():
    sizes = decoding.Sizes(2, 256, 512, 4, 2, 300, 16)
    rivals, given = decoding.models(sizes, "cpu"), decoding.inputs(sizes, 3, "cpu")

    def outcome():
        return decoding.judge(rivals, {name: timing.Timing(1, each(*given)) for name, each in rivals.items()})

    assert outcome().agrees
    rivals[harness.OURS].layers[0].gate_up.interleaved = True
    assert not outcome().agrees


@pytest.mark.parametrize("job", [training.LLAMA, training.GPT2], ids=["llama", "gpt2"])
def test_a_converted_model_trains_like_the_stock_one(job):
    pytest.importorskip("transformers")
    small = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 8, "vocab_size": 101}
    config = {**job.config, **small, "intermediate_size": 96, "bos_token_id": 0, "eos_token_id": 0}
    assert training.race(training.Job(config, 2, 16, steps=7), "cpu").agrees


@pytest.mark.parametrize("name", [*gated.SUITES, *decoding.SUITES, *training.SUITES])
def test_models_are_rehearsed_without_a_gpu(name):
    pytest.importorskip("transformers")
    (case,) = (gated.SUITES | decoding.SUITES | training.SUITES)[name](0, 1)
    launches = rehearsal.launches_of([case.rehearse], arch.Machine.typical(arch.resolve("sm_90a")))
    names = {launch.kernel.__name__ for launch in launches}
    assert "hopper_gemm" in names and ("elementwise" in names) == (name in training.SUITES)
    assert name == "swiglu" or any("attention" in each for each in names)


@pytest.mark.parametrize("name", ["attention-local-training", "attention-decode"])
def test_attention_is_rehearsed_without_a_gpu(name):
    for work in attention.WORKLOADS[name](0)[:2]:
        launches = rehearsal.launches_of([work.rehearse], arch.Machine.typical(arch.resolve("sm_90a")))
        assert any("backward" in launch.kernel.__name__ for launch in launches) == work.backward
        assert launches
