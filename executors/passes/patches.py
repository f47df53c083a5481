"""Turns a half-precision convolution over patches that do not overlap, a vision transformer's first, into a product.

With few channels cuDNN converts and pads both operands, and then wastes most of its tiles. For one image of ViT-B that
takes it 97 microseconds on an H100, where the product takes 7.
"""

from math import prod

import torch

import prims
from executors.passes.precision import HALF
from prims.graph import PICK, Graph, Node, Origin
from prims.layout import contiguous_strides, memory_order
from prims.sizes import hints, identical, is_symbolic

aten = torch.ops.aten

_SUITS_CUDNN = 8  # a multiple of the input's channels


def _takes_patches(input: Node, weight: Node, geometry: tuple) -> bool:
    if input.dtype not in HALF or len(input.shape) != len(weight.shape) or is_symbolic((weight.shape, geometry)):
        return False
    stride, padding, dilation, transposed, _, groups = geometry
    _, channels, *window = weight.shape
    is_plain = not transposed and groups == 1 and not any(padding) and set(dilation) == {1}
    is_empty = 0 in hints((*input.shape, *weight.shape))
    return (
        is_plain
        and not is_empty
        and tuple(stride) == tuple(window) != (1,) * len(window)
        and channels % _SUITS_CUDNN > 0
    )


def _as_matrix(
    tensor: Node, rows: list[tuple[int, int]], columns: list[tuple[int, int]], origin: Origin | None
) -> Node:
    """`rows` and `columns` have the size and the stride of each dim that they are made of, outermost first."""
    shape, strides = zip(*rows, *columns)
    dense = Node(prims.as_strided, (tensor, shape, strides, 0))
    if not identical(strides, contiguous_strides(shape)):
        dense = Node(prims.clone, (dense, contiguous_strides(shape)), origin=origin)
    sides = prod(shape[: len(rows)]), prod(shape[len(rows) :])
    return Node(prims.as_strided, (dense, sides, contiguous_strides(sides), 0))


def _as_product(result: Node, input: Node, weight: Node, bias: Node | None) -> Node:
    """A patch's elements take the order that the weight has them in, which then needs no copy."""
    batch, filters, *grid = result.shape
    order = [dim for dim in memory_order(hints(weight.spec.strides)) if dim]
    steps = [length * stride for length, stride in zip(weight.shape[2:], input.spec.strides[2:])]
    places = [(batch, input.spec.strides[0]), *zip(grid, steps)]
    patches, matrix = (
        _as_matrix(tensor, rows, [(weight.shape[dim], tensor.spec.strides[dim]) for dim in order], result.origin)
        for tensor, rows in ((input, places), (weight, [(filters, weight.spec.strides[0])]))
    )
    operands = patches, Node(prims.transpose, (matrix, (1, 0)))
    call = (aten.mm.default, operands, ()) if bias is None else (aten.addmm.default, (bias, *operands), ())
    product = Node(PICK, (Node(prims.matmul, call, origin=result.origin), 0), origin=result.origin)
    of_batch, *of_grid, _ = contiguous_strides((batch, *grid, filters))
    wanted = Node(prims.as_strided, (product, result.shape, (of_batch, 1, *of_grid), 0))
    return Node(prims.clone, (wanted, result.spec.strides), origin=result.origin)


def multiply_patches(graph: Graph) -> Graph:
    def rule(old: Node, node: Node) -> Node:
        if node.prim is not PICK or node.args[0].prim is not prims.convolution:
            return node
        op, (input, weight, bias, *geometry), _ = node.args[0].args
        alike = all(
            a is None or (a.dtype, a.spec.device) == (node.dtype, node.spec.device) for a in (input, weight, bias)
        )
        fits = op is aten.convolution.default and alike and (bias is None or identical(bias.shape, weight.shape[:1]))
        if fits and _takes_patches(input, weight, tuple(geometry)) and identical(input.shape[1], weight.shape[1]):
            return _as_product(node, input, weight, bias)
        return node

    return graph.rewrite(rule) if any(node.prim is prims.convolution for node in graph.nodes) else graph
