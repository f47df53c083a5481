"""Discrete Fourier transforms. Each fits its input to the sizes asked for, then calls the library.

A real signal has a Hermitian spectrum, so only the first half of that along the last dim is stored.
"""

from collections.abc import Sequence
from typing import TypeAlias

import torch

import prims
from prims.elementwise import category
from prims.layout import Shape
from refs.core.promotion import to_complex, to_dtype
from refs.core.registry import library_call, ref
from refs.core.shapes import canonical_dims
from refs.core.value import Value

aten = torch.ops.aten
Sizes: TypeAlias = int | Sequence[int] | None


def _scaling(norm: str | None, forward: bool) -> int:
    """ATen's number for dividing by 1, by the root of the signal's size, or by that size."""
    if norm not in (None, "backward", "ortho", "forward"):
        raise RuntimeError(f'Invalid normalization mode: "{norm}"')
    return 1 if norm == "ortho" else 2 if (norm == "forward") == forward else 0


def _signal(input: Value, s: Sizes, dim: Sizes, halved: bool = False) -> tuple[Shape, list[int]]:
    """The dims to transform, and the signal's size in each. A `halved` input is half of a spectrum."""
    given = [s] if isinstance(s, int) else s
    if dim is None:
        if given is not None and len(given) > input.ndim:
            raise RuntimeError(f"Got shape with {len(given)} values but input tensor only has {input.ndim} dimensions")
        dim = range(0 if given is None else input.ndim - len(given), input.ndim)
    dims = canonical_dims(dim, input.ndim)
    if dims and not input.ndim:
        raise IndexError(f"Dimension specified as {dim} but tensor has no dimensions")
    if given is not None and len(given) != len(dims):
        raise RuntimeError(f"When given, dim and shape arguments must have the same length, but got {dim} and {s}")
    own = [2 * (input.shape[d] - 1) if halved and d == dims[-1] else input.shape[d] for d in dims]
    sizes = own if given is None else [m if n == -1 and not isinstance(s, int) else n for n, m in zip(given, own)]
    if any(n < 1 for n in sizes):
        raise RuntimeError(f"Invalid number of data points ({min(sizes)}) specified")
    return dims, sizes


def _fitted(input: Value, dims: Shape, sizes: Sequence[int], as_complex: bool = False) -> Value:
    """The input in a dtype that can be transformed, and cut or padded with zeros to these sizes."""
    dtype = input.dtype if category(input.dtype) in "fc" else torch.get_default_dtype()
    if dtype.to_real().itemsize < 4 and (input.device.type == "cpu" or dtype is torch.bfloat16):
        raise RuntimeError(f"Unsupported dtype {dtype} for a Fourier transform on {input.device}")
    x, wanted = to_dtype(input, to_complex(dtype) if as_complex else dtype), dict(zip(dims, sizes))
    for dim, n in wanted.items():
        x = prims.slice_in_dim(x, dim, 0, n, 1) if n < x.shape[dim] else x
    widths = tuple([(0, wanted.get(dim, n) - n) for dim, n in enumerate(x.shape)])
    return prims.pad(x, widths, 0) if any(after for _, after in widths) else x


def _c2c(input: Value, s: Sizes, dim: Sizes, norm: str | None, forward: bool) -> Value:
    dims, sizes = _signal(input, s, dim)
    x = _fitted(input, dims, sizes, True)
    return library_call(prims.fft, aten._fft_c2c.default, x, dims, _scaling(norm, forward), forward)


def _r2c(input: Value, s: Sizes, dim: Sizes, norm: str | None, forward: bool) -> Value:
    dims, sizes = _signal(input, s, dim)
    if input.dtype.is_complex or not dims:
        raise RuntimeError(f"this transform expects a real input and at least one dim, got {input} and {list(dims)}")
    x = _fitted(input, dims, sizes)
    if forward:
        return library_call(prims.fft, aten._fft_r2c.default, x, dims, _scaling(norm, True), True)
    half = library_call(prims.fft, aten._fft_r2c.default, x, dims[-1:], _scaling(norm, False), True).conj_physical()
    return _c2c(half, None, dims[:-1], norm, False) if dims[:-1] else half


def _c2r(input: Value, s: Sizes, dim: Sizes, norm: str | None, forward: bool) -> Value:
    dims, sizes = _signal(input, s, dim, halved=True)
    if not dims:
        raise RuntimeError("this transform must transform at least one axis")
    x = _fitted(input, dims, [*sizes[:-1], sizes[-1] // 2 + 1], True)
    if forward:
        x, dims = (_c2c(x, None, dims[:-1], norm, True) if dims[:-1] else x).conj_physical(), dims[-1:]
    return library_call(prims.fft, aten._fft_c2r.default, x, dims, _scaling(norm, forward), sizes[-1])


@ref(out=True, method=False)
def fft(input: Value, n: int | None = None, dim: int = -1, norm: str | None = None) -> Value:
    """The Fourier transform, along one dim."""
    return _c2c(input, n, dim, norm, True)


@ref(out=True, method=False)
def fft2(input: Value, s: Sizes = None, dim: Sizes = (-2, -1), norm: str | None = None) -> Value:
    """`fftn`, by default over the last two dims."""
    return _c2c(input, s, dim, norm, True)


@ref(out=True, method=False)
def fftn(input: Value, s: Sizes = None, dim: Sizes = None, norm: str | None = None) -> Value:
    """The Fourier transform, over several dims."""
    return _c2c(input, s, dim, norm, True)


@ref(out=True, method=False)
def ifft(input: Value, n: int | None = None, dim: int = -1, norm: str | None = None) -> Value:
    """The inverse Fourier transform, along one dim."""
    return _c2c(input, n, dim, norm, False)


@ref(out=True, method=False)
def ifft2(input: Value, s: Sizes = None, dim: Sizes = (-2, -1), norm: str | None = None) -> Value:
    """`ifftn`, by default over the last two dims."""
    return _c2c(input, s, dim, norm, False)


@ref(out=True, method=False)
def ifftn(input: Value, s: Sizes = None, dim: Sizes = None, norm: str | None = None) -> Value:
    """The inverse Fourier transform, over several dims."""
    return _c2c(input, s, dim, norm, False)


@ref(out=True, method=False)
def rfft(input: Value, n: int | None = None, dim: int = -1, norm: str | None = None) -> Value:
    """The half spectrum of a real signal, along one dim."""
    return _r2c(input, n, dim, norm, True)


@ref(out=True, method=False)
def rfft2(input: Value, s: Sizes = None, dim: Sizes = (-2, -1), norm: str | None = None) -> Value:
    """`rfftn`, by default over the last two dims."""
    return _r2c(input, s, dim, norm, True)


@ref(out=True, method=False)
def rfftn(input: Value, s: Sizes = None, dim: Sizes = None, norm: str | None = None) -> Value:
    """The half spectrum of a real signal, over several dims."""
    return _r2c(input, s, dim, norm, True)


@ref(out=True, method=False)
def irfft(input: Value, n: int | None = None, dim: int = -1, norm: str | None = None) -> Value:
    """The real signal that has this half spectrum, along one dim."""
    return _c2r(input, n, dim, norm, False)


@ref(out=True, method=False)
def irfft2(input: Value, s: Sizes = None, dim: Sizes = (-2, -1), norm: str | None = None) -> Value:
    """`irfftn`, by default over the last two dims."""
    return _c2r(input, s, dim, norm, False)


@ref(out=True, method=False)
def irfftn(input: Value, s: Sizes = None, dim: Sizes = None, norm: str | None = None) -> Value:
    """The real signal that has this half spectrum, over several dims."""
    return _c2r(input, s, dim, norm, False)


@ref(out=True, method=False)
def hfft(input: Value, n: int | None = None, dim: int = -1, norm: str | None = None) -> Value:
    """The real spectrum of a Hermitian signal, given by its half, along one dim."""
    return _c2r(input, n, dim, norm, True)


@ref(out=True, method=False)
def hfft2(input: Value, s: Sizes = None, dim: Sizes = (-2, -1), norm: str | None = None) -> Value:
    """`hfftn`, by default over the last two dims."""
    return _c2r(input, s, dim, norm, True)


@ref(out=True, method=False)
def hfftn(input: Value, s: Sizes = None, dim: Sizes = None, norm: str | None = None) -> Value:
    """The real spectrum of a Hermitian signal, given by its half, over several dims."""
    return _c2r(input, s, dim, norm, True)


@ref(out=True, method=False)
def ihfft(input: Value, n: int | None = None, dim: int = -1, norm: str | None = None) -> Value:
    """Half of the Hermitian signal that has this real spectrum, along one dim."""
    return _r2c(input, n, dim, norm, False)


@ref(out=True, method=False)
def ihfft2(input: Value, s: Sizes = None, dim: Sizes = (-2, -1), norm: str | None = None) -> Value:
    """`ihfftn`, by default over the last two dims."""
    return _r2c(input, s, dim, norm, False)


@ref(out=True, method=False)
def ihfftn(input: Value, s: Sizes = None, dim: Sizes = None, norm: str | None = None) -> Value:
    """Half of the Hermitian signal that has this real spectrum, over several dims."""
    return _r2c(input, s, dim, norm, False)
