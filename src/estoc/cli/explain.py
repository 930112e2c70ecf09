"""`estoc explain`: the builder's choice, and a picture of each decomposition."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from estoc.cli import flags

if TYPE_CHECKING:
    from estoc.ops.explain import Explanation


def explain(
    m: flags.M = 256,
    n: flags.N = 256,
    k: flags.K = 16384,
    decomposition: flags.Decomposition = "Heuristic",
    splits: flags.Splits = 1,
    dtype: flags.Dtype = "f16",
    dtype_b: flags.DtypeB = None,
    out_dtype: flags.OutDtype = None,
    precision: flags.Precision = None,
    fast_accum: flags.FastAccum = False,
    layout: flags.Layout = "TNN",
    arch: flags.Arch = None,
    backend: flags.Backend = None,
    tile: flags.Tile = None,
    plot: Annotated[Path | None, flags.output_file("Draw each SM's work under each decomposition.")] = None,
) -> None:
    """Show which kernel a product gets, its predicted time, and what was passed over. Needs no GPU."""
    options = flags.options(decomposition, splits, "Deterministic", backend, tile)
    flags.check_output("plot", plot, chart=True)

    import torch

    from estoc.ops import products, samples
    from estoc.ops.explain import product
    from estoc.runtime import executor

    types = flags.types(dtype, dtype_b, out_dtype)
    inputs = samples.layer((m, n, k), samples.read_layout(layout), types, "meta")
    with flags.running_on(arch) as device:
        runner = executor.for_device(torch.device(device))
    assert runner is not None

    def explained(**choices: Any) -> Any:
        choices |= {"precision": precision, "fast_accum": fast_accum}
        return product(products.GEMM, inputs, (False, True), inputs[2], None, choices, runner.machine)

    report = explained(**options)
    print(report)
    if plot and not isinstance(report, str):
        ways = [
            {"decomposition": "data_parallel"},
            {"decomposition": "split_k", "splits": options["splits"]},
            {"decomposition": "stream_k"},
        ]
        _draw([explained(**report.choice.config.options(), **way) for way in ways], plot)
        print(f"Wrote {plot}")


def _draw(reports: list["Explanation"], path: Path) -> None:
    from matplotlib import colormaps
    from matplotlib.collections import PolyCollection
    from matplotlib.figure import Figure

    from estoc.cli import trace

    figure = Figure(figsize=(15, 6), layout="constrained")
    figure.suptitle(f"{reports[0].problem}: {reports[0].choice.config}. Each colour is an output tile.")
    for axes, report in zip(figure.subplots(1, 3, sharex=True, sharey=True), reports, strict=True):
        shares = report.choice.partition
        busy, boxes, colours = [0] * shares.resident, [], []
        for pieces in trace.assignments(shares):
            sm = busy.index(min(busy))  # a block that does not fit at first takes the earliest free place
            for piece in pieces:
                start, busy[sm] = busy[sm], busy[sm] + piece.k_end - piece.k_begin
                boxes.append([(start, sm), (busy[sm], sm), (busy[sm], sm + 1), (start, sm + 1)])
                colours.append(colormaps["tab20"](piece.tile % 20))
        axes.add_collection(PolyCollection(boxes, facecolors=colours, edgecolors="white", linewidths=0.3))
        axes.autoscale()
        axes.set(xlabel="K steps", ylabel="SM", ylim=(shares.resident, 0))
        axes.set_title(f"{shares}\npredicted {report.choice.microseconds:.1f} us", fontsize=10)
    figure.savefig(path)
