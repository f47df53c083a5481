import pytest
import torch

import prims
from refs.meta import MetaCrossRefDispatchMode, MetaCrossRefFunctionMode, MetaMismatch

both_modes = pytest.mark.parametrize("mode", [MetaCrossRefDispatchMode, MetaCrossRefFunctionMode])


@pytest.fixture
def custom_op():
    """Makes an operator that copies its argument, with the given meta kernel."""
    library = torch.library.Library("meta_checking", "FRAGMENT")

    def define(meta):
        library.define("copy(Tensor x) -> Tensor[]")
        library.impl("copy", lambda x: [x.clone()], "CompositeExplicitAutograd")
        library.impl("copy", meta, "Meta")
        return torch.ops.meta_checking.copy

    yield define
    library._destroy()


@both_modes
@pytest.mark.parametrize(
    ("property", "meta"),
    [
        ("number of outputs", lambda x: [x.clone(), x.clone()]),
        ("dtype", lambda x: [x.new_empty(2, 3, dtype=torch.int8)]),
        ("shape", lambda x: [x.new_empty(3, 2)]),
        ("strides", lambda x: [x.new_empty(3, 2).t()]),
        ("storage offset", lambda x: [x.new_empty(3, 3)[1:]]),
        ("conjugate bit", lambda x: [x.clone().conj()]),
        ("negative bit", lambda x: [torch._neg_view(x.clone())]),
        ("exception", lambda x: [x.view(7)]),
    ],
)
def test_a_mismatch_names_the_op_the_inputs_and_the_property(mode, custom_op, device, property, meta):
    op, x = custom_op(meta), torch.ones(2, 3, dtype=torch.complex64, device=device)
    with pytest.raises(MetaMismatch, match=r"(?s)meta_checking.copy.*complex64\[2, 3\]") as caught, mode():
        op(x)
    assert (caught.value.property, caught.value.source) == (property, "meta kernel")


@both_modes
def test_strides_of_dims_of_length_one_do_not_matter(mode, custom_op):
    op, x = custom_op(lambda x: [x.new_empty_strided((1, 3), (99, 1))]), torch.ones(1, 3)
    with mode() as checker:
        op(x)
    assert checker.checked and not checker.unchecked


def test_a_planted_meta_rule_is_caught_in_backward(monkeypatch, device):
    rule = prims.cos.meta
    monkeypatch.setattr(prims.cos, "meta", lambda *args: rule(*args)._replace(dtype=torch.float64))
    x = torch.ones(3, device=device, requires_grad=True)
    with MetaCrossRefDispatchMode():
        loss = x.sin().sum()
        with pytest.raises(MetaMismatch, match="aten.cos.default.*float64 by its ref"):
            loss.backward()


def test_the_function_mode_checks_refs_too(monkeypatch):
    rule, mismatches, x = prims.cos.meta, [], torch.ones(3)
    monkeypatch.setattr(prims.cos, "meta", lambda *args: rule(*args)._replace(dtype=torch.float64))
    with MetaCrossRefFunctionMode(on_mismatch=mismatches.append):
        y = torch.cos(x)
    assert [(m.op, m.source, m.property) for m in mismatches] == [("torch.cos", "ref", "dtype")]
    assert torch.equal(y, x.cos())


@both_modes
def test_training_is_unchanged(mode, device):
    def train():
        torch.manual_seed(0)
        layers = (
            torch.nn.Linear(4, 8),
            torch.nn.LayerNorm(8),
            torch.nn.GELU(),
            torch.nn.Dropout(),
            torch.nn.Linear(8, 3),
        )
        model = torch.nn.Sequential(*layers).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        loss = torch.nn.functional.cross_entropy(model(torch.randn(5, 4).to(device)), torch.arange(5).to(device) % 3)
        loss.backward()
        optimizer.step()
        return loss.item(), [parameter.tolist() for parameter in model.parameters()]

    expected = train()
    with mode() as checker:
        assert train() == expected
    assert {source for _, source in checker.checked} == {"meta kernel", "ref"}


@both_modes
def test_calls_that_change_metadata_in_place_are_checked(mode):
    x, out = torch.ones(2, 3), torch.empty(0)
    with mode() as checker:
        torch.add(x.unsqueeze_(0).resize_(1, 3, 2), 1, out=out)
    assert out.shape == (1, 3, 2) and len(checker.checked) >= 3


@both_modes
def test_what_cannot_run_on_meta_tensors_is_recorded_with_the_reason(mode):
    x, sparse = torch.ones(3), torch.ones(3).to_sparse()
    with mode() as checker:
        assert x.nonzero().shape == (3, 1)
        sparse.neg()
    assert {"it depends on data", "a tensor has no meta copy"} <= set(checker.unchecked.values())


@both_modes
def test_a_bad_call_raises_its_own_error(mode):
    with mode(), pytest.raises(IndexError):
        torch.ones(3).sum(4)
