"""The three ways to a product: as the matrix lies, in a format, and in one that a plan refills."""

import numpy as np

import gpuflow as gf


def as_it_lies(A, x, **semiring):
    return gf.product(gf.csr(A), x, **semiring)


def in_format(A, x, **semiring):
    """A matrix gets one for a loop."""
    A = gf.csr(A)

    def step(state):
        return state[0], gf.product(A, state[0], **semiring)

    return gf.loop(step, (x, _room(A, x)), steps=1)[1]


def refilled(A, x, **semiring):
    """The values are traced, and are the matrix's own only in the second turn."""
    A = gf.csr(A)

    def turn(state):
        return -state[0], in_format(A.with_values(state[0]), x, **semiring)

    return gf.loop(turn, (-A.data, _room(A, x)), steps=2)[1]


def _room(A, x):
    return gf.zeros((A.shape[0], *x.shape[1:]), dtype=np.result_type(A.dtype, x.dtype))


def formats_of(engine):
    """The analyses of an engine in this process that hold one."""
    return [each for _, each in engine._backend._runtime.evictable.items() if each.caches]
