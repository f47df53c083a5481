"""The short-time Fourier transform: a transform of each windowed frame, and the overlap-add that undoes it."""

import torch

import prims
from refs.core.registry import library_call, ref
from refs.core.value import REFS, Value, context
from refs.reductions.dims import reshaped

aten = torch.ops.aten


def _framing(
    name: str, input: Value, n_fft: int, hop_length: int | None, win_length: int | None, window: Value | None
) -> tuple[int, Value]:
    """The hop, and the window, centred in a frame."""
    hop, length = n_fft // 4 if hop_length is None else hop_length, n_fft if win_length is None else win_length
    if hop <= 0 or not 0 < length <= n_fft:
        raise RuntimeError(f"{name} expected hop_length > 0 and 0 < win_length <= {n_fft}, but got {hop} and {length}")
    if window is None:
        window = prims.full((length,), 1, input.dtype.to_real(), input.device)
    if window.shape != (length,):
        raise RuntimeError(f"{name} expected a 1D window of win_length={length}, but got shape {list(window.shape)}")
    before = (n_fft - length) // 2
    return hop, prims.pad(window, ((before, n_fft - length - before),), 0)


def _extended(signal: Value, width: int, mode: str) -> Value:
    """The signal with `width` more samples at each end."""
    n = signal.shape[-1]
    if mode == "constant":
        return prims.pad(signal, ((0, 0),) * (signal.ndim - 1) + ((width, width),), 0)
    if mode not in ("reflect", "replicate", "circular"):
        raise NotImplementedError(f"Unrecognised padding mode {mode}")
    if mode != "replicate" and width >= n + (mode == "circular"):
        raise RuntimeError(f"stft cannot pad {n} samples by {width} in mode {mode}")
    at = prims.iota(n + 2 * width, signal.device) - width
    at = n - 1 - abs(n - 1 - abs(at)) if mode == "reflect" else at % n if mode == "circular" else at.clamp(0, n - 1)
    return signal.index_select(-1, at)


@ref()
def stft(
    input: Value, n_fft: int, hop_length: int | None = None, win_length: int | None = None, window: Value | None = None,
    center: bool = True, pad_mode: str = "reflect", normalized: bool = False, onesided: bool | None = None,
    return_complex: bool | None = None, align_to_window: bool | None = None,
) -> Value:  # fmt: skip
    """The spectra of overlapping frames of a signal, over (batch, frequency, frame)."""
    if input.ndim not in (1, 2) or not (input.dtype.is_floating_point or input.dtype.is_complex):
        raise RuntimeError(f"stft expected a 1D or 2D tensor of floating point or complex values, but got {input}")
    if center and align_to_window is not None:
        raise RuntimeError("stft align_to_window should only be set when center = false")
    hop, taper = _framing("stft", input, n_fft, hop_length, win_length, window)
    is_complex = input.dtype.is_complex or taper.dtype.is_complex
    if return_complex is None and not is_complex:
        raise RuntimeError("stft requires the return_complex parameter be given for real inputs")
    if onesided and is_complex:
        raise RuntimeError("Cannot have onesided output if window or input is complex")
    if center:
        input = _extended(input, n_fft // 2, pad_mode)
    if n_fft > input.shape[-1]:
        raise RuntimeError(f"stft expected 0 < n_fft <= {input.shape[-1]}, but got n_fft={n_fft}")
    if align_to_window:
        input = _extended(input, (n_fft - (win_length or n_fft)) // 2, "constant")
    frames, last = input.unfold(-1, n_fft, hop) * taper, (input.ndim,)
    if is_complex:
        spectra = library_call(prims.fft, aten._fft_c2c.default, frames, last, int(normalized), True)
    else:
        spectra = library_call(prims.fft, aten._fft_r2c.default, frames, last, int(normalized), onesided is not False)
    spectra = spectra.transpose(-1, -2)
    return REFS["view_as_real"](spectra) if return_complex is False else spectra


def _overlap_add(frames: Value, hop: int) -> Value:
    """Over (batch, frame, sample): the sum of the frames, each starting `hop` after the last."""
    batch, count, width = frames.shape
    rows, frame, sample = (
        prims.broadcast_in_dim(prims.iota(n, frames.device), frames.shape, (dim,)) for dim, n in enumerate(frames.shape)
    )
    zeros = prims.full((batch, width + hop * (count - 1)), 0, frames.dtype, frames.device)
    return prims.scatter(zeros, (rows, frame * hop + sample), frames, "sum")


@ref()
def istft(
    input: Value, n_fft: int, hop_length: int | None = None, win_length: int | None = None, window: Value | None = None,
    center: bool = True, normalized: bool = False, onesided: bool | None = None, length: int | None = None,
    return_complex: bool = False,
) -> Value:  # fmt: skip
    """The signal whose `stft` this is. The windows must cover every sample."""
    if not input.dtype.is_complex or input.ndim not in (2, 3) or not input.numel():
        raise RuntimeError(f"istft expected a complex, non-empty tensor of 2 or 3 dimensions, but got {input}")
    hop, taper = _framing("istft", input, n_fft, hop_length, win_length, window)
    onesided, half = input.shape[-2] != n_fft if onesided is None else onesided, n_fft // 2 + 1
    if input.shape[-2] != (half if onesided else n_fft) or hop > (win_length or n_fft):
        raise RuntimeError(f"istft: {input.shape[-2]} frequencies or a hop of {hop} do not fit n_fft={n_fft}")
    if (return_complex and onesided) or (taper.dtype.is_complex and not return_complex):
        raise RuntimeError("istft: a complex window needs a complex output, which cannot be onesided")
    spectra, scaling = reshaped(input, (1, *input.shape)[-3:]).transpose(1, 2), 1 if normalized else 2
    if return_complex:
        frames = library_call(prims.fft, aten._fft_c2c.default, spectra, (2,), scaling, False)
    else:
        frames = library_call(prims.fft, aten._fft_c2r.default, spectra.narrow(2, 0, half), (2,), scaling, n_fft)
    signal = _overlap_add(frames * taper, hop)
    envelope = _overlap_add(prims.broadcast_in_dim(taper * taper, (1, *frames.shape[1:]), (2,)), hop)
    start, total = n_fft // 2 if center else 0, signal.shape[1]
    stop = total - start if length is None else start + length
    signal, envelope = (prims.slice_in_dim(a, 1, start, min(stop, total), 1) for a in (signal, envelope))
    if input.device.type != "meta" and context().item((abs(envelope) < 1e-11).any()):
        raise RuntimeError("istft: the windows' overlap-add is zero at some sample, so it cannot be recovered")
    signal = prims.pad(signal / envelope, ((0, 0), (0, max(stop - total, 0))), 0)
    return signal.squeeze(0) if input.ndim == 2 else signal
