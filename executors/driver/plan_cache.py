"""Executables on disk, beside the kernels. As there, whatever is wrong with an entry only costs planning again."""

import functools
import hashlib
from collections.abc import Callable, Collection
from pathlib import Path

import torch

from executors.driver import plain_data
from executors.launching.executable import Executable
from executors.options import Options
from executors.runtime import disk_cache
from executors.target import Target
from prims.fingerprint import fingerprint
from prims.graph import Graph

_PACKAGES = ("prims", "refs", "executors", "nvprims")


@functools.cache
def _own_source() -> str:
    digest, root = hashlib.sha256(), Path(__file__).parents[2]
    for path in sorted(
        path for name in _PACKAGES for path in (root / name).rglob("*") if path.suffix in (".py", ".cuh")
    ):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def key_for(*facts: object) -> str:
    """A key that covers these facts by their `repr`, our own source and torch's release."""
    return hashlib.sha256(repr((_own_source(), torch.__version__, facts)).encode()).hexdigest()


def fetch(
    graph: Graph, options: Options, target: Target, misaligned: Collection[int], plan: Callable[[], Executable]
) -> Executable:
    """The stored executable for all these, or else the result of `plan`, which is then stored."""
    values = graph.symbols and graph.symbols.values  # heuristics go by them
    key = key_for(fingerprint(graph), values, options, target.device, target.properties, sorted(misaligned))
    if (stored := disk_cache.read(key)) is not None:
        return plain_data.loads(stored)
    executable = plan()
    disk_cache.write(key, plain_data.dumps(executable))
    return executable
