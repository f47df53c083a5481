"""The operators whose float arguments can be inputs of a graph, as optimizers change them at every step."""

from refs.torch_hooks import OpOverload

_SCALED = frozenset(["add", "sub", "mul", "div", "lerp", "addcmul", "addcdiv"])


def is_scaling(name: str) -> bool:
    """For a name such as `add`, `add_` or `_foreach_add_`."""
    return name.removeprefix("_foreach_").removesuffix("_") in _SCALED


def takes_float_inputs(op: OpOverload) -> bool:
    """Whether its ref computes the same from a weak 0-dim tensor as from a float, beside floating-point tensors."""
    return op.namespace == "aten" and is_scaling(op.overloadpacket.__name__)
