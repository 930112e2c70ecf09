"""The winners of `estoc.tune`: one small file in the cache for each product and GPU model."""

import contextlib
import hashlib
import json
import uuid
from pathlib import Path

import triton

from estoc.arch import Machine
from estoc.gemm import builder
from estoc.gemm.options import Options
from estoc.gemm.problem import Problem
from estoc.runtime import cache


def _path(problem: Problem, machine: Machine, options: Options) -> Path:
    facts = (problem, options, machine.name, str(machine.target), machine.sms, triton.__version__)
    return cache.folder() / "tuned" / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.json"


def winner(problem: Problem, machine: Machine, options: Options) -> builder.Choice | None:
    """A file only names one of the builder's own candidates, so a stale or damaged one does no harm."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        name = json.loads(_path(problem, machine, options).read_text())["choice"]
        return next(
            (each for each in builder.candidates(problem, machine, options) if str(each) == name), None
        )
    return None


def keep(problem: Problem, machine: Machine, options: Options, choice: builder.Choice) -> None:
    path = _path(problem, machine, options)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    draft.write_text(json.dumps({"gpu": machine.name, "product": str(problem), "choice": str(choice)}) + "\n")
    draft.replace(path)
