"""aten_census.tsv has the operators that 13 types of model call on the CPU, and how many of them call each."""

import csv
import importlib
import inspect
from pathlib import Path

import pytest
import torch

import refs
from refs.core.registry import lookup
from refs.torch_hooks import is_composite

with Path(__file__).with_name("aten_census.tsv").open() as file:
    CENSUS = {row["op"]: row["class"] for row in csv.DictReader(file, delimiter="\t")}

x, image = torch.arange(24.0).sin().view(2, 3, 4), torch.arange(64.0).cos().view(1, 4, 4, 4)
# PyTorch composes these from other operators, so what has to hold is that a call meets only refs.
COMPOSED = {
    "__and__.Tensor": (x > 0, x < 0.5),
    "adaptive_avg_pool2d.default": (image, (3, 1)),
    "batch_norm.default": (x, x[0, :, 0], None, None, None, True, 0.1, 1e-5, False),
    "broadcast_tensors.default": ([x, x[0]],),
    "chunk.default": (x, 2, -1),
    "contiguous.default": (x.mT,),
    "conv1d.default": (x, x[:, :, :2]),
    "conv2d.default": (image, image),
    "cross_entropy_loss.default": (x[0], torch.tensor([0, -100, 3])),
    "dropout.default": (x, 1.0, True),
    "flatten.using_ints": (x.mT, 1),
    "group_norm.default": (image, 2),
    "is_nonzero.default": (x[0, 0, 1],),
    "layer_norm.default": (x, (4,), x[0, 0], x[0, 1]),
    "linear.default": (x, x[0], x[0, :, 0]),
    "matmul.default": (x, x.mT),
    "max_pool2d.default": (image, (3, 3), (2, 2), (1, 1)),
    "min.other": (x, x[0]),
    "pad.default": (x, (1, 2)),
    "promote_types.default": (torch.int8, torch.uint8),
    "repeat_interleave.self_int": (x, 2, 1),
    "reshape.default": (x.mT, (4, -1)),
    "scaled_dot_product_attention.default": (image, image, image),
    "softmax.int": (x, -1),
    "to.device": (x, torch.device("cpu"), torch.float64),
    "to.dtype": (x, torch.int32),
    "to.dtype_layout": (x,),
    "type_as.default": (x, x.half()),
    "upsample_nearest2d.vec": (image, None, (2.0, 2.0)),
    "where.ScalarOther": (x > 0, x, 2),
}
NO_REF = {
    "aten.nonzero.default": "data-dependent",
    "transformers.grouped_mm_fallback.default": "library",
    "transformers.grouped_mm_fallback_backward.default": "library",
}
MARKERS = {"profiler._record_function_enter_new.default", "profiler._record_function_exit._RecordFunction"}


def overload(name):
    if name.startswith("prims."):
        importlib.import_module("torch._inductor.inductor_prims")  # where torch.compile defines it
    namespace, packet, variant = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), variant)


def test_every_other_overload_has_a_ref_that_takes_its_arguments():
    names = CENSUS.keys() - NO_REF.keys() - MARKERS - {f"aten.{name}" for name in COMPOSED}
    assert len(CENSUS) == 225
    assert [name for name in names if lookup(overload(name)) is None] == []
    for op in map(overload, names):
        arguments = op._schema.arguments
        inspect.signature(lookup(op)).bind(
            *[a for a in arguments if not a.kwarg_only], **{a.name: a for a in arguments if a.kwarg_only}
        )


def test_what_has_no_ref_is_a_library_call_or_depends_on_data():
    assert {name: CENSUS[name] for name in NO_REF} == NO_REF


@pytest.mark.parametrize("name", COMPOSED)
def test_a_composed_overload_runs_as_refs(name):
    op = overload(f"aten.{name}")
    assert f"aten.{name}" in CENSUS and is_composite(op)
    with refs.TorchRefsMode(strict=True):
        found = op(*COMPOSED[name])
    torch.testing.assert_close(found, op(*COMPOSED[name]))


def test_the_profilers_markers_pass_a_strict_run():
    with refs.TorchRefsMode(strict=True), torch.profiler.record_function("step"):
        found = x + 1
    assert torch.equal(found, x + 1)


def test_the_fused_multiply_add_of_compiled_optimizers_is_one():
    with refs.TorchRefsMode(strict=True):
        found = overload("prims.fma.default")(x, x, x)
    torch.testing.assert_close(found, x * x + x)
