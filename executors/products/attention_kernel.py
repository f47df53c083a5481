"""The template for attention of a few queries.

The queries of all the heads that share their keys are the *rows* of one tensor-core tile, so keys and values are read
once. The keys are cut into *chunks*, which the warps of a cluster take in turn; a warp skips those that the
mask hides. Each warp keeps a running softmax, and the warps' results are merged by their peaks, in a fixed order.

Lane 4g + t holds row g (and g + 8) of the queries and the scores. Of a chunk it reads the keys that become its column g
of the scores, and the values and the mask at the neighbouring keys whose scores it gets. The result is computed
transposed, so that up to 8 rows take half the registers: the lane has an eighth of its rows 2t and 2t + 1.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from math import gcd

import torch

import prims
from executors.cuda.expressions import STORAGE
from executors.lowering.index import ZERO, Index, linear
from executors.lowering.terms import Term
from executors.products.appends import Append, read_in_place, reads_written
from executors.products.attention_calls import MAX_QUERIES, as_attention
from executors.products.attention_masks import find_visible
from executors.products.attention_tiling import TUNING, divide_keys
from executors.products.fetches import WIDEST, Unpacker, pairs
from executors.products.templates import WARP, Declined, Draft, Grid, has_tensor_cores, variable
from prims.graph import Node
from prims.sizes import ceil_div

_TILE = 8  # rows in half a tile, and its columns


class _Attention:
    def __init__(self, draft: Draft, hiding: float) -> None:
        (call,) = (node for node in draft.graph.nodes if node.prim is prims.attention)
        attention = as_attention(call)
        assert attention is not None
        if not has_tensor_cores(attention.query.dtype, draft.properties):
            raise Declined("the device lacks these tensor-core instructions")
        self.draft, self.attention, self.dtype, self.hiding = draft, attention, attention.query.dtype, hiding
        self.batches, self.heads, self.queries, self.key_width = attention.query.shape
        self.length, self.value_width = attention.value.shape[2:]
        scatters = read_in_place(draft)
        self.batch = variable("batch", self.batches)
        self.members = self._heads_that_share()
        self.groups, self.rows = self.heads // self.members, self.members * self.queries
        self.group = variable("group", self.groups)
        self.halves = range(ceil_div(self.rows, _TILE))
        self.tiling = tiling = divide_keys(attention, self.batches * self.groups, len(self.halves), draft.properties)
        self.chunk, self.warps, self.cluster = tiling.chunk, tiling.warps, tiling.cluster
        self._lower()
        if reads_written(draft, [*chain(*self.query_terms), *self.bias_terms]):
            raise Declined("its queries or its mask come from a cache that it changes")
        reads, block_axes = [*self.key_terms, *self.value_terms], self.batch.axes | self.group.axes
        self.appends = [Append(draft, *found, reads, block_axes, WARP * self.warps) for found in scatters]

    def _spread(self, width: int, name: str, lanes: int) -> list[Index]:
        """A lane's share of a head's positions, in stretches of up to 16 bytes that lie beside the next lane's."""
        lane, stretch = variable(name, lanes), gcd(width // lanes, WIDEST // self.dtype.itemsize)
        return [lane * stretch + (i // stretch * lanes * stretch + i % stretch) for i in range(width // lanes)]

    def _cached(self, node: Node, head: Index, key: Index, position: Index) -> Term:
        return self.draft.lowering.value(node, (self.batch, head // (self.heads // node.shape[1]), key, position))

    def _heads_that_share(self) -> int:
        """The most neighbouring heads that have the same keys and values, and whose queries fit in one tile."""
        key = variable("key", self.length)

        def share(count: int) -> bool:
            heads = [variable("group", self.heads // count) * count + member for member in range(count)]
            for node in (self.attention.key, self.attention.value):
                position = variable("position", node.shape[3])
                if len({self._cached(node, head, key, position) for head in heads}) > 1:
                    return False
            return True

        return next(n for n in range(MAX_QUERIES // self.queries, 0, -1) if self.heads % n == 0 and share(n))

    def _row(self, row: Index) -> tuple[Index, Index, Index]:
        """The batch, the head and the query of a row."""
        return self.batch, self.group * self.members + row // self.queries, row % self.queries

    def _bias(self, row: Index, key: Index) -> Term:
        bias = self.attention.bias
        assert bias is not None
        point = (*self._row(row), key)[4 - len(bias.shape) :]
        return self.draft.lowering.value(bias, tuple(i if n > 1 else ZERO for i, n in zip(point, bias.shape)))

    def _lower(self) -> None:
        draft, attention, head = self.draft, self.attention, self.group * self.members
        rows = [variable(f"row{half}", self.rows) for half in self.halves]
        depths = self._spread(self.key_width, "t", 4)
        self.query_terms = [[draft.lowering.value(attention.query, (*self._row(r), d)) for d in depths] for r in rows]
        self.key_terms = [self._cached(attention.key, head, variable("key", self.length), d) for d in depths]
        two_keys = [variable(name, self.length) for name in ("even", "odd")]
        columns = self._spread(self.value_width, "g", _TILE)
        self.value_terms = [self._cached(attention.value, head, key, d) for d in columns for key in two_keys]
        self.bias_terms = [self._bias(row, key) for row in rows for key in two_keys] if attention.bias else []
        self.tiles = self.chunk // _TILE
        self.query_fetches = draft.fetches(chain(*self.query_terms))
        self.key_fetches = draft.fetches(self.key_terms, self.tiles, once=True)
        self.value_fetches = draft.fetches(self.value_terms, self.tiles, once=True)
        self.bias_fetches = draft.fetches(self.bias_terms, self.tiles)
        for fetches, terms in ((self.key_fetches, self.key_terms), (self.value_fetches, self.value_terms)):
            if 2 * len(fetches.all) > len(terms) + 4:
                raise Declined("the cache does not lie along the width of a head")

    def _key_at(self, offset: str) -> str:
        """Lanes past the end repeat the last key."""
        key = f"chunk * {self.chunk} + {offset}"
        return f"min((Index)({key}), (Index){self.length - 1})" if self.length % self.chunk else key

    @contextmanager
    def _each_tile(self) -> Iterator[None]:
        """Column n of tile i is key `2 * tiles * (n // 2) + 2 * i + n % 2` of the chunk."""
        with self.draft.loop("i", self.tiles):
            self.draft.define(
                key=self._key_at(f"g / 2 * {2 * self.tiles} + 2 * i + g % 2"),
                even=self._key_at(f"t * {2 * self.tiles} + 2 * i"),
                odd=self._key_at(f"t * {2 * self.tiles} + 2 * i + 1"),
            )
            yield

    def write(self) -> Grid:
        draft, scope = self.draft, self.draft.scope()
        draft.define(warp="threadIdx.x / 32", lane="threadIdx.x % 32", g="lane / 4", t="lane % 4")
        draft.define(part=f"block % {self.cluster}", group=f"block / {self.cluster} % {self.groups}")
        draft.define(batch=f"block / {self.cluster * self.groups}")
        draft.define(**{f"row{half}": f"min(g + {_TILE * half}, {self.rows - 1})" for half in self.halves})
        for fetches in (self.query_fetches, *(append.fetches for append in self.appends)):
            fetches.declare()
        self._prefetch(scope)
        self._issue_first_fetches(scope, early=True)
        draft.line("nv::wait_for_previous_kernel();")
        self._issue_first_fetches(scope, early=False)
        is_skipped = self._find_skipped(scope)
        for append in self.appends:
            append.store(scope)
        arrived = self.query_fetches.arrived(scope)
        queries = [pairs(arrived, run, self.dtype) for run in self.query_terms]
        if self.appends:
            draft.line("nv::sync_block();")
        draft.line("float peak[2] = {nv::minus_infinity(), nv::minus_infinity()}, total[2] = {};")
        draft.line(f"float sums[{len(self.halves)}][{self.value_width // (2 * _TILE)}][4] = {{}};")
        with draft.loop("turn", self.tiling.turns, unroll=1):
            draft.define(chunk=self.tiling.chunk_at("turn"))
            draft.line(f"if ({is_skipped}) continue;")
            self._attend_to_chunk(scope.inner(), queries)
        draft.line("nv::let_next_kernel_start();")  # any sooner, and the next weights would hold up the keys
        self._merge(scope)
        team = f"{self.warps} warps" + (f" in clusters of {self.cluster}" if self.cluster > 1 else "")
        description = f"{team}; {self.members} heads share their keys, in chunks of {self.chunk}"
        return Grid(self.tiling.blocks, self.warps, self.cluster, self.tiling.blocks_per_sm, description)

    def _issue_first_fetches(self, scope: Unpacker, early: bool) -> None:
        for append in self.appends:
            append.issue(scope, early)
        self.query_fetches.issue(scope, early=early)

    def _find_skipped(self, scope: Unpacker) -> str:
        """Returns C++ for whether a warp has nothing to do in a turn."""
        if self.attention.bias is None:
            return f"chunk >= {self.tiling.chunks}"
        biases = dict.fromkeys(self._bias(ZERO + row, variable("key", self.length)) for row in range(self.rows))
        return find_visible(self.draft, scope, list(biases), self.hiding, self.tiling)

    def _prefetch(self, scope: Unpacker) -> None:
        """Each warp's first chunk sets out from memory before the queries or the mask are known."""
        first_keys = min(self.length, self.cluster * self.warps * self.chunk)
        if self.batches * self.groups * first_keys * self.attention.key_bytes > TUNING.prefetch_bytes:
            return
        draft, head, key = self.draft, self.group * self.members, variable("key", self.length)
        caches = (self.attention.key, self.attention.value)
        starts = [self._cached(node, head, key, ZERO + at) for node in caches for at in range(0, node.shape[3], 64)]
        with draft.block(""):
            draft.define(chunk=self.tiling.chunk_at("0"))
            draft.define(key=f"chunk * {self.chunk} + lane")
            with draft.only_if(f"lane < {self.chunk}", f"key < {self.length}"):
                draft.fetches(starts).prefetch(scope.inner())

    def _mma(self, sums: str, *words: str) -> None:
        self.draft.line(f"nv::mma<{STORAGE[self.dtype]}>({sums}, {', '.join(words)});")

    def _attend_to_chunk(self, scope: Unpacker, queries: list[list[str]]) -> None:
        draft = self.draft
        for fetches in (self.bias_fetches, self.key_fetches, self.value_fetches):
            if fetches.all:
                fetches.declare()
                with self._each_tile():
                    fetches.issue(scope, "i")
        draft.line(f"float scores[{self.tiles}][4] = {{}};")
        scale = scope.name(draft.lowering.number(self.attention.scale, torch.float32))
        with self._each_tile():
            inner = self.bias_fetches.arrived(self.key_fetches.arrived(scope, "i"), "i")
            keys = pairs(inner, self.key_terms, self.dtype)
            upper, lower = (*queries, ["{}"] * len(keys))[:2]
            for i in range(0, len(keys), 2):
                self._mma("scores[i]", upper[i], lower[i], upper[i + 1], lower[i + 1], keys[i], keys[i + 1])
            for i in range(2 * len(self.halves)):
                score = f"fmaf(scores[i][{i}], {scale}, {inner.name(self.bias_terms[i]) if self.bias_terms else 0})"
                if self.length % self.chunk:
                    is_key = f"chunk * {self.chunk} + t * {2 * self.tiles} + 2 * i + {i % 2} < {self.length}"
                    score = f"{is_key} ? {score} : nv::minus_infinity()"
                draft.line(f"scores[i][{i}] = {score};")
        self._weigh_scores()
        draft.line(f"nv::Pair<{STORAGE[self.dtype]}> values[{self.tiles}][{self.value_width // _TILE}];")
        with self._each_tile():
            for column, word in enumerate(pairs(self.value_fetches.arrived(scope, "i"), self.value_terms, self.dtype)):
                draft.line(f"values[i][{column}] = {word};")
        with draft.loop("i", self.tiles // 2), draft.loop("pair", self.value_width // (2 * _TILE)):
            values = [f"values[2 * i + {i}][2 * pair + {column}]" for i in range(2) for column in range(2)]
            for half in self.halves:
                self._mma(f"sums[{half}][pair]", *values, f"weights[2 * i][{half}]", f"weights[2 * i + 1][{half}]")

    def _weigh_scores(self) -> None:
        """Raises each row's peak to this chunk's, rescales what it has summed, and turns the scores into weights."""
        draft, line = self.draft, self.draft.line
        line(f"nv::Pair<{STORAGE[self.dtype]}> weights[{self.tiles}][{len(self.halves)}];")
        with draft.loop("half", len(self.halves)):
            line("float top = peak[half];")
            with draft.loop("i", 2 * self.tiles):
                line("top = nv::maximum(top, scores[i / 2][2 * half + i % 2]);")
            line("top = nv::across<4, true>(top);")
            line("const float fade = nv::softmax_weight(peak[half], top);")
            line("peak[half] = top, total[half] *= fade;")
            line("const float fades[] = {nv::from_lane(fade, 8 * t), nv::from_lane(fade, 8 * t + 4)};")
            with draft.loop("i", 2 * self.value_width // _TILE):
                line("sums[half][i / 4][i % 4] *= fades[i % 2];")
            with draft.loop("i", self.tiles):
                line("const float even = nv::softmax_weight(scores[i][2 * half], top);")
                line("const float odd = nv::softmax_weight(scores[i][2 * half + 1], top);")
                line(f"total[half] += even + odd, weights[i][half] = nv::pair_of<{STORAGE[self.dtype]}>(even, odd);")

    def _merge(self, scope: Unpacker) -> None:
        """A row's record in shared memory is its values, then its peak and its total. Warps merge, then blocks."""
        draft, line, width = self.draft, self.draft.line, self.value_width
        pitch = width + 2
        draft.shared("float", "of_warps", 4 * self.warps * self.rows * pitch)
        with draft.loop("half", len(self.halves)):
            line("const float row_total = nv::across<4>(total[half]);")
            with draft.block(f"if (t == 0 && g + {_TILE} * half < {self.rows})"):
                line(f"float* const record = of_warps + (warp * {self.rows} + g + {_TILE} * half) * {pitch};")
                line(f"record[{width}] = peak[half], record[{width + 1}] = row_total;")
            with draft.loop("i", 2):
                draft.define(row=f"{_TILE} * half + 2 * t + i")
                with draft.only_if(f"row < {self.rows}"):
                    line(f"float* const record = of_warps + (warp * {self.rows} + row) * {pitch};")
                    for n, column in enumerate(self._spread(width, "g", _TILE)):
                        line(f"record[{scope.show(column)}] = sums[half][{n // 2}][{n % 2 * 2} + i];")
        line("nv::sync_block();")
        source, blocks, warps = "of_warps", 1, self.warps
        if self.cluster > 1:
            draft.shared("float", "of_block", 4 * self.rows * pitch)
            with self._merged(source, blocks, warps):
                line(f"float* const record = of_block + row * {pitch};")
                line("record[column] = all.value;")
                line(f"if (column == 0) record[{width}] = all.peak, record[{width + 1}] = all.total;")
            line(f"nv::sync_cluster<{self.cluster}>();")
            source, blocks, warps = "of_block", self.cluster, 1
        with self._merged(source, blocks, warps):
            (result,) = draft.graph.outputs
            address = linear((*self._row(variable("row", self.rows)), variable("column", width)), result.spec.strides)
            value = "all.total == 0 ? 0 : all.value / all.total"
            line(f"nv::write_one({scope.inner().address(result, address.replace({}))}, {value});")
        if self.cluster > 1:
            line(f"nv::sync_cluster<{self.cluster}>();")

    @contextmanager
    def _merged(self, records: str, blocks: int, warps: int) -> Iterator[None]:
        """For each element of the result, `all` merges the records of so many blocks and warps. Blocks share that."""
        draft, width = self.draft, self.value_width
        own = self.rows * width // blocks
        with draft.block(f"for (int own = threadIdx.x; own < {own}; own += {WARP * self.warps})"):
            draft.define(at=f"part * {own} + own" if blocks > 1 else "own", row=f"at / {width}", column=f"at % {width}")
            form, first = f"<{blocks}, {warps}, {self.rows * (width + 2)}>", f"{records} + row * {width + 2}"
            draft.line(f"const nv::Attended all = nv::merge_attended{form}({first} + {width}, {first} + column);")
            yield


@dataclass(frozen=True)
class AttentionTemplate:
    """A bias of `hiding` or less hides a key."""

    hiding: float

    def __call__(self, draft: Draft) -> Grid:
        return _Attention(draft, self.hiding).write()
