"""The template for products of few rows. `tiling.py` has its words.

Products whose results meet in the epilogue form a *section*, and share their tiles. Each section has its own blocks.
A warp keeps several steps of weights in flight, and replaces each as soon as it has used it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from executors.cuda.expressions import STORAGE
from executors.lowering.index import ZERO, Index
from executors.lowering.terms import Op, Term, reachable
from executors.products.epilogue import Epilogue, Results, open_calls
from executors.products.fetches import Unpacker, pairs
from executors.products.matmuls import Matmul
from executors.products.rows import LoadedRows, StagedRows, as_float, matrix_point, needs_work, or_else
from executors.products.templates import Declined, Draft, Grid, has_tensor_cores, variable
from executors.products.tiling import (
    LANES_ACROSS,
    LANES_DEEP,
    TUNING,
    Sharing,
    choose_sharing,
    choose_tiling,
    find_storage,
)
from executors.scheduling.heuristics import ceil_power
from prims.sizes import ceil_div

_TILE_ROWS = 8  # that one instruction of the tensor cores takes
_MAX_PLAIN_ROWS = 8  # that CUDA cores multiply as fast as memory delivers float32 weights


class _Section:
    def __init__(self, draft: Draft, results: Results) -> None:
        self.draft, self.results = draft, results
        self.matmuls = list(results.totals.values())
        self.matmul = matmul = self.matmuls[0]
        self.dtype = matmul.rows.dtype
        self.on_tensor_cores = self.dtype is not torch.float32 and has_tensor_cores(self.dtype, draft.properties)
        # CUDA cores take one row at a time, and its loads would wait behind those of the weights.
        are_small = 4 * ceil_power(matmul.count) * matmul.depth <= TUNING.staged_bytes
        self.staged = needs_work(matmul.rows) or (are_small and not self.on_tensor_cores)
        self.storage = storage = find_storage(lambda depth, column: self._weight(matmul, ZERO, depth, column), matmul)
        if not self.on_tensor_cores and matmul.count > _MAX_PLAIN_ROWS and storage.weight_bytes >= self.dtype.itemsize:
            raise Declined("CUDA cores would fall behind memory")
        self.tiling = choose_tiling(
            matmul, storage, len(self.matmuls), self.on_tensor_cores, self.staged, draft.properties
        )
        self.row_tiles = ceil_div(matmul.count, _TILE_ROWS)

    def _weight(self, matmul: Matmul, batch: Index, depth: Index, column: Index) -> Term:
        def at(depth: Index, column: Index) -> tuple[Index, ...]:
            return matrix_point(matmul.weight, batch, depth, column, matmul.flipped)

        return or_else(self.draft, matmul.weight, at, [(depth, matmul.depth), (column, matmul.width)], 0)

    def plan(self, sharing: Sharing) -> None:
        """Lowers the weights and the rows, and decides how many steps a warp keeps in flight."""
        draft, tiling = self.draft, self.tiling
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
        self._fill_registers()

    def _fill_registers(self) -> None:
        """Divides a warp's steps into `rounds` of `slots` in flight: evenly, if that takes few more rounds."""
        tiling, sharing = self.tiling, self.sharing
        most = min(
            TUNING.weight_registers // max(self.weights.registers, 1),
            TUNING.fetch_registers // max(sum(fetches.registers for fetches in self.in_flight), 1),
        )
        own_steps = ceil_div(tiling.steps, sharing.warps * sharing.cluster)
        fewest = ceil_div(own_steps, max(most, 1))
        self.rounds = next((n for n in range(fewest, fewest * 3 // 2 + 1) if own_steps % n == 0), fewest)
        self.slots = ceil_div(own_steps, self.rounds)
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
        epilogue = Epilogue(draft, self.results, self.tiling, self.sharing)
        if isinstance(self.rows, StagedRows):
            self.rows.declare()
        for fetches in self.in_flight:
            fetches.declare()
        epilogue.declare()
        if not self.loops:
            draft.define(tile="first_tile")
        self._issue_first_fetches(scope, epilogue, early=True)
        draft.line("nv::wait_for_previous_kernel();")
        draft.line("nv::let_next_kernel_start();")
        self._look_up_matrices(scope)
        self._issue_first_fetches(scope, epilogue, early=False)
        if isinstance(self.rows, StagedRows):
            self.rows.stage(scope)
        if not self.loops:
            self._tile(scope, epilogue)
            return
        draft.line("#pragma unroll 1")
        with draft.block(f"for (Index tile = first_tile; tile < {self.tiling.tiles}; tile += {self.places})"):
            epilogue.issue(scope, None)
            self._tile(scope, epilogue)

    def _issue_first_fetches(self, scope: Unpacker, epilogue: Epilogue, early: bool) -> None:
        if isinstance(self.rows, StagedRows):  # loads return in order, and these are needed first
            self.rows.issue(scope, early)
        if any(fetches.due(early) for fetches in self.in_flight):
            with self.draft.loop("slot", self.slots):
                self._issue(scope, "first_tile", "0", early=early)
        if not self.loops:
            epilogue.issue(scope, early)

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

    def _tile(self, scope: Unpacker, epilogue: Epilogue) -> None:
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
        self._share_sums(epilogue)
        epilogue.finish(scope)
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

    def _share_sums(self, epilogue: Epilogue) -> None:
        draft, columns, count = self.draft, self.tiling.columns, self.matmul.count
        place = epilogue.partial("warp", "product", "row", f"column * {LANES_ACROSS} + across")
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


def _capped(value: str, count: int, multiple: int) -> str:
    """Lanes past the end repeat the last of `count`."""
    return f"min((Index)({value}), (Index){count - 1})" if count % multiple else value


def write_products(draft: Draft) -> Grid:
    sections = [_Section(draft, results) for results in open_calls(draft)]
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
