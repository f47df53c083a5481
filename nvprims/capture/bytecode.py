"""What a function's bytecode tells about the state that it may read. Disassembly is slow, so names are tried first."""

import dis
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "prims", "refs", "executors", "nvprims"} - {"test"}
_LOADS = ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")


def is_library(value: Any) -> bool:
    """Whether a function, class or module belongs to code that is not searched."""
    if isinstance(value, types.FunctionType):
        name = value.__globals__.get("__name__")
    else:
        name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return isinstance(name, str) and name.partition(".")[0] in _LIBRARIES


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def count_loads(codes: Iterable[types.CodeType], name: str) -> int:
    """How often the code reads a variable, attribute or key of this name."""
    users = [code for code in codes if name in (*code.co_names, *code.co_freevars, *code.co_consts)]
    return sum(i.opname in _LOADS and i.argval == name for code in users for i in dis.get_instructions(code))


def global_names(codes: list[types.CodeType], namespace: dict[str, Any]) -> list[str]:
    """An attribute may be named like a global that changes all the time. Only then are the two told apart."""
    names = list(dict.fromkeys(name for code in codes for name in code.co_names))
    if all(callable(v) or type(v) is types.ModuleType for n in names if (v := namespace.get(n)) is not None):
        return names
    instructions = [instruction for code in codes for instruction in dis.get_instructions(code)]
    return list(dict.fromkeys(i.argval for i in instructions if i.opname.endswith(("_GLOBAL", "_NAME"))))


def imported_data(codes: list[types.CodeType]) -> Iterator[tuple[str, str]]:
    """The modules that the code imports as it runs, each with the variables in it that the code names."""
    for code in codes:
        for module in code.co_names if dis.opmap["IMPORT_NAME"] in code.co_code[::2] else ():
            if isinstance(sys.modules.get(module), types.ModuleType) and not is_library(sys.modules[module]):
                variables = vars(sys.modules[module])
                for name in variables.keys() & code.co_names:
                    if not callable(variables[name]) and not isinstance(variables[name], types.ModuleType):
                        yield module, name


def is_installed(code: types.CodeType) -> bool:
    """In a large package the search reaches much that never runs, so what it finds there is no cause to give up."""
    return "-packages" in code.co_filename


def compares_tensor_type(code: types.CodeType) -> bool:
    """Whether it has a test such as `type(x) is torch.Tensor`, which a traced tensor would fail."""
    if "Tensor" not in code.co_names or not {"type", "__class__"}.intersection(code.co_names):
        return False
    pairs = itertools.pairwise(dis.get_instructions(code))
    return any(a.argval == "Tensor" and b.opname in ("IS_OP", "COMPARE_OP") for a, b in pairs)
