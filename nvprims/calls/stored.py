"""Traces of Dynamo's graphs on disk, with their partition. The plans and kernels that follow from one are there too.

Guards are not stored, but written anew for the call. The key has all that they will test.
"""

import os
from dataclasses import replace
from typing import Any

import torch

from executors import events
from executors.driver.plan_cache import key_for
from executors.options import Options
from executors.runtime import disk_cache
from nvprims import torch_hooks
from nvprims.calls import trace_data
from nvprims.capture.allowed import ATOMS
from nvprims.capture.graph import Trace
from nvprims.capture.guards import Source
from nvprims.capture.varying import SymbolicSizes
from prims.graph import Node
from prims.prim import Spec
from refs.core.registry import has_foreign_aten_refs
from refs.torch_hooks import tree_flatten, tree_leaves


def key_of(fn: Any, args: tuple, options: Options, sizes: SymbolicSizes) -> str | None:
    """None if no key can cover the call."""
    if not options.persistent or getattr(fn, "fingerprint", None) is None or has_foreign_aten_refs():
        return None
    leaves, structure = tree_flatten(args)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if not all(type(leaf) in ATOMS or isinstance(leaf, torch.Tensor) for leaf in leaves):
        return None
    numbers: dict[Any, int] = {}

    def described(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        identities = [numbers.setdefault(each, len(numbers)) for each in (id(leaf), torch_hooks.storage_address(leaf))]
        layout = sizes.specs.get(id(leaf), Spec.of(leaf)), leaf.untyped_storage().nbytes()
        return type(leaf), identities, layout, leaf.requires_grad, leaf.is_leaf, leaf.is_inference()

    symbolic = sizes.symbols.values, [(i, size) for i, (_, size) in sizes.integers.items()]
    return key_for(fn.fingerprint, structure, list(map(described, leaves)), symbolic, options, _settings(tensors))


def _settings(tensors: list[torch.Tensor]) -> tuple:
    """Those by which torch chooses the operators that a call comes to."""
    backends, devices = torch.backends, ("cpu", "cuda")
    gpus = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})
    return (
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()),
        [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in devices],
        (torch_hooks.function_modes(), torch.cuda.is_initialized() and torch.cuda.current_device()),
        (torch_hooks.attention_settings(), backends.cuda.fp16_bf16_reduction_math_sdp_allowed()),
        (backends.cudnn.enabled, backends.mkldnn.enabled, backends.opt_einsum.enabled, backends.opt_einsum.strategy),
        [(torch.cuda.get_device_name(gpu), backends.cudnn.version()) for gpu in gpus],
        sorted(item for item in os.environ.items() if item[0].startswith("TORCH_CUDNN")),
    )


def load(key: str, args: tuple, sizes: SymbolicSizes) -> Trace | None:
    """Also teaches the symbols what the trace assumed of them."""
    if (data := disk_cache.read(key)) is None:
        return None
    leaves = tree_leaves(args)
    read, data = data.split(b"\n", 1)
    if read != _values([int(i) for i in read.split()[::2]], leaves):
        return None
    traced, knowledge = trace_data.loads(data, sizes.symbols)
    sizes.symbols.assume(*knowledge)
    traced.tensors = [leaves[i] for i in traced.tensors]
    if traced.joint:
        nodes: Any = traced.joint.tape.known
        traced.joint.tape = replace(traced.joint.tape, known={(node.prim, repr(node.args)): node for node in nodes})
        traced.graph = traced.joint.graph
    return traced


def _values(positions: list[int], leaves: list[Any]) -> bytes:
    """Of the 0-dim arguments that a trace has read."""
    return " ".join(f"{i} {leaves[i].item()!r}" for i in positions).encode()


def can_store(source: Source) -> bool:
    """Whether the trace has put nothing of this process into the entry's source, which is otherwise still empty."""
    return not (source.checks or source.assumptions or source.has_constants)


def store(key: str, traced: Trace, args: tuple, sizes: SymbolicSizes) -> None:
    """Stores positions among the arguments for its tensors, and for its tape's table only the nodes."""
    leaves = tree_leaves(args)
    position = {id(leaf): i for i, leaf in reversed(list(enumerate(leaves)))}
    positions: Any = [position[id(tensor)] for tensor in traced.tensors]
    plain = replace(traced, tensors=positions)
    if joint := traced.joint:
        nodes: Any = list[Node](joint.tape.known.values())
        plain = replace(plain, graph=None, joint=replace(joint, tape=replace(joint.tape, known=nodes)))  # type: ignore[arg-type]
    try:
        data = trace_data.dumps((plain, sizes.symbols.knowledge()))
    except TypeError as obstacle:
        events.log.info("a trace is not stored: %s", obstacle)
        return
    disk_cache.write(key, _values([positions[i] for i in traced.read], leaves) + b"\n" + data)
