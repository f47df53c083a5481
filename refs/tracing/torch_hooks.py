"""The private parts of torch that tracing needs."""

from typing import Any

import torch

_C: Any = torch._C

push_mode = _C._push_on_torch_dispatch_stack
pop_mode = _C._pop_torch_dispatch_stack


def saving_is_hooked() -> bool:
    """Whether checkpointing or the like decides what happens to tensors saved for backward."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


is_transformed = _C._functorch.is_functorch_wrapped_tensor


def is_fake(kind: type) -> bool:
    return issubclass(kind, torch._subclasses.FakeTensor)


def tensors_are_fake() -> bool:
    """Whether a fake mode is active, as when a subclass works out a result's shape."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None
