"""Views of one block of memory."""

import itertools

import numpy as np

from tests.harness import refused
from tvmopt import InvalidValueError
from tvmopt.runtime.arrays import overlap
from tvmopt.runtime.arrays.views import view_of


def check(arrays):
    overlap.check_disjoint(
        lambda: (overlap.Access(view_of(x, ""), f"view {i}", True) for i, x in enumerate(arrays))
    )


def test_interleaved_views_are_not_compared_in_pairs(monkeypatch):
    calls, exact = [], np.shares_memory
    monkeypatch.setattr(np, "shares_memory", lambda *x, **y: calls.append(1) or exact(*x, **y))
    matrix, cube = np.zeros((8, 1000), np.float32), np.zeros((3, 40, 30), np.float32)
    check([*matrix.T])
    check([matrix[::-1, i : i + 2] for i in range(0, 1000, 2)])
    check([matrix.reshape(-1)[i::1000] for i in range(500, 1500)])
    check([cube[:, i : i + 2, j] for i in range(0, 40, 2) for j in range(30)])
    assert len(calls) < 4000
    with refused(ValueError, "view 700", "view 1000"):
        check([*matrix.T, matrix[3:, 700]])
    assert calls


def test_the_answer_is_numpys(rng):
    def cut(size):
        start, step = rng.integers(size), rng.choice([1, 2, 3, -1, -2, size])
        return slice(start, None if rng.random() < 0.7 else rng.integers(size), step)

    block, answers = np.zeros(360, np.float32), []
    for _ in range(1500):
        shaped = [block.reshape([(5, 6, 12), (5, 6, 12), (10, 36)][i]) for i in rng.integers(3, size=4)]
        views = [whole[tuple(map(cut, whole.shape))] for whole in shaped]
        answers.append(any(np.shares_memory(*pair) for pair in itertools.combinations(views, 2)))
        try:
            check(views)
        except InvalidValueError:
            assert answers[-1]
        else:
            assert not answers[-1]
    assert 100 < sum(answers) < 1400
