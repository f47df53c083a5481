"""The template for products of few rows. `tiling.py` has its words.

Products whose results meet in the epilogue form a *section*, and share their tiles. Each section has its own blocks.
A warp keeps several steps of weights in flight, and replaces each as soon as it has used it. The warps' sums meet in
shared memory and are added in a fixed order, and then one thread computes the epilogue of each element.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

import prims
from executors.cuda.expressions import STORAGE
from executors.lowering.index import ZERO, Index, coordinates
from executors.lowering.terms import Op, Term, reachable
from executors.products import tiling as tuned
from executors.products.fetches import Unpacker, pairs
from executors.products.matmuls import Matmul, as_matmul
from executors.products.rows import LoadedRows, StagedRows, as_float, matrix_point, needs_work, or_else
from executors.products.templates import WARP, Declined, Draft, Grid, has_tensor_cores, variable
from executors.products.tiling import LANES_ACROSS, LANES_DEEP, Sharing, choose_sharing, choose_tiling, find_storage
from executors.scheduling.heuristics import ceil_power
from prims.graph import PICK, Node, ancestors
from prims.layout import contiguous_strides

_TILE_ROWS = 8  # that one instruction of the tensor cores takes
_MAX_PLAIN_ROWS = 8  # that CUDA cores multiply as fast as memory delivers float32 weights
_PADDING = 4  # floats after each row of partial sums, to spread them over the banks


@dataclass
class _Results:
    """Results that are stored, each with the node that defines it, and the products that they come from."""

    stores: list[tuple[Node, Node]]
    totals: dict[Node, Matmul]  # by the float32 node that stands for the plain sum of products


def _open_calls(draft: Draft) -> list[_Results]:
    """Writes the scaling and the bias of each call as prims on its plain sum, and groups the results by section."""
    totals: dict[Node, Matmul] = {}
    opened: dict[Node, Node] = {}

    def rule(old: Node, node: Node) -> Node:
        if node.prim is not PICK:
            return node
        call = node.args[0]
        if call not in opened:
            matmul = as_matmul(call)
            assert matmul is not None
            value = Node(prims.full, (node.shape, 0, torch.float32, draft.device))
            totals[value] = matmul
            value = value if matmul.alpha == 1 else Node(prims.mul, (value, float(matmul.alpha)))
            if matmul.bias is not None:
                bias = Node(prims.convert_element_type, (matmul.bias, torch.float32))
                dims = tuple(range(len(node.shape) - len(bias.shape), len(node.shape)))
                bias = Node(prims.broadcast_in_dim, (bias, node.shape, dims))
                bias = bias if matmul.beta == 1 else Node(prims.mul, (bias, float(matmul.beta)))
                value = Node(prims.add, (value, bias))
            opened[call] = Node(prims.convert_element_type, (value, node.dtype), node.spec)
        return opened[call]

    sections: list[_Results] = []
    for stored, definition in zip(draft.graph.outputs, draft.graph.rewrite(rule).outputs):
        own = _Results([(stored, definition)], {n: totals[n] for n in ancestors([definition]) if n in totals})
        for other in [section for section in sections if not own.totals.keys().isdisjoint(section.totals)]:
            sections.remove(other)
            own = _Results(other.stores + own.stores, other.totals | own.totals)
        sections.append(own)
    return sections


class _Section:
    def __init__(self, draft: Draft, results: _Results) -> None:
        self.draft, self.results = draft, results
        self.matmuls = list(results.totals.values())
        self.matmul = matmul = self.matmuls[0]
        self.dtype = matmul.rows.dtype
        self.on_tensor_cores = self.dtype is not torch.float32 and has_tensor_cores(self.dtype, draft.properties)
        # CUDA cores take one row at a time, and its loads would wait behind those of the weights.
        are_small = 4 * ceil_power(matmul.count) * matmul.depth <= tuned.TUNING.staged_bytes
        self.staged = needs_work(matmul.rows) or (are_small and not self.on_tensor_cores)
        self.storage = storage = find_storage(lambda depth, column: self._weight(matmul, ZERO, depth, column), matmul)
        if not self.on_tensor_cores and matmul.count > _MAX_PLAIN_ROWS and storage.weight_bytes >= self.dtype.itemsize:
            raise Declined("CUDA cores would fall behind memory")
        self.tiling = choose_tiling(
            matmul, storage, len(self.matmuls), self.on_tensor_cores, self.staged, draft.properties
        )
        self.row_tiles = -(-matmul.count // _TILE_ROWS)
        self.pitch = self.tiling.tile_width + _PADDING

    def _weight(self, matmul: Matmul, batch: Index, depth: Index, column: Index) -> Term:
        def at(depth: Index, column: Index) -> tuple[Index, ...]:
            return matrix_point(matmul.weight, batch, depth, column, matmul.flipped)

        return or_else(self.draft, matmul.weight, at, [(depth, matmul.depth), (column, matmul.width)], 0)

    def plan(self, sharing: Sharing) -> None:
        """Lowers the weights and the rows, and decides how many steps a warp keeps in flight."""
        draft, tiling, tuning = self.draft, self.tiling, tuned.TUNING
        self.sharing = sharing
        # Clusters for each matrix of the batch. If there are fewer than tiles, they loop.
        self.places = max(1, min(tiling.tiles, int(tiling.tiles / sharing.turns)))
        self.loops = self.places < tiling.tiles
        batch, first = variable("batch", self.matmul.batch), variable("patch", tiling.patches) * tiling.columns
        positions = tiling.positions(variable("run", tiling.runs))
        self.patches = [
            [[self._weight(matmul, batch, depth, first + i) for depth in positions] for i in range(tiling.columns)]
            for matmul in self.matmuls
        ]
        self.weight_terms = [term for patch in self.patches for run in patch for term in run]
        self.weights = draft.fetches(self.weight_terms, once=True)
        if not any(fetch.buffer is self.storage.buffer for fetch in self.weights.all):
            raise Declined("each weight is looked up by itself")
        names = [f"row{i}" for i in range(self.row_tiles)] if self.on_tensor_cores else ["row"]
        self.rows: LoadedRows | StagedRows
        if self.staged:
            self.rows = StagedRows(draft, tiling, names, self.on_tensor_cores, sharing.warps)
        else:
            self.rows = LoadedRows(draft, tiling, names, self.on_tensor_cores)
        self.in_flight = [self.weights, *([self.rows.fetches] if self.on_tensor_cores and not self.staged else [])]
        most = min(
            tuning.weight_registers // max(self.weights.registers, 1),
            tuning.fetch_registers // max(sum(fetches.registers for fetches in self.in_flight), 1),
        )
        own_steps = -(-tiling.steps // (sharing.warps * sharing.cluster))
        fewest = -(-own_steps // max(most, 1))
        self.rounds = next((n for n in range(fewest, fewest * 3 // 2 + 1) if own_steps % n == 0), fewest)
        self.slots = -(-own_steps // self.rounds)
        for fetches in self.in_flight:
            fetches.slots = self.slots

    @property
    def clusters(self) -> int:
        return self.matmul.batch * self.places

    def __str__(self) -> str:
        tiling, unit = self.tiling, "tensor cores" if self.on_tensor_cores else "CUDA cores"
        rows = "made by each block" if self.staged else "loaded"
        patches = f"{self.slots} patches of {tiling.columns} x {tiling.depth} in flight"
        return f"{len(self.matmuls)} x {tiling.tiles} tiles on {unit}, {patches}, rows {rows}"

    def write(self, place: str) -> None:
        """`place` is C++ for the cluster's number among the section's."""
        draft, scope, count = self.draft, self.draft.scope(), self.matmul.count
        draft.define(batch=f"({place}) / {self.places}", first_tile=f"({place}) % {self.places}")
        if self.on_tensor_cores:
            draft.define(
                **{name: f"min(across + {_TILE_ROWS * i}, {count - 1})" for i, name in enumerate(self.rows.names)}
            )
        draft.shared("float", "partials", 4 * self.sharing.warps * len(self.matmuls) * count * self.pitch)
        staged = self.rows if isinstance(self.rows, StagedRows) else None
        for declared in (*self.in_flight, *([staged] if staged else [])):
            declared.declare()
        epilogue = _Epilogue(self)
        epilogue.fetches.declare()
        if not self.loops:
            draft.define(tile="first_tile")
        for early in (True, False):
            if not early:
                draft.line("nv::wait_for_previous_kernel();")
                draft.line("nv::let_next_kernel_start();")
                self._look_up_matrices(scope)
            if staged:  # loads return in order, and these are needed first
                staged.issue(scope, early)
            if any(fetches.due(early) for fetches in self.in_flight):
                with draft.loop("slot", self.slots):
                    self._issue(scope, "first_tile", "0", early=early)
            if not self.loops:
                epilogue.issue(scope, early)
        if staged:
            staged.stage(scope)
        if not self.loops:
            self._tile(scope, epilogue)
            return
        draft.line("#pragma unroll 1")
        with draft.block(f"for (Index tile = first_tile; tile < {self.tiling.tiles}; tile += {self.places})"):
            epilogue.issue(scope, None)
            self._tile(scope, epilogue)

    def _look_up_matrices(self, scope: Unpacker) -> None:
        """Loads the indices that choose a whole weight, as of an expert, so that no step has to."""
        batch = variable("batch", self.matmul.batch)
        for term in reachable(self.weight_terms):
            if term.op == Op.CHECKED and term.axes <= batch.axes:
                scope.name(term)

    @contextmanager
    def _at_step(self, round: str, condition: str | None = None) -> Iterator[None]:
        """Defines the lane's `run` for the warp's step in this round and slot, and skips steps past the end."""
        draft, tiling, (warps, cluster, *_) = self.draft, self.tiling, self.sharing
        step = f"(({round} * {cluster} + part) * {warps} + warp) * {self.slots} + slot"
        is_exact = self.rounds * cluster * warps * self.slots == tiling.steps
        with draft.only_if(condition, None if is_exact else f"{step} < {tiling.steps}"):
            draft.define(any_run=f"({step}) * {LANES_DEEP} + deep", run=_capped("any_run", tiling.runs, LANES_DEEP))
            yield

    def _define_patch(self, tile: str) -> None:
        self.draft.define(patch=_capped(f"{tile} * {LANES_ACROSS} + across", self.tiling.patches, LANES_ACROSS))

    def _issue(
        self, scope: Unpacker, tile: str, round: str, condition: str | None = None, early: bool | None = None
    ) -> None:
        with self._at_step(round, condition):
            self._define_patch(tile)
            for fetches in self.in_flight:
                fetches.issue(scope, "slot", early)

    def _tile(self, scope: Unpacker, epilogue: "_Epilogue") -> None:
        draft, tiling, products, loops = self.draft, self.tiling, len(self.matmuls), self.loops
        if self.on_tensor_cores:
            draft.line(f"float sums[{products}][{tiling.columns // 2}][{self.row_tiles}][4] = {{}};")
        else:
            draft.line(f"float sums[{products}][{tiling.columns}][{self.matmul.count}] = {{}};")
        with draft.loop("round", self.rounds, unroll=1):
            is_last = f"round == {self.rounds - 1}"
            draft.define(next_round=f"{is_last} ? 0 : round + 1", next_tile=f"tile + ({is_last} ? {self.places} : 0)")
            with draft.loop("slot", self.slots):
                with self._at_step("round"):
                    self._define_patch("tile")
                    inner = scope
                    for fetches in self.in_flight:
                        inner = fetches.arrived(inner, "slot")
                    (self._multiply_tiles if self.on_tensor_cores else self._multiply_elements)(inner)
                if loops or self.rounds > 1:
                    self._issue(scope, "next_tile", "next_round", f"next_tile < {tiling.tiles}")
        self._share_sums()
        if self.sharing.cluster > 1:
            self._add_up_warps()
        draft.line(f"nv::sync_cluster<{self.sharing.cluster}>();")
        epilogue.store(scope)
        if loops or self.sharing.cluster > 1:  # the sums must stay until all have read them
            draft.line(f"nv::sync_cluster<{self.sharing.cluster}>();")

    def _inside(self, values: list[str]) -> list[str]:
        """Zeros for a lane past the last run. Both operands get them, as an infinity times zero is no zero."""
        if self.tiling.runs % LANES_DEEP == 0:
            return values
        return [f"(any_run == run ? {value} : 0)" for value in values]

    def _multiply_tiles(self, scope: Unpacker) -> None:
        """Two of a lane's columns are rows g and g + 8 of the first operand. Both operands order the depth alike."""
        rows = [self._inside(self.rows.words(scope, name)) for name in self.rows.names]
        for product, patch in enumerate(self.patches):
            for i in range(0, self.tiling.depth, 4):
                for pair, runs in enumerate(zip(patch[::2], patch[1::2])):
                    upper, lower = (self._inside(pairs(scope, run[i : i + 4], self.dtype)) for run in runs)
                    for number, words in enumerate(rows):
                        operands = ", ".join([upper[0], lower[0], upper[1], lower[1], *words[i // 2 : i // 2 + 2]])
                        self.draft.line(
                            f"nv::mma<{STORAGE[self.dtype]}>(sums[{product}][{pair}][{number}], {operands});"
                        )

    def _multiply_elements(self, scope: Unpacker) -> None:
        draft = self.draft
        weights = {
            f"sums[{product}][{column}][row]": self._inside([scope.name(as_float(draft, term)) for term in run])
            for product, patch in enumerate(self.patches)
            for column, run in enumerate(patch)
        }
        with draft.loop("row", self.matmul.count):
            inner = scope.inner()
            if not self.staged:
                self.rows.fetches.declare()
                self.rows.fetches.issue(inner)
                inner = self.rows.fetches.arrived(inner)
            values = self._inside(self.rows.words(inner, "row"))
            for total, run in weights.items():
                for weight, value in zip(run, values):
                    draft.line(f"{total} = fmaf({weight}, {value}, {total});")

    def partial(self, warp: str, product: str | int, row: str, column: str) -> str:
        """C++ for the address of a warp's sum. Within a row, the sums of one column of all the patches lie together."""
        line = f"({warp} * {len(self.matmuls)} + {product}) * {self.matmul.count} + {row}"
        return f"partials + ({line}) * {self.pitch} + {column}"

    def _share_sums(self) -> None:
        draft, columns, count = self.draft, self.tiling.columns, self.matmul.count
        place = self.partial("warp", "product", "row", f"column * {LANES_ACROSS} + across")
        with draft.loop("product", len(self.matmuls)), draft.loop("column", columns):
            if self.on_tensor_cores:
                with draft.loop("i", 2 * self.row_tiles):
                    draft.define(row=f"i / 2 * {_TILE_ROWS} + 2 * deep + i % 2")
                    draft.line(
                        f"if (row < {count}) *({place}) = sums[product][column / 2][i / 2][column % 2 * 2 + i % 2];"
                    )
            else:
                with draft.loop("row", count):
                    draft.line(f"const float total = nv::across<{LANES_DEEP}>(sums[product][column][row]);")
                    draft.line(f"if (deep == 0) *({place}) = total;")

    def _add_up_warps(self) -> None:
        """Into the first warp's sums, so that each block reads only one number from each other."""
        draft, width, warps = self.draft, self.tiling.tile_width, self.sharing.warps
        lines = len(self.matmuls) * self.matmul.count
        draft.line("nv::sync_block();")
        with draft.block(f"for (int at = threadIdx.x; at < {lines * width}; at += {WARP * warps})"):
            draft.line(f"float* const first = partials + at / {width} * {self.pitch} + at % {width};")
            draft.line(f"*first = nv::sum_partials<1, {warps}, {lines * self.pitch}>(first);")


class _Epilogue:
    """The elements of a tile are spread over the threads of its cluster. Their operands are fetched before the sums."""

    def __init__(self, section: _Section) -> None:
        self.section, self.draft = section, section.draft
        matmul, sharing, lowering = section.matmul, section.sharing, section.draft.lowering
        self.own = matmul.count * section.tiling.tile_width // sharing.cluster
        batch, row, column = (
            variable("batch", matmul.batch),
            variable("row", matmul.count),
            variable("column", matmul.width),
        )
        within = column * matmul.count + row if matmul.flipped else row * matmul.width + column
        self.position = batch * (matmul.count * matmul.width) + within
        self.totals = [self.draft.given(f"total{i}") for i in range(len(section.matmuls))]
        lowering.supplied.update(zip(section.results.totals, self.totals))
        self.values = [
            (stored, lowering.value(node, coordinates(self.position, node.shape, contiguous_strides(node.shape))))
            for stored, node in section.results.stores
        ]
        turns = -(-self.own // (WARP * sharing.warps))
        self.fetches = self.draft.fetches([term for _, term in self.values], turns)

    @contextmanager
    def _own_elements(self) -> Iterator[None]:
        draft, section = self.draft, self.section
        width = section.tiling.tile_width
        with draft.loop("turn", self.fetches.slots):
            draft.define(own=f"turn * {WARP * section.sharing.warps} + threadIdx.x", at=f"part * {self.own} + own")
            draft.define(row=f"at / {width}", within=f"at % {width}")
            patch = f"tile * {LANES_ACROSS} + within % {LANES_ACROSS}"
            draft.define(column=f"({patch}) * {section.tiling.columns} + within / {LANES_ACROSS}")
            with draft.only_if(f"own < {self.own}", f"column < {section.matmul.width}"):
                yield

    def issue(self, scope: Unpacker, early: bool | None) -> None:
        if self.fetches.due(early):
            with self._own_elements():
                self.fetches.issue(scope, "turn", early)

    def store(self, scope: Unpacker) -> None:
        draft, section, (warps, cluster, *_) = self.draft, self.section, self.section.sharing
        form = f"<{cluster}, {warps if cluster == 1 else 1}, {len(self.totals) * section.matmul.count * section.pitch}>"
        with self._own_elements():
            inner = self.fetches.arrived(scope, "turn")
            for product, total in enumerate(self.totals):
                first = section.partial("0", product, "row", "within")
                inner.names[total] = inner.define("float", "total", f"nv::sum_partials{form}({first})")
            for stored, term in self.values:
                value = inner.name(inner.stored_value(term, stored.dtype))
                draft.line(f"nv::write_one({inner.address(stored, self.position)}, {value});")


def _capped(value: str, count: int, multiple: int) -> str:
    """Lanes past the end repeat the last of `count`."""
    return f"min((Index)({value}), (Index){count - 1})" if count % multiple else value


def write_products(draft: Draft) -> Grid:
    sections = [_Section(draft, results) for results in _open_calls(draft)]
    sharing = choose_sharing([section.tiling for section in sections], draft.properties)
    for section in sections:
        section.plan(sharing)
    draft.define(warp="threadIdx.x / 32", across=f"threadIdx.x % 32 / {LANES_DEEP}", deep=f"threadIdx.x % {LANES_DEEP}")
    draft.define(part=f"block % {sharing.cluster}", place=f"block / {sharing.cluster}")
    start = 0
    for section in sections:
        end = start + section.clusters
        with draft.branch(f"if (place >= {start} && place < {end})" if len(sections) > 1 else ""):
            section.write(f"place - {start}")
        start = end
    team = f"{sharing.warps} warps" + (f" in clusters of {sharing.cluster}" if sharing.cluster > 1 else "")
    description = f"{team}; {'; '.join(map(str, sections))}"
    return Grid(start * sharing.cluster, sharing.warps, sharing.cluster, sharing.blocks_per_sm, description)
