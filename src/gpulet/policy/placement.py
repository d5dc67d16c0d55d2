"""Choose the best-connected GPUs for a container, by dynamic programming over groups of GPUs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from heapq import heapify, heappop, heappush
from itertools import combinations
from math import isqrt
from typing import NamedTuple

EXACT_UP_TO_GPUS = 16
JOIN_BUDGET = 12_000

Pick = tuple[int, int, int]
Table = list[list[Pick]]


class Group(NamedTuple):
    gpus: tuple[int, ...]
    lanes: int
    halves: tuple[int, ...] = ()


class Placer:
    def __init__(self, scores: Sequence[Sequence[int]]) -> None:
        self._gpus = gpus = range(len(scores))
        floor = min((scores[a][b] for a, b in combinations(gpus, 2)), default=0)
        self._links = links = [[scores[a][b] - floor if a != b else 0 for b in gpus] for a in gpus]
        self._worth = [[link**4 << len(gpus) for link in row] for row in links]
        self._point = sum(map(sum, self._worth)) + (1 << len(gpus))
        bits = (sum(map(sum, links)) + 1).bit_length()
        self._lane = (1 << bits) - 1
        self._lanes = [self._lane << bits * gpu for gpu in gpus]
        self._views = [sum(link << bits * gpu for gpu, link in enumerate(row)) for row in links]
        self._joins = self._plan()

    def _plan(self):
        links, views = self._links, self._views
        groups = {g: ([g], self._lanes[g], views[g]) for g in self._gpus}
        def rank(a, b):
            (ga, la, va), (gb, lb, vb) = groups[a], groups[b]
            mixed = bool((views[ga[0]] ^ views[gb[0]]) & ~(la | lb))
            return mixed, len(ga) + len(gb), -((va & lb) % self._lane) / (len(ga) * len(gb)), a, b
        queue = [rank(a, b) for a, b in combinations(groups, 2)]
        heapify(queue)
        joins = []
        while len(groups) > 1:
            *_, a, b = heappop(queue)
            if a in groups and b in groups:
                (ga, la, va), (gb, lb, vb) = groups.pop(a), groups.pop(b)
                others = list(groups)
                groups[new := len(links) + len(joins)] = ga + gb, la | lb, va + vb
                members = ga + gb
                columns = [[links[o][m] for m in members] for o in self._gpus if o not in members]
                spread = max((max(c) - min(c) for c in columns), default=0)
                joins.append((a, b, la | lb, spread * self._point))
                for other in others:
                    heappush(queue, rank(other, new))
        return joins

    def choose(self, available: Iterable[int], required: Iterable[int], size: int) -> list[int]:
        kept = set(required).intersection(self._gpus)
        free = set(available).intersection(self._gpus) - kept
        if len(kept) > size:
            kept, free = set(), kept
        need = min(size - len(kept), len(free))
        if need <= 0:
            return sorted(kept)
        lane, point = self._lane, self._point
        n = len(self._gpus)
        spare = len(free) - need
        width = None if n <= EXACT_UP_TO_GPUS else max(1, isqrt(JOIN_BUDGET // (len(free) * (min(need, spare) + 1))))
        nothing = [(0, 0, 0)]
        tables = [[nothing]] * n
        free_lanes = 0
        for gpu in free:
            value = -sum(map(self._worth[gpu].__getitem__, free)) - (1 << gpu)
            if kept:
                value += point * sum(map(self._links[gpu].__getitem__, kept))
            tables[gpu] = [nothing, [(value, self._lanes[gpu], self._views[gpu])]]
            free_lanes |= self._lanes[gpu]
        counts = [len(t) - 1 for t in tables]
        for a, b, lanes, spread in self._joins:
            left, right = tables[a], tables[b]
            total = counts[a] + counts[b]
            counts.append(total)
            if len(left) == 1 or len(right) == 1:
                tables.append(right if len(left) == 1 else left)
                continue
            outside = free_lanes & ~lanes
            table = [nothing]
            for count in range(1, min(need, total) + 1):
                if count < total - spare:
                    table.append([])
                    continue
                best = {}
                for i in range(max(0, count - len(right) + 1), min(count + 1, len(left))):
                    for va, la, wa in left[i]:
                        for vb, lb, wb in right[count - i]:
                            value = va + vb + (wa & lb) % lane * point
                            view = (wa + wb) & outside
                            if view not in best or value > best[view][0]:
                                best[view] = value, la | lb, view
                picks = list(best.values())
                if len(picks) > 1:
                    picks.sort(reverse=True)
                    bar = picks[0][0] - spread * count * (need - count)
                    picks = [p for p in picks[:width] if p[0] >= bar]
                table.append(picks)
            tables.append(table)
        lanes = tables[-1][need][0][1]
        return sorted(kept.union(g for g in free if lanes & self._lanes[g]))
