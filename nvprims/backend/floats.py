"""Floats that change between calls. Dynamo passes each as a 0-dim tensor, and it stays one where that is exact."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_aggregate

from refs.tracing.proxy import Proxy
from refs.tracing.recorder import Recorder
from refs.tracing.scaling import is_scaling

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)
_SCALING = (*_ARITHMETIC, operator.iadd, operator.isub, operator.imul, operator.itruediv, "mul", "mul_", "div", "div_")


@dataclass(frozen=True)
class Float:
    value: float  # in this call
    proxy: Proxy
    sources: frozenset  # the inputs that it is computed from
    formula: Callable[[dict], float]  # its value, given theirs


def changing_float(tensor: Any, recorder: Recorder) -> Float | None:
    """What `tensor.item()` gives, if the tensor stands for a float."""
    if type(tensor) is not Proxy or tensor.dtype is not torch.float64 or tensor.requires_grad:
        return None
    node = recorder.node(tensor.value)
    if node not in recorder.readable:
        return None
    return _weak(recorder.peek(node), tensor.clone(), frozenset([node]), operator.itemgetter(node))


def call(target: Any, function: Callable[..., Any], args: Any, kwargs: Any, recorder: Recorder) -> Any:
    """Calls the function of a node, whose arguments may hold floats."""
    floats = [a for a in (*args, *kwargs.values()) if isinstance(a, Float)]
    if floats and not kwargs and target in _SCALING:
        others = [a for a in args if not isinstance(a, Float)]
        if target in _ARITHMETIC and all(type(a) in (int, float) for a in others):
            return _arithmetic(function, args, recorder)
        scales = all(type(a) is Proxy and a.ndim and a.is_floating_point() for a in others)
        if scales and (target in _ARITHMETIC or type(args[0]) is Proxy):
            return function(*[a.proxy if isinstance(a, Float) else a for a in args])
    may_scale = target in _SCALING or is_scaling(getattr(target, "__name__", str(target)))
    if len(floats) == 1 and may_scale and not torch.is_grad_enabled() and _fits_half(floats[0].value):
        return _scale(function, args, kwargs, floats[0], recorder)
    args, kwargs = read((args, kwargs), recorder)
    return function(*args, **kwargs)


def read(values: Any, recorder: Recorder) -> Any:
    """With each float's present value. The trace then holds for that value only."""

    def present(leaf: Any) -> Any:
        if not isinstance(leaf, Float):
            return leaf
        recorder.read |= leaf.sources
        return leaf.value

    return map_aggregate(values, present)


def _arithmetic(function: Callable[..., Any], args: Any, recorder: Recorder) -> Float:
    formulas = [a.formula if isinstance(a, Float) else lambda inputs, a=a: a for a in args]
    sources = frozenset().union(*[a.sources for a in args if isinstance(a, Float)])
    value = function(*[a.value if isinstance(a, Float) else a for a in args])
    if function is operator.truediv and isinstance(args[1], Float):  # Python raises where a kernel gives infinity
        _assume(args[1], bool, recorder)
    proxy = function(*[a.proxy if isinstance(a, Float) else a for a in args])
    return _weak(value, proxy, sources, lambda inputs: function(*[formula(inputs) for formula in formulas]))


def _scale(function: Callable[..., Any], args: Any, kwargs: Any, factor: Float, recorder: Recorder) -> Any:
    """Torch wants a number for `alpha` and the like, so the recorder puts the input in its place afterwards."""
    args, kwargs = read(map_aggregate((args, kwargs), lambda leaf: factor.value if leaf is factor else leaf), recorder)
    _assume(factor, _fits_half, recorder)
    recorder.variable = factor.value, factor.proxy.value
    try:
        return function(*args, **kwargs)
    finally:
        if recorder.variable is not None:
            read(factor, recorder)
        recorder.variable = None


def _fits_half(value: float) -> bool:
    """Eager raises if a factor overflows the dtype that it is applied in."""
    return not math.isfinite(value) or abs(value) <= torch.finfo(torch.float16).max


def _assume(number: Float, test: Callable[[float], bool], recorder: Recorder) -> None:
    nodes, formula = tuple(number.sources), number.formula
    recorder.assumptions.setdefault((formula, test), (nodes, lambda *values: test(formula(dict(zip(nodes, values))))))


def _weak(value: float, proxy: Any, sources: frozenset, formula: Callable[[dict], float]) -> Float:
    proxy.value.weak = True
    return Float(value, proxy, sources, formula)
