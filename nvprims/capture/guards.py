"""Writes the function that serves a call if, and only if, all that its trace assumed still holds.

It is flat, generated Python, as it runs on every call. It reaches each tensor by its path and holds none.
"""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from executors.cache import BoundedCache
from executors.namespace import Namespace
from nvprims import torch_hooks
from nvprims.capture.places import CONSTANT, Place
from nvprims.capture.state import State
from nvprims.capture.varying import SymbolicSizes
from prims.sizes.size import NAMESPACE
from prims.sizes.symbols import LEAST, MOST

MISS = object()
LAYOUT = "a tensor's layout"  # as a culprit
Entry = Callable[..., Any]  # takes the function, its arguments, its keywords and output tensors; may return MISS

_MOST_PLACEMENTS = 32
_PROBE = torch.empty(0, device="cpu")  # lets the tensor check see the thread's state when a call has no tensor


class Source(Namespace):
    """The text of an entry, and the constants that it names."""

    def __init__(self) -> None:
        super().__init__({"MISS": MISS, "Tensor": torch.Tensor, **NAMESPACE})
        self.checks: list[str] = []
        self.body: list[str] = []
        self.sizes = "()"  # Python for the values of the trace's symbols
        self.assumptions: list[tuple[list[Place], Callable[..., bool]]] = []  # tests of the values of 0-dim tensors
        self.variables: dict[Place, str] = {}
        self._subjects: dict[int, str] = {}  # what each check looks at, by its position

    def require(self, test: str, subject: str = "") -> None:
        if subject:
            self._subjects[len(self.checks)] = subject
        self.checks.append(f"if not ({test}): return MISS")

    def unchanged(self, function: Callable[..., Any], *args: Any) -> None:
        """Requires that a call give what it gives now."""
        call = f"{self.constant(function)}({', '.join(map(self.constant, args))})"
        self.require(f"{call} == {self.constant(function(*args))}")

    def variable(self, place: Place) -> str:
        """The local variable for a place. Naming it first has it loaded."""
        if place not in self.variables:
            if place.parent is None:
                self.variables[place] = self.constant(place.value) if place.step == CONSTANT else place.step
            else:
                expression = place.step.format(self.variable(place.parent))
                self.variables[place] = f"v{len(self.variables)}"
                self.checks.append(f"{self.variables[place]} = {expression}")
        return self.variables[place]

    def build(self) -> Entry:
        """Given MISS for `out`, the entry only checks. Its `culprit(fn, args, kwargs)` names what makes a call miss."""
        entry = _define(self.checks, ["if out is MISS: return None", *self.body], self.scope)
        entry.culprit = functools.partial(_culprit, self.checks, self._subjects, self.scope)
        return entry


def _define(checks: Sequence[str], body: Sequence[str], namespace: dict[str, Any]) -> Any:
    lines = [
        "def entry(fn, args, kwargs, out=None):",
        "    try:",
        *(f"        {line}" for line in checks),
        "    except Exception:",  # a path is gone
        "        return MISS",
        *(f"    {line}" for line in body),
    ]
    defined: dict[str, Any] = {}
    exec(compile("\n".join(lines), "<nvprims entry>", "exec"), namespace, defined)
    return torch_hooks.hidden_from_dynamo(defined["entry"])


def _culprit(checks: list[str], subjects: dict[int, str], namespace: dict[str, Any], *call: Any) -> str:
    telling = [line.replace("return MISS", f"return {subjects.get(i, '')!r}") for i, line in enumerate(checks)]
    subject = _define(telling, ["return ''"], namespace)(*call)
    return "" if subject is MISS else subject


def guard_settings(source: Source, uses_attention: bool) -> None:
    source.unchanged(torch.is_grad_enabled)
    source.unchanged(torch.get_default_dtype)
    source.unchanged(torch_hooks.deterministic)
    source.unchanged(torch_hooks.any_autocast)
    source.unchanged(torch_hooks.function_modes if torch_hooks.any_function_mode() else torch_hooks.any_function_mode)
    source.require(f"{source.constant(torch_hooks.forward_ad)}._current_level < 0")
    if torch_hooks.any_autocast():
        for device in ("cpu", "cuda"):
            source.unchanged(torch.is_autocast_enabled, device)
            source.unchanged(torch.get_autocast_dtype, device)
    if torch.cuda.is_initialized() and torch.cuda.device_count() > 1:
        source.unchanged(torch.cuda.current_device)
    if uses_attention:
        for kernel in ("flash", "mem_efficient", "cudnn", "math"):
            source.unchanged(getattr(torch.backends.cuda, f"{kernel}_sdp_enabled"))


def guard_state(source: Source, state: State, tensors: Sequence[torch.Tensor]) -> list[str]:
    """Guards all that the search found, and returns the variable for each of `tensors`."""
    used = {id(tensor) for tensor in tensors}
    for place in dict.fromkeys(state.places):
        is_unused_tensor = isinstance(place.value, torch.Tensor) and id(place.value) not in used
        if place.twin and (state.compares or not is_unused_tensor):
            source.require(f"{source.variable(place)} is {source.variable(place.twin)}")
        elif is_unused_tensor:
            source.require(f"type({source.variable(place)}) is {source.constant(type(place.value))}")
        for test, constant in place.tests:
            source.require(test.format(source.variable(place), source.constant(constant)), str(place))
    distinct = [place for place in state.found.values() if not isinstance(place.value, type)]
    if state.compares and len(distinct) > 1:
        source.require(f"len({{*map(id, ({', '.join(map(source.variable, distinct))}))}}) == {len(distinct)}")
    return [source.variable(state.found[id(tensor)]) for tensor in tensors]


def guard_sizes(source: Source, sizes: SymbolicSizes, state: State) -> None:
    """Reads the symbols `s0`, `s1`, ..., and checks the layouts made of them and what the trace assumed."""
    symbols = sizes.symbols
    for symbol, origin in zip(symbols.sizes, sizes.origins):
        source.checks.append(f"{symbol} = {origin.step.format(source.variable(origin.place))}")
        source.require(f"{LEAST} <= {symbol} <= {MOST}")
    for place, size in sizes.integers.values():
        source.require(f"{source.variable(place)} == {size}")
    for tensor, spec in sizes.specs.items():
        name = source.variable(state.found[tensor])
        source.require(f"{name}.shape == {spec.shape} and {name}.stride() == {spec.strides}")
    for guard, line in symbols.guards.items():
        named = ", ".join(str(sizes.origins[int(number)]) for number in dict.fromkeys(re.findall(r"s(\d+)", guard)))
        source.require(guard, f"{named}, which {line or 'the function'} depends on,")


def guard_layouts(source: Source, names: Sequence[str], tensors: Sequence[torch.Tensor], sizes: SymbolicSizes) -> None:
    """Leaves the tensors' addresses in `a0`, `a1`, ..."""
    checker = torch_hooks.tensor_checker([*tensors, _PROBE], any_layout=sizes.specs)
    source.require(f"{source.constant(checker)}({', '.join([*names, source.constant(_PROBE)])})", LAYOUT)
    for i, (name, tensor) in enumerate(zip(names, tensors)):
        source.checks.append(f"if (a{i} := {name}.data_ptr()) & 15 != {tensor.data_ptr() & 15}: return MISS")


def guard_leaves(source: Source, names: Sequence[str], tensors: Sequence[torch.Tensor]) -> None:
    for name, tensor in zip(names, tensors):
        if tensor.requires_grad:
            source.require(f"{name}.is_leaf is {tensor.is_leaf}")


def _sharing(*tensors: torch.Tensor) -> list[int]:
    """A number for each tensor's storage, or none if they all differ."""
    addresses = list(map(torch_hooks.storage_address, tensors))
    if len(set(addresses)) == len(addresses):
        return []
    numbers: dict[int, int] = {}
    return [numbers.setdefault(address, len(numbers)) for address in addresses]


def _placement(*tensors: torch.Tensor) -> list[tuple]:
    return [(tensor.storage_offset(), tensor.untyped_storage().nbytes()) for tensor in tensors]


def guard_memory(
    source: Source, names: Sequence[str], tensors: Sequence[torch.Tensor], pinned: bool, has_symbols: bool
) -> None:
    """Guards which tensors share storage and, if `pinned`, where they lie in it. It follows `guard_layouts`."""
    given = ", ".join(names)
    if pinned or has_symbols or _sharing(*tensors):
        for function in (_sharing, _placement) if pinned else (_sharing,):
            source.require(f"{source.constant(function)}({given}) == {source.constant(function(*tensors))}")
        return
    apart = BoundedCache(_MOST_PLACEMENTS)  # tensors of the same layouts at the same addresses cannot overlap either
    known, learn = source.constant(apart), source.constant(apart.store)
    source.checks.append(f"addresses = {''.join(f'a{i}, ' for i in range(len(names)))}")
    source.require(f"addresses in {known} or not {source.constant(_sharing)}({given}) and {learn}(addresses, True)")


def guard_values(source: Source, names: Sequence[str], tensors: Sequence[torch.Tensor], read: Collection[int]) -> None:
    for i in read:
        source.require(f"repr({names[i]}.item()) == {source.constant(repr(tensors[i].item()))}")
    for places, test in source.assumptions:
        source.require(f"{source.constant(test)}({', '.join(f'{source.variable(place)}.item()' for place in places)})")
