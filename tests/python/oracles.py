"""Inputs, and what the collectives should make of them."""

import numpy as np


def noise(seed, *shape):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


def adasum(vectors):
    if len(vectors) == 1:
        return np.asarray(vectors[0], np.float64)
    a, b = adasum(vectors[: len(vectors) // 2]), adasum(vectors[len(vectors) // 2 :])
    return sum(x * (1 - np.vdot(a, b) / (2 * np.vdot(x, x))) if x.any() else x for x in (a, b))
