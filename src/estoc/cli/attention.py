"""`estoc attention`: run one attention, check it, and time it against PyTorch's backends."""

import functools
from typing import Annotated, Any

import typer

from estoc.cli import flags
from estoc.errors import ArgumentError


def _count(help: str) -> Any:
    return typer.Option(min=1, help=help)


def attention(
    batch: Annotated[int, _count("Sequences.")] = 1,
    queries: Annotated[int, _count("Queries in each sequence.")] = 1024,
    keys: Annotated[int | None, _count("Keys in each sequence. By default as many as queries.")] = None,
    heads: Annotated[int, _count("Query heads.")] = 4,
    kv_heads: Annotated[int | None, _count("Key and value heads. By default as many as query heads.")] = None,
    head_size: Annotated[int, _count("Of queries, keys and values.")] = 128,
    dtype: Annotated[str, typer.Option(help="f16, bf16 or f32.")] = "bf16",
    causal: Annotated[bool, typer.Option("--causal", help="Hide later keys, aligned bottom-right.")] = False,
    window: Annotated[int | None, _count("See only this many keys. Implies --causal.")] = None,
    page: Annotated[int | None, _count("Keep the keys in shuffled pages of this many rows.")] = None,
    bias: Annotated[bool, typer.Option("--bias", help="Add a dense bias to the scores.")] = False,
    backward: Annotated[bool, typer.Option("--backward", help="Compute the gradients too.")] = False,
    iterations: Annotated[int, typer.Option(min=0, help="Rounds of timing; 0 skips it.")] = 10,
    arch: flags.Arch = None,
    backend: flags.Backend = None,
    splits: Annotated[int | None, _count("Parts of the keys. By default the cost model chooses.")] = None,
) -> None:
    """Compute attention on random inputs, check it against float64, and time it against PyTorch."""
    keys = keys or queries
    if bias and page and keys % page:
        raise ArgumentError(f"--bias with --page needs whole pages, and {page} does not divide {keys} keys")

    import torch

    import estoc
    from estoc.bench import attention as suites
    from estoc.bench import harness, timing
    from estoc.bench.attention_workload import Workload, rival
    from estoc.ops import dtypes, samples

    if (element := samples.read_dtype("--dtype", dtype)) not in dtypes.FLOATS:
        raise ArgumentError(f"--dtype: attention takes f16, bf16 or f32, not {dtype}")
    shape = (batch, queries, heads, head_size, keys, kv_heads or heads, element)
    options: dict[str, Any] = {"backend": backend, "splits": splits}
    with flags.running_on(arch) as device:
        rows = queries * heads + 2 * keys * (kv_heads or heads)
        flags.check_room(batch * (rows * head_size + bias * heads * queries * keys), device)
        work = Workload(*shape, causal or bool(window), window, None, page, bias, backward, device)
        torch.manual_seed(0)
        inputs = work.inputs()
        print(estoc.explain(estoc.attention, *inputs[:3], bias=inputs[3], **work.arguments, **options))
        print("-" * 72)
        results = rival(functools.partial(work.attend, **options))(*inputs)
        passed = work.checker(*inputs)(results)
        print(f"Disposition: {'Passed' if passed else 'Failed'}")
        if not passed:
            raise typer.Exit(1)
        if device == "cpu":
            print("The kernel ran in the CPU simulator, as there is no such GPU here. No speed was measured.")
        elif iterations:
            rivals = suites.case(work, flex=False, **options).rivals
            times = timing.race(rivals, timing.rotation(work.inputs), iterations)
            ours = times.pop(harness.OURS).microseconds
            print(f"Avg runtime: {ours / 1e3:.5f} ms")
            print(f"GFLOPS: {work.flops / ours / 1e3:.1f}")
            for name, peer in times.items():
                print(f"{name}: {peer.microseconds / 1e3:.5f} ms, {peer.microseconds / ours:.2f}x ours")
