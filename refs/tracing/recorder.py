"""Records ordinary torch code as prims. No real tensor is read, written or joined to autograd's graph.

A function mode swaps each real tensor for a proxy, above autograd. A dispatch mode, below it, runs the ref of each
ATen call. So torch itself parses arguments, applies autocast, picks the attention kernel and derives gradients.
"""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch.overrides import TorchFunctionMode

import prims
from prims.graph import Node, Origin, ancestors
from prims.library import LIBRARY_PRIMS
from prims.prim import Kind, Prim, Spec, substitute
from prims.sizes import Symbolic, Symbols, is_symbolic
from prims.sizes.symint import to_torch
from prims.torch_hooks import named_arguments
from refs.core.dispatch import Dispatcher, by_ref
from refs.core.value import Number, Untraceable, Value, convert_leaves, leaves_of
from refs.mode import call_function
from refs.torch_hooks import (
    OpOverload,
    backward_call_number,
    forward_call_number,
    is_fake,
    pop_mode,
    push_mode,
    saving_is_hooked,
    tensors_are_fake,
    under_transform,
    without_autocast,
    without_dispatch,
)
from refs.tracing.fallback import FALLBACK, record_fallback
from refs.tracing.masks import attention
from refs.tracing.proxy import Proxy, has_outside_history, stand_in
from refs.tracing.scaling import takes_float_inputs
from refs.tracing.symbolic_calls import BEFORE_PARSING, PLAIN_QUERIES, with_own_sizes
from refs.tracing.symbolic_composites import symbolic_composites
from refs.tracing.tracer import Traced, Tracer, is_dense_memory
from refs.tracing.wrappers import holds_others

aten, Tensor = torch.ops.aten, torch.Tensor

LARGEST_GRAPH = 200_000  # prims; it takes seconds to trace that many

_READS = "tolist numpy __array__ __dlpack__ __repr__ __format__ __reduce_ex__ __deepcopy__ apply_ map_ map2_"
_MEMORY = "data_ptr const_data_ptr untyped_storage storage is_set_to share_memory_ is_shared is_pinned"
_HOOKS = "register_hook retain_grad register_post_accumulate_grad_hook"
_REFUSED: dict[Any, str] = {
    **{getattr(Tensor, name): f"Tensor.{name} reads a tensor's data" for name in _READS.split()},
    **{getattr(Tensor, name, None): f"Tensor.{name} looks at a tensor's memory" for name in _MEMORY.split()},
    **dict.fromkeys((Tensor.backward, torch.autograd.backward), "backward() is called"),
    **{getattr(Tensor, name): "a hook is put on a tensor's gradient" for name in _HOOKS.split()},
    **dict.fromkeys((Tensor.grad.__get__, Tensor.grad.__set__), "a tensor's .grad is used"),  # type: ignore[union-attr]
    Tensor.data.__set__: "a tensor's .data is assigned",  # type: ignore[attr-defined]
    Tensor._base.__get__: "a view's base is used",  # type: ignore[union-attr]
}
_SEE_LEAVES = {torch.autograd.grad, Tensor.is_leaf.__get__, Tensor.grad_fn.__get__}  # type: ignore[attr-defined, union-attr]
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_NOT_THE_USER = (
    *(os.path.join(_ROOT, package, "") for package in ("prims", "refs", "executors", "nvprims")),
    os.path.join(os.path.dirname(torch.__file__), ""),
    contextlib.__file__,
)
_CONVERT = torch.nn.Module._apply.__code__.co_filename
_DEMO = os.path.join(_ROOT, "nvprims", "tools", "demo.py")  # it stands for a user's code


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor can be a graph's input."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and is_dense_memory(tensor)


def user_line() -> str:
    frame: Any = sys._getframe(1)
    while frame is not None and (name := frame.f_code.co_filename).startswith(_NOT_THE_USER) and name != _DEMO:
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Input(NamedTuple):
    tensor: torch.Tensor
    proxy: Proxy
    leaf: Proxy  # where its gradient arrives
    node: Node


class Recorder(Tracer):
    def __init__(self, like_eager: bool = False) -> None:
        super().__init__()
        self.like_eager = like_eager  # whether attention must run the very kernel that eager would choose
        self.symbolic_specs: dict[int, Spec] = {}  # of the caller's tensors whose sizes vary, by id
        self.has_symbols = False
        self.took_length = False  # whether `len` has made a plain int of a symbolic size
        self.masks: dict[Node, bool | None] = {}  # what is known of each attention mask
        self.given: dict[int, Input] = {}  # the caller's tensors, by id
        self.refusal: str | None = None  # stays set even if the traced code catches the exception
        self.location: str | None = None  # the user's line, where the stack does not show it
        self.in_backward = False
        self.sees_leaves = False  # whether the code could tell which inputs are leaves of autograd's graph
        self.readable: set[Node] = set()  # inputs whose values may be read, and then have to be guarded
        self.read: set[Node] = set()
        self.assumptions: dict[Any, tuple[tuple[Node, ...], Any]] = {}  # tests that the values of inputs must pass
        self.eager_draws = False  # whether PyTorch makes all draws but dropout's, so that they are eager's
        self.variable: tuple[float, Traced] | None = None  # a float that the next call should take as this input
        self.draws: dict[tuple, Node] = {}  # the nodes that use the random generator
        self._reals: dict[int, torch.Tensor] = {}  # by the id of the proxy
        self._locations: dict[int | None, str] = {}  # by the number of the forward call
        self._generator_states: list[torch.Tensor] = []  # before the first draw, and after the last

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        composites = symbolic_composites(self.like_eager) if self.has_symbols else contextlib.nullcontext()
        try:
            with _Operators(self), _Functions(self), composites:
                yield
        finally:
            torch.clear_autocast_cache()  # it would keep casts of proxies alive
        if self.refusal:
            raise Untraceable(self.refusal)

    def use_symbols(self, symbols: Symbols, specs: dict[int, Spec]) -> None:
        """`specs` has the symbolic ones of the caller's tensors, by id. Guards will name the user's line."""
        self.has_symbols, self.symbolic_specs = True, specs
        recorder = weakref.proxy(self)
        symbols.place = lambda: recorder.location or user_line()

    def release(self) -> None:
        """Lets go of every tensor, and leaves the generator where checkpointing found it."""
        self.given, self._reals, self.tensors = {}, {}, []
        if self._generator_states and torch.equal(torch.get_rng_state(), self._generator_states[-1]):
            torch.set_rng_state(self._generator_states[0])

    def refuse(self, reason: str) -> NoReturn:
        line = self.location or user_line()
        self.refusal = self.refusal or (f"{reason} ({line})" if line else reason)
        raise Untraceable(self.refusal)

    def proxy(self, tensor: torch.Tensor) -> Proxy:
        """The proxy for a tensor. A real one becomes an input when it is first seen."""
        if type(tensor) is Proxy:
            return tensor
        known = self.given.get(id(tensor))
        if known is None:
            if under_transform():
                self.refuse("a torch.func transform uses a tensor that it was not given")
            if not is_plain(tensor):
                self.refuse(f"a {type(tensor).__name__} that is not plain dense memory is used")
            value = self.input(tensor, self.symbolic_specs.get(id(tensor)))
            known = self.given[id(tensor)] = Input(tensor, *stand_in(tensor, value), self.inputs[-1])
            self._reals[id(known.proxy)] = tensor
        return known.proxy

    def call_on_wrappers(self, op: OpOverload, args: tuple, kwargs: dict[str, Any], mode: Any) -> Any:
        """A tensor subclass goes first, and its calls on what it holds come back to `mode`, and so to `call`."""
        return NotImplemented

    def is_given(self, proxy: Proxy) -> bool:
        return id(proxy) in self._reals

    def wrap(self, value: Traced, inference: bool | None = None) -> Proxy:
        return Proxy.of(value, inference)

    def add(self, prim: Prim, args: tuple) -> Node:
        if not _draws(prim, args):
            return super().add(prim, args)
        if not saving_is_hooked():  # other threads draw from the generator, so it is left alone where it can be
            node = self.draws[len(self.draws),] = super().add(prim, args)
            return node
        # Checkpointing replays random numbers by rewinding the generator. So each draw in it moves the generator,
        # and a draw from a state seen before is the same draw.
        state = torch.get_rng_state()
        key = (bytes(state.tolist()), args if prim is prims.seed else args[0])
        torch.rand((), device="cpu")
        self._generator_states = [*(self._generator_states[:1] or [state]), torch.get_rng_state()]
        if key not in self.draws or not (prim is prims.seed or self.in_backward):
            self.draws[key] = super().add(prim, args)
        return self.draws[key]

    def item(self, value: Value) -> Number:
        """A number that depends on no input, such as a test of positions made by `arange`, is computed now."""
        node = self.node(value)
        if node in self.readable:
            self.read.add(node)
            return self.peek(node)
        known = self.constant_value(node)
        return super().item(value) if known is None else known.item()

    def constant_value(self, node: Node) -> torch.Tensor | None:
        """The node's tensor, if it depends on no argument, draw or library call."""
        known: dict[Node, Any] = {self.inputs[i]: self.tensors[i] for i in self.constants}
        steps = ancestors([node], known.__contains__)
        if any(n not in known and (n.prim.kind in (Kind.GRAPH, Kind.LIBRARY) or n.prim is prims.seed) for n in steps):
            return None

        def plain(leaf: Node | Symbolic) -> Any:
            return known[leaf] if isinstance(leaf, Node) else leaf.specialize()

        with without_autocast():
            for step in steps:
                if step not in known:
                    known[step] = step.prim.run(substitute(step.args, (Node, Symbolic), plain))
        return known[node]

    def share_storage(self, a: Any, b: Any) -> bool:
        return a.storage is b.storage

    def peek(self, node: Node) -> Any:
        """The value that a 0-dim input has in this call."""
        with torch._C.DisableTorchFunction(), without_dispatch():
            return self.tensors[self.inputs.index(node)].item()

    def call(self, op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Records one ATen call, whose results are proxies."""
        if self.in_backward:
            location = self._locations.get(backward_call_number(), "")
        else:
            location = user_line() if self.location is None else self.location
            self._locations.setdefault(forward_call_number(), location)
        self.origin = Origin(str(op), location)
        if len(self._known) > LARGEST_GRAPH:
            raise Untraceable(f"the graph has more than {LARGEST_GRAPH} prims")
        if (op is aten.lift_fresh.default or op is aten.lift_fresh_copy.default) and type(args[0]) is not Proxy:
            return self.wrap(self._literal(args[0]))
        if self.has_symbols:
            args, kwargs = with_own_sizes(op, args, kwargs)
        operands: list[Proxy] = []

        def unwrap(tensor: torch.Tensor) -> Traced:
            operands.append(self.proxy(tensor))
            return operands[-1].value

        values = convert_leaves(args, Tensor, unwrap)
        keywords = convert_leaves(kwargs, Tensor, unwrap) if kwargs else kwargs
        if self.variable and takes_float_inputs(op) and all(a.is_floating_point() for a in operands):
            values, keywords = self._with_variable(values, keywords)
        if (device := keywords.get("device")) is not None and device.type == "cuda" and device.index is None:
            keywords["device"] = torch.device("cuda", torch.cuda.current_device())
        if op is aten._local_scalar_dense.default:
            return to_torch(self.item(values[0]))
        if op is aten.detach.default or op is aten.alias.default:
            value = operands[0].value
            result = Traced(self.node(value), value.storage, value.spec)
            return self.wrap(result, operands[0].is_inference())
        if (view := _view_of_in_place(op)) is not None:
            if id(operands[0]) in self._reals:
                raise Untraceable(f"{op} changes the layout of an argument")
            operands[0].rebind(self._compute(view, values, keywords))
            return operands[0]
        if not op._schema.is_mutable:
            inference = operands[0].is_inference() if op.is_view else None
            result = convert_leaves(self._compute(op, values, keywords), Traced, lambda v: self.wrap(v, inference))
            return convert_leaves(result, Symbolic, to_torch) if self.has_symbols else result
        specs = [a.value.spec for a in operands]
        result = self._compute(op, values, keywords)
        for proxy, spec in zip(operands, specs):
            if proxy.value.spec != spec:
                proxy.rebind(proxy.value)
        owners = {a.value: a for a in operands}
        result = convert_leaves(result, Traced, lambda v: owners[v] if v in owners else self.wrap(v))
        return result if op._schema.returns else None

    def _with_variable(self, args: tuple, kwargs: dict[str, Any]) -> tuple:
        """Swaps the float only if no other argument could be taken for it. `variable` is cleared if it does."""
        assert self.variable is not None
        number, value = self.variable
        if leaves_of((args, kwargs), float).count(number) != 1:
            return args, kwargs
        self.variable = None
        return convert_leaves((args, kwargs), float, lambda leaf: value if leaf == number else leaf)

    def _compute(self, op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> Any:
        if op is aten._conj.default and self.in_backward:  # a derivative only reads the view, so a copy will do
            copy = self._compute(aten._conj_physical.default, args, kwargs)
            self.freeze(args[0], copy)
            return copy
        leave = functools.partial(record_fallback, self, op, args, kwargs)
        if self.eager_draws and _is_own_draw(op, args):
            return leave("the mode draws eager's random numbers")
        return by_ref(op, lambda function: self.run(function, *args, **kwargs), leave)

    def _literal(self, tensor: torch.Tensor) -> Traced:
        """What `torch.tensor(data)` made."""
        if tensor.numel() and not tensor.untyped_storage().resizable():
            raise Untraceable("a tensor shares its memory with a NumPy array or a buffer")
        if tensor.numel() > 1 or tensor.is_meta:
            return self.constant(tensor)
        number = tensor.item() if tensor.numel() else 0
        return self.apply(prims.full, (tuple(tensor.shape), number, tensor.dtype, tensor.device))


def _draws(prim: Prim, args: tuple) -> bool:
    if prim.kind is not Kind.LIBRARY and prim is not FALLBACK:
        return prim is prims.seed
    op, values, keywords = args[:3]
    if torch.Tag.nondeterministic_seeded not in op.tags or "backward" in str(op):
        return False
    named = named_arguments(op, values, keywords)
    return prim is not prims.attention or bool(named.get("dropout_p"))


def _is_own_draw(op: OpOverload, args: tuple) -> bool:
    """Whether a kernel would draw other numbers for it than eager does."""
    if torch.Tag.nondeterministic_seeded not in op.tags or op.overloadpacket.__name__ in LIBRARY_PRIMS:
        return False
    return op is not aten.native_dropout.default or args[0].device.type != "cuda"


@functools.cache
def _view_of_in_place(op: OpOverload) -> OpOverload | None:
    """For example `t` for `t_`."""
    name = op.overloadpacket.__name__
    if name not in ("t_", "transpose_", "squeeze_", "unsqueeze_", "as_strided_"):
        return None
    return getattr(getattr(aten, name[:-1]), "int" if name == "transpose_" else op._overloadname)


def _call_directly(recorder: Recorder, op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> Any:
    with torch._C.DisableTorchFunction(), without_dispatch():
        return recorder.call(op, args, kwargs)


def _one_hot(recorder: Recorder, input: torch.Tensor, num_classes: Any = -1) -> torch.Tensor:
    if type(num_classes) not in (int, torch.SymInt) or num_classes < 1:
        return torch.nn.functional.one_hot(input, num_classes)
    return _call_directly(recorder, aten.one_hot.default, (input, num_classes), {})


class _Operators(Dispatcher):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import Dynamo, which takes longer than a whole compile

    def __enter__(self) -> "_Operators":
        push_mode(self)  # and no more, as torch would also set flags that all threads share
        return self

    def __exit__(self, *exception: Any) -> None:
        pop_mode(None)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if op.namespace == "profiler" or tensors_are_fake() or any(map(is_fake, types)):
            return op(*args, **(kwargs or {}))
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return self.recorder.call_on_wrappers(op, args, kwargs or {}, self)
        if op in PLAIN_QUERIES:
            with torch._C.DisableTorchFunction():
                return PLAIN_QUERIES[op](*args)
        return self.dispatch(op, args, kwargs or {})

    def call(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        try:
            with torch._C.DisableTorchFunction():
                return self.recorder.call(op, args, kwargs)
        except Untraceable as refusal:
            self.recorder.refuse(str(refusal))


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        recorder = self.recorder
        if func in _REFUSED:
            recorder.refuse(_REFUSED[func])
        if sys._getframe(1).f_code.co_filename == _CONVERT:  # as `module.float()` does, before it writes
            recorder.refuse("the function converts a module")
        if func in (torch.tensor_split, Tensor.tensor_split) and any(
            isinstance(indices, Tensor) and indices.ndim for indices in (*args[1:], *(kwargs or {}).values())
        ):
            recorder.refuse("tensor_split reads a tensor's data")  # from its memory, and not through an operator
        swapped: dict[int, torch.Tensor] = {}

        wrappers: list[torch.Tensor] = []

        def swap(tensor: torch.Tensor) -> torch.Tensor:
            if type(tensor) is not Proxy and (holds_others(tensor) or is_fake(type(tensor))):
                wrappers.append(tensor)
                return tensor
            proxy = recorder.proxy(tensor)
            if proxy is not tensor:
                swapped[id(proxy)] = tensor
            return proxy

        args = convert_leaves(args, Tensor, swap)
        if func in _SEE_LEAVES:
            recorder.sees_leaves = True
            if func is torch.autograd.grad and not recorder.in_backward and has_outside_history(args[0]):
                recorder.refuse("autograd.grad goes through the history that an argument had before the call")
        kwargs = convert_leaves(kwargs, Tensor, swap) if kwargs else {}
        if wrappers:
            return func(*args, **kwargs)
        if func is Tensor.__len__ and is_symbolic(args[0].value.shape[:1]):
            recorder.took_length = True
        if func is Tensor.storage_offset:
            return to_torch(recorder.storage_offset(args[0].value))
        if func is torch.nn.functional.scaled_dot_product_attention and not recorder.like_eager:
            return attention(recorder, args, kwargs)
        if func is torch.nn.functional.one_hot:  # on a proxy, PyTorch's own composition would check no class
            return _one_hot(recorder, *args, **kwargs)
        if recorder.has_symbols and func in BEFORE_PARSING:
            result = BEFORE_PARSING[func](functools.partial(_call_directly, recorder), *args, **kwargs)
            if result is not NotImplemented:
                return result
        result = call_function(func, args, kwargs)
        return swapped.get(id(result), result)  # so that `self.count += 1` leaves the real tensor in place
