"""`estoc check`: each family of kernels on this GPU, in a process of its own."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable
from itertools import groupby
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Annotated, Any

import typer

from estoc.cli import flags

if TYPE_CHECKING:
    from estoc.bench.trial import Outcome


class ChildError(Exception):
    """The child raised an error, died, or ran out of time."""


def check(
    family: Annotated[
        list[str] | None, typer.Argument(help="As in gemm/blackwell or gemm/hopper/fp8. By default all.")
    ] = None,
    arch: flags.Arch = None,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds for each family, compiling included.")] = 600,
) -> None:
    """Check each kernel family on this GPU. A Blackwell one that is right and faster becomes the default."""
    import rich
    from rich.table import Column, Table
    from rich.text import Text

    from estoc import arch as archs
    from estoc.bench import trial

    names = trial.named(family or ())
    if arch:
        archs.resolve(arch)  # a misspelling is the caller's error, not a family's
    try:
        outcomes = in_child(_on_device, (trial.skipped, names, arch), timeout)
    except ChildError as error:
        outcomes = dict.fromkeys(names, trial.Outcome("FAILED", str(error)))
    for name in names:
        if name not in outcomes:
            with rich.get_console().status(f"Checking {name}"):
                try:
                    outcomes[name] = in_child(_on_device, (trial.run, name, arch), timeout)
                except ChildError as error:
                    outcomes[name] = trial.Outcome("FAILED", str(error))

    table = Table(Column("Family", no_wrap=True), "Result", "Cases", "Against portable", "Note", box=None)
    for name, outcome in _rows({name: outcomes[name] for name in names}).items():
        speed = f"{outcome.speedup:.2f}x" if outcome.speedup else ""
        table.add_row(
            name, outcome.result, str(outcome.cases or ""), speed, Text(outcome.note.partition("\n")[0])
        )
    print(max(outcome.machine for outcome in outcomes.values()))
    rich.print(table)
    if any(outcome.result == "FAILED" for outcome in outcomes.values()):
        raise typer.Exit(1)


def _rows(outcomes: dict[str, "Outcome"]) -> dict[str, "Outcome"]:
    """A backend that the GPU lacks altogether takes one row."""
    rows: dict[str, Outcome] = {}
    for backend, group in groupby(outcomes, lambda name: "/".join(name.split("/")[:2])):
        own = {name: outcomes[name] for name in group}
        absent = len(own) > 1 and all(outcome.result == "skipped" for outcome in own.values())
        rows |= {backend: next(iter(own.values()))} if absent else own
    return rows


def _on_device(function: Callable[[Any, str], Any], names: Any, arch: str | None) -> Any:
    with flags.running_on(arch) as device:
        return function(names, device)


def in_child(function: Callable[..., Any], args: tuple[Any, ...], seconds: float) -> Any:
    """Only ending its process frees the GPU of a kernel that hangs, or of one that has faulted."""
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(sender, function, args))
    child.start()
    sender.close()
    group = child.pid
    assert group is not None
    try:
        if not receiver.poll(seconds):
            raise ChildError(f"no answer in {seconds:g} s")
        answer = receiver.recv()
    except EOFError:
        child.join()
        raise ChildError(f"the process died with exit code {child.exitcode}") from None
    finally:
        child.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
        child.join()
    if isinstance(answer, ChildError):
        raise answer
    return answer


def _answer(sender: Connection, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    os.setpgid(0, 0)  # so that the processes that compile for it end with it
    try:
        sender.send(function(*args))
    except Exception as error:
        sender.send(ChildError(f"{type(error).__name__}: {error}"))
