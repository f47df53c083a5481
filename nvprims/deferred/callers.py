"""Functions that call modules and do much work between them, as a loss or an energy does, go to `jit` whole.

Python has no hook for the call of a function. So while a block is open, such a function has the code of a trampoline
with the same signature, as any module has the mode's `__call__`. It stays only if `jit` can prove, without Dynamo,
that the function changes no Python state.
"""

import gc
import inspect
import itertools
import types
import weakref
from collections.abc import Callable
from typing import Any

from executors.cache import BoundedCache
from executors.options import Options
from nvprims import torch_hooks
from nvprims.capture import bytecode
from nvprims.deferred.handover import Handover
from nvprims.deferred.patches import Target

PATIENCE = 4  # calls that trace. A function that takes the step's number would trace its whole model at every step

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_PASSED_AS: dict[Any, str] = {
    inspect.Parameter.VAR_POSITIONAL: "*{0}",
    inspect.Parameter.KEYWORD_ONLY: "{0}={0}",
    inspect.Parameter.VAR_KEYWORD: "**{0}",
}
# Its import also stops any proof that reaches a trampoline, which could not see the state that the function reads.
_TRAMPOLINE = """
def outer({cells}):
    def trampoline{signature}:
        {declaration}
        from nvprims.deferred.block import call_function as nvprims_call
        return nvprims_call({number}, {arguments})
    return trampoline
"""


def _apply(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Caller:
    """It does not keep the function alive."""

    def __init__(self, function: types.FunctionType, number: int) -> None:
        self.function = weakref.ref(function, lambda _: CALLERS.pop(number, None))
        self.code, self.trampoline = function.__code__, _trampoline(function, number)
        self._handovers: dict[Options, Handover] = {}

    def original(self) -> types.FunctionType:
        """A copy that has the function's own code. It needs no defaults, since the trampoline has filled them in."""
        function: Any = self.function()
        return types.FunctionType(self.code, function.__globals__, function.__name__, None, function.__closure__)

    def handover(self, options: Options) -> Handover:
        if options not in self._handovers:
            self._handovers[options] = Handover(_apply, options, PATIENCE, uses_dynamo=False)
        return self._handovers[options]

    def is_refused(self) -> bool:
        return any(handover.refusal for handover in self._handovers.values())

    def replace(self, code: types.CodeType) -> types.CodeType:
        """The function may have been given other code, as by a notebook that reloads its module."""
        return self.trampoline if code is self.code else code


CALLERS: dict[int, Caller] = {}  # by the number that the trampoline passes
_numbers = itertools.count()
_CONSIDERED = BoundedCache(4096)  # each code object by its id, as equal ones may belong to other functions


def adopt(code: types.CodeType) -> bool:
    """Says whether there are new `targets`. Only a search of the heap finds a running function, so it is made once."""
    if id(code) in _CONSIDERED:
        return False
    _CONSIDERED.store(id(code), code)
    if not code.co_flags & inspect.CO_OPTIMIZED or code.co_flags & _SUSPENDS or code.co_name.endswith("comp>"):
        return False
    if code.co_filename.startswith(torch_hooks.TORCH_FOLDER) or bytecode.read(code).obstacle:
        return False
    for owner in gc.get_referrers(code):
        if type(owner) is types.FunctionType and owner.__code__ is code:
            number = next(_numbers)
            CALLERS[number] = Caller(owner, number)
    return True


def targets() -> list[Target]:
    pairs = [(caller.function(), caller) for caller in tuple(CALLERS.values()) if not caller.is_refused()]
    return [(function, "__code__", caller.replace) for function, caller in pairs if function is not None]


def _trampoline(function: types.FunctionType, number: int) -> types.CodeType:
    code = function.__code__
    bare = inspect.signature(types.FunctionType(code, {}, None, None, function.__closure__))
    cells = ", ".join(code.co_freevars)
    source = _TRAMPOLINE.format(
        cells=cells,
        signature=bare,
        declaration=f"nonlocal {cells}" if cells else "",
        number=number,
        arguments=", ".join(_PASSED_AS.get(each.kind, "{0}").format(each.name) for each in bare.parameters.values()),
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, "<nvprims trampoline>", "exec"), namespace)
    return namespace["outer"](*code.co_freevars).__code__.replace(co_name=code.co_name)
