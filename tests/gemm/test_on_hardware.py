"""What only a real GPU can show: size, streams, threads and graphs."""

import gc
import threading

import pytest
import torch
from support import assert_product

import estoc

pytestmark = pytest.mark.gpu
F32 = torch.float32


def integers(*shape):
    return torch.randint(-4, 5, shape, dtype=torch.int8, device="cuda").bfloat16()


def test_an_operand_beyond_2_to_the_31_elements(site):
    a, b = integers(49152, 65536), integers(65536, 16)
    assert_product(estoc.matmul(a, b)[-256:], a[-256:], b)
    assert_product(estoc.matmul(a[:, 1:], b[1:])[-256:], a[-256:, 1:], b[1:])
    del a
    torch.cuda.empty_cache()


@pytest.mark.parametrize("n", [32768, 32771])
def test_an_output_beyond_2_to_the_31_elements(site, n):
    a, b = integers(65536 + 64, 64), integers(64, n)
    assert_product(estoc.matmul(a, b)[-256:], a[-256:], b)
    torch.cuda.empty_cache()


@pytest.mark.parametrize(("m", "n", "k"), [(16, 2560, 8192), (8, 8192, 8192), (2000, 3000, 4000)])
def test_stream_k_agrees_with_data_parallel(site, m, n, k):
    a, b = integers(m, k), integers(n, k).T
    for how in ({"decomposition": "stream_k"}, {"decomposition": "data_parallel"}, {"splits": 7}):
        assert_product(estoc.matmul(a, b, **how), a, b)


def test_each_product_sees_the_last_one_although_launches_overlap(site):
    x, shift = integers(203, 203), torch.eye(203, device="cuda").roll(1, 0).bfloat16()
    for size in (200, 203):
        chain = start = x[:size, :size].contiguous()
        turn = torch.eye(size, device="cuda").roll(1, 0).to(shift.dtype)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(size):
                chain = estoc.matmul(turn, chain, splits=2)
        graph.replay()
        assert torch.equal(chain, start)


def test_threads_and_streams_split_at_once(site):
    """Each product wants the whole GPU, so their blocks are never all resident."""
    jobs = [(integers(256, 16384), integers(16384, 256), []) for _ in range(4)]
    torch.cuda.synchronize()

    def work(a, b, results):
        with torch.cuda.stream(torch.cuda.Stream()):
            backend = "hopper" if site.target.has("wgmma") else "portable"
            results += [estoc.matmul(a, b, backend=backend, out_dtype=F32) for _ in range(100)]

    threads = [threading.Thread(target=work, args=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    for a, b, results in jobs:
        assert len(results) == 100
        assert_product(torch.stack(results), a.expand(100, -1, -1), b)


def test_the_first_cuda_call_of_a_new_thread():
    a, b = integers(64, 64), integers(64, 64)
    out = estoc.matmul(a, b, out=torch.empty_like(a)).zero_()
    thread = threading.Thread(target=lambda: estoc.matmul(a, b, out=out))
    thread.start()
    thread.join()
    assert_product(out, a, b)


def capture(a, b):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, estoc.matmul(a, b, splits=8)


def test_a_graph_outlives_another_graph_and_a_larger_call(site):
    a, b = integers(128, 8192), integers(8192, 128)
    first, result = capture(a, b)
    second, _ = capture(a, b)
    del second, _
    gc.collect()
    estoc.matmul(integers(1024, 8192), integers(8192, 1024), splits=4)
    a.copy_(integers(128, 8192))
    first.replay()
    assert_product(result, a, b)


def test_graphs_from_one_stream_replay_side_by_side(site):
    pairs = [(integers(128, 8192), integers(8192, 128)) for _ in range(2)]
    graphs, streams = [capture(*pair) for pair in pairs], [torch.cuda.Stream() for _ in pairs]
    torch.cuda.synchronize()
    for _ in range(200):
        for (graph, _), stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for (_, result), pair in zip(graphs, pairs, strict=True):
        assert_product(result, *pair)


def test_dropped_graphs_give_their_counters_back():
    a, b, stream, addresses = integers(128, 8192), integers(8192, 128), torch.cuda.Stream(), set()
    runner = estoc.runtime.executor.for_device(a.device)
    with torch.cuda.stream(stream):
        for _ in range(600):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            estoc.matmul(a, b, splits=8)
            addresses.add(runner.counters().data_ptr())
            graph.capture_end()
    assert len(addresses) <= 256


def test_a_split_product_is_one_launch_and_never_waits():
    a, b = integers(128, 8192), integers(8192, 128)
    estoc.matmul(a, b, splits=8)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        estoc.matmul(a, b, splits=8)
        torch.cuda.synchronize()
    on_gpu = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert len(on_gpu) == 1 and on_gpu[0].endswith("_gemm")

    torch.cuda._sleep(1 << 30)
    estoc.matmul(a, b, splits=8)
    assert not torch.cuda.current_stream().query()


def test_follows_the_tensors_to_another_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    a, b = integers(128, 8192).to("cuda:1"), integers(8192, 128).to("cuda:1")
    assert_product(estoc.matmul(a, b), a, b)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("cluster", [(1, 2), (2, 2), (4, 1)], ids=str)
def test_clusters_whose_blocks_share_sms_with_other_launches(hopper, cluster):
    """Light blocks fit two to an SM, so overlapping launches and other streams mix with a cluster's."""
    sets = [(integers(5272, 424), integers(680, 424).T) for _ in range(8)]
    options = {"tile": (64, 64, 64), "stages": 6, "cluster": cluster}
    estoc.matmul(*sets[0], **options)
    graphs = [torch.cuda.CUDAGraph() for _ in range(2)]
    results = []
    for graph in graphs:
        with torch.cuda.graph(graph):
            results += [estoc.matmul(a, b, **options) for a, b in sets]
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(10):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for result, (a, b) in zip(results, sets * 2, strict=True):
            assert_product(result, a, b)
