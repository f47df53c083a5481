"""Functions that call modules and do much work between them, as a loss or an energy does, go to `jit` whole.

Python has no hook for the call of a function. So while a block is open, such a function has the code of a trampoline
with the same signature, as any module has the mode's `__call__`. It stays only if `jit` can prove, without Dynamo,
that the function changes no Python state.
"""

import gc
import inspect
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
# The function's own code takes the place of the string, and the lambda has its globals and closure. So a copy or a
# pickle that is made inside a block is whole.
_TRAMPOLINE = (
    "def outer({cells}):\n"
    "    def trampoline{signature}: from nvprims.deferred.block import call_function as nvprims_call; "
    "return nvprims_call('own code', lambda: [{cells}], {arguments})\n"
    "    return trampoline"
)


def _apply(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Caller:
    """The functions that have one code object. It does not keep them alive."""

    def __init__(self, code: types.CodeType) -> None:
        owners = (owner for owner in gc.get_referrers(code) if type(owner) is types.FunctionType)
        self.functions = [weakref.ref(owner) for owner in owners if owner.__code__ is code]
        self.code, self.trampoline = code, _trampoline(code)
        self._handovers: dict[Options, Handover] = {}

    def handover(self, options: Options) -> Handover:
        if options not in self._handovers:
            self._handovers[options] = Handover(_apply, options, PATIENCE, uses_dynamo=False)
        return self._handovers[options]

    def is_refused(self) -> bool:
        return any(handover.refusal for handover in self._handovers.values())

    def replace(self, code: types.CodeType) -> types.CodeType:
        """The function may have been given other code, as by a notebook that reloads its module."""
        return self.trampoline if code is self.code else code


CALLERS: dict[int, Caller] = {}  # by the id of the code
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
    for key, caller in tuple(CALLERS.items()):
        if not any(reference() for reference in caller.functions):
            CALLERS.pop(key, None)
    CALLERS[id(code)] = Caller(code)
    return True


def targets() -> list[Target]:
    wanted = [caller for caller in tuple(CALLERS.values()) if not caller.is_refused()]
    pairs = [(reference(), caller) for caller in wanted for reference in caller.functions]
    return [(function, "__code__", caller.replace) for function, caller in pairs if function is not None]


def _trampoline(code: types.CodeType) -> types.CodeType:
    """It is one line, that of the function's `def`, so `inspect` and tracebacks find the function's source."""
    closure = tuple([types.CellType() for _ in code.co_freevars])
    bare = inspect.signature(types.FunctionType(code, {}, None, None, closure))
    arguments = (_PASSED_AS.get(each.kind, "{0}").format(each.name) for each in bare.parameters.values())
    source = _TRAMPOLINE.format(cells=", ".join(code.co_freevars), signature=bare, arguments=", ".join(arguments))
    namespace: dict[str, Any] = {}
    exec(compile(source, code.co_filename, "exec"), namespace)
    made = namespace["outer"](*code.co_freevars).__code__
    constants = tuple([code if constant == "own code" else constant for constant in made.co_consts])
    return made.replace(co_name=code.co_name, co_firstlineno=code.co_firstlineno, co_consts=constants)
