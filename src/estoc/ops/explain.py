"""Say which kernel a call would get, and why, without running it."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from estoc import arch as archs
from estoc.arch import Machine, Target
from estoc.gemm import builder, fusion
from estoc.gemm.options import BACKENDS, Options
from estoc.gemm.problem import Problem
from estoc.ops import attention_explain, call, fused, grouped, grouped_call, lowering, products, tuned
from estoc.ops.packed import PACKINGS
from estoc.runtime import executor

_RUNNERS_UP = 5
_BY_PYTORCH = "PyTorch computes this: estoc's kernels need a GPU of sm_80 or later. Pass arch= to see theirs."


@dataclass(frozen=True, repr=False)
class Explanation:
    problem: Problem
    machine: Machine
    choices: list[builder.Choice]  # the cheapest first
    refusals: dict[str, str]  # by backend
    tuned: bool = False  # the first choice won a measurement
    then: str = ""  # a launch after the product

    @staticmethod
    def of(problem: Problem, machine: Machine, options: Options) -> "Explanation":
        choices = sorted(dict.fromkeys(fusion.candidates(problem, machine, options)), key=builder.rank)
        if winner := tuned.winner(problem, machine, options):
            choices.sort(key=lambda choice: choice != winner)
        chosen = choices[0].config.backend
        resolved = replace(problem, precision=choices[0].problem.precision, fast_accum=options.fast_accum)
        problem = replace(problem, precision=options.precision)
        refusals = {
            name: builder.refusal(name, resolved, machine.target)
            or f"{builder.hold(name, problem, machine) or 'it can run here'}; ask for backend={name!r}"
            for name in BACKENDS
            if name != chosen
        }
        return Explanation(problem, machine, choices, refusals, winner is not None)

    @property
    def choice(self) -> builder.Choice:
        return self.choices[0]

    def __repr__(self) -> str:
        machine, best = self.machine, self.choice
        lines = [
            f"{self.problem} on {machine.name} ({machine.target}, {machine.sms} SMs)",
            f"Chosen: {best.config}" + " (measured by tune)" * self.tuned,
            f"  decomposition: {best.partition}",
            f"  predicted time: {best.microseconds:.1f} us",
            f"  workspace: {best.partition.workspace_bytes / 2**20:.2f} MiB",
        ]
        lines += [f"  first: {each}" for each in best.passes]
        lines += [f"  then: {self.then}"] if self.then else []
        if len(self.choices) > 1:
            lines.append(f"Passed over, of {len(self.choices)} candidates:")
            lines += [
                f"  {other.microseconds:8.1f} us  {other}" for other in self.choices[1 : 1 + _RUNNERS_UP]
            ]
        return "\n".join(lines + [f"Not {name}: {reason}" for name, reason in self.refusals.items()])


def explain(function: Callable[..., Any], *args: Any, arch: str | Target | None = None, **kwargs: Any) -> Any:
    """What `function(*args, **kwargs)` would run: on the tensors' own device, or on a typical `arch` GPU.

    The tensors may be on any device, "meta" included. `str()` of the result is the report.
    """
    if function not in EXPLAINERS:
        names = ", ".join(f"estoc.{known.__name__}" for known in EXPLAINERS)
        raise TypeError(f"function must be one of {names}, not {function!r}")
    tensors: list[Any] = [
        value for value in (*args, *kwargs.values()) if isinstance(value, (torch.Tensor, *PACKINGS))
    ]
    runner = executor.for_device(tensors[0].device) if tensors else None
    machine = runner.machine if runner else None
    if arch is not None and (machine is None or machine.target != archs.resolve(arch)):
        machine = Machine.typical(archs.resolve(arch))
    return EXPLAINERS[function](function, machine, args, kwargs)


def _explain_product(
    function: Callable[..., Any], machine: Machine | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Explanation | str:
    form, inputs, given = bind(function, args, kwargs)
    zeros = (given.get("alpha") == 0, given.get("beta") == 0)
    return product(
        form, inputs, zeros, given.get("out"), given.get("out_dtype"), given.get("options", {}), machine
    )


def bind(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[lowering.Form, list[Any], dict[str, Any]]:
    """A product's form, its inputs, and all its arguments by name."""
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    if function is products.linear:
        form, inputs = fused.spell(**{name: given[name] for name in given.keys() - {"out_dtype", "options"}})
        return form, list(inputs), given
    names = tuple(name for name in "abc" if given.get(name) is not None)
    form = lowering.Form(names, matrices_only=function is products.addmm)
    return form, [given[name] for name in names], given


def product(
    form: lowering.Form,
    inputs: Sequence[Any],
    zeros: tuple[bool, bool],
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    given: dict[str, Any],
    machine: Machine | None,
) -> Explanation | str:
    shape, dtype = lowering.check(form, inputs, out, out_dtype)
    options = call.read_options(given, inputs)
    call.check_function(form, inputs)
    if machine is None:
        return _BY_PYTORCH
    if 0 in shape:
        return "The output is empty, so nothing runs."
    if out is None or out.shape != shape:
        out = torch.empty(shape, dtype=dtype, device="meta")
    problem = lowering.lower(form, inputs, out, zeros)
    if problem is None:
        return "The tensors have a lazy sign or batch axes that do not merge, so they are first copied."
    try:
        return Explanation.of(problem, machine, options)
    except fusion.UnfusedError as error:
        first = product(*call.before_gate(form, inputs), zeros, None, torch.float32, given, machine)
        assert isinstance(first, Explanation)
        return replace(first, then=f"{form.activation}, as a second launch, since {error.rule}")


def _explain_grouped(
    function: Callable[..., Any], machine: Machine | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Explanation | str:
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    offsets, out_dtype, options = given.pop("offsets"), given.pop("out_dtype", None), given.pop("options", {})
    grouped_call.check_weight(given["weight"])
    form, inputs = fused.spell(**given)

    def explained(form: lowering.Form, inputs: Sequence[Any], out_dtype: Any) -> Any:
        shape, dtype = grouped_call.check(form, inputs, offsets, out_dtype)
        chosen, out = grouped_call.read_options(options), torch.empty(shape, dtype=dtype, device="meta")
        if machine is None:
            return _BY_PYTORCH
        problem = grouped_call.lower(form, inputs, offsets, out)
        return (
            Explanation.of(problem, machine, chosen) if problem else "The output is empty, so nothing runs."
        )

    try:
        return explained(form, inputs, out_dtype)
    except fusion.UnfusedError as error:
        first = explained(*grouped_call.before_gate(inputs), torch.float32)
        return replace(first, then=f"{form.activation}, as a second launch, since {error.rule}")


# For each public function: (function, machine or None, args, kwargs) -> a report.
EXPLAINERS: dict[Callable[..., Any], Callable[..., Any]] = dict.fromkeys(
    (products.matmul, products.addmm, products.linear), _explain_product
)
EXPLAINERS[grouped.grouped_linear] = _explain_grouped
EXPLAINERS |= dict.fromkeys(attention_explain.FUNCTIONS, attention_explain.explain)
