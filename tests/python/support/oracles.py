"""Inputs, and what the collectives should make of them."""

import numpy as np

# A row for each of three ranks.
TIES_AND_ZEROS = np.array([[1.0, 2, 0, 0, 5, -3], [2, 2, 3, 0, 5, 4], [3, 1, 4, 7, 5, -3]])


def noise(seed, *shape):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


def gradient_of_reduction(op, inputs, weights, rank, prescale, postscale):
    """Of the sum over ranks of `weights * postscale * op(prescale * inputs)`, for one rank's input.

    Both have a row for each rank. Inputs that tie for a minimum or a maximum share the gradient.
    """
    scaled, total = prescale * inputs, postscale * prescale * weights.sum(0)
    if op == "Product":
        return total * np.delete(scaled, rank, 0).prod(0)
    wins = scaled == {"Min": np.min, "Max": np.max}[op](scaled, 0)
    return total * wins[rank] / wins.sum(0)


def adasum(vectors):
    if len(vectors) == 1:
        return np.asarray(vectors[0], np.float64)
    a, b = adasum(vectors[: len(vectors) // 2]), adasum(vectors[len(vectors) // 2 :])
    return sum(x * (1 - np.vdot(a, b) / (2 * np.vdot(x, x))) if x.any() else x for x in (a, b))
