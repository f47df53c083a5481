"""`elementwise`: a user's C++ function as a prim of its own, so it fuses as any elementwise prim does."""

import functools
import hashlib
import inspect
import re
import threading
from collections.abc import Callable
from typing import Any

import torch

from executors.cache import BoundedCache
from executors.driver.compile import compile_graph
from executors.options import Options
from nvprims.capture.arguments import key_arguments
from nvprims.torch_hooks import hidden_from_dynamo, unobserved
from prims import add
from prims.elementwise import category
from prims.prim import Kind, Prim, Spec
from refs.core import promotion
from refs.core.registry import implements
from refs.core.value import Value, convert_leaves
from refs.tracing.tracer import Tracer

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_TEMPLATE = re.compile(r"template\s*<\s*(?:typename|class)\s+\w+\s*>[\w\s]*?(\w+)\s*\(([^()]*)\)\s*\{", re.ASCII)

_LIBRARY = torch.library.Library("nvprims_user", "DEF")
_PROGRAMS = BoundedCache(1024)
_lock = threading.Lock()


def elementwise(code: str, **defaults: bool | int | float) -> Callable[..., torch.Tensor]:
    """Makes a function of tensors from a C++ function template, as `torch.cuda.jiterator` does.

    The last template in `code` is called for each element. Its parameters that `defaults` names are scalar keywords,
    and the others are tensors, which broadcast and promote. Half precision is computed as float.

        f = elementwise("template <typename T> T f(T x, T y, T alpha) { return x * y + alpha; }", alpha=0)
        f(a, b, alpha=2.5)

    It fuses with its neighbours under `jit`, the mode and the backend. It has no derivative.
    """
    name, parameters = _parse(code)
    if unknown := [key for key in defaults if key not in parameters]:
        raise TypeError(f"{name} has no parameter named {unknown[0]}; it has {', '.join(parameters)}")
    keywords = tuple(parameter for parameter in parameters if parameter in defaults)
    if (count := len(parameters) - len(keywords)) == 0:
        raise ValueError(f"{name} needs at least one parameter that is a tensor")
    _check_scalars(name, defaults)
    with _lock:
        op = _operator(code, name, parameters, keywords)

    def function(*tensors: torch.Tensor, **scalars: bool | int | float) -> torch.Tensor:
        if len(tensors) != count or not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
            raise TypeError(f"{name} takes {count} tensors, but got {[type(a).__name__ for a in tensors]}")
        if unknown := [key for key in scalars if key not in defaults]:
            raise TypeError(f"{name} has no keyword {unknown[0]}; it has {list(defaults)}")
        _check_scalars(name, scalars)
        return op(*tensors, *[scalars.get(key, defaults[key]) for key in keywords])

    function.__name__ = function.__qualname__ = name
    function.__doc__ = code
    return function


def _check_scalars(name: str, scalars: dict[str, Any]) -> None:
    for key, value in scalars.items():
        if not isinstance(value, (int, float)):
            raise TypeError(f"the keyword {key} of {name} takes a bool, an int or a float, not {type(value).__name__}")


def _parse(code: str) -> tuple[str, tuple[str, ...]]:
    """The last template's name, and the names of its parameters."""
    if not isinstance(code, str):
        raise TypeError(f"elementwise takes C++ source as a string, not a {type(code).__name__}")
    if not (found := _TEMPLATE.findall(_COMMENT.sub(" ", code))):
        raise ValueError("found no function template such as `template <typename T> T f(T x) { return x; }`")
    name, declarations = found[-1]
    words = [re.findall(r"\w+", declaration.partition("=")[0]) for declaration in declarations.split(",")]
    if any(len(parts) < 2 for parts in words):
        raise ValueError(f"each parameter of {name} needs a type and a name, but they are ({declarations})")
    return name, tuple(parts[-1] for parts in words)


class UserPrim(Prim):
    """The code generator emits `cuda_source` once, and calls `cuda_function<T>` on the operands."""

    def __init__(self, code: str, function: str, name: str) -> None:
        super().__init__(name, Kind.ELEMENTWISE, self._meta, lambda *operands: _launch(self, *operands), code)
        self.cuda_source, self.cuda_function = code, function

    def _meta(self, *operands: Any) -> Spec:
        spec = add.meta(*operands)
        if spec.dtype.is_complex:
            raise NotImplementedError(f"{self.cuda_function} cannot take complex tensors")
        return spec


@functools.cache  # an operator lives as long as the process, so the same code must not make another
def _operator(code: str, name: str, parameters: tuple[str, ...], keywords: tuple[str, ...]) -> Any:
    unique = f"{name.strip('_')}_{hashlib.sha256(repr((code, keywords)).encode()).hexdigest()[:12]}"
    prim, count = UserPrim(code, name, unique), len(parameters) - len(keywords)
    order = [*(parameter for parameter in parameters if parameter not in keywords), *keywords]
    names = [f"a{i}" for i in range(len(order))]

    def formula(*operands: Any) -> Value:
        kind = category(operands[0].dtype)
        convert: Any = {"b": bool, "i": int}.get(kind, float)
        given = dict(zip(order, [*operands[:count], *map(convert, operands[count:])]))
        return prim(*[given[parameter] for parameter in parameters])

    signature = inspect.Signature([inspect.Parameter(a, inspect.Parameter.POSITIONAL_ONLY) for a in names])
    formula.__signature__ = signature  # type: ignore[attr-defined]
    ref = promotion.elementwise(*names[:count])(formula)

    def shape_rule(*operands: Any) -> torch.Tensor:
        return torch.empty_like(functools.reduce(torch.add, operands[:count]))

    def no_derivative(context: Any, gradient: torch.Tensor) -> None:
        raise RuntimeError(f"{name} has no derivative: give it one with a torch.autograd.Function")

    declarations = ", ".join(f"{'Tensor' if i < count else 'Scalar'} {a}" for i, a in enumerate(names))
    _LIBRARY.define(f"f_{unique}({declarations}) -> Tensor")
    op = getattr(torch.ops.nvprims_user, f"f_{unique}").default
    _LIBRARY.impl(op, functools.partial(_launch, ref), "CompositeExplicitAutograd")
    torch.library.register_fake(op, shape_rule, lib=_LIBRARY)
    torch.library.register_autograd(op, no_derivative, lib=_LIBRARY)
    implements(op)(ref)
    return op


@hidden_from_dynamo
def _launch(function: Callable[..., Value], *operands: Any) -> torch.Tensor:
    """Runs a function of `Value`s as a kernel of its own: on the GPU, or for CPU tensors on the emulator."""
    described: list[Any] = [function]
    tensors: list[torch.Tensor] = []
    key_arguments(operands, described, tensors)
    misaligned = [i for i, tensor in enumerate(tensors) if tensor.data_ptr() % 16]
    key = (*described, *[tensor.data_ptr() % 16 for tensor in tensors])
    program = _PROGRAMS.get(key)
    if program is None:
        tracer = Tracer()
        graph = tracer.graph([tracer.run(function, *convert_leaves(operands, torch.Tensor, tracer.input))])
        options = Options("nvprims" if any(tensor.is_cuda for tensor in tensors) else "emulator", strict=True)
        program = _PROGRAMS.store(key, compile_graph(graph, options, misaligned))
    return unobserved(program.run, tensors)[0]
