import numpy as np
import pytest

from phasejax.core.graph import MAX_EDGES, Graph

EDGES = {
    "state": [0, 0, 0, 1],
    "action": [0, 0, 3, 0],
    "opponent": 0,
    "successor": [1, 2, 2, 0],
    "probability": [0.25, 0.75, 1, 1],
    "unsafe": [2],
    "initial": [0],
}


def test_duplicates_add_up_and_order_does_not_matter():
    shuffled = Graph.from_edges(
        [1, 0, 0, 0, 0], [0, 0, 3, 0, 0], 0, [0, 2, 2, 1, 2], [1, 0.5, 1, 0.25, 0.25], unsafe={2}, initial=0
    )
    assert shuffled.hash == Graph.from_edges(**EDGES).hash
    assert shuffled.probability.tolist() == [0.25, 0.75, 1, 1]
    assert shuffled.row([1, 0], [0, 3], 0).tolist() == [2, 1]
    assert shuffled.hash != Graph.from_edges(**EDGES | {"unsafe": [1]}).hash


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"probability": [0.25, 0.7, 1, 1]},
            "state 0, action 0, opponent action 0: the probability mass sums to 0.95",
        ),
        ({"probability": [0.25, 0.75, -1, 1]}, "state 0, action 3, .* negative"),
        ({"probability": [0.25, 0.75, 1, np.nan]}, "state 1, action 0, .* NaN"),
        ({"successor": [1, 2, -1, 0]}, "state 0, action 3, .* successor -1 is out of range"),
        ({"num_states": 2}, "state 0, action 0, .* successor 2 is out of range"),
        ({"successor": [1, 2, 2, 10**12]}, "state 1, .* out of range"),
        ({"successor": [1, 2, 2.5, 0]}, "whole numbers"),
        ({"opponent": [0, 0, 1, 0]}, "has no edge"),
        ({"action": [0, 0]}, "one length"),
        ({"unsafe": [9]}, "unsafe lists state 9"),
        ({"unsafe": [False, False, True]}, "flatnonzero"),
        ({"initial": []}, "initial lists no state"),
        ({"num_states": 10**9}, "too large"),
    ],
)
def test_bad_edges_are_named(change, words):
    with pytest.raises(ValueError, match=words):
        Graph.from_edges(**EDGES | change)


def test_too_many_edges_are_refused_before_any_copy():
    with pytest.raises(ValueError, match="too large"):
        Graph.from_edges(np.broadcast_to(0, MAX_EDGES + 1), 0, 0, 0, 1.0, unsafe=[], initial=[0])
