"""Turn a jit function's source into Python that the simulator can suspend. Nothing in Triton is patched.

Each call looks up its callee here: a Triton operation gives its model, and a jit function gives its
translation. If the call returns a generator, the caller runs it with `yield from`. So a role is a chain of
generators, and a model that has to wait simply yields.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable, Generator
from types import GeneratorType, MethodType
from typing import Any

import triton.language as tl
from triton.runtime.jit import ConstexprFunction, JITFunction

from estoc.sim.report import KERNEL_SCOPE, SimulationError
from estoc.sim.tensor import Tensor, to_tensor

Steps = Generator[Any, None, Any]

_models: dict[Any, Callable[..., Any]] = {}
# By id, since hashing a jit function parses it. The entry keeps the callee alive.
_resolved: dict[int, tuple[Callable[..., Any], Any]] = {}


def _key(operation: Any) -> Any:
    """Gluon re-exports many of Triton's operations in wrappers of its own."""
    return inspect.unwrap(operation.fn if isinstance(operation, JITFunction) else operation)


def models[Model: Callable[..., Any]](*operations: Any) -> Callable[[Model], Model]:
    """Run the decorated function wherever a kernel calls one of `operations`."""

    def register(model: Model) -> Model:
        _models.update(dict.fromkeys(map(_key, operations), model))
        _resolved.clear()
        return model

    return register


def has_model(operation: Any) -> bool:
    return _key(operation) in _models


def resolve(callee: Any) -> Callable[..., Any]:
    """What the simulator runs in place of `callee`."""
    if known := _resolved.get(id(callee)):
        return known[0]
    if type(callee) is MethodType or (inspect.isbuiltin(callee) and not inspect.ismodule(callee.__self__)):
        return callee
    if has_model(callee):
        found = _models[_key(callee)]
    elif isinstance(callee, JITFunction):
        found = _translate(callee)
    elif isinstance(callee, ConstexprFunction):
        found = lambda *args, **kwargs: unwrap(callee.fn(*args, **kwargs))  # noqa: E731
    elif tl.core.is_builtin(callee):
        name = f"{callee.__module__}.{callee.__name__}"
        raise SimulationError("unsupported", f"{name} has no model; add one in estoc.sim.ops")
    else:
        found = callee  # a NamedTuple, a layout, len
    _resolved[id(callee)] = found, callee
    return found


def call(callee: Any, *args: Any) -> Steps:
    """Call from a model, as a kernel would."""
    result = resolve(callee)(*args)
    return (yield from result) if type(result) is GeneratorType else result


def unwrap(value: Any) -> Any:
    return value.value if type(value) is tl.constexpr else value


def _variable(value: Any) -> Any:
    """Triton makes a tensor of every number that is assigned to a plain variable, or returned."""
    if type(value) is Tensor:
        return value
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_variable, value))
    return to_tensor(value) if isinstance(value, int | float) else value


def _comprehension(element: Callable[[Any], Any], items: Any) -> Steps:
    results = []
    for item in items:
        result = element(item)
        results.append((yield from result) if type(result) is GeneratorType else result)
    return tuple(results)


def _settles(left: Any, is_or: bool) -> bool:
    """Only a constant cuts `and` or `or` short. After a tensor, the right side always runs."""
    return not isinstance(left, Tensor) and bool(left) == is_or


def _logical(left: Any, right: Any, is_or: bool) -> Any:
    if not isinstance(left, Tensor) or _settles(right, is_or):
        return right
    if not isinstance(right, Tensor):
        return left
    return (left != 0) | (right != 0) if is_or else (left != 0) & (right != 0)


_HELPERS = {
    "_sim_resolve": resolve,
    "_sim_unwrap": unwrap,
    "_sim_variable": _variable,
    "_sim_comprehension": _comprehension,
    "_sim_settles": _settles,
    "_sim_logical": _logical,
    "_sim_not": lambda value: value == 0 if isinstance(value, Tensor) else not value,
    "_sim_value": lambda constant: getattr(constant, "value", constant),
    "_sim_type": type,
    "_sim_generator": GeneratorType,
}


def _fill(template: str, at: ast.AST, **parts: ast.AST) -> Any:
    """The expression `template` on the source line of `at`, with `parts` in place of their names."""

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return parts.get(node.id, node)

    tree = ast.parse(template, mode="eval").body
    for node in ast.walk(tree):
        ast.copy_location(node, at)
    return Filler().visit(tree)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, function: ast.FunctionDef) -> None:
        names = (node for node in ast.walk(function) if isinstance(node, ast.Name))
        self.locals = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        self.locals |= {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}

    def _is_global(self, node: ast.expr) -> bool:
        while isinstance(node, ast.Attribute) and node.attr != "value":
            node = node.value
        return isinstance(node, ast.Name) and node.id not in self.locals

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return _fill("_sim_unwrap(X)", node, X=node) if self._is_global(node) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if self._is_global(node):
            return _fill("_sim_unwrap(X)", node, X=node)
        self.generic_visit(node)
        return _fill("_sim_value(X)", node, X=node.value) if node.attr == "value" else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _fill("_sim_resolve(F)", node, F=node.func)
        return _fill("(yield from _sim) if _sim_type(_sim := X) is _sim_generator else _sim", node, X=node)

    def visit_List(self, node: ast.List) -> ast.AST:
        self.generic_visit(node)
        return ast.copy_location(ast.Tuple(node.elts, node.ctx), node)

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        # Python forbids `yield` in a comprehension, but not in a lambda.
        (loop,) = node.generators
        template = f"(yield from _sim_comprehension(lambda {ast.unparse(loop.target)}: X, ITEMS))"
        return _fill(template, node, X=self.visit(node.elt), ITEMS=self.visit(loop.iter))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        is_or = isinstance(node.op, ast.Or)
        template = f"_sim if _sim_settles(_sim := A, {is_or}) else _sim_logical(_sim, B, {is_or})"
        result, *rest = map(self.visit, node.values)
        for value in rest:
            result = _fill(template, node, A=result, B=value)
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _fill("_sim_not(X)", node, X=node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Assign(self, node: ast.Assign | ast.Return) -> ast.AST:
        if node.value:
            node.value = _fill("_sim_variable(X)", node, X=self.visit(node.value))
        return node

    visit_Return = visit_Assign

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        assert node.value
        plain = ast.copy_location(ast.Assign([node.target], node.value), node)
        if not ast.unparse(node.annotation).endswith("constexpr"):
            return self.visit_Assign(plain)
        plain.value = self.visit(node.value)
        return plain


def _translate(jit: Any) -> Callable[..., Any]:
    source = jit.fn
    tree = ast.parse(textwrap.dedent("".join(jit.raw_src)))
    function: Any = ast.increment_lineno(tree, jit.starting_line_number - 1).body[0]
    function.decorator_list, function.returns, function.args.defaults = [], None, []
    for parameter in ast.walk(function.args):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    rewriter = _Rewriter(function)
    function.body = [rewriter.visit(statement) for statement in function.body]
    function.name = "_sim_" + function.name + "_"  # the plain name must still mean the jit function

    # The helpers arrive as a closure, so the function can run on its module's own globals.
    captured = _HELPERS | dict(inspect.getclosurevars(source).nonlocals)
    scope: Any = ast.parse(f"def {KERNEL_SCOPE}({', '.join(captured)}): return {function.name}")
    scope.body[0].body.insert(0, function)
    defined: dict[str, Any] = {}
    exec(compile(scope, source.__code__.co_filename, "exec"), source.__globals__, defined)
    translated = defined[KERNEL_SCOPE](**captured)
    translated.__defaults__ = tuple(map(unwrap, source.__defaults__ or ()))
    return translated
