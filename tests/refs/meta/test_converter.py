import gc
import weakref

import pytest
import torch

from refs.meta import MetaConverter


def leaf(dtype=torch.float32):
    return torch.ones(4, 6, dtype=dtype, requires_grad=True)


def in_mode(mode, make):
    with mode():
        return make()


TENSORS = {
    "plain": lambda: torch.ones(2, 3),
    "empty": lambda: torch.ones(0, 3).t(),
    "channels_last": lambda: torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "expanded": lambda: torch.ones(3).expand(2, 3),
    "offset without a base": lambda: torch.ones(8)[3:].detach(),
    "leaf": leaf,
    "parameter": lambda: torch.nn.Parameter(torch.ones(2, 3).t()),
    "frozen parameter": lambda: torch.nn.Parameter(torch.ones(2), requires_grad=False),
    "non-leaf": lambda: leaf().t() * 2,
    "view of a leaf": lambda: leaf()[1:, ::2],
    "view of a non-leaf": lambda: (leaf() * 2)[1],
    "view that is a leaf": lambda: torch.ones(4)[1:].requires_grad_(),
    "view of that": lambda: torch.ones(4)[1:].requires_grad_()[1:],
    "view under no_grad": lambda: in_mode(torch.no_grad, leaf().t),
    "inference": lambda: in_mode(torch.inference_mode, lambda: torch.ones(4)[1:]),
    "conjugate": lambda: leaf(torch.complex64).conj(),
    "negative": lambda: leaf(torch.complex64).conj().imag,
    "real view": lambda: torch.view_as_real(leaf(torch.complex64)),
    "complex view": lambda: torch.view_as_complex(leaf().view(4, 3, 2)[1:]),
    "other dtype": lambda: torch.ones(4, 6)[1:].view(torch.int16),
}


def metadata(t):
    flags = (t.requires_grad, t.is_leaf, t.is_conj(), t.is_neg(), t.is_inference(), t._is_view())
    return type(t), t.dtype, t.shape, t.stride(), t.storage_offset(), t.untyped_storage().nbytes(), flags


@pytest.mark.parametrize("kind", TENSORS)
def test_metadata_survives(kind):
    tensor, convert = TENSORS[kind](), MetaConverter()
    twin = convert(tensor)
    assert twin.is_meta and metadata(twin) == metadata(tensor)
    assert convert(tensor) is twin
    assert twin._base is convert(tensor._base)


def test_shared_storage_stays_shared():
    x, convert = torch.ones(6), MetaConverter()
    a, b, other = convert(x[:2].detach()), convert(x.view(torch.int32)), convert(x.clone())
    assert a.untyped_storage() is b.untyped_storage() is not other.untyped_storage()


def test_a_tensor_that_changed_gets_a_new_twin():
    x, convert = torch.ones(2, 3), MetaConverter()
    convert(x)
    assert metadata(convert(x.t_())) == metadata(x)
    assert metadata(convert(x.resize_(50))) == metadata(x)


def test_nothing_is_kept_alive():
    convert, view = MetaConverter(), leaf()[1]
    references = [weakref.ref(item) for item in (view, view._base, view.untyped_storage(), convert(view))]
    del view
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_other_kinds_are_misses():
    class Subclass(torch.Tensor):
        pass

    x, convert = torch.ones(2, 2), MetaConverter()
    assert convert(x.to_sparse()) is convert(x.as_subclass(Subclass)) is NotImplemented
    assert convert(3) == 3 and convert(x).is_meta
    assert (convert.hits, convert.misses) == (1, 2)
