"""Complex arithmetic whose parts alone are used is fused. The rest is still right."""

import pytest
import torch
from torch import view_as_complex, view_as_real
from torch.utils._pytree import tree_leaves

import nvprims


def rotary(x, z):
    return view_as_real(view_as_complex(x.view(4, 6, 8, 2)) * z).flatten(2)


FUSED = {
    "rotary": rotary,
    "from_angles": lambda x, z: rotary(x, torch.polar(z.real, z.imag)),
    "in_double": lambda x, z: rotary(x.double(), z).float(),
    "sliced": lambda x, z: view_as_real(view_as_complex(x[1:, ::2, 4:6]) * z.t()[3:6, 1::2]),
    "numbers": lambda x, z: view_as_real(2 - (z * (1 - 2j) + 3j) * -z),
    "real_factor": lambda x, z: view_as_real(z * x[..., :8]),
    "parts": lambda x, z: (z * z).imag + (z.t() * z.t()).real.t() * x[..., 8:],
    "transposed": lambda x, z: view_as_real((z * z).t()) * x[0, 0, :2],
}
OTHERS = {
    "returned": lambda x, z: (w := z * x[..., :8], view_as_real(w * w)),
    "part_of_it": lambda x, z: view_as_real((z * x[..., :8])[1:]),
    "after_fft": lambda x, z: view_as_real(torch.fft.rfft(x)[..., 1:] * z),
    "after_a_solver": lambda x, z: view_as_real(torch.linalg.solve(z[:2, :2], z[2:4, :2], left=False) * x[0, :2, :2]),
    "expanded": lambda x, z: view_as_real(z[:1].expand(6, 8) * z),
}


def arguments(device, offset=0):
    torch.manual_seed(0)
    z = torch.randn(48 + offset, dtype=torch.complex64, device=device)[offset:].view(6, 8)
    return torch.randn(4, 6, 16, device=device).requires_grad_(), z.requires_grad_()


def with_gradients(fn, args):
    results = tree_leaves(fn(*args))
    return results, torch.autograd.grad(sum(y.abs().square().sum() for y in results), args, allow_unused=True)


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("name", FUSED | OTHERS)
def test_values_strides_and_gradients_are_eagers(name, offset, device, executor):
    fn, args = (FUSED | OTHERS)[name], arguments(device, offset)
    got, expected = with_gradients(nvprims.jit(fn, executor=executor), args), with_gradients(fn, args)
    torch.testing.assert_close(got[0], expected[0], check_stride=True)
    torch.testing.assert_close(got[1], expected[1], rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("name", FUSED)
def test_forward_is_left_to_kernels(name, device, executor):
    report = nvprims.explain(FUSED[name], *(a.detach() for a in arguments(device)), executor=executor)
    assert report.kernels and not report.fallbacks


def test_a_rotary_embedding_trains_in_one_kernel_each_way(device, executor):
    x, z = arguments(device)
    report = nvprims.explain(rotary, x, z.detach(), executor=executor)
    assert len(report.forward.kernels) == len(report.backward.kernels) == 1 and not report.fallbacks


def test_backward_notices_a_changed_factor(device, executor):
    x, z = arguments(device)
    y = nvprims.jit(rotary, executor=executor)(x, z := z.detach())
    z.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_updated_input_is_read_first(device, executor):
    def fn(z):
        parts = view_as_real(z * z)
        z.zero_()
        return parts

    z = arguments(device)[1].detach()
    torch.testing.assert_close(nvprims.jit(fn, executor=executor)(z.clone()), fn(z))


def test_an_odd_offset_is_refused_as_in_eager(device, executor):
    with pytest.raises(RuntimeError, match="storage.offset"):
        nvprims.jit(lambda x: view_as_real(view_as_complex(x[1:3]) * 2), executor=executor)(
            torch.ones(4, device=device)
        )


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.filterwarnings("ignore:.*computed alike")
def test_a_view_as_another_dtype_shares_no_memory_with_an_equal_result(order, device, executor):
    fn = nvprims.jit(lambda x: ((x * 2).view(torch.int32), x * 2)[::order], executor=executor)
    first, second = fn(torch.ones(4, device=device))
    assert first.data_ptr() != second.data_ptr()


@pytest.mark.filterwarnings("ignore:.*viewed as another dtype")
@pytest.mark.parametrize("of_argument", [False, True])
def test_autograd_sees_a_write_to_a_returned_view(of_argument, device, executor):
    def fn(a):
        return (a, view_as_complex(a)) if of_argument else (view_as_real(w := view_as_complex(a) * 2), w)

    def gradient(fn):
        x = torch.ones(3, 2, device=device, requires_grad=True)
        pairs, numbers = fn(x * 1)
        numbers.mul_(10)
        return torch.autograd.grad(pairs.sum(), x)

    torch.testing.assert_close(gradient(nvprims.jit(fn, executor=executor)), gradient(fn))


def test_a_cotangent_may_be_lazily_conjugated(device, executor):
    def fn(x, z):
        return view_as_complex(x.view(4, 6, 8, 2)) * z

    x, z = arguments(device)
    cotangent = torch.randn(4, 6, 8, dtype=z.dtype, device=device).conj()
    results = [f(x, z.detach()) for f in (nvprims.jit(fn, executor=executor), fn)]
    torch.testing.assert_close(*(torch.autograd.grad(y, x, cotangent) for y in results))
