"""Finds the checks that cannot fail, given the sizes and the integers that a kernel will run with.

It makes one pass over the steps. Each integer is a linear form in unknowns, such as the row or a
loaded value, and a branch narrows their ranges. A variable that a loop carries is a new unknown at
the loop's head, within the bounds that typing found for it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import count
from math import inf
from typing import NamedTuple

from . import bounds, linear
from . import typed as t
from .bounds import UNKNOWN, Bounds
from .linear import Linear, Ranges, Unknown
from .polls import find_polls

_WHEN_TRUE = {
    "less": Bounds(UNKNOWN.low, -1), "less_equal": Bounds(UNKNOWN.low, 0),
    "greater": Bounds(1, UNKNOWN.high), "greater_equal": Bounds(0, UNKNOWN.high),
}  # fmt: skip
"""The range of `a - b` for which each ordering holds."""
_OPPOSITES = {"less": "greater_equal", "less_equal": "greater"}
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}


class ArgumentFacts(NamedTuple):
    """What is known of the arguments."""

    rows: int | None = None
    """How many values the first argument takes, from 0, if it is the row."""
    integers: tuple[tuple[int, int], ...] = ()
    """Positions and values."""
    shapes: tuple[tuple[t.Path, tuple[int | None, ...]], ...] = ()
    """An extent that is None may be any."""


class Access(NamedTuple):
    step: t.Load | t.Store
    positions: tuple[Linear, ...]
    ranges: Ranges


class Division(NamedTuple):
    """The parts of an unknown that equals `divisor * quotient + remainder`."""

    divisor: int
    quotient: Unknown
    remainder: Unknown


@dataclass(frozen=True, eq=False)
class Proof:
    checks: frozenset[int]
    """The sites of the checks that may fail."""
    polls: frozenset[int]
    """The sites of the loops that may run for long."""
    accesses: list[Access]
    """The loads and stores that can be reached."""
    row: Unknown
    divisions: Mapping[Unknown, Division]


@lru_cache(maxsize=4096)
def prove(typed: t.TypedFunction, given: ArgumentFacts) -> Proof:
    return _Prover(typed, given).proof()


class _Outcomes(NamedTuple):
    """What would be known if a bool were true, and if it were false. None if it cannot be."""

    true: Ranges | None
    false: Ranges | None


@dataclass
class _State:
    ranges: Ranges = field(default_factory=dict)
    forms: dict[int | None, Linear] = field(default_factory=dict)
    """By the numbers of variables, as are the `tests`."""
    tests: dict[int | None, _Outcomes] = field(default_factory=dict)

    def knowing(self, ranges: Ranges | None) -> "_State | None":
        return None if ranges is None else _State(ranges, dict(self.forms), dict(self.tests))


class _Prover:
    """Its methods take the state before some steps, which they may change, and return the state
    after them. That is None if their end cannot be reached."""

    def __init__(self, typed: t.TypedFunction, given: ArgumentFacts) -> None:
        self._typed, self._given = typed, given
        self._shapes = dict(given.shapes)
        self._numbers = count()
        self._lengths: dict[tuple[t.Path, int], Linear] = {}
        self._divisions: dict[Unknown, Division] = {}
        self._checks: set[int] = set()
        self._trips: dict[int, float] = {}
        self._accesses: list[Access] = []
        self._exits: dict[str, list[_State]] = {}

    def proof(self) -> Proof:
        state, parameters, rows = _State(), self._typed.parameters, self._given.rows
        row = Unknown(next(self._numbers), Bounds(0, max((rows or 0) - 1, 0)))
        known = {position: Linear(value) for position, value in self._given.integers}
        known |= {} if rows is None else {0: Linear.of(row)}
        for position, parameter in enumerate(parameters):
            if isinstance(parameter, t.Value) and parameter.kind in "iu":
                state.forms[parameter.number] = known.get(position) or self._new(parameter.bounds)
        if rows != 0:
            self._block(self._typed.body, state)
        polls = find_polls(self._typed, self._trips)
        return Proof(frozenset(self._checks), polls, self._accesses, row, self._divisions)

    def _new(self, known: Bounds) -> Linear:
        if known.low == known.high:
            return Linear(known.low)
        return Linear.of(Unknown(next(self._numbers), known))

    def _form(self, value: t.Value, state: _State) -> Linear:
        if value.constant is not None:
            return Linear(value.bounds.low)
        return state.forms.get(value.number) or self._new(value.bounds)

    def _bounds(self, value: t.Value, state: _State) -> Bounds:
        return self._form(value, state).within(state.ranges).overlap(value.bounds) or value.bounds

    def _outcomes(self, test: t.Value, state: _State) -> _Outcomes:
        ranges = state.ranges
        if test.constant is not None:
            return _Outcomes(ranges, None) if test.constant else _Outcomes(None, ranges)
        if test.kind in "iu":
            return _Outcomes(*_equality(self._form(test, state), ranges)[::-1])
        true, false = state.tests.get(test.number, ({}, {}))
        return _Outcomes(linear.both(ranges, true), linear.both(ranges, false))

    def _block(self, block: t.Block, state: _State | None) -> _State | None:
        for step in block:
            state = state and self._step(step, state)
        return state

    def _step(self, step: t.Step, state: _State) -> _State | None:
        match step:
            case t.Apply(target) if target.kind == "b":
                state.tests[target.number] = self._test(step, state)
            case t.Apply(target) if target.kind in "iu":
                state.forms[target.number] = self._integer(step, state)
            case t.Move(target, value):
                self._move(target, value, state)
            case t.Choose():
                self._choose(step, state)
            case t.Length(target, array, axis):
                state.forms[target.number] = self._length(array.path, axis)
            case t.Load() | t.Store():
                self._access(step, state)
            case t.Entry():
                return self._entry(step, state)
            case t.Locate():
                return self._locate(step, state)
            case t.Check(fails):
                true, false = self._outcomes(fails, state)
                if true is not None:
                    self._checks.add(self._typed.site_of[id(step)])
                return None if false is None else replace(state, ranges=false)
            case t.Branch(test, then, otherwise):
                starts = map(state.knowing, self._outcomes(test, state))
                return self._joined(list(map(self._block, (then, otherwise), starts)))
            case t.Inlined(_, body):
                return self._joined(self._left_by("return", body, state))
            case t.Loop():
                return self._loop(step, state)
            case t.Jump(moves, to):
                if (end := self._block(moves, state)) and to != "continue":
                    self._exits[to].append(end)
                return None
        return state

    def _left_by(self, jump: str, body: t.Block, state: _State | None) -> list[_State | None]:
        outer, self._exits[jump] = self._exits.get(jump, []), []
        self._block(body, state)
        exits, self._exits[jump] = self._exits[jump], outer
        return list(exits)

    def _joined(self, ends: list[_State | None]) -> _State | None:
        states = [state for state in ends if state]
        if len(states) < 2:
            return states[0] if states else None
        first = states[0]
        joined = _State(linear.either(state.ranges for state in states) or {})
        for number, form in first.forms.items():
            if all(state.forms.get(number) is form for state in states):
                joined.forms[number] = form
            elif all(number in state.forms for state in states):
                each = [state.forms[number].within(state.ranges) for state in states]
                same = all(state.forms[number] == form for state in states)
                joined.forms[number] = form if same else self._new(bounds.union(each))
        for number, outcomes in first.tests.items():
            if all(state.tests.get(number) is outcomes for state in states):
                joined.tests[number] = outcomes
            elif all(number in state.tests for state in states):
                joined.tests[number] = _Outcomes(*(
                    linear.either(linear.both(s.ranges, s.tests[number][side]) for s in states)
                    for side in range(2)
                ))  # fmt: skip
        return joined

    def _test(self, step: t.Apply, state: _State) -> _Outcomes:
        name, operands, ranges = step.ufunc, step.operands, state.ranges
        if name == "logical_not":
            return _Outcomes(*self._outcomes(operands[0], state)[::-1])
        if operands[0].kind not in "iu":
            return _Outcomes({}, {})
        if name.endswith("_overflows"):
            exact = self._exact(name.removesuffix("_overflows"), operands, state)
            fits = exact and exact.within(ranges).within(bounds.INT64)
            return _Outcomes(None if fits else {}, {})
        difference = self._form(operands[0], state) - self._form(operands[-1], state)
        if name in _WHEN_TRUE:
            wanted = _WHEN_TRUE[name], _WHEN_TRUE[_OPPOSITES[name]]
            return _Outcomes(*(difference.narrowed(ranges, each) for each in wanted))
        if name in ("equal", "not_equal"):
            return _Outcomes(*_equality(difference, ranges)[:: 1 if name == "equal" else -1])
        return _Outcomes({}, {})

    def _integer(self, step: t.Apply, state: _State) -> Linear:
        is_whole = step.operands[0].kind in "iu"
        exact = self._exact(step.ufunc, step.operands, state) if is_whole else None
        return self._held_in(step.target, exact, state)

    def _held_in(self, target: t.Value, form: Linear | None, state: _State) -> Linear:
        """A value that may wrap is a new unknown."""
        if form and form.within(state.ranges).within(bounds.limits(target.type.dtype)):
            return form
        return self._new(target.bounds)

    def _exact(self, name: str, operands: tuple[t.Value, ...], state: _State) -> Linear | None:
        """The result before any wrapping."""
        a, b = self._form(operands[0], state), self._form(operands[-1], state)
        match name:
            case "add":
                return a + b
            case "subtract":
                return a - b
            case "negative":
                return a * -1
            case "multiply" if not (a.terms and b.terms):
                return b * a.offset if b.terms else a * b.offset
            case "left_shift" if not b.terms and 0 <= b.offset < 64:
                return a * 2**b.offset
        known = bounds.of_result(name, *(self._bounds(value, state) for value in operands))
        if known and not b.terms and (part := self._divided(name, a, b.offset)):
            state.ranges = part.narrowed(state.ranges, known) or state.ranges
            return part
        return known and self._new(known)

    def _divided(self, name: str, a: Linear, b: int) -> Linear | None:
        """`i // w` and `i % w` are remembered as the parts of `i`, since they tell rows apart."""
        divisors = {"floor_divide": b, "remainder": b, "right_shift": 2 ** min(max(b, 0), 64)}
        divisor = b + 1 if name == "bitwise_and" and not b & b + 1 else divisors.get(name, 0)
        if divisor < 2 or len(a.terms) != 1 or a != Linear.of(whole := a.terms[0][0]):
            return None
        if whole not in self._divisions:
            ends = Bounds(*(end // divisor for end in whole.bounds)), Bounds(0, divisor - 1)
            parts = (Unknown(next(self._numbers), known) for known in ends)
            self._divisions[whole] = Division(divisor, *parts)
        first, quotient, remainder = self._divisions[whole]
        part = quotient if name in ("floor_divide", "right_shift") else remainder
        return Linear.of(part) if first == divisor else None

    def _move(self, target: t.Value, value: t.Value, state: _State) -> None:
        if target.kind == "b":
            is_whole = value.kind in "biu"
            state.tests[target.number] = (
                self._outcomes(value, state) if is_whole else _Outcomes({}, {})
            )
        elif target.kind in "iu":
            form = self._form(value, state) if value.kind in "iu" else None
            state.forms[target.number] = self._held_in(target, form, state)

    def _choose(self, step: t.Choose, state: _State) -> None:
        if step.target.kind not in "iu":
            return
        cases: list[Ranges | None] = [state.ranges] * len(step.options)
        if step.position.kind == "b":
            cases = list(self._outcomes(step.position, state)[::-1])
        forms = [
            (self._form(option, state), ranges)
            for option, ranges in zip(step.options, cases, strict=True)
            if ranges is not None
        ]
        known = bounds.union([form.within(ranges) for form, ranges in forms] or [UNKNOWN])
        new = self._new(known.overlap(step.target.bounds) or step.target.bounds)
        state.forms[step.target.number] = forms[0][0] if len(forms) == 1 else new

    def _length(self, path: t.Path, axis: int) -> Linear:
        if path in self._shapes and (extent := self._shapes[path][axis]) is not None:
            return Linear(extent)
        return self._lengths.setdefault((path, axis), self._new(bounds.LENGTH))

    def _access(self, step: t.Load | t.Store, state: _State) -> None:
        positions = tuple(self._form(position, state) for position in step.place.positions)
        self._accesses.append(Access(step, positions, state.ranges))
        if isinstance(step, t.Load) and step.target.kind in "iu":
            state.forms[step.target.number] = self._new(step.target.bounds)

    def _entry(self, step: t.Entry, state: _State) -> _State | None:
        columns = self._length(step.matrix.path, 1).within(state.ranges).high
        if not columns:
            return None
        state.forms[step.column.number] = self._new(Bounds(0, columns - 1))
        if step.value.kind in "iu":
            state.forms[step.value.number] = self._new(step.value.bounds)
        return state

    def _locate(self, step: t.Locate, state: _State) -> _State | None:
        index, length = self._form(step.index, state), self._form(step.length, state)
        known, room = self._bounds(step.index, state), length.within(state.ranges)
        is_below = known.high < room.low or (index - length).within(state.ranges).high < 0
        if step.checked and not (is_below and known.low >= -room.low):
            self._checks.add(self._typed.site_of[id(step)])
        ranges = index.narrowed(state.ranges, Bounds(-room.high, room.high - 1))
        if ranges is None or not room.high:
            return None
        position = index if known.low >= 0 else index + length if known.high < 0 else None
        state.forms[step.target.number] = position or self._new(Bounds(0, room.high - 1))
        return replace(state, ranges=ranges)

    def _loop(self, loop: t.Loop, state: _State) -> _State | None:
        for step in t.steps(loop.body):
            if isinstance(step, t.Move):
                state.tests.pop(step.target.number, None)
                if step.target.number in state.forms:
                    state.forms[step.target.number] = self._new(step.target.bounds)
        site = self._typed.site_of[id(loop)]
        self._trips[site] = self._most_trips(loop.range, state) if loop.range else inf
        inside = state.knowing(state.ranges)
        if inside and loop.range:
            inside = self._counting(loop.range, inside)
        exits = self._left_by("break", loop.body, inside)
        return self._joined([*exits, self._block(loop.exhausted, state) if loop.range else None])

    def _most_trips(self, range_: t.Range, state: _State) -> int:
        start, stop, step = (
            self._bounds(value, state) for value in (range_.start, range_.stop, range_.step)
        )
        distance = self._form(range_.stop, state) - self._form(range_.start, state)
        low, high = distance.within(state.ranges)
        low, high = max(low, stop.low - start.high), min(high, stop.high - start.low)
        upwards = -(-high // max(step.low, 1)) if step.high > 0 else 0
        downwards = -(low // max(-step.high, 1)) if step.low < 0 else 0
        return max(upwards, downwards, 0)

    def _counting(self, range_: t.Range, state: _State) -> _State | None:
        start, stop, step = (self._form(x, state) for x in (range_.start, range_.stop, range_.step))
        first, last = self._bounds(range_.start, state), self._bounds(range_.stop, state)
        if step.terms or not step.offset:
            state.forms[range_.counter.number] = self._new(bounds.union([first, last]))
            return state
        sign = 1 if step.offset > 0 else -1
        distance = ((stop - start) * sign).within(state.ranges).high
        low, high = (first.low, last.high - 1) if sign > 0 else (last.low + 1, first.high)
        if distance <= 0 or low > high:
            return None
        counter = start + self._new(Bounds(0, (distance - 1) // abs(step.offset))) * step.offset
        state.forms[range_.counter.number] = counter
        ranges = counter.narrowed(state.ranges, Bounds(low, high))
        if ranges is not None:
            ranges = ((stop - counter) * sign).narrowed(ranges, _WHEN_TRUE["greater"])
        return None if ranges is None else replace(state, ranges=ranges)


def _equality(difference: Linear, ranges: Ranges) -> _Outcomes:
    sides = (difference.narrowed(ranges, _WHEN_TRUE[name]) for name in ("less", "greater"))
    return _Outcomes(difference.narrowed(ranges, Bounds(0, 0)), linear.either(sides))
