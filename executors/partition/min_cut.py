"""The cheapest set of edges whose removal parts a source from a sink, by Dinic's algorithm without recursion."""

SOURCE, SINK = 0, 1
UNCUTTABLE = 1 << 200


class Network:
    def __init__(self) -> None:
        self._edges: list[list[int]] = [[], []]  # those that leave each vertex; edge `e ^ 1` is the reverse of `e`
        self._heads: list[int] = []
        self._room: list[int] = []

    def vertex(self) -> int:
        self._edges.append([])
        return len(self._edges) - 1

    def connect(self, tail: int, head: int, cost: int = UNCUTTABLE) -> None:
        self._edges[tail].append(len(self._heads))
        self._edges[head].append(len(self._heads) + 1)
        self._heads += [head, tail]
        self._room += [cost, 0]

    def sink_side(self) -> set[int]:
        """The vertices beyond the minimum cut. Of equal cuts it is the one nearest the sink."""
        while SOURCE in (distances := self._distances_to_sink()):
            self._saturate(distances)
        return set(distances)

    def _distances_to_sink(self) -> dict[int, int]:
        distances, queue = {SINK: 0}, [SINK]
        for vertex in queue:
            for edge in self._edges[vertex] if vertex != SOURCE else ():
                if self._room[edge ^ 1] and self._heads[edge] not in distances:
                    distances[self._heads[edge]] = distances[vertex] + 1
                    queue.append(self._heads[edge])
        return distances

    def _saturate(self, distances: dict[int, int]) -> None:
        """Pushes flow down every path whose steps all near the sink. The first may be any, which saves phases."""
        heads, room = self._heads, self._room
        untried = {vertex: list(self._edges[vertex]) for vertex in distances}
        path: list[int] = []
        while True:
            vertex = heads[path[-1]] if path else SOURCE
            if vertex == SINK:
                flow = min(room[edge] for edge in path)
                for edge in path:
                    room[edge] -= flow
                    room[edge ^ 1] += flow
                del path[next(i for i, edge in enumerate(path) if not room[edge]) :]
                continue
            edges = untried[vertex]
            while edges:
                head = heads[edges[-1]]
                usable = room[edges[-1]] and head in distances and head != SOURCE
                if usable and (vertex == SOURCE or distances[head] == distances[vertex] - 1):
                    path.append(edges[-1])
                    break
                edges.pop()
            else:
                if not path:
                    return
                untried[heads[path.pop() ^ 1]].pop()
