"""Steps for the tests of queues, and what plain Python makes of them."""

import numpy as np

import gpuflow as gf


@gf.kernel
def halve(unit):
    unit.runs += 1
    odd = unit.v % 2 == 1
    unit.v //= 2
    return odd


def counting(n):
    return {"v": np.arange(n), "runs": np.zeros(n, int)}


@gf.kernel
def wander(unit, weights, chance):
    """It uses all that a unit has. Its scratch is in part too large for registers."""
    place = (unit.id + unit.left) % len(weights)
    unit.near[unit.left % 3] += weights[place]
    unit.far[place * 7 % 90] += unit.random()
    unit.path[unit.left % 2] += unit.near[0] + unit.far[7 * (place % 5)]
    unit.left -= 1
    return unit.left > 0 and unit.random() > chance


WANDERING = {"scratch": {"near": (3, np.float32), "far": (90, float)}, "seed": 5}
WEIGHTS = np.linspace(1, 2, 11, dtype=np.float32)


def wanderers(random, n):
    return {"left": random.integers(1, 20, n).astype(np.int16), "path": random.random((n, 2))}


def in_python(step, units, *args, **options):
    """The finished units, and how many runs each took."""
    done, runs = {name: array.copy() for name, array in units.items()}, []
    for number in range(len(next(iter(units.values())))):
        unit = gf.Unit(done, number, **options)
        runs.append(1)
        while step(unit, *args):
            runs[-1] += 1
    return done, runs
