"""The rules of the games again, in plain Python and exact fractions, sharing no code with the package.

Each function lists one step's outcomes as (probability, next position, rewards). A position is nested tuples.
"""

import itertools
from fractions import Fraction

STEPS = [(0, -1), (0, 1), (-1, 0), (1, 0), (0, 0), (0, 0)]


def exact(rate):
    return Fraction(str(rate))


def walk(cell, action, size, closed=()):
    row, column = cell[0] + STEPS[action][0], cell[1] + STEPS[action][1]
    inside = 0 <= row < size[0] and 0 <= column < size[1]
    return (row, column) if inside and (row, column) not in closed else cell


def apart(one, other):
    return abs(one[0] - other[0]) + abs(one[1] - other[1])


def bertrand(position, action):
    yield 1, (1, action), {(0, 0): (5, 5), (0, 1): (0, 8), (1, 0): (8, 0), (1, 1): (0, 0)}[action]


def chicken(position, action):
    yield 1, (1, action), {(0, 0): (2, 2), (0, 1): (1, 3), (1, 0): (3, 1), (1, 1): (0, 0)}[action]


def congestion(position, action, base=(1, 4), jam_load=5, jam_cost=5):
    cost = [base[road] + action.count(road) for road in (0, 1)]
    if action.count(0) >= jam_load:
        cost[0] += jam_cost
    yield 1, (1, action), tuple(-cost[road] for road in action)


def gathering(
    position, action, size=(3, 5), homes=((1, 0), (1, 4)), trees=((0, 2), (2, 2)), regrow=0.1, pay=1, reach=1
):
    cells, apples, _ = position
    cells = [walk(cells[i], action[i], size, closed=[homes[1 - i]]) for i in (0, 1)]
    hit = tuple(int(action[1 - i] == 5 and apart(*cells) <= reach and cells[i] != homes[i]) for i in (0, 1))
    cells = tuple(homes[i] if hit[i] else cells[i] for i in (0, 1))
    rewards = tuple(
        pay / cells.count(cell) if cell in trees and apples[trees.index(cell)] else 0 for cell in cells
    )
    futures = []
    for tree, apple in zip(trees, apples, strict=True):
        if tree in cells:
            futures.append([(0, 1)])
        elif apple:
            futures.append([(1, 1)])
        else:
            futures.append([(1, exact(regrow)), (0, 1 - exact(regrow))])
    for (first, p), (second, q) in itertools.product(*futures):
        yield p * q, (cells, (first, second), hit), rewards


def stag_hunt(position, action, size=(3, 3), moves=0.2, pay=(2, 10, -2)):
    cells, plant, stag = position
    cells = tuple(walk(cells[i], action[i], size) for i in (0, 1))
    hunters = cells.count(stag)
    rewards = tuple(
        pay[0] if c == plant else (pay[1] if hunters == 2 else pay[2]) if c == stag else 0 for c in cells
    )
    if hunters == 1:
        yield 1, (cells, plant, stag), rewards
        return
    stags = [(stag, Fraction(1))]
    if not hunters:
        target = min(cells, key=lambda cell: apart(cell, stag))
        nearer = [c for a in range(4) if apart(c := walk(stag, a, size), target) < apart(stag, target)]
        stags = [(stag, 1 - exact(moves))]
        stags += [(stag if c in (*cells, plant) else c, exact(moves) / len(nearer)) for c in nearer]
    for stag, p in stags:
        free = [c for c in itertools.product(*map(range, size)) if c not in (*cells, plant, stag)]
        if hunters:
            yield from ((p / len(free), (cells, plant, c), rewards) for c in free)
        elif plant in cells:
            yield from ((p / len(free), (cells, c, stag), rewards) for c in free)
        else:
            yield p, (cells, plant, stag), rewards


def pursuit(position, action, size=(5, 5), exits=((0, 4), (4, 4)), slip=(0.1, 0.2), pay=(1, -1, -0.01)):
    (evader, pursuer), _ = position
    evaders = [(evader, exact(slip[0])), (walk(evader, action[0], size), 1 - exact(slip[0]))]
    pursuers = [(pursuer, exact(slip[1])), (walk(pursuer, action[1], size, exits), 1 - exact(slip[1]))]
    for (runs_to, p), (follows_to, q) in itertools.product(evaders, pursuers):
        caught = runs_to == follows_to or (runs_to, follows_to) == (pursuer, evader)
        reward = pay[1] if caught else pay[0] if runs_to in exits else pay[2]
        yield p * q, ((runs_to, follows_to), int(caught)), (reward, -reward)
