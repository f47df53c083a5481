"""Operations on bits and on truth values. Any element but zero counts as true."""

import torch

import prims
from refs.core.mutation import store_in_place
from refs.core.promotion import elementwise
from refs.core.registry import implements, in_place, ref
from refs.core.value import Operand, Value

_on_bits = elementwise("input", "other")


@ref("bitwise_not", out=True)
@elementwise("input")
def bitwise_not(input: Value) -> Value:
    """`~input`."""
    return prims.bitwise_not(input)


@ref("bitwise_and", out=True)
@_on_bits
def bitwise_and(input: Operand, other: Operand) -> Value:
    """`input & other`."""
    return prims.bitwise_and(input, other)


@ref("bitwise_or", out=True)
@_on_bits
def bitwise_or(input: Operand, other: Operand) -> Value:
    """`input | other`."""
    return prims.bitwise_or(input, other)


@ref("bitwise_xor", out=True)
@_on_bits
def bitwise_xor(input: Operand, other: Operand) -> Value:
    """`input ^ other`."""
    return prims.bitwise_xor(input, other)


@ref("bitwise_left_shift", "__lshift__", out=True)
@_on_bits
def bitwise_left_shift(input: Operand, other: Operand) -> Value:
    """`input << other`. A count that is negative or past the width shifts every bit out."""
    return prims.shift_left(input, other)


@ref("bitwise_right_shift", "__rshift__", out=True)
@_on_bits
def bitwise_right_shift(input: Operand, other: Operand) -> Value:
    """`input >> other`, which keeps the sign."""
    return prims.shift_right(input, other)


@implements("__ilshift__")
def _shift_left_in_place(input: Value, other: Operand) -> Value:
    return store_in_place(input, bitwise_left_shift(input, other))


@implements("__irshift__")
def _shift_right_in_place(input: Value, other: Operand) -> Value:
    return store_in_place(input, bitwise_right_shift(input, other))


def _truth(a: Value) -> Value:
    return a if a.dtype is torch.bool else prims.ne(a, 0)


@ref("logical_not", out=True)
@elementwise("input")
def logical_not(input: Value) -> Value:
    """Where the input is zero."""
    return prims.bitwise_not(input) if input.dtype is torch.bool else prims.eq(input, 0)


@ref("logical_and", out=True)
@_on_bits
def logical_and(input: Value, other: Value) -> Value:
    """Where both are true."""
    return prims.bitwise_and(_truth(input), _truth(other))


@ref("logical_or", out=True)
@_on_bits
def logical_or(input: Value, other: Value) -> Value:
    """Where either is true."""
    return prims.bitwise_or(_truth(input), _truth(other))


@ref("logical_xor", out=True)
@_on_bits
def logical_xor(input: Value, other: Value) -> Value:
    """Where exactly one is true."""
    return prims.bitwise_xor(_truth(input), _truth(other))


bitwise_and_ = in_place(bitwise_and)
bitwise_left_shift_ = in_place(bitwise_left_shift)
bitwise_not_ = in_place(bitwise_not)
bitwise_or_ = in_place(bitwise_or)
bitwise_right_shift_ = in_place(bitwise_right_shift)
bitwise_xor_ = in_place(bitwise_xor)
logical_and_ = in_place(logical_and)
logical_not_ = in_place(logical_not)
logical_or_ = in_place(logical_or)
logical_xor_ = in_place(logical_xor)
