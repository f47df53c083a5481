"""Public names are kept forever: each line of the snapshot has to hold. PYTORCH_COLLECT_EXPECT=1 rewrites it."""

import importlib
import inspect
import os
from pathlib import Path

import torch

import nvprims
import prims

SNAPSHOT = Path(__file__).with_name("public_interface.txt")
MODULES = ["executors", "nvprims", "refs", "refs.fft", "refs.linalg", "refs.meta", "refs.nn.functional", "refs.special"]


def parameters(function):
    """Annotations are left out, as changing one breaks no caller."""
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def class_lines(name, kind):
    yield name + (parameters(kind) if inspect.isfunction(kind.__init__) else "")
    for attribute, member in vars(kind).items():
        if not attribute.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
            yield f"{name}.{attribute}" + ("" if isinstance(member, property) else parameters(member))


def interface():
    lines = {f"prims.{name}" for name in prims.__all__}
    for name in nvprims.primtorch.ops.__all__:
        packet = getattr(torch.ops.nvprims, name)
        lines |= {f"nvprims.{name}", *(str(getattr(packet, overload)._schema) for overload in packet.overloads())}
    for module in MODULES:
        for name, member in vars(importlib.import_module(module)).items():
            if name.startswith("_"):
                continue
            if inspect.isclass(member):
                lines.update(class_lines(f"{module}.{name}", member))
            elif inspect.isfunction(member):
                lines.add(f"{module}.{name}{parameters(member)}")
    return lines


def test_no_public_signature_or_schema_has_changed():
    present = interface()
    if os.environ.get("PYTORCH_COLLECT_EXPECT") == "1":
        SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(present)))
    assert sorted(set(SNAPSHOT.read_text().splitlines()) - present) == []
