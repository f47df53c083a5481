"""Records a call that has no ref, for PyTorch to run. It is no prim: reports list it, and strict runs refuse it."""

from functools import partial
from typing import Any

import torch

from prims.library import call, infer
from prims.prim import Kind, Prim, substitute
from prims.torch_hooks import named_arguments
from refs.core.value import Untraceable
from refs.torch_hooks import OpOverload
from refs.tracing.tracer import Traced, Tracer, is_dense_memory

_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_NO_SHAPE_RULE = (  # for the first three's workspaces, and for the buffers that the last resizes
    "mkldnn_rnn_layer",
    "_cudnn_rnn",
    "miopen_rnn",
    "_fused_moving_avg_obs_fq_helper",
)
_UPDATE_STATISTICS = (  # and their schemas do not say so
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
    "batch_norm_update_stats",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "native_batch_norm",
)
_COMMUNICATION = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_AFTER_COLLECTIVES = ("wait_tensor", "_wrap_tensor_autograd")


def is_collective(op: OpOverload) -> bool:
    return op.namespace in _COMMUNICATION


def _written(op: OpOverload) -> list[str]:
    declared = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    hides_updates = op.namespace == "aten" and op.overloadpacket.__name__ in _UPDATE_STATISTICS
    return [*declared, "running_mean", "running_var"] if hides_updates else declared


def _call_on_copies(op: OpOverload, args: tuple, keywords: tuple) -> tuple:
    """The call's results, then a copy of each tensor that it writes to, as the call left it."""
    copies: list[torch.Tensor] = []

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        copies.append(tensor.clone())
        return copies[-1]

    named = named_arguments(op, args, keywords)
    for name in _written(op):
        if name in named:
            named[name] = substitute(named[name], torch.Tensor, copy)
    values = list(named.items())
    results = call(op, tuple(value for _, value in values[: len(args)]), tuple(values[len(args) :]))
    if is_collective(op):  # a program takes every result for finished
        results = substitute(results, torch.Tensor, torch.ops._c10d_functional.wait_tensor)
    return (*results, *copies)


def _dense_results(op: OpOverload, args: tuple, keywords: tuple) -> tuple:
    results = _call_on_copies(op, args, keywords)
    if any(isinstance(result, torch.Tensor) and not is_dense_memory(result) for result in results):
        raise Untraceable("it returns a sparse, quantised, nested or lazily conjugated tensor")
    return results


FALLBACK = Prim(
    "fallback",
    Kind.GRAPH,
    lambda op, args, keywords, reason, *after: infer(_dense_results, op, args, keywords),
    lambda op, args, keywords, reason, *after: _call_on_copies(op, args, keywords),
    "An operator, its arguments and keywords, the reason why no ref ran, and any tensor that it has to come after.",
)


def _record_collective(tracer: Tracer, op: OpOverload, args: tuple, keywords: tuple) -> tuple:
    """Every process must make the same collectives in the same order. So each follows the last, and none is dropped."""
    in_backward = getattr(tracer, "in_backward", False)
    last = tracer.collectives.get(in_backward)
    results = tracer.apply(FALLBACK, (op, args, keywords, "a collective", *([last] if last else [])))
    tracer.collectives[in_backward] = tracer.node(results[0])
    if not in_backward:
        tracer.effects.append(tracer.collectives[in_backward])
    return results


def record_fallback(tracer: Tracer, op: OpOverload, args: tuple, kwargs: dict[str, Any], reason: str) -> Any:
    """Traces `op(*args, **kwargs)` as one node, and returns what the operator would."""
    if is_collective(op) and op.overloadpacket.__name__ in _AFTER_COLLECTIVES:
        if args[0].storage.inputs:
            raise Untraceable("it waits for a collective that began earlier")
        return Traced(tracer.node(args[0]), args[0].storage, args[0].spec)
    returns = op._schema.returns
    lists = [isinstance(result.type, torch.ListType) for result in returns]
    if torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags:
        raise Untraceable(f"the result of {op} depends on a tensor's data")
    name = op.overloadpacket.__name__
    if torch.Tag.inplace_view in op.tags or (any(lists) and len(lists) > 1) or name in _NO_SHAPE_RULE:
        raise Untraceable(f"{op} cannot be recorded in a graph")

    def check(leaf: Any) -> None:
        if isinstance(leaf, (tuple, list)):
            for item in leaf:
                check(item)
        elif not isinstance(leaf, (Traced, *_PLAIN)):
            raise Untraceable(f"{op} takes a {type(leaf).__name__}, which a graph cannot hold")

    check((args, tuple(kwargs.values())))
    named = named_arguments(op, args, kwargs)
    targets: list[Traced] = []
    for name in _written(op):
        substitute(named.get(name), Traced, targets.append)
    try:
        keywords = tuple(kwargs.items())
        if is_collective(op):
            flat = _record_collective(tracer, op, args, keywords)
        else:
            flat = tracer.apply(FALLBACK, (op, args, keywords, reason))
    except Exception as failure:  # the call is bad, or it has no shape rule; running it eagerly tells which
        raise Untraceable(f"the shapes that {op} returns are not known in advance ({failure})") from failure
    results = list(flat[: len(flat) - len(targets)])
    yields_nothing = not targets and not any(isinstance(result, Traced) for result in results)
    if yields_nothing and (not returns or op.namespace not in ("aten", "nvprims")):
        nodes = substitute((op, args, tuple(kwargs.items()), reason), Traced, tracer.node)
        tracer.effects.append(tracer.add(FALLBACK, nodes))
    for target, final in zip(targets, flat[len(results) :]):
        if final.shape != target.shape:
            tracer.resize(target, final)
        tracer.write(target, final)
    for i, result in enumerate(returns):
        if result.alias_info is None:
            continue
        sets = result.alias_info.before_set
        aliased = [named[a.name] for a in op._schema.arguments if a.alias_info and a.alias_info.before_set == sets]
        if result.alias_info.is_write:
            results[i] = aliased[0]
        else:
            sources: list[Traced] = []
            substitute(aliased or args[0], Traced, sources.append)
            for source in sources:
                substitute(results, Traced, partial(tracer.alias, source))
    return results if any(lists) else tuple(results) if len(returns) > 1 else results[0] if returns else None
