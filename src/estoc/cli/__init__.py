"""The `estoc` command. Each command imports PyTorch only when it runs, so that --help is instant."""

import sys
import typing
from typing import Annotated

import typer

import estoc
from estoc.cli import attention, bench, build, check, explain, gemm, info, tune
from estoc.errors import ArgumentError, UnsupportedError

app = typer.Typer(
    help="Fast NVIDIA GPU kernels for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would double the time of --help
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 110,
        # CUTLASS's flags have underscores, and sizes are often written in capitals.
        "token_normalize_func": lambda word: word.replace("_", "-").lower(),
    },
)
app.command(short_help="Run a product, check it and time it.")(gemm.gemm)
app.command(short_help="Run attention, check it and time it.")(attention.attention)
app.command(short_help="Show which kernel a product gets, and why.")(explain.explain)
app.command(short_help="Show versions, GPUs, targets and the cache.")(info.info)
app.command(short_help="Check each family of kernels on this GPU.")(check.check)
app.command(short_help="Compile kernels into the cache, with no GPU.")(build.build)
app.command(short_help="Measure kernels for some shapes, and keep the fastest.")(tune.tune)
app.command(short_help="Time estoc beside its peers.")(bench.bench)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"estoc {estoc.__version__}")
        raise typer.Exit


@app.callback()
def _before(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="estoc")
    except (ArgumentError, UnsupportedError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        # These caches can keep Triton's objects alive, and its bindings then list them as leaks at exit.
        for clear in typing._cleanups:  # type: ignore[attr-defined]
            clear()
        getattr(sys.modules.get("triton.runtime.jit"), "_triton_jit_function_registry", {}).clear()
