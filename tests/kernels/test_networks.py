"""By the 0-1 principle, a network that orders every input of zeros and ones orders any input."""

import itertools

import numpy as np
import pytest

networks = pytest.importorskip("fastfm.kernels.networks")


def run(network, inputs):
    values = list(inputs.T)
    for i, j in network.steps:
        values += [np.maximum(values[i], values[j]), np.minimum(values[i], values[j])]
    return np.stack([values[i] for i in network.outputs], 1)


def falling(inputs, k):
    return np.sort(inputs, 1)[:, ::-1][:, :k]


@pytest.mark.parametrize("fresh", range(1, 14))
def test_merges_a_chunk_into_the_best_so_far(fresh):
    chunks = np.array(list(itertools.product((0, 1), repeat=fresh)), np.int8)
    for k in (1, 2, 3, 7, 13, 19, 34, 48):
        best = np.tri(k + 1, k, -1, np.int8)
        inputs = np.hstack([best.repeat(len(chunks), 0), np.tile(chunks, (k + 1, 1))])
        assert np.array_equal(run(networks.top_network(k, fresh, k), inputs), falling(inputs, k))


def test_sorts_every_k():
    for k in range(1, 49):
        inputs = np.random.default_rng(k).random((500, k))
        assert np.array_equal(run(networks.top_network(0, k, k), inputs), falling(inputs, k))
