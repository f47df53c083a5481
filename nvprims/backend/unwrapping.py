"""Runs a stretch that takes or gives tensor subclasses as a function of plain tensors.

The trace is given the wrappers' plain tensors, and wraps them again, so that a subclass's own code is traced. Autograd
sees wrappers on both sides of the call. A gradient may have another form than its tensor, as a replicated weight's is
a partial sum. So it travels apart from the value, as the gradient of *carriers*: tensors of its form, with no data.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from executors.options import Options
from nvprims import torch_hooks
from nvprims.autograd.flow import flow_of
from nvprims.backend import nodes
from nvprims.backend.captured import Captured
from nvprims.backend.session import Rehearsal
from nvprims.backend.steps import MustCut, Piece
from nvprims.backend.wrappers import (
    Form,
    Wrapping,
    cotangent_form,
    in_form,
    inners_of,
    put_together,
    quick_opener,
    take_apart,
    zeros,
)
from nvprims.capture.trace import current_recorder
from nvprims.reporting.report import Report
from refs.core.value import Untraceable
from refs.torch_hooks import tree_leaves
from refs.tracing.wrappers import is_wrapper

_requires_grad = operator.attrgetter("requires_grad")
_MOST_FORMS = 64  # of one stretch's inputs


class _Given(NamedTuple):
    """An input that the trace does not take as it is."""

    form: Form | None  # None for an object such as a process group
    requires_grad: bool
    constant: Any = None


class _Returned(NamedTuple):
    form: Wrapping
    cotangent: Any  # its form, if the result has a gradient


def _detached(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]


class _Carry(torch.autograd.Function):
    """Outside the call: gives the carriers for a wrapper."""

    @staticmethod
    def forward(ctx: Any, form: Form, blanks: list[torch.Tensor], wrapper: torch.Tensor) -> tuple:
        ctx.form = form
        ctx.set_materialize_grads(False)
        return tuple([blank.detach() for blank in blanks])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple:
        if all(gradient is None for gradient in gradients):
            return None, None, None
        if any(gradient is None for gradient in gradients):
            gradients = tuple([a.clone() if b is None else b for a, b in zip(zeros(ctx.form), gradients)])
        return None, None, _closed(ctx.form, gradients)


class _Wrap(torch.autograd.Function):
    """Makes a wrapper of `values`. Its gradient goes to the carriers, by `split`."""

    @staticmethod
    def forward(ctx: Any, form: Form, values: Sequence[Any], split: Callable[[Any], Any], *carriers: Any) -> Any:
        ctx.split = split
        return put_together(form, iter([value.detach() for value in values]))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple:  # type: ignore[override]
        return None, None, None, *ctx.split(gradient)


class _Unwrap(torch.autograd.Function):
    """Gives the plain tensors of a result inside the trace, or of a gradient."""

    @staticmethod
    def forward(ctx: Any, cotangent: Form, wrapper: torch.Tensor) -> tuple:
        ctx.form, found = cotangent, list[torch.Tensor]()
        take_apart(wrapper, found)
        return tuple([tensor.detach() for tensor in found])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple:
        return None, _closed(ctx.form, gradients)


def _closed(form: Form, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A gradient of these plain tensors. Under `create_graph=True` it has their history."""
    gradient = put_together(form, iter(_detached(tensors) if isinstance(form, Wrapping) else tensors))
    if torch.is_grad_enabled() and isinstance(form, Wrapping) and any(map(_requires_grad, tensors)):
        return _rewrapped(_Returned(form, cotangent_form(gradient)), tensors)
    return gradient


def _opened(gradient: torch.Tensor, form: Form) -> Sequence[torch.Tensor]:
    """The inverse, for a gradient that may still have to be brought into this form."""
    gradient, found = in_form(gradient, form), list[torch.Tensor]()
    if torch.is_grad_enabled() and isinstance(form, Wrapping) and gradient.requires_grad:
        return _Unwrap.apply(cotangent_form(gradient), gradient)
    take_apart(gradient, found)
    return found


class _Plain:
    """The stretch as a function of plain tensors, for inputs of these forms.

    It takes the inputs, with None for each of `given`, then their plain tensors and carriers. It returns a number in
    `returns`, the inputs that it updated, and the results, with a list of plain tensors for each wrapper.
    """

    def __init__(self, captured: Captured, given: dict[int, _Given], gradients: dict[int, Form]) -> None:
        self.__qualname__, self.inputs, self.outputs = captured.__qualname__, captured.inputs, captured.outputs
        self.examples = [None if i in given else example for i, example in enumerate(captured.examples)]
        self.given, self._captured = given, captured
        self.gradients = gradients  # a guess, until a trace has corrected it
        self.corrected = False
        self.feeder: Node | None = None  # a result after which the stretch has to end
        self.returns: list[dict[int, _Returned | int]] = []  # for each trace; an int names an input

    @property
    def stopped_at(self) -> Any:
        return self._captured.stopped_at

    def first_user(self, node: Any) -> Any:
        return self._captured.first_user(node)

    def __call__(self, *values: Any) -> tuple:
        inputs, rest = list(values[: len(self.inputs)]), iter(values[len(self.inputs) :])
        for i, (form, requires_grad, constant) in self.given.items():
            inputs[i] = constant if form is None else self._wrapped(i, form, requires_grad, rest)
        wrappers = {i: inputs[i] for i, each in self.given.items() if each.form}
        before = {i: (each.grad_fn, torch_hooks.version(each)) for i, each in wrappers.items()}
        results = list(self._captured(*inputs))
        if any(each.grad_fn is not before[i][0] for i, each in wrappers.items()):
            raise Untraceable("a tensor subclass that needs a gradient is updated in place")
        self._check_feeders(results)
        updated = tuple([i for i, each in wrappers.items() if torch_hooks.version(each) != before[i][1]])
        positions, returns = {id(each): i for i, each in wrappers.items()}, {}
        for k, result in enumerate(results):
            if id(result) in positions:
                returns[k], results[k] = positions[id(result)], None
            elif is_wrapper(result):
                returns[k], results[k] = _unwrapped(result)  # type: ignore[assignment]
            elif any(map(is_wrapper, tree_leaves(result))):
                raise Untraceable("several tensor subclasses are one result")
        self.returns.append(returns)  # type: ignore[arg-type]
        return len(self.returns) - 1, updated, results

    def _check_feeders(self, results: list[Any]) -> None:
        """The user's wrapper is made after the call, so no gradient of another of its results could pass through it."""
        last = self._captured.body[-1]
        sources: Any = last.args[0] if last.op == "output" else self.outputs
        tracked = [k for k, result in enumerate(results) if getattr(result, "grad_fn", None) is not None]
        for k in (tracked[j] for j in flow_of([results[k] for k in tracked]).feeders):
            is_returned = any(user.op == "output" for user in sources[k].users)
            if is_wrapper(results[k]) and is_returned and sources[k] in self._captured.body:
                self.feeder = sources[k]
                raise Untraceable("a result is of a tensor subclass, and another is computed from it")

    def _wrapped(self, i: int, form: Form, requires_grad: bool, rest: Any) -> torch.Tensor:
        values = [next(rest) for _ in inners_of(form)]
        if i not in self.gradients:
            return put_together(form, iter(values)).requires_grad_(requires_grad)
        carriers = [next(rest) for _ in inners_of(self.gradients[i])]

        def split(gradient: torch.Tensor) -> Sequence[Any]:
            if current_recorder() is None:  # the tape is played, for a second derivative
                return _opened(gradient, self.gradients[i])
            found: list[torch.Tensor] = []
            if (actual := _with_plain_sizes(take_apart(gradient, found))) == self.gradients[i]:
                return found
            self.gradients[i], self.corrected = actual, True
            torch_hooks.after_backward(_trace_again)  # by then all guesses have been corrected
            return [None] * len(carriers)

        return _Wrap.apply(form, values, split, *carriers)


def _trace_again() -> None:
    raise Untraceable("the gradient of a tensor subclass has an unforeseen form")


def _with_plain_sizes(form: Form) -> Any:
    """A subclass keeps sizes in its context too, where they cannot be replaced by a later call's."""
    sizes = [*form.shape, *getattr(form, "strides", ()), *(n for inner in inners_of(form) for n in inner.shape)]
    if not all(type(n) is int for n in sizes):
        raise Untraceable("a tensor subclass has a size that varies")
    return form


def _unwrapped(result: torch.Tensor) -> tuple[_Returned, Sequence[torch.Tensor]]:
    found: list[torch.Tensor] = []
    form = _with_plain_sizes(take_apart(result, found))
    if result.grad_fn is None:
        return _Returned(form, None), _detached(found)
    cotangent = cotangent_form(result)
    if inners_of(cotangent) != inners_of(form):
        raise Untraceable(f"the gradient of a {type(result).__name__} has other plain tensors than it has")
    return _Returned(form, cotangent), _Unwrap.apply(cotangent, result)


class _Variant(NamedTuple):
    plain: _Plain
    piece: Piece
    blanks: dict[int, list[torch.Tensor]]  # what each input's carriers are made of


class Unwrapping:
    """A `Piece` for each combination of forms."""

    def __init__(self, captured: Captured, options: Options) -> None:
        self.inputs, self.outputs, self._captured, self._options = captured.inputs, captured.outputs, captured, options
        self._special = [i for i, node in enumerate(self.inputs) if nodes.is_wrapped(node) or nodes.is_group(node)]
        self._guarded = {i for i in self._special if nodes.has_guarded_form(self.inputs[i])}
        self._steady: dict[int, tuple[_Given, Callable[[Any], Any]]] = {}  # those, as the first call had them
        self._variants: list[tuple[tuple, _Variant]] = []
        self.report = Report()

    def __call__(self, *values: Any) -> Any:
        return self._run(values, lambda piece, plain: piece(*plain))

    def rehearse(self, rehearsal: Rehearsal, values: Sequence[Any]) -> Callable[[], Any]:
        run, variant = self._attempt(values, lambda piece, plain: piece.rehearse(rehearsal, plain))
        return lambda: self._results(run(), variant, values)

    def _run(self, values: Sequence[Any], call: Callable[[Piece, list], Any]) -> tuple:
        if torch_hooks.interception():
            return self._captured(*values)
        result, variant = self._attempt(values, call)
        self.report = variant.piece.report
        return self._results(result, variant, values)

    def _attempt(self, values: Sequence[Any], call: Callable[[Piece, list], Any]) -> tuple[Any, _Variant]:
        given, tensors = self._taken_apart(values)
        variant = self._variant(given, values)
        for attempts_left in (1, 0):
            plain = [None if i in given else value for i, value in enumerate(values)]
            for i, inner in tensors.items():
                plain += _detached(inner) if any(map(_requires_grad, inner)) else inner
                if i in variant.blanks:
                    plain += _Carry.apply(variant.plain.gradients[i], variant.blanks[i], values[i])
            try:
                return call(variant.piece, plain), variant
            except MustCut as refusal:
                refusal.after = variant.plain.feeder
                if not (variant.plain.corrected and attempts_left):
                    raise
            variant = self._keep(given, variant.plain.gradients)
        raise AssertionError("the last attempt returns or raises")

    def _taken_apart(self, values: Sequence[Any]) -> tuple[dict[int, _Given], dict[int, list[torch.Tensor]]]:
        given, tensors = {}, {}
        for i in self._special:
            value = values[i]
            if steady := self._steady.get(i):
                given[i], tensors[i] = steady[0], steady[1](value)
            elif not isinstance(value, torch.Tensor):
                given[i] = _Given(None, False, value)
            else:
                tensors[i] = []
                form = take_apart(value, tensors[i])
                given[i] = _Given(form, value.requires_grad)
                if i in self._guarded and isinstance(form, Wrapping) and tensors[i]:
                    opener = quick_opener(form)
                    if all(map(operator.is_, opener(value), tensors[i])):  # else a collective had to be awaited
                        self._steady[i] = given[i], opener
        return given, tensors

    def _variant(self, given: dict[int, _Given], values: Sequence[Any]) -> _Variant:
        key = given, torch.is_grad_enabled()
        for known, variant in self._variants:
            if known == key:
                return variant
        tracked = [i for i, each in given.items() if each.requires_grad and torch.is_grad_enabled()]
        return self._keep(given, {i: take_apart(values[i].detach(), []) for i in tracked})

    def _keep(self, given: dict[int, _Given], gradients: dict[int, Form]) -> _Variant:
        plain = _Plain(self._captured, given, dict(gradients))
        blanks = {i: zeros(form) for i, form in gradients.items()}
        variant = _Variant(plain, Piece(plain, self._options), blanks)  # type: ignore[arg-type]
        self._variants = [((given, torch.is_grad_enabled()), variant), *self._variants][:_MOST_FORMS]
        return variant

    def _results(self, result: tuple, variant: _Variant, values: Sequence[Any]) -> tuple:
        number, updated, results = result
        if updated:
            torch_hooks.bump_versions([values[i] for i in updated])
        for k, returned in variant.plain.returns[number].items():
            results[k] = values[returned] if isinstance(returned, int) else _rewrapped(returned, results[k])
        return tuple(results)


def _rewrapped(returned: _Returned, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    form, cotangent = returned
    if cotangent is None:
        return put_together(form, iter(tensors))
    return _Wrap.apply(form, tensors, lambda gradient: _opened(gradient, cotangent), *tensors)
