"""What one call will do, worked out once for each signature by tracing it alone. Nothing here holds a tensor."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

import prims
from executors.program import Fallback
from nvprims.deferred.operators import Operator
from nvprims.torch_hooks import allocator, is_zero_tensor
from prims.layout import is_nested
from prims.prim import Kind, Prim, Spec
from refs.core.checks import parameter_dtype
from refs.core.registry import Ref
from refs.core.value import NoRef, Untraceable, Value, convert_leaves, leaves_of
from refs.tracing.tracer import Tracer


class Placeholder:
    """Stands for the next tensor, or the next float that is a graph input, in a call's arguments."""


class Returned(NamedTuple):
    """Stands for a result: a position in the call's fresh tensors followed by its operands."""

    position: int


@dataclass(eq=False, slots=True)
class Call:
    """A call that can be queued, unless `refusal` says why not."""

    operator: Operator
    function: Ref
    refusal: Fallback | None = None
    raised: bool = False  # whether the ref found the call bad, so that PyTorch probably will too
    arguments: Any = None  # (args, kwargs) with a `Placeholder` for each tensor and each variable float
    floats: int = 0
    largest_float: float = math.inf  # beyond it, whether eager raises depends on the value
    operands: Sequence[Spec] = ()
    layouts: Sequence[str] = ()  # the same as texts, which keep their hashes
    written: Sequence[int] = ()  # positions in `operands`
    results: Sequence[Spec] = ()  # the fresh tensors
    allocators: Sequence[Callable[[], torch.Tensor]] = ()
    pack: Any = None  # makes the operator's return value from the fresh tensors followed by the operands
    returns: Any = None  # the same, as a tree of `Returned`
    seeds: Sequence[tuple] = ()  # the arguments of each `prims.seed`
    device: Any = None
    nbytes: int = 0  # read and written
    bytes_per_tensor: int = 0  # the same, divided by the length of a `_foreach` operator's lists
    on_host_scalars: bool = False  # whether every tensor is a 0-dim CPU one
    prim_names: frozenset[str] = field(default_factory=frozenset)


def host_scalar(number: float) -> torch.Tensor:
    return torch.scalar_tensor(number, dtype=torch.float64, device=prims.sources.CPU)


def bind(arguments: Any, tensors: Iterator[Any], floats: Iterator[Any]) -> Any:
    """(args, kwargs) with the placeholders filled in."""
    return convert_leaves(arguments, Placeholder, lambda leaf: next(tensors if leaf is _TENSOR else floats))


_TENSOR, _FLOAT = Placeholder(), Placeholder()


class _LibraryCall(Exception):
    pass


class Probe(Tracer):
    """While it is the context, a look at a storage is for its identity alone."""

    def __init__(self) -> None:
        super().__init__()
        self.targets: set[Any] = set()
        self.draws: list[tuple] = []
        self.prim_names: set[str] = set()

    def apply(self, prim: Prim, args: tuple) -> Any:
        if prim.kind in (Kind.LIBRARY, Kind.GRAPH):
            raise _LibraryCall(prim)
        if prim is prims.seed:
            self.draws.append(args)
        self.prim_names.add(prim.name)
        return super().apply(prim, args)

    def write(self, target: Any, source: Value) -> None:
        self.targets.add(target.storage)
        super().write(target, source)


def probe(
    operator: Operator, function: Ref, args: tuple, kwargs: dict, tensors: list[torch.Tensor], floats: list | None
) -> Call:
    """Traces one call. With `floats`, those arguments are traced as inputs."""
    call, name = Call(operator, function), str(operator.op)
    try:
        tracer = Probe()
        tracer.run(_trace, tracer, call, (args, kwargs), tensors, floats or [])
    except _LibraryCall as found:
        copies = found.args[0] is prims.transfer
        call.refusal = Fallback(name, "a copy to another device" if copies else "a library call", library=True)
    except (NoRef, Untraceable) as reason:
        call.refusal = Fallback(name, str(reason))
    except Exception as failure:  # PyTorch will raise its own error, at the caller's line
        call.refusal, call.raised = Fallback(name, f"its ref raised {failure!r}"), True
    involved: list[Any] = [*tensors, *call.results]
    call.on_host_scalars = all(not a.shape and a.device.type == "cpu" for a in involved)
    return call


def _trace(tracer: Probe, call: Call, arguments: Any, tensors: list[torch.Tensor], floats: list[float]) -> None:
    if any(is_zero_tensor(tensor) for tensor in tensors):
        raise Untraceable("an operand is a zero tensor without memory")
    if floats and not all(tensor.is_floating_point() for tensor in tensors):
        raise Untraceable("only beside floating-point tensors does a float promote and convert as an input does")
    call.arguments = convert_leaves(arguments, torch.Tensor, lambda tensor: _TENSOR)
    if floats:
        call.arguments = convert_leaves(call.arguments, float, lambda number: _FLOAT)
    operands = [tracer.input(tensor) for tensor in tensors]
    scalars = [tracer.input(host_scalar(number)) for number in floats]
    for scalar in scalars:
        scalar.weak = True
    args, kwargs = bind(call.arguments, iter(operands), iter(scalars))
    result = call.function(*args, **kwargs)

    leaves = leaves_of(result, Value)
    given = {id(a): i for i, a in enumerate(operands) if call.operator.op._schema.is_mutable}
    fresh = [leaf for leaf in leaves if id(leaf) not in given]
    places = iter(range(len(fresh)))
    call.returns = convert_leaves(
        result, Value, lambda leaf: Returned(len(fresh) + given[id(leaf)] if id(leaf) in given else next(places))
    )
    call.pack = _packer(call.returns)
    call.floats, call.seeds, call.prim_names = len(floats), tracer.draws, frozenset(tracer.prim_names)
    call.operands = [a.spec._replace(offset=0) for a in operands]
    call.layouts = [repr(spec) for spec in call.operands]
    call.written = [i for i, a in enumerate(operands) if a.storage in tracer.targets]
    call.results = [leaf.spec._replace(offset=0) for leaf in fresh]
    call.allocators = [allocator(spec) for spec in call.results]

    made = [*call.results, *(call.operands[i] for i in call.written)]
    call.nbytes = sum(map(_count_bytes, (*call.operands, *made)))
    call.bytes_per_tensor = call.nbytes // (len(args[0]) if call.operator.foreach else 1)
    if floats:
        call.largest_float = min(torch.finfo(parameter_dtype(a.dtype, a.device)).max for a in operands)
    if not all(is_nested(spec.shape, spec.strides) for spec in call.results):
        raise Untraceable("a result's elements overlap")
    if any(spec.dtype.is_complex for spec in (*call.operands, *made)):
        raise Untraceable("kernels do not compute on complex numbers")
    specs = made or call.operands
    devices = {spec.device for spec in specs if spec.shape or spec.device.type != "cpu"} or {s.device for s in specs}
    if len(devices) != 1:
        raise Untraceable("its results are not on one device")
    (call.device,) = devices


def _count_bytes(spec: Spec) -> int:
    return math.prod([n if stride else min(n, 1) for n, stride in zip(spec.shape, spec.strides)]) * spec.dtype.itemsize


def _packer(returns: Any) -> Callable[[list], Any]:
    if isinstance(returns, Returned):
        position = returns.position
        return lambda tensors: tensors[position]
    if not isinstance(returns, (tuple, list)):
        return lambda tensors: returns
    parts = [_packer(part) for part in returns]
    container = list if isinstance(returns, list) else tuple
    return lambda tensors: container([part(tensors) for part in parts])
