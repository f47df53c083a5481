"""Corrects Dynamo where it interprets Python otherwise than Python runs, while it compiles a frame for `jit`.

What cannot be put right in place is left to Python by a graph break. `blind_spots.py` deals with its guards.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

from nvprims import torch_hooks
from nvprims.backend.custom_functions import ignores_grad_mode

_SETTINGS = {
    "recompile_limit": 256,  # as many as the quick path keeps signatures
    "accumulated_recompile_limit": 4096,
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would never run
    "skip_tensor_guards_with_matching_dict_tags": False,  # or a parameter would keep its dtype after `model.half()`
    "use_recursive_dict_tags_for_guards": False,  # which miss that an empty dict in a module has been filled
    "skip_guards_on_constant_func_defaults": False,  # or a default argument could never change
    "capture_dynamic_output_shape_ops": True,  # the backend cuts there for less than a graph break costs
    "allow_rnn": True,  # likewise
    "trace_numpy": False,  # its imitation draws from torch's generator, and promotes scalars as tensors
    "rewrite_assert_with_torch_assert": False,  # which raises another error, and on a GPU ends the process's use of it
}
_MISREAD_METHODS = {
    "register_hook": "a gradient's hook reads Python state when backward runs",
    "set_materialize_grads": "a custom backward may be given None",
}
_SEEDING = ("manual_seed", "manual_seed_all", "fork_rng", "get_rng_state", "set_rng_state")
_FUNCTIONS = (FunctionType, BuiltinFunctionType)
_NUMPY_NUMBERS = ("float64", "int64")  # to torch, these are as Python's own


@contextmanager
def corrected(on_seeding: Callable[[], None], strict: bool) -> Iterator[None]:
    """Dynamo compiles one frame at a time, so no other thread's `torch.compile` sees this.

    `on_seeding` is called if the frame holds a generator, seeds the default one, or gets or sets its state.
    """
    from unittest.mock import patch  # which is slow to import, and comes with Dynamo

    with torch_hooks.dynamo_settings(_SETTINGS), ExitStack() as patches:
        call, wrap = (partial(each, on_seeding=on_seeding) for each in (_call, _wrap))
        corrections = _step, call, wrap, partial(_apply, strict=strict)
        for (owner, name), correction in zip(torch_hooks.dynamo_methods(), corrections):
            patches.enter_context(patch.object(owner, name, partialmethod(correction, getattr(owner, name))))
        yield


def _step(interpreter: Any, step: Callable[..., Any]) -> Any:
    """A symbolic number has to answer `is` and `__class__` as a plain one."""
    if interpreter.instruction_pointer is None:
        return step(interpreter)
    instruction, stack = interpreter.instructions[interpreter.instruction_pointer], interpreter.stack
    asks_class = instruction.opname == "LOAD_ATTR" and instruction.argval == "__class__"
    if instruction.opname == "IS_OP" and (kind := torch_hooks.number_type(stack[-1])):
        if kind is torch_hooks.number_type(stack[-2]):  # so `size is None` fixes no size
            stack[-2:] = map(torch_hooks.specialized, stack[-2:])
    elif asks_class and (kind := torch_hooks.number_type(stack[-1])):
        depth, goes_on = len(stack), step(interpreter)
        if len(stack) == depth:  # else it is about to be called
            stack[-1] = torch_hooks.constant_variable(kind)
        return goes_on
    return step(interpreter)


def _call(
    interpreter: Any, call: Callable[..., Any], function: Any, args: Any, kwargs: Any, on_seeding: Callable[[], None]
) -> None:
    callee = torch_hooks.callee_of(function)
    name = callee if type(callee) is str else callee.__name__ if type(callee) in _FUNCTIONS else ""
    if name in _SEEDING:
        on_seeding()
    if name in _MISREAD_METHODS:
        torch_hooks.leave_to_python(_MISREAD_METHODS[name])
    if isinstance(callee, type) and hasattr(callee, "__del__"):
        torch_hooks.leave_to_python(f"a {callee.__name__} is made, which has a __del__")
    if not kwargs and (number := _computed_by_numpy(callee, args)) is not None:
        return interpreter.push(torch_hooks.constant_variable(number))
    call(interpreter, function, args, kwargs)
    if callee is setattr:  # Dynamo's returns the value, which as a hook's result would replace a module's
        interpreter.stack[-1] = torch_hooks.constant_variable(None)


def _apply(function: Any, apply: Callable[..., Any], interpreter: Any, args: Any, kwargs: Any, strict: bool) -> Any:
    """A second derivative through such a Function has to raise if Dynamo captures it. Python runs it unfused."""
    result = apply(function, interpreter, args, kwargs)
    if not (strict or ignores_grad_mode(*torch_hooks.latest_application(interpreter))):
        torch_hooks.leave_to_python("the backward of a custom Function depends on the grad mode")
    return result


def _computed_by_numpy(callee: Any, args: Any) -> int | float | None:
    """Spares a graph break at the likes of `np.sqrt(width)` and `np.prod(shape)`."""
    is_product = getattr(callee, "__module__", None) == "numpy" and getattr(callee, "__name__", None) == "prod"
    if not (is_product or _numpy_name(callee) == "ufunc"):
        return None
    args = [torch_hooks.specialized(each) for each in args]
    if not all(each.is_python_constant() for each in args):
        return None
    result = callee(*[each.as_python_constant() for each in args])
    return result.item() if _numpy_name(result) in _NUMPY_NUMBERS else None


def _wrap(builder: Any, wrap: Callable[..., Any], value: Any, on_seeding: Callable[[], None]) -> Any:
    """Dynamo makes a 0-dim tensor of a NumPy scalar, so a float32 loss times one would be float64."""
    if type(value) is torch.Generator:
        on_seeding()
    if _numpy_name(value) in _NUMPY_NUMBERS:
        return torch_hooks.as_python_number(builder, value)
    if _numpy_name(value) and hasattr(value, "__array__"):  # it would make an update in place while it compiles
        torch_hooks.leave_to_python("a NumPy array is used")
    return wrap(builder, value)


def _numpy_name(value: Any) -> str:
    """That of its type, if the type is NumPy's, which need not be installed."""
    return type(value).__name__ if type(value).__module__ == "numpy" else ""
