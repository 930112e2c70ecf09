"""`estoc gemm`: CUTLASS's example 74, on estoc's kernels."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from estoc.cli import flags
from estoc.errors import ArgumentError, UnsupportedError

if TYPE_CHECKING:
    from torch import Tensor


def _cluster_flag(name: str, help: str) -> Any:
    return typer.Option(f"--{name}", min=1, help=help)


def gemm(
    m: flags.M = 256,
    n: flags.N = 256,
    k: flags.K = 16384,
    alpha: Annotated[float, typer.Option(help="Scales A @ B.")] = 1.0,
    beta: Annotated[float, typer.Option(help="Scales C.")] = 0.0,
    iterations: Annotated[int, typer.Option(min=0, help="Rounds of timing; 0 skips it.")] = 10,
    decomposition: flags.Decomposition = "Heuristic",
    splits: flags.Splits = 1,
    reduction: Annotated[str, typer.Option(help="Deterministic or Nondeterministic.")] = "Deterministic",
    dtype: flags.Dtype = "f16",
    dtype_b: flags.DtypeB = None,
    out_dtype: flags.OutDtype = None,
    precision: flags.Precision = None,
    fast_accum: flags.FastAccum = False,
    layout: flags.Layout = "TNN",
    arch: flags.Arch = None,
    backend: flags.Backend = None,
    tile: flags.Tile = None,
    cluster_m: Annotated[int | None, _cluster_flag("cluster_m", "Blocks of a cluster along M.")] = None,
    cluster_n: Annotated[int | None, _cluster_flag("cluster_n", "Along N.")] = None,
    preferred_cluster_m: Annotated[
        int | None, _cluster_flag("preferred_cluster_m", "Used where it fits.")
    ] = None,
    preferred_cluster_n: Annotated[int | None, _cluster_flag("preferred_cluster_n", "Along N.")] = None,
    fallback_cluster_m: Annotated[int | None, _cluster_flag("fallback_cluster_m", "Used where not.")] = None,
    fallback_cluster_n: Annotated[int | None, _cluster_flag("fallback_cluster_n", "Along N.")] = None,
) -> None:
    """Compute D = alpha * A @ B + beta * C, check it exactly, and time it against PyTorch."""
    options = flags.options(decomposition, splits, reduction, backend, tile)
    if (cluster_m or cluster_n) and (preferred_cluster_m or preferred_cluster_n):
        raise ArgumentError(
            "--cluster_m/_n and --preferred_cluster_m/_n mean the same, so give only one pair"
        )
    # A side that is left out takes the example's default.
    pairs = [
        (cluster_m, cluster_n, 2, 1),
        (preferred_cluster_m, preferred_cluster_n, 4, 4),
        (fallback_cluster_m, fallback_cluster_n, 2, 1),
    ]
    clusters = [(rows or usual_m, cols or usual_n) for rows, cols, usual_m, usual_n in pairs if rows or cols]

    import torch

    from estoc.ops import explain, products, samples
    from estoc.runtime import executor

    types, letters = flags.types(dtype, dtype_b, out_dtype), samples.read_layout(layout)
    options |= {"precision": precision, "fast_accum": fast_accum}
    with flags.running_on(arch) as device:
        flags.check_room(m * k + n * k + m * n, device)
        print(f"Problem size: {m}x{n}x{k}")
        torch.manual_seed(0)
        # Without promotion, FP8 sums are exact only up to 2^13.
        fill = functools.partial(samples.exact, largest=1 if fast_accum else 8)
        inputs = samples.layer((m, n, k), letters, types, device, make=fill)
        out, runner = torch.empty_like(inputs[2]), executor.for_device(torch.device(device))
        assert runner is not None

        def report(**more: Any) -> Any:
            zeros = (alpha == 0, beta == 0)
            return explain.product(products.GEMM, inputs, zeros, out, None, options | more, runner.machine)

        def multiply(*operands: Any) -> "Tensor":
            return products.product(products.GEMM, operands, (alpha, beta), out, None, options)

        if preferred_cluster_m or preferred_cluster_n:
            options["preferred_cluster"] = _first_legal([clusters.pop(0)], report)
        options["cluster"] = _first_legal(clusters, report)
        _show_choice(report(), options)

        passed = _is_exact(multiply(*inputs), inputs, alpha, beta)
        print(f"Disposition: {'Passed' if passed else 'Failed'}")
        if not passed:
            raise typer.Exit(1)
        if device == "cpu":
            print("The kernel ran in the CPU simulator, as there is no such GPU here. No speed was measured.")
        elif iterations and m * n * k:
            # Real values draw more power than small integers, and so run at a more honest clock.
            inputs = samples.layer((m, n, k), letters, types, device, make=samples.random)
            _show_speed(multiply, inputs, {"alpha": alpha, "beta": beta}, iterations)


def _first_legal(clusters: list[tuple[int, int]], report: Callable[..., Any]) -> tuple[int, int] | None:
    for cluster in clusters:
        try:
            report(cluster=cluster)
        except UnsupportedError as refusal:
            print(f"Cluster {cluster[0]}x{cluster[1]} is not used: {refusal.rule}.")
        else:
            return cluster
    return None


def _show_choice(report: Any, options: dict[str, Any]) -> None:
    if isinstance(report, str):  # nothing will run
        print(report)
        return
    choice, shares = report.choice, report.choice.partition
    parts = f"{shares.units / shares.split_tiles:.3g}" if shares.split_tiles else "1"
    print(f"GPU: {report.machine.name} ({report.machine.target}, {report.machine.sms} SMs)")
    print(f"Kernel: {choice}")
    print(f"Cluster shape: {choice.config.cluster[0]}x{choice.config.cluster[1]}")
    print(f"Decomposition_mode={flags.mode_name(shares.decomposition)}", end=" ")
    print(f"(asked for: {flags.mode_name(options['decomposition'])})")
    print(f"Split_count={parts}")
    print(f"Reduction_mode={'Deterministic' if options['deterministic'] else 'Nondeterministic'}")
    print("-" * 72)


def _is_exact(result: "Tensor", inputs: list[Any], alpha: float, beta: float) -> bool:
    """Sums of small integers are exact, so the reference only has to round where the epilogue does."""
    import torch

    from estoc.ops import packed

    a, b, c = (packed.dense(each, torch.float64) for each in inputs)
    if result.is_floating_point():
        expected = (a @ b.T).float() * alpha + c.float() * beta
    else:
        expected = (a @ b.T).long() * int(alpha) + c.long() * int(beta)
    return bool(torch.isclose(result, expected.to(result.dtype), rtol=0, atol=0, equal_nan=True).all())


def _show_speed(
    multiply: Callable[..., "Tensor"], inputs: list[Any], scales: dict[str, Any], iterations: int
) -> None:
    import torch

    from estoc.bench import timing
    from estoc.ops import dtypes, packed

    a, b, c = inputs
    peer, others = "PyTorch", inputs
    if not all(isinstance(each, torch.Tensor) and each.dtype in dtypes.FLOATS for each in (a, b)):
        peer, others = "PyTorch in bf16", [packed.dense(each, torch.bfloat16) for each in inputs]
    widened: dict[str, Any] = {"out_dtype": c.dtype} if others[2].dtype != others[0].dtype else {}

    def theirs(a: "Tensor", b: "Tensor", c: "Tensor") -> "Tensor":
        if not c.is_contiguous():  # PyTorch writes rows, so give it the transposed problem
            a, b, c = b, a, c.T
        plain = scales == {"alpha": 1, "beta": 0}
        return torch.mm(a, b.T, **widened) if plain else torch.addmm(c, a, b.T, **widened, **scales)

    rivals = {"estoc": timing.Recording(multiply, timing.copies(inputs))}
    if not widened or c.dtype == torch.float32:  # PyTorch has no other mix
        rivals[peer] = timing.Recording(theirs, timing.copies(others))
    times = {name: timed.microseconds for name, timed in timing.replay(rivals, iterations).items()}
    ours = times["estoc"]
    print(f"Avg runtime: {ours / 1e3:.5f} ms")
    print(f"GFLOPS: {2 * c.numel() * a.shape[1] / ours / 1e3:.1f}")
    if peer in times:
        print(f"{peer}: {times[peer] / 1e3:.5f} ms; its time / ours: {times[peer] / ours:.2f}")
