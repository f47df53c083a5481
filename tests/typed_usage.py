# mypy: warn-unused-ignores
"""What a user's type checker sees. `mypy` checks this file, and nothing runs it. Each ignored error has to occur."""

import torch
from torch import Tensor
from typing_extensions import assert_type

import executors
import nvprims
import refs


def scaled(x: Tensor, scale: float = 2.0) -> Tensor:
    return x * scale


@nvprims.jit(executor="emulator")
def with_count(x: Tensor) -> tuple[Tensor, int]:
    return x, 1


class Model:
    @nvprims.jit
    def method(self, x: Tensor) -> list[Tensor]:
        return [x]


def a_jitted_function_keeps_its_signature(x: Tensor) -> None:
    assert_type(nvprims.jit(scaled)(x, scale=1.0), Tensor)
    assert_type(with_count(x), tuple[Tensor, int])
    assert_type(with_count.report, nvprims.Report)
    assert_type(Model().method(x), list[Tensor])
    assert_type(nvprims.jit(torch.nn.Linear(1, 1)), torch.nn.Linear)
    nvprims.jit(scaled)(x, factor=1.0)  # type: ignore[call-arg]
    with_count("x")  # type: ignore[arg-type]


def refs_on_tensors_return_tensors(x: Tensor) -> None:
    assert_type(refs.add(x, x), Tensor)
    assert_type(refs.mul(2, x), Tensor)
    assert_type(refs.sin(x), Tensor)
    assert_type(refs.exp_(x), Tensor)
    assert_type(refs.sum(x), Tensor)
    assert_type(refs.cat([x, x]), Tensor)
    assert_type(refs.reshape(x, (-1,)), Tensor)
    assert_type(refs.where(x > 0, x, x), Tensor)
    assert_type(refs.var_mean(x), tuple[Tensor, Tensor])
    assert_type(refs.special.i0e(x), Tensor)
    assert_type(refs.nn.functional.softmax(x, 0), Tensor)
    assert_type(refs.nn.functional.layer_norm(x, (2,)), Tensor)


def a_misspelt_executor_is_an_error(x: Tensor, graph: torch.fx.GraphModule) -> None:
    nvprims.jit(scaled, executor="emulatr")  # type: ignore[call-overload]
    nvprims.TorchRefsNvfuserMode(executor="emulatr")  # type: ignore[arg-type]
    nvprims.explain(scaled, x, executor="emulatr")  # type: ignore[arg-type]
    nvprims.verify(scaled, x, executor="emulatr")  # type: ignore[arg-type]
    nvprims.benchmark(scaled, x, executor="emulatr")  # type: ignore[arg-type]
    executors.execute(graph, x, executor="emulatr")  # type: ignore[arg-type]
