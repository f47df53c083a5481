"""Recognises terms that are a few bits of a loaded integer plus a constant, as quantised weights are.

However the shifts, masks and casts are spelled, such a term becomes a float in two instructions.
"""

from typing import NamedTuple

import torch

from executors.lowering.terms import Op, Term

CASTS = ("convert_element_type", "demote")
_WHOLE_UP_TO = {torch.bfloat16: 2**8, torch.float16: 2**11, torch.float32: 2**24}  # every integer is exact to there
_LARGEST_ADDEND = 2**16


class Field(NamedTuple):
    """Bits `start` to `start + bits` of `load`, read as a signed or an unsigned integer, plus `addend`."""

    load: Term
    start: int
    bits: int
    signed: bool
    addend: int = 0

    @property
    def low(self) -> int:
        return self.addend - (2 ** (self.bits - 1) if self.signed else 0)

    def converts_in_pairs(self, dtype: torch.dtype) -> bool:
        """Whether `fields_to_pair` can make that dtype of it."""
        if dtype is torch.bfloat16 and self.bits == 8:
            return self.low == -128
        return self.bits <= 8 and -_WHOLE_UP_TO[dtype] // 2 <= self.low <= 0 and self.fits(dtype)

    def fits(self, dtype: torch.dtype) -> bool:
        """Whether that dtype holds all its values."""
        low, high = self.low, self.low + 2**self.bits - 1
        if _is_integer(dtype):
            return torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max
        return max(-low, high) <= _WHOLE_UP_TO.get(dtype, -1)


def _is_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype is not torch.bool


def _small_constant(term: Term) -> int | None:
    """The value of a whole number from 0 to 127, which every cast keeps."""
    if term.op in CASTS and term.dtype.itemsize > 1:
        return _small_constant(term.args[0])
    value = term.detail if term.op == Op.NUMBER else None
    if term.op == Op.INDEX and not term.index.terms:
        value = term.index.constant
    return value if type(value) is int and 0 <= value < 128 else None


def _constant(term: Term) -> int | None:
    if term.op == Op.NUMBER and type(term.detail) is int and abs(term.detail) <= 2**8:
        return term.detail
    return _small_constant(term)


def field_of(term: Term) -> Field | None:
    field = _unchecked(term)
    return field if field and field.fits(term.dtype) and abs(field.addend) <= _LARGEST_ADDEND else None


def _unchecked(term: Term) -> Field | None:
    """The field that the term would be if its dtype had no limits."""
    if term.op == Op.LOAD:
        plain = _is_integer(term.dtype) and term.dtype.itemsize <= 4
        return Field(term, 0, 8 * term.dtype.itemsize, term.dtype.is_signed) if plain else None
    if term.op in CASTS:
        return field_of(term.args[0])
    if term.op not in ("add", "sub", "bitwise_and", "shift_right") or (number := _constant(term.args[1])) is None:
        return None
    if term.op == "shift_right" and term.args[0].op == "shift_left":
        return _shifted_up_and_down(term, number)
    field = field_of(term.args[0])
    if field is None:
        return None
    if term.op in ("add", "sub"):
        return field._replace(addend=field.addend + (number if term.op == "add" else -number))
    if field.addend or number < 0:
        return None
    if term.op == "shift_right":
        return field._replace(start=field.start + number, bits=field.bits - number) if number < field.bits else None
    bits = number.bit_length()
    return field._replace(bits=bits, signed=False) if 0 < bits <= field.bits and number == 2**bits - 1 else None


def _shifted_up_and_down(term: Term, down: int) -> Field | None:
    """`(x << up) >> down`, which is how a field gets its sign."""
    shifted, width = term.args[0], 8 * term.dtype.itemsize
    field, up = field_of(shifted.args[0]), _constant(shifted.args[1])
    if field is None or up is None or field.addend or not 0 <= up <= down < width <= field.bits + up:
        return None
    return Field(field.load, field.start + down - up, width - down, term.dtype.is_signed)
