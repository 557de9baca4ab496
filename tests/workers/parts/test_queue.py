from itertools import count

import numpy as np
import pytest

import gpuflow as gf
from gpuflow_workers.devices.local import local_device
from gpuflow_workers.language.units import Recipe
from gpuflow_workers.parts.queue import working_bytes
from gpuflow_workers.support.seeds import PROCESS
from tests.helpers import on_host
from tests.steps import WANDERING, WEIGHTS, counting, halve, in_python, wander, wanderers


def modelled(runs, capacity, steps):
    """The residents of each round, for units that need so many runs."""
    left, waiting, slots, rounds = list(runs), list(range(len(runs))), [], []
    while slots or waiting:
        free = capacity - len(slots)
        slots, waiting = slots + waiting[:free], waiting[free:]
        rounds.append(slots)
        for unit in slots:
            left[unit] -= steps
        slots = [unit for unit in slots if left[unit] > 0]
    return rounds


def test_eight_units_through_four_slots(device):
    queue, units = gf.OrderedQueue(halve, capacity=4, steps_per_round=1, device=device), counting(8)
    done = queue.consume(units)
    assert done["runs"].tolist() == [1, 2, 1, 3, 1, 2, 1, 4]
    assert done["v"].tolist() == [0, 0, 1, 0, 2, 1, 3, 0] and units["v"].tolist() == [*range(8)]
    assert queue.stats == (6, 15, 7, 15 / 24)
    assert queue.residents(units) == [[0, 1, 2, 3], [1, 3, 4, 5], [3, 5, 6, 7], [7], [7], [7]]


@pytest.mark.parametrize(("units", "capacity", "rounds"), [(8, 8, 4), (8, 1, 15), (0, 4, 0)])
def test_the_rounds_of_other_capacities(device, units, capacity, rounds):
    queue = gf.OrderedQueue(halve, capacity=capacity, steps_per_round=1, device=device)
    assert len(queue.consume(counting(units))["v"]) == units and queue.stats.rounds == rounds


@pytest.mark.parametrize("capacity", [1, 7, 1000])
def test_capacity_is_exact(device, capacity):
    rounds = gf.OrderedQueue(halve, capacity=capacity, steps_per_round=1, device=device).residents(
        counting(3 * capacity)
    )
    assert len(rounds[0]) == capacity == max(map(len, rounds))


def test_a_million_units(device):
    queue = gf.OrderedQueue(halve, capacity=32768, steps_per_round=1, device=device)
    done = queue.consume(counting(2**20))
    assert queue.stats[:3] == (83, 2_097_151, 1_048_575)
    assert (done["runs"].max(), done["runs"].sum()) == (21, 2_097_151)
    tuned = gf.OrderedQueue(halve, device=device)
    assert np.array_equal(tuned.consume(counting(2**20))["runs"], done["runs"])
    assert tuned.stats.runs == 2_097_151 and tuned.stats.moves < 1000


@pytest.mark.parametrize("seed", range(6))
def test_it_agrees_with_a_plain_model_whatever_its_settings(device, xp, seed):
    random = np.random.default_rng(seed)
    n = int(random.integers(1, 100)) if seed else 5000
    capacity, steps = int(random.integers(1, n + 9)) if seed else 4500, int(random.integers(1, 5))
    units, chance = wanderers(random, n), 0.1 if seed else 0.5
    expected, runs = in_python(wander, units, WEIGHTS, chance, **WANDERING)
    rounds = modelled(runs, capacity, steps)

    queue = gf.OrderedQueue(
        wander, capacity=capacity, steps_per_round=steps, device=device, **WANDERING
    )
    given = {name: xp.asarray(array) for name, array in units.items()}
    assert queue.residents(given, WEIGHTS, chance) == rounds
    for each in (queue, gf.OrderedQueue(wander, device=device, **WANDERING)):
        for name, array in each.consume(given, xp.asarray(WEIGHTS), chance).items():
            assert isinstance(array, xp.ndarray) and array.dtype == units[name].dtype
            assert np.array_equal(on_host(array), expected[name])
    assert queue.stats[:3] == (len(rounds), sum(runs), sum(map(len, rounds)) - n)


@gf.kernel
def tosses(unit):
    unit.runs += 1
    return unit.random() < 0.7


def test_with_no_seed_each_consume_draws_anew_and_each_script_alike(device, monkeypatch):
    units = {"runs": np.zeros(50, int)}

    def script(**seed):
        monkeypatch.setattr(PROCESS, "_numbers", count())
        first, second = (
            gf.OrderedQueue(tosses, capacity=9, steps_per_round=1, device=device, **seed)
            for _ in range(2)
        )
        draws = []
        for queue in (first, first, second):
            foreseen = queue.residents(units)
            draws.append(tuple(queue.consume(units)["runs"]))
            assert foreseen == modelled(draws[-1], 9, 1)
        return [*draws, *(tuple(in_python(tosses, units, **seed)[1]) for _ in range(2))]

    draws = script()
    assert len(set(draws)) == 5 and script() == draws
    assert len(set(script(seed=0))) == 1


def test_working_memory_follows_the_capacity(device):
    recipe = Recipe.checked(wander, WANDERING["scratch"], 100, None, 10)
    sizes = {working_bytes(recipe, n, local_device(device)) for n in (100, 10**9)}
    assert len(sizes) == 1 and sizes.pop() < 2.1 * 100 * (12 + 720 + 32)


def test_a_unit_that_never_ends_is_named_and_the_queue_stays_usable(device):
    units = counting(50)
    units["v"][[17, 40]] = -1
    for options, steps in (({"max_steps": 30, "capacity": 7}, "30"), ({}, "1,000,000")):
        queue = gf.OrderedQueue(halve, device=device, **options)
        with pytest.raises(gf.Error, match=f"unit 17 is still running after {steps} steps"):
            queue.consume(units)
        assert queue.consume(counting(8))["runs"].sum() == 15
    assert gf.OrderedQueue(halve, max_steps=4, device=device).consume(counting(8))["runs"][7] == 4


def test_an_index_out_of_range_names_the_line(device):
    scratch = {"near": (2, np.float32), "far": (90, float)}
    with pytest.raises(IndexError, match=r"unit\.near"):
        queue = gf.OrderedQueue(wander, scratch=scratch, device=device)
        queue.consume(wanderers(np.random.default_rng(0), 50), WEIGHTS, 0.1)


def test_bad_settings_and_units_name_the_cause():
    @gf.kernel
    def scribble(unit, table):
        table[0] = unit.v

    for options, cause in [
        ({"capacity": 0}, "capacity must be a whole number from 1"),
        ({"steps_per_round": 0.5}, "steps_per_round must be"),
        ({"max_steps": 0}, "max_steps must be"),
        ({"seed": -1}, "seed must be"),
        ({"scratch": {"band": 3}}, r"scratch must be \{name: \(length, dtype\)\}"),
    ]:
        with pytest.raises(gf.InputError, match=cause):
            gf.OrderedQueue(halve, **options)
    with pytest.raises(gf.InputError, match=r"decorate it with @gf\.kernel"):
        gf.OrderedQueue(lambda unit: False)
    for step, units, args, cause in [
        (halve, np.arange(3), (), "a dict of arrays"),
        (halve, {"v": np.arange(3), "runs": np.arange(4)}, (), "a row for each unit"),
        (halve, {**counting(3), "id": np.arange(3)}, (), "already has a 'id'"),
        (halve, {"v": np.arange(3)}, (), r"unit\.runs \+= 1"),
        (halve, counting(3), (1,), "needs 0 more, not 1"),
        (scribble, counting(3), (np.zeros(1),), r"table is shared .* table\[0\] = unit\.v"),
    ]:
        with pytest.raises(gf.InputError, match=cause):
            gf.OrderedQueue(step).consume(units, *args)
