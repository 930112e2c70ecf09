"""`estoc gemm`: CUTLASS's example 74, on estoc's kernels."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from estoc.cli import flags
from estoc.errors import ArgumentError, UnsupportedError

if TYPE_CHECKING:
    from torch import Tensor


def _cluster_flag(name: str) -> Any:
    return typer.Option(f"--{name}", f"--{name.replace('_', '-')}", min=1, rich_help_panel="Clusters")


def gemm(
    m: flags.M = 256,
    n: flags.N = 256,
    k: flags.K = 16384,
    alpha: float = 1.0,
    beta: float = 0.0,
    iterations: Annotated[int, typer.Option(min=0, help="Rounds of timing; 0 skips it.")] = 10,
    decomposition: flags.Decomposition = "Heuristic",
    splits: flags.Splits = 1,
    reduction: Annotated[str, typer.Option(help="Deterministic or Nondeterministic.")] = "Deterministic",
    dtype: flags.Dtype = "f16",
    out_dtype: flags.OutDtype = "f32",
    layout: flags.Layout = "TNN",
    arch: flags.Arch = None,
    backend: flags.Backend = None,
    tile: flags.Tile = None,
    cluster_m: Annotated[int | None, _cluster_flag("cluster_m")] = None,
    cluster_n: Annotated[int | None, _cluster_flag("cluster_n")] = None,
    preferred_cluster_m: Annotated[int | None, _cluster_flag("preferred_cluster_m")] = None,
    preferred_cluster_n: Annotated[int | None, _cluster_flag("preferred_cluster_n")] = None,
    fallback_cluster_m: Annotated[int | None, _cluster_flag("fallback_cluster_m")] = None,
    fallback_cluster_n: Annotated[int | None, _cluster_flag("fallback_cluster_n")] = None,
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

    import estoc
    from estoc.ops import samples

    types = [samples.read_dtype("--dtype", dtype)] * 2 + [samples.read_dtype("--out-dtype", out_dtype)]
    with flags.running_on(arch) as device:
        print(f"Problem size: {m}x{n}x{k}")
        a, b, c = samples.product((m, n, k), samples.read_layout(layout), tuple(types), device)
        arguments = {"alpha": alpha, "beta": beta, "out": torch.empty_like(c), **options}
        if preferred_cluster_m or preferred_cluster_n:
            arguments["preferred_cluster"] = _first_legal([clusters.pop(0)], (c, a, b), arguments)
        arguments["cluster"] = _first_legal(clusters, (c, a, b), arguments)
        _show_choice(estoc.explain(estoc.addmm, c, a, b, **arguments), options)

        torch.manual_seed(0)
        for tensor in (a, b, c):
            tensor.random_(-8, 9)
        passed = _is_exact(estoc.addmm(c, a, b, **arguments), a, b, c, alpha, beta)
        print(f"Disposition: {'Passed' if passed else 'Failed'}")
        if not passed:
            raise typer.Exit(1)
        if device == "cpu":
            print("The kernel ran in the CPU simulator, as there is no such GPU here. No speed was measured.")
        elif iterations and m * n * k:
            _show_speed(a, b, c, arguments, iterations)


def _first_legal(
    clusters: list[tuple[int, int]], tensors: tuple["Tensor", ...], arguments: dict[str, Any]
) -> tuple[int, int] | None:
    import estoc

    for cluster in clusters:
        try:
            estoc.explain(estoc.addmm, *tensors, **arguments, cluster=cluster)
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


def _is_exact(result: "Tensor", a: "Tensor", b: "Tensor", c: "Tensor", alpha: float, beta: float) -> bool:
    """Sums of small integers are exact, so the reference only has to round where the epilogue does."""
    import torch

    expected = (a.double() @ b.double()).float() * alpha + c.float() * beta
    return bool(torch.isclose(result, expected.to(result.dtype), rtol=0, atol=0, equal_nan=True).all())


def _show_speed(a: "Tensor", b: "Tensor", c: "Tensor", arguments: dict[str, Any], iterations: int) -> None:
    import torch

    import estoc
    from estoc.bench import timing

    scales = {"alpha": arguments["alpha"], "beta": arguments["beta"]}
    widened: dict[str, Any] = {"out_dtype": c.dtype} if c.dtype != a.dtype else {}

    def theirs(c: "Tensor", a: "Tensor", b: "Tensor") -> "Tensor":
        if not c.is_contiguous():  # PyTorch writes rows, so give it the transposed problem
            c, a, b = c.T, b.T, a.T
        plain = scales == {"alpha": 1, "beta": 0}
        return torch.mm(a, b, **widened) if plain else torch.addmm(c, a, b, **widened, **scales)

    rivals: dict[str, Any] = {"estoc": lambda *inputs: estoc.addmm(*inputs, **arguments)}
    if c.dtype in (a.dtype, torch.float32):  # PyTorch has no other mix
        rivals["torch"] = theirs
    # Real values draw more power than small integers, and so run at a more honest clock.
    times = timing.race(rivals, timing.rotation(lambda: [torch.randn_like(x) for x in (c, a, b)]), iterations)
    ours = times["estoc"].microseconds
    print(f"Avg runtime: {ours / 1e3:.5f} ms")
    print(f"GFLOPS: {2 * c.numel() * a.shape[1] / ours / 1e3:.1f}")
    if peer := times.get("torch"):
        print(f"PyTorch: {peer.microseconds / 1e3:.5f} ms; its time / ours: {peer.microseconds / ours:.2f}")
