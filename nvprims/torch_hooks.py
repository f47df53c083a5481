"""The private parts of torch that this package needs."""

import functools
import inspect
import operator
import os
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import FrameType, FunctionType
from typing import Any, NoReturn

import torch
import torch.utils.dlpack
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as without_transforms  # noqa: F401
from torch._higher_order_ops import utils as _higher_order
from torch.utils import _python_dispatch

from executors.torch_hooks import address_of as address_of
from prims.prim import Spec

TORCH_FOLDER = os.path.join(os.path.dirname(torch.__file__), "")


def is_operator(value: Any) -> bool:
    return isinstance(
        value, (torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch._library.custom_ops.CustomOpDef)
    )


def is_operator_namespace(value: Any) -> bool:
    """Whether it is `torch.ops`, `torch.ops.aten` or `torch.ops.aten.add`, which make their attributes when asked."""
    return isinstance(value, (torch._ops._Ops, torch._ops._OpNamespace, torch._ops.OpOverloadPacket))


def is_torch_function(function: Any) -> bool:
    """Whether a built-in is one of the tensor functions, such as `torch.add`."""
    return getattr(torch._C._VariableFunctions, function.__name__, None) is function


def global_module_hooks() -> list[dict]:
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return [getattr(torch.nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None


def is_compiled_module(module: torch.nn.Module) -> bool:
    """Whether `torch.compile` made it."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return isinstance(module, getattr(frames, "OptimizedModule", ()))


def inside_data_parallel() -> bool:
    """Whether a `DistributedDataParallel` is running its model."""
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module is not None


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it does more than run its `forward`."""
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or torch.nn.modules.module._has_any_global_hook())


def calls_forward_as_usual(kind: type[torch.nn.Module]) -> bool:
    """Whether calling such a module, if it has no hooks, passes it to the function that is its class's `forward`."""
    is_method = type(inspect.getattr_static(kind, "forward")) is FunctionType
    return is_method and kind._call_impl is torch.nn.Module._call_impl


def is_updated_view(example: torch.Tensor) -> bool:
    """For one of Dynamo's fake tensors: whether it is a view with a history, whose memory the graph writes to."""
    return example.requires_grad and example._is_view() and may_be_updated(example)


def may_be_updated(example: Any) -> bool:
    """For one of Dynamo's examples. Batch norm updates its statistics without moving their version."""
    if not isinstance(example, torch.Tensor):
        return False
    return example.is_inference() or example._version > 0 or (example.ndim == 1 and not example.requires_grad)


def copy_like(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that is a leaf if the tensor is one, and that has none of its history."""
    copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return copy if tensor.is_leaf else copy.clone()


def stands_for_float(placeholder: Any) -> bool:
    return getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False)


def graph_break_after(graph: Any) -> tuple[str, str] | None:
    """Why Dynamo ended this graph before the function's end, and the user's line."""
    cause = getattr(graph, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break:
        return None
    frames = [frame for frame in cause.user_stack if not frame.filename.startswith(TORCH_FOLDER)]
    reason = cause.reason.strip().partition("\n")[0]
    if reason.startswith("generic_jump"):
        reason = "a tensor's data is read to choose a branch"
    return reason, f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""


def captured_stream(number: int) -> Any:
    """The stream or event that a graph of Dynamo's knows by this number, in the call under way."""
    return torch._dynamo.graph_bytecode_inputs.get_external_object_by_index(number)


def call_event(method: str, event_number: int, stream_number: int) -> None:
    """What Dynamo's operators for events stand for. Those of torch 2.11 take a CUDA event for one never recorded."""
    event, stream = captured_stream(event_number), captured_stream(stream_number)
    if isinstance(event, torch.cuda.Event):
        stream = torch.cuda.Stream(
            stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
        )
    getattr(event, method)(stream)


def dynamo_errors() -> tuple[type[Exception], ...]:
    return (torch._dynamo.exc.TorchDynamoException,)


def adapt_frame_compiler(
    compiled: Any, context: Callable[[], AbstractContextManager], tell: Callable[[Any, Exception], None] | None
) -> None:
    """Makes what `torch.compile` returned compile each frame inside a `context()`, with Dynamo's lock held.

    With `tell`, it leaves to Python each frame on which Dynamo fails, and tells that frame's code.
    """
    callback, errors = _callback_of(compiled), torch._dynamo.exc

    class Adapted:
        """It has no `__getattr__`: Dynamo reads attributes for each frame, and would do so for that one too."""

        def __init__(self, convert: Any) -> None:
            vars(self).update(vars(convert), _clone_with_backend=convert._clone_with_backend)
            self.convert = convert

        def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                with context():
                    return self.convert(frame, *args, **kwargs)
            except Exception as failure:
                if tell is None or isinstance(failure, (errors.Unsupported, errors.UserError)):
                    raise
                if _break_at_missing_shape_rule(failure):
                    return self(frame, *args, **kwargs)
                tell(frame.f_code, failure)
                leave_to_python(str(failure))

    def adapted(converter: Any) -> Any:
        """Under DDP, Dynamo compiles with a clone of it."""
        clone, kind = converter._clone_with_backend, type(converter)
        converter._inner_convert = Adapted(converter._inner_convert)
        cloning = staticmethod(lambda backend: adapted(clone(backend)))
        converter.__class__ = type(kind.__name__, (kind,), {"_clone_with_backend": cloning})
        return converter

    converter = callback._torchdynamo_orig_backend
    callback._torchdynamo_orig_backend = adapted(converter) if tell else Adapted(converter)


@contextmanager
def validation_kept() -> Iterator[None]:
    """The first `torch.compile` stops all distributions from checking their arguments. Only a user's should."""
    distribution = torch.distributions.Distribution
    before = distribution._validate_args
    yield
    if distribution._validate_args != before:
        distribution._validate_args = before
        torch._dynamo.eval_frame.TorchPatcher.patch.cache_clear()


def dynamo_settings(settings: dict[str, Any]) -> AbstractContextManager:
    return torch._dynamo.config.patch(settings)


def dynamo_methods() -> list[tuple[type, str]]:
    """Those by which Dynamo interprets an instruction and a call, wraps a value, and applies a custom Function."""
    interpreter = torch._dynamo.symbolic_convert.InstructionTranslatorBase
    builder = torch._dynamo.variables.builder.VariableBuilder
    application = torch._dynamo.variables.higher_order_ops.AutogradFunctionApplyVariable
    return [(interpreter, "step"), (interpreter, "call_function"), (builder, "_wrap"), (application, "call_function")]


def number_type(variable: Any) -> type | None:
    """For one of Dynamo's variables: int, float or bool if it is such a number, constant or symbolic."""
    kinds = torch._dynamo.variables.SymNodeVariable, torch._dynamo.variables.ConstantVariable
    kind = variable.python_type() if isinstance(variable.realize(), kinds) else None
    return kind if kind in (int, float, bool) else None


def specialized(variable: Any) -> Any:
    """A constant in place of a symbolic number, whose value is then guarded."""
    return torch._dynamo.utils.specialize_symnode(variable)


def constant_variable(value: Any) -> Any:
    variables = torch._dynamo.variables
    return variables.BuiltinVariable(value) if isinstance(value, type) else variables.ConstantVariable.create(value)


def callee_of(variable: Any) -> Any:
    """The function or class that one of Dynamo's variables stands for, or the name of a built-in method."""
    variable = variable.realize()
    known = {**vars(type(variable)), **vars(variable)}
    return next((known[key] for key in ("value", "fn", "_fn", "name", "method_name") if key in known), None)


def latest_application(interpreter: Any) -> tuple[Any, Any]:
    """The node by which Dynamo has just applied a custom Function, and the graph of its backward."""
    node = next(
        node for node in reversed(interpreter.output.graph.nodes) if str(node.target) == "autograd_function_apply"
    )
    return node, interpreter.output.nn_modules[node.args[1].target]


def as_python_number(builder: Any, scalar: Any) -> Any:
    """Dynamo's variable for the `item()` of the NumPy scalar that this builder is given."""
    builder.install_guards(torch._dynamo.guards.GuardBuilder.TYPE_MATCH)
    sources = torch._dynamo.source
    path = sources.CallFunctionNoArgsSource(sources.AttrSource(builder.source, "item"))
    return type(builder)(builder.tx, path)(scalar.item())


def _callback_of(compiled: Any) -> Any:
    return dict(zip(compiled.__code__.co_freevars, compiled.__closure__))["callback"].cell_contents


def forget_frames(code: Any) -> None:
    """Makes Dynamo forget what it has made of this code, or that it skips it."""
    _C._dynamo.eval_frame.reset_code(code)


def _break_at_missing_shape_rule(failure: BaseException | None) -> bool:
    """If Dynamo failed as a custom operator has no shape rule, has it end its graphs at that operator from now on."""
    while failure is not None:
        frames = [frame for frame, _ in traceback.walk_tb(failure.__traceback__)]
        definition = frames[-1].f_locals.get("self") if frames else None
        if isinstance(definition, torch._library.custom_ops.CustomOpDef) and definition._abstract_fn is None:
            is_new = not torch._dynamo.trace_rules.is_callable_disallowed(definition._opoverload)
            torch._dynamo.trace_rules._disallowed_callable_ids.add(id(definition._opoverload))
            return is_new
        failure = failure.__cause__ or failure.__context__
    return False


def leave_to_python(reason: str) -> NoReturn:
    """While Dynamo interprets a call, has it break the graph there. At other times it gives up the whole frame."""
    raise torch._dynamo.exc.Unsupported(reason)


def traced_code() -> list[Any]:
    """From a `guard_filter_fn`: the code of the frame that Dynamo is compiling, and of all that it has inlined."""
    variables = _guard_builder_s_variables()
    return [variables["f_code"], *variables["output_graph"].tracing_context.traced_code]


def written_attributes() -> list[tuple[Any, str]]:
    """From a `guard_filter_fn`: the object and the name of each attribute that the frame sets."""
    writes = _guard_builder_s_variables()["output_graph"].side_effects.store_attr_mutations
    return [(vars(owner).get("value"), name) for owner, names in writes.items() for name in names]


def _guard_builder_s_variables() -> Any:
    frame: Any = sys._getframe()
    while "output_graph" not in frame.f_locals:
        frame = frame.f_back
    return frame.f_locals


def guarded_values(guards: Sequence[Any]) -> dict[str, Any]:
    """What the guards that a `guard_filter_fn` is shown look at, by the Python that reaches it from the frame."""
    return {guard.orig_guard.name: guard.value for guard in guards if guard.has_value}


def forget_guarded_objects(guards: Sequence[Any]) -> None:
    """From a `guard_filter_fn`. Dynamo builds the guards again, and fails if a property then gives another object."""
    for guard in guards:
        guard.orig_guard.obj_weakref = None


def add_guard(guards: Sequence[Any], expressions: Sequence[str], names: dict[str, Any]) -> None:
    """From a `guard_filter_fn`, makes the frame's code hold only while these expressions keep their values."""
    carrier = next(guard.orig_guard for guard in guards if guard.guard_type == "DETERMINISTIC_ALGORITHMS")
    create = carrier.create_fn

    @functools.wraps(create)
    def create_both(builder: Any, guard: Any) -> None:
        create(builder, guard)
        scope = {**torch._dynamo.guards._get_closure_vars(), **names, "G": builder.scope["G"]}
        steady = [text for text in expressions if _is_steady(text, scope | {"L": builder.scope["L"]})]
        values = eval(f"lambda L: [{', '.join(steady)}]", scope)
        expected = values(builder.scope["L"])

        def holds(variables: Any) -> bool:
            try:
                return values(variables) == expected
            except Exception:  # a path is gone
                return False

        builder.add_python_lambda_leaf_guard_to_root(["holds(L)"], list(expressions), {"holds": holds})

    if expressions:
        object.__setattr__(carrier, "create_fn", create_both)


def _is_steady(expression: str, scope: dict[str, Any]) -> bool:
    """Some of Dynamo's paths are not Python that can be run, or make a new object each time."""
    try:
        return eval(expression, scope) == eval(expression, scope)
    except Exception:
        return False


def dynamo_locks() -> list[Any]:
    lock = getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)
    return [lock] if lock else []


def reset_lock(lock: Any) -> None:
    lock._at_fork_reinit()


def unwrap_compiled(fn: Any) -> tuple[Any, Any, dict[str, Any]]:
    """What `torch.compile` was given, the backend and its keywords. Anything else comes back with no backend."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames and isinstance(fn, frames.OptimizedModule):
        original, callback = fn._orig_mod, fn.dynamo_ctx.callback
    elif frames and frames.innermost_fn(fn) is not fn and hasattr(fn, "get_compiler_config"):
        original, callback = frames.innermost_fn(fn), _callback_of(fn)
    else:
        return fn, None, {}
    backend = frames.innermost_backend(callback)
    return original, getattr(backend, "compiler_fn", backend), getattr(backend, "kwargs", {})


@contextmanager
def transforms_unwound() -> Iterator[None]:
    """Leaves any `torch.func` transform that a graph has entered, should it stop half way."""
    functorch: Any = torch._C._functorch
    depth, level = functorch.get_dynamic_layer_stack_depth(), forward_ad._current_level
    try:
        yield
    except BaseException:
        functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
        functorch.set_inplace_requires_grad_allowed(False)
        torch._C._autograd._saved_tensors_hooks_enable()
        while forward_ad._current_level > level:
            forward_ad.exit_dual_level()
        raise


@contextmanager
def without_mode(mode: Any) -> Iterator[None]:
    """Takes this dispatch mode off the stack for a while, if it is on top."""
    on_top = mode is not None and count_modes() and mode_at(count_modes() - 1) is mode
    if on_top:
        pop_mode(None)
    try:
        yield
    finally:
        if on_top:
            push_mode(mode)


def remove_mode(mode: Any) -> None:
    """Takes this dispatch mode off the stack, wherever it is."""
    stack = [mode_at(depth) for depth in range(count_modes())]
    if mode in stack:
        later = stack[stack.index(mode) + 1 :]
        for _ in range(len(later) + 1):
            pop_mode(None)
        for other in later:
            push_mode(other)


def under_own_mode() -> bool:
    """Whether our own mode is active, which fuses whatever runs eagerly."""
    return any(getattr(mode_at(i), "fuses_eagerly", False) for i in range(count_modes()))


def own_mode_lifted(unpatched: bool) -> AbstractContextManager | None:
    """If our own mode is the innermost and lets compiled code run unseen, the context for that.

    Capturing Python also needs torch `unpatched`.
    """
    lifted = getattr(mode_at(depth - 1), "lifted", None) if (depth := count_modes()) else None
    return lifted(unpatched) if lifted else None


def awaited(tensor: Any) -> Any:
    """The result itself, if the tensor stands for that of a collective which is under way."""
    return torch.ops._c10d_functional.wait_tensor(tensor) if is_pending(tensor) else tensor


def is_pending(tensor: Any) -> bool:
    return type(tensor).__name__ == "AsyncCollectiveTensor"


def real_class_name(example: Any) -> str:
    """Dynamo's example for an object may be a stand-in that holds it."""
    return type(vars(example).get("real_obj") if type(example).__name__ == "FakeScriptObject" else example).__name__


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def attention_settings() -> tuple:
    """Which kernels `scaled_dot_product_attention` may choose from, and in what order."""
    return attention_kernels(), torch._C._get_sdp_priority_order()


def attention_kernels() -> list[Any]:
    """Those that `scaled_dot_product_attention` may choose from now."""
    return torch.nn.attention._cur_sdpa_kernel_backends()


def set_attention_kernels(kernels: list[Any]) -> None:
    torch.nn.attention._sdpa_kernel(kernels)


any_autocast = torch._C._is_any_autocast_enabled
any_function_mode = torch._C._is_torch_function_mode_enabled
bump_versions = torch._C._increment_version
storage_address = torch._C._storage_address  # type: ignore[attr-defined]
deterministic = torch._C._get_deterministic_algorithms
graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph
without_autocast = torch._C._DisableAutocast
forward_ad = torch.autograd.forward_ad  # its `_current_level` is negative unless dual tensors may exist


def tensor_checker(tensors: Sequence[torch.Tensor], any_layout: Collection[int] = ()) -> Callable[..., bool]:
    """Tests in C++ that its arguments are distinct and like these, which it does not hold.

    It compares type, shape, strides, dtype, device, `requires_grad` and dispatch keys. The thread's own keys count
    too, so it fails under a dispatch mode, a `torch.func` transform or `torch.jit.trace`.
    Of the tensors whose ids are in `any_layout`, it leaves out sizes and strides.
    """
    sizes: Any = [[None] * t.ndim if id(t) in any_layout else list(t.shape) for t in tensors]
    strides: Any = [[None] * t.ndim if id(t) in any_layout else list(t.stride()) for t in tensors]
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def dims_marked_dynamic(tensor: torch.Tensor) -> set[int]:
    """By `torch._dynamo.mark_dynamic` or `maybe_mark_dynamic`."""
    return {
        dim
        for name in ("_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices")
        for dim in vars(tensor).get(name, ())
    }


def name_of_size(size: torch.SymInt) -> str:
    """Sizes that Dynamo has found to be equal have the same name."""
    return str(size.node.expr)


def hidden_from_dynamo(function: Any) -> Any:
    """Keeps `torch.compile` out of a function and all that it calls, at no cost per call and without importing it."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def skipped_by_dynamo(function: Any) -> Any:
    """Keeps `torch.compile` from starting a graph at this function, though not at those that it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int | None) -> None:
    """For a tensor that again holds the values which it had at that version."""
    if version is not None:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


next_node_number = torch.autograd._get_sequence_nr


def is_made_since(node: torch.autograd.graph.Node, number: int) -> bool:
    """Whether an operation made this node of autograd's after `next_node_number` gave that. A leaf's node is not."""
    return not hasattr(node, "variable") and node._sequence_nr() >= number


def has_memory(tensor: torch.Tensor) -> bool:
    """False for a batched or a known-zero tensor, which look ordinary."""
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def function_modes() -> list[Any]:
    """The active torch function modes, with a device in place of the one that `torch.device(...)` enters."""
    modes = torch.overrides._get_current_function_mode_stack() if any_function_mode() else []
    return [mode.device if type(mode).__name__ == "DeviceContext" else mode for mode in modes]


def interception(own_modes: int = 0) -> str | None:
    """What else wants to see each torch call on this thread, if anything does, beside that many dispatch modes."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "a torch.func transform or forward-mode differentiation"
    if torch._C._get_tracing_state() is not None or torch.compiler.is_exporting():
        return "export"
    if count_modes() > own_modes or (any_function_mode() and set(map(type, function_modes())) - {torch.device}):
        return "a torch function or dispatch mode"
    return None


def only_shapes_wanted() -> bool:
    """Whether a fake mode is active, as when Dynamo runs the parts that it has cut a graph into for DDP."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def saving_is_hooked() -> bool:
    """Whether checkpointing or the like decides what happens to tensors saved for backward."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextmanager
def without_saving_hooks() -> Iterator[None]:
    stack = []
    while (hooks := torch._C._autograd._top_saved_tensors_default_hooks(True)) is not None:
        stack.append(hooks)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(stack):
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


@contextmanager
def saving_hooks_allowed() -> Iterator[None]:
    """Inside `disable_saved_tensors_hooks`."""
    message = _C._autograd._saved_tensors_hooks_get_disabled_error_message()
    _C._autograd._saved_tensors_hooks_enable()
    try:
        yield
    finally:
        _C._autograd._saved_tensors_hooks_disable(message)


def gradients(
    outputs: Sequence[Any], inputs: Sequence[Any], cotangents: Sequence[Any], create_graph: bool = False
) -> tuple:
    """As `torch.autograd.grad`, but on this thread, firing no tensor's hooks, and without importing SymPy."""
    with torch._C.DisableTorchFunction():
        hooks = [(tensor._backward_hooks, dict(tensor._backward_hooks)) for tensor in inputs if tensor._backward_hooks]
    for live, _ in hooks:
        live.clear()
    try:
        with torch.autograd.set_multithreading_enabled(False), torch.autograd.set_detect_anomaly(False):
            return torch.autograd.graph._engine_run_backward(
                tuple(outputs),
                tuple(cotangents),
                create_graph,
                create_graph,
                tuple(inputs),
                True,
                accumulate_grad=False,
            )
    finally:
        for live, kept in hooks:
            live.update(kept)


def raw_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python preamble, which serves only `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


_C: Any = torch._C
_MODE_KEYS = _C._TorchDispatchModeKey

storage_of = _C.TensorBase.untyped_storage  # torch's own, whatever is patched onto Tensor
alias_of = _C.TensorBase.detach
is_zero_tensor = _C.TensorBase._is_zerotensor
count_modes = _C._len_torch_dispatch_stack
mode_at = _C._get_dispatch_stack_at
push_mode = _C._push_on_torch_dispatch_stack
pop_mode = _C._pop_torch_dispatch_stack
below_autograd = _C._AutoDispatchBelowAutograd
backward_task = _C._current_graph_task_id  # -1 outside backward
current_stream: Any = getattr(_C, "_cuda_getCurrentStream", None)  # (stream id, device index, device type)
_current_device: Any = getattr(_C, "_cuda_getDevice", None)

# The Python dispatch key and all before it: autograd, autocast, functorch and the like.
_ABOVE_MODES = _C._dispatch_keyset_full() - _C._dispatch_keyset_full_after(_C.DispatchKey.Python)


set_grad_enabled = _C._set_grad_enabled
after_backward = torch.autograd.Variable._execution_engine.queue_callback
runs_whole_graph = torch.autograd._is_checkpoint_valid  # false under `autograd.grad` and `backward(inputs=...)`
saving_hooks = partial(_C._autograd._top_saved_tensors_default_hooks, False)  # (pack, unpack), or None
may_hook_saving = _C._autograd._saved_tensors_hooks_is_enabled
push_saving_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_saving_hooks = _C._autograd._pop_saved_tensors_default_hooks
forward_mode_is_on = _C._is_fwd_grad_enabled  # applying a Function turns it off
forward_mode = torch.autograd.forward_ad._set_fwd_grad_enabled
version_of = operator.attrgetter("_version")

_ENGINE = torch.autograd.graph._engine_run_backward.__code__


def will_run(node: Any) -> bool:
    """Whether the current backward runs this node, or takes the gradient that arrives at it."""
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:  # it refuses just the leaves that `autograd.grad` was asked about
        return True


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def requested_inputs() -> list[Any] | None:
    """The tensors and edges that are the `inputs` of every backward that Python has under way; None if it has none.

    The engine does not tell a node whose gradient is asked for from one that it only passes through.
    """
    calls = [frame for top in sys._current_frames().values() for frame in _frames(top) if frame.f_code is _ENGINE]
    return [each for call in calls for each in call.f_locals["args"][3]] if calls else None


def may_be_requested(is_meant: Callable[[Any], bool]) -> bool:
    """Whether one of the `requested_inputs` may be a result of a node that `is_meant`."""
    if (requested := requested_inputs()) is None:
        return True
    return any(is_meant(each.grad_fn if isinstance(each, torch.Tensor) else each.node) for each in requested)


def on_hooking(function: type[torch.autograd.Function], notify: Callable[[Any], None]) -> None:
    """Calls `notify(node)` whenever a hook is put on a node of this Function, or on a tensor that comes from it."""
    kind = function._backward_cls  # type: ignore[attr-defined]

    def announced(method: Callable[..., Any]) -> Callable[..., Any]:
        def register(node: Any, hook: Any) -> Any:
            notify(node)
            return method(node, hook)

        return register

    for name in ("_register_hook_dict", "register_hook", "register_prehook"):
        setattr(kind, name, announced(getattr(kind, name)))


def is_custom(node: Any) -> bool:
    """Whether it belongs to a user's Function. That of a `torch.library` operator comes with calling the operator."""
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        return False
    return not is_implicit(node._forward_cls)  # type: ignore[attr-defined]


def is_implicit(function: type) -> bool:
    return function.__name__.startswith("GeneratedBackwardFor") or function.__name__ == "_Computed"


def is_from_dynamo(function: type) -> bool:
    """Whether it stands for a user's Function that Dynamo has traced."""
    return function.__name__ == "ApplyTemplate"


def grad_switches(graph: Any) -> list[Any]:
    """The nodes of one of Dynamo's graphs that turn gradients on or off."""
    return [node for node in graph.graph.nodes if node.target is _C._set_grad_enabled]


def inlined_code() -> list[Any]:
    """From a backend: the code of all the functions that Dynamo has run for the frame."""
    context = torch._guards.TracingContext.try_get()
    return list(context.traced_code) if context else []


def call_of_function(kind: type, args: tuple, kwargs: dict[str, Any]) -> tuple[Callable[..., Any], tuple, dict]:
    """While a Function is being applied to these arguments: what to call, and with what, to apply it again."""
    if is_from_dynamo(kind):  # it keeps tensors in its closure
        for own in (frame.f_locals for frame in _frames(sys._getframe(1))):
            if type(own.get("self")).__name__ == "AutogradFunctionApply":
                return own["self"], (own["fwd"], own["bwd"], *own["fwd_args"]), own["fwd_kwargs"]
    return vars(torch.autograd.Function)["apply"].__get__(None, kind), args, kwargs


# Half of a model's calls are these views, and a method parses its arguments in a third of the time.
_METHODS = {
    f"aten.{name}": getattr(_C.TensorBase, name.partition(".")[0])
    for name in ("detach.default", "view.default", "t.default", "transpose.int", "unsqueeze.default", "permute.default")
}
_METHODS |= {f"aten.{name}.default": getattr(torch, name) for name in ("mm", "addmm", "bmm")}


def quickest_call(op: Any) -> Callable[..., Any]:
    return _METHODS.get(str(op), op._op)


def is_tracing_graph() -> bool:
    """Whether `make_fx` is recording."""
    return _C._get_dispatch_mode(_MODE_KEYS.PROXY) is not None


def is_functionalising() -> bool:
    return _C._get_dispatch_mode(_MODE_KEYS.FUNCTIONAL) is not None


def has_no_data() -> bool:
    """Whether tensors are fake or functional ones for now."""
    return _C._get_dispatch_mode(_MODE_KEYS.FAKE) is not None or is_functionalising()


def unobserved(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function out of sight of autograd, autocast and all modes."""
    with _C.DisableTorchFunction(), _C._ExcludeDispatchKeyGuard(_ABOVE_MODES):
        return function(*args)


def allocator(spec: Spec) -> Callable[[], torch.Tensor]:
    """The quickest way to make empty tensors of this spec."""
    shape, dtype, device, strides, _ = spec

    def anywhere() -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    if device.type == "cpu":
        return lambda: _C._dynamo.guards._empty_strided_cpu(shape, strides, dtype)
    if device.type != "cuda":
        return anywhere
    quick, index = _C._dynamo.guards._empty_strided_cuda, device.index
    return lambda: quick(shape, strides, dtype) if _current_device() == index else anywhere()


# What the mode replaces while a block runs, each as (owner, names).

# Ways to a tensor's memory that no dispatch mode sees.
TENSOR_READERS = (
    torch.Tensor,
    "tolist numpy data_ptr const_data_ptr untyped_storage apply_ __repr__ __dlpack__ "
    "__float__ __int__ __index__ __bool__ __complex__",  # `torch.tensor([a, b])` calls these with modes turned off
)
SYNCHRONISERS = [
    (torch.Tensor, "map_ map2_ tensor_split"),
    (torch, "tensor_split ctc_loss to_dlpack"),
    (torch.utils.dlpack, "to_dlpack"),
    (torch.UntypedStorage, "resize_ data_ptr"),
    (_python_dispatch, "_pop_mode"),
    (_C, "_set_default_dtype _cuda_synchronize _cuda_setStream _accelerator_synchronizeDevice _accelerator_setStream"),
    (torch.cuda.Stream, "synchronize query wait_event wait_stream record_event"),
    (torch.cuda.Event, "record wait"),
]
# These call operators and then use the results' memory directly, as a graph does with the generator's offset.
UNDEFERRABLE = [
    (torch.cuda.CUDAGraph, "capture_begin capture_end replay"),
    (_C, "_broadcast _broadcast_coalesced _broadcast_out _cuda_jiterator_compile_and_launch_kernel"),
    (_C, "_nccl_all_gather _nccl_all_reduce _nccl_broadcast _nccl_reduce _nccl_reduce_scatter"),
    (torch.linalg, "matrix_rank"),  # under any dispatch mode it leaves `out` unwritten
]
# The context in which `torch.cond`, FlexAttention and their like are compiled by Dynamo and then run.
HIGHER_ORDER_CONTEXT = (_higher_order, "_set_compilation_env")
MODULE_CALL = (torch.nn.Module, "_compiled_call_impl")  # `__call__` runs it, unless it is None


def dynamo_stance() -> tuple[Any, str] | None:
    """What `torch.compiler.set_stance` sets, if Dynamo has been imported."""
    module = sys.modules.get("torch._dynamo.eval_frame")
    return (module, "_stance") if hasattr(module, "_stance") else None


def dynamo_is_active() -> bool:
    """Whether this thread is inside a function that `torch.compile` compiles."""
    return _C._dynamo.eval_frame.get_eval_frame_callback() is not None


@skipped_by_dynamo
def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Runs its hooks and its `forward`."""
    return module._call_impl(*args, **kwargs)


without_modes = _C._DisableTorchDispatch
