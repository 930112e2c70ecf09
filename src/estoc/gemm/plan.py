"""A choice made ready to run: kernels loaded, parameters laid out, temporaries sized."""

from collections.abc import Sequence

from torch import Tensor

from estoc.gemm.builder import Choice
from estoc.runtime.executor import Executor, Run, Slots


def prepare(choice: Choice, executor: Executor, deterministic: bool = True) -> Run:
    """It takes a, b, out, the addends and the extras; and as floats, alpha and the addends' scales."""
    if choice.parts:
        return _in_slabs(choice, executor, deterministic)
    problem, target = choice.problem, executor.machine.target
    slot, partials = problem.workspace_slot, choice.partition.workspace_bytes // 4
    temporaries = {copy.slot: (problem.span(copy), copy.dtype) for _, copy in choice.copies}
    temporaries[slot] = partials, problem.sum_dtype
    launches = [*(each.launch(target) for each in choice.passes), choice.launch(target, deterministic)]
    return executor.chain(launches, Slots(range(slot), 2, temporaries, slot + 1 if partials else None))


def _in_slabs(choice: Choice, executor: Executor, deterministic: bool) -> Run:
    """One plan after another, on windows of the tensors. Each reuses the last one's temporaries."""
    plans = {each: prepare(each, executor, deterministic) for each in set(dict(choice.parts).values())}
    slabs = [(slab.windows, plans[each]) for slab, each in choice.parts]

    def run(tensors: Sequence[Tensor], floats: Sequence[float]) -> None:
        for windows, plan in slabs:
            views = list(tensors)
            for slot, start, span in windows:
                whole = tensors[slot].detach()
                views[slot] = whole.as_strided((span,), (1,), int(whole.storage_offset()) + start)
            plan(views, floats)

    return run
