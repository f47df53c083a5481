"""Runs a matrix product by a kernel that cuBLASLt chose for another one. It uses the library that torch has loaded.

cuBLAS keeps matrices by columns, so it is asked for the transposed product, of the operands in reverse.
"""

import ctypes
import os
import threading
from ctypes import POINTER, byref, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

TYPES = {torch.float16: 2, torch.bfloat16: 14}
ALIGNMENT = 16  # bytes, of every line of a matrix

_MOST_WORKSPACE = 32 * 2**20
_FLOAT32, _COMPUTE_FLOAT32 = 0, 68
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8  # attributes of an operation
_ADD_BIAS = 4
_WORKSPACE_LIMIT, _REDUCTIONS, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)  # attributes of a preference
_REDUCE_IN_FLOAT32 = 2
_ONE, _ZERO = byref(c_float(1)), byref(c_float(0))


class Matrix(NamedTuple):
    """`lines` runs of `length` neighbouring elements, `step` apart. They are its rows, unless it is `transposed`."""

    lines: int
    length: int
    step: int
    transposed: bool

    @property
    def shape(self) -> tuple[int, int]:
        return (self.length, self.lines) if self.transposed else (self.lines, self.length)


class Product(NamedTuple):
    """Its result is contiguous, and its bias is one row."""

    left: Matrix
    right: Matrix
    dtype: torch.dtype
    has_bias: bool


class Choice(ctypes.Structure):
    """`cublasLtMatmulHeuristicResult_t`."""

    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("status", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


class Refused(Exception):
    """The library is not there, or has no such kernel for the product."""


_OBJECT = POINTER(c_void_p)
_SIGNATURES: dict[str, list[Any]] = {
    "Create": [_OBJECT],
    "MatrixLayoutCreate": [_OBJECT, c_int, c_uint64, c_uint64, c_int64],
    "MatmulDescCreate": [_OBJECT, c_int, c_int],
    "MatmulPreferenceCreate": [_OBJECT],
    "MatmulDescSetAttribute": [c_void_p, c_int, c_void_p, c_size_t],
    "MatmulPreferenceSetAttribute": [c_void_p, c_int, c_void_p, c_size_t],
    "MatmulAlgoGetHeuristic": [*[c_void_p] * 7, c_int, c_void_p, c_void_p],
    "MatmulAlgoCheck": [c_void_p] * 8,
    "Matmul": [*[c_void_p] * 14, c_size_t, c_void_p],
    **{f"{kind}Destroy": [c_void_p] for kind in ("MatrixLayout", "MatmulDesc", "MatmulPreference")},
}


@cache
def _functions() -> dict[str, Any]:
    try:
        library = ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}", os.RTLD_NOLOAD)
    except OSError as error:
        raise Refused("torch has not loaded cuBLASLt as a shared library") from error
    return {name: ctypes.CFUNCTYPE(c_int, *types)((f"cublasLt{name}", library)) for name, types in _SIGNATURES.items()}


def _call(name: str, *args: Any) -> None:
    if status := _functions()[name](*args):
        raise Refused(f"cublasLt{name} gave status {status}")


@cache
def _handle(index: int) -> c_void_p:
    """The device must be the current one. All threads and streams may share a handle."""
    handle = c_void_p()
    _call("Create", byref(handle))
    return handle


class _Description:
    """The library's objects for a product, which live as long as this does."""

    def __init__(self, product: Product, index: int) -> None:
        self._owned: list[tuple[Any, c_void_p]] = []  # each with the function that destroys it
        self.handle = _handle(index)
        self.operation = self.create("MatmulDesc", _COMPUTE_FLOAT32, _FLOAT32)
        self.set(_TRANSPOSE_A, c_int(product.right.transposed))
        self.set(_TRANSPOSE_B, c_int(product.left.transposed))
        if product.has_bias:
            self.set(_EPILOGUE, c_uint32(_ADD_BIAS))
            self.set(_BIAS_POINTER, c_void_p(ALIGNMENT))  # until a run, only its alignment is looked at
        rows, columns = product.left.shape[0], product.right.shape[1]
        self.right, self.left, self.result = (
            self.create("MatrixLayout", TYPES[product.dtype], matrix.length, matrix.lines, matrix.step)
            for matrix in (product.right, product.left, Matrix(rows, columns, columns, False))
        )
        self.problem = (self.handle, self.operation, self.right, self.left, self.result, self.result)

    def create(self, kind: str, *args: int) -> c_void_p:
        made = c_void_p()
        _call(f"{kind}Create", byref(made), *args)
        self._owned.append((_functions()[f"{kind}Destroy"], made))
        return made

    def __del__(self) -> None:
        for destroy, made in self._owned:
            destroy(made)

    def set(self, attribute: int, value: Any) -> None:
        _call("MatmulDescSetAttribute", self.operation, attribute, byref(value), ctypes.sizeof(value))


@lru_cache(maxsize=1024)
def choose_kernel(product: Product, index: int) -> Choice:
    """This is the slow step. Parts of a split sum are added in float32, in a fixed order."""
    description, choice, found = _Description(product, index), Choice(), c_int()
    preference = description.create("MatmulPreference")
    wishes: dict[int, Any] = {_WORKSPACE_LIMIT: c_uint64(_MOST_WORKSPACE), _REDUCTIONS: c_uint32(_REDUCE_IN_FLOAT32)}
    for attribute, value in (wishes | dict.fromkeys(_ALIGNMENTS, c_uint32(ALIGNMENT))).items():
        _call("MatmulPreferenceSetAttribute", preference, attribute, byref(value), ctypes.sizeof(value))
    _call("MatmulAlgoGetHeuristic", *description.problem, preference, 1, byref(choice), byref(found))
    if not found.value or choice.status:
        raise Refused("cuBLASLt offers no kernel")
    return choice


class Multiplier(_Description):
    """Making one raises `Refused` unless the library agrees that the chosen kernel can compute this product."""

    def __init__(self, product: Product, index: int, choice: Choice) -> None:
        super().__init__(product, index)
        checked = Choice()
        _call("MatmulAlgoCheck", *self.problem, byref(choice), byref(checked))
        self.workspace_bytes = checked.workspace_bytes
        self._choice, self._lock, self._multiply = byref(choice), threading.Lock(), _functions()["Matmul"]

    def run(self, left: int, right: int, bias: int, result: int, workspace: int, stream: int) -> bool:
        """Takes addresses, of which the bias's is 0 if there is none. Says whether the kernel was launched."""
        with self._lock:  # the bias is a part of the operation
            if bias:
                self.set(_BIAS_POINTER, c_void_p(bias))
            return not self._multiply(
                self.handle, self.operation, _ONE, right, self.right, left, self.left, _ZERO,
                result, self.result, result, self.result, self._choice, workspace, self.workspace_bytes, stream,
            )  # fmt: skip
