"""The `estoc` command. Each command imports PyTorch only when it runs, so that --help is instant."""

import sys

import typer

from estoc.cli import attention, bench, build, check, explain, gemm, info, tune
from estoc.errors import ArgumentError, UnsupportedError

app = typer.Typer(
    help="Fast NVIDIA GPU kernels for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(gemm.gemm)
app.command()(attention.attention)
app.command()(explain.explain)
app.command()(info.info)
app.command()(check.check)
app.command()(build.build)
app.command()(tune.tune)
app.command()(bench.bench)


def main() -> None:
    try:
        app(prog_name="estoc")
    except (ArgumentError, UnsupportedError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
