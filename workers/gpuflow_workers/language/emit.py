"""Writes a typed kernel as text that is both C and CUDA C++."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from textwrap import indent
from typing import Any, NamedTuple

from ..codegen.ctext import scalars
from ..codegen.ctext.source import Source, c_type
from . import exact, walks
from . import typed as t
from .analysis import turn_cost, unrolls
from .claims import CLAIM, claim
from .faults import record_fault
from .ir import digest
from .polls import CREDIT, STRIP, watch_type
from .races import Races
from .types import ArrayOf, MatrixOf, Record, Scalar, Type

# A C compiler decides well enough by itself, and takes long over what it is told to unroll.
_UNROLL_ON_GPU = """\
#ifdef __CUDACC__
#define UNROLL_ON_GPU _Pragma("unroll")
#else
#define UNROLL_ON_GPU
#endif"""
_TRIPS = """\
FUNCTION uint64 range_trips(int64 start, int64 stop, int64 step) {
  if (step > 0 && start < stop) return ((uint64)stop - start - 1) / step + 1;
  if (step < 0 && start > stop) return ((uint64)start - stop - 1) / (0 - (uint64)step) + 1;
  return 0;
}"""
_ADD_ATOMICALLY = """\
#ifdef __CUDACC__
#define ADD_ATOMICALLY atomicAdd
#else
#define ADD_ATOMICALLY __sync_fetch_and_add
#endif"""
_NO_RACES = Races()


def define(
    source: Source,
    typed: t.TypedFunction,
    checks: frozenset[int],
    races: Races = _NO_RACES,
    with_halos: tuple[int, ...] = (),
    polls: frozenset[int] = frozenset(),
) -> str:
    """Returns the name of a C function that makes the checks at these sites, and no others.

    It takes `int64 *fault`, the kernel's arguments, and the words of each array that is claimed.
    Then come the own rows and the halo of each argument at the positions `with_halos`.
    If any loop `polls`, the last is what `write_watch` returns.
    Arrays go by value, as `array_value` makes them, and records by pointer. It returns the truth
    of the kernel's result, which after a fault is false.
    """
    name, helpers = _defined(typed, checks, races, with_halos, polls)
    for helper in helpers:
        source.helper(*helper)
    return name


@lru_cache(maxsize=256)  # a plan may launch one kernel dozens of times
def _defined(*what: Any) -> tuple[str, list[tuple[str, str]]]:
    """The function's name, and the helpers that end with it."""
    parameters, body = _Writer(source := Source(), *what).function()
    name = f"user_{digest(parameters, body)}"
    source.helper(name, f"FUNCTION bool8 {name}({parameters}) {{\n{body}\n}}")
    return name, list(source.helpers.items())


def claims_type(type_: Type) -> ArrayOf:
    assert isinstance(type_, ArrayOf)
    return ArrayOf(CLAIM, type_.ndim)


def array_value(
    source: Source, type: ArrayOf, data: str, shape: Sequence[str], strides: Sequence[str]
) -> str:
    """A C expression of an array argument. Strides count elements."""
    struct, element, members = _array_type(source, type), c_type(type.dtype), _members(type)
    parameters = "".join(f", int64 {member}" for member in members)
    name = source.helper(
        f"make_{struct}",
        f"FUNCTION {struct} make_{struct}({element} *data{parameters}) "
        f"{{ const {struct} a = {{data, {', '.join(members)}}}; return a; }}",
    )
    return f"{name}(({element} *)({data}), {', '.join([*shape, *strides])})"


def record_type(source: Source, record: Record) -> str:
    """The name of a struct whose members are f0, f1 and so on."""
    members = "".join(
        f"{_declared(source, type_)} f{k}; " for k, (_, type_) in enumerate(record.fields)
    )
    name = f"record_{digest(members)}"
    return source.helper(name, f"typedef struct {{ {members}}} {name};")


def _members(type_: ArrayOf) -> list[str]:
    return [f"{stem}{axis}" for stem in ("length", "stride") for axis in range(type_.ndim)]


def _array_type(source: Source, type_: ArrayOf) -> str:
    name = f"array{type_.ndim}_{type_.dtype.name}"
    members = f"{c_type(type_.dtype)} *data; int64 {', '.join(_members(type_))};"
    return source.helper(name, f"typedef struct {{ {members} }} {name};")


def _declared(source: Source, type_: Type) -> str:
    if isinstance(type_, Scalar):
        return c_type(type_.dtype)
    if isinstance(type_, ArrayOf):
        return _array_type(source, type_)
    if isinstance(type_, MatrixOf):
        return walks.row_type(source, type_)
    return f"{record_type(source, type_)} *"


class _Counting(NamedTuple):
    """The parts of `for (first; k before stop; advance) { assign`."""

    first: str
    k: str
    before: str
    stop: str
    advance: str
    assign: str


class _Writer:
    def __init__(
        self,
        source: Source,
        typed: t.TypedFunction,
        checks: frozenset[int],
        races: Races,
        with_halos: tuple[int, ...],
        polls: frozenset[int],
    ) -> None:
        self._source = source
        self._typed = typed
        self._checks = checks
        self._races = races
        self._with_halos = with_halos
        self._polls = polls
        self._locals: dict[str, str] = {}
        self._labels: dict[str, list[int]] = {"break": [], "return": []}

    def function(self) -> tuple[str, str]:
        """Its parameters and its body. Variables are declared first, since `goto` may pass none."""
        source, typed, parameters = self._source, self._typed, ["int64 *fault"]
        for item in typed.parameters:
            parameters.append(f"{_declared(source, item.type)} {self._read(item)}")
        for k in self._races.claimed:
            parameters.append(f"{_declared(source, claims_type(typed.types[k]))} claims{k}")
        for k in self._with_halos:
            parameters += [f"{_declared(source, typed.types[k])} {n}{k}" for n in ("near", "far")]
        if self._polls:
            parameters.append(f"{watch_type(source)} *watch")
        body = f"{self._block(typed.body)}\n  return {self._read(typed.truth)};"
        by_type: dict[str, list[str]] = {}
        for name, type_ in self._locals.items():
            by_type.setdefault(type_, []).append(f"{name} = {{0}}")
        declarations = "".join(f"  {type_} {', '.join(v)};\n" for type_, v in by_type.items())
        return ", ".join(parameters), declarations + body

    def _block(self, block: t.Block) -> str:
        return indent("\n".join(line for step in block for line in self._step(step)), "  ")

    def _variable(self, value: t.Value) -> str:
        self._locals[f"v{value.number}"] = c_type(value.type.dtype)
        return f"v{value.number}"

    def _read(self, item: t.Value | t.Reference) -> str:
        if isinstance(item, t.Value):
            if item.constant is None:
                return f"v{item.number}"
            return scalars.literal(self._source, item.constant, item.type.dtype)
        if item.local_length:
            return f"local{-item.path[0]}"
        if len(item.path) == 1:
            return f"p{item.path[0]}"
        record = self._typed.parameters[item.path[0]].type
        assert isinstance(record, Record)
        return f"p{item.path[0]}->f{list(dict(record.fields)).index(item.path[1])}"

    def _place(self, place: t.Place, name: str | None = None) -> str:
        k, column = place.reference.path[0], place.first_index and place.first_index.number
        if k in self._with_halos and column in self._typed.columns:
            others = list(map(self._read, place.positions[1:]))
            return walks.through_halo(f"near{k}", f"far{k}", f"place{column}", others)
        name = name or self._read(place.reference)
        if place.reference.local_length:
            return f"{name}[{self._read(place.positions[0])}]"
        terms = [f"{self._read(at)} * {name}.stride{k}" for k, at in enumerate(place.positions)]
        return f"{name}.data[{' + '.join(terms)}]" if terms else name

    def _step(self, step: t.Step) -> Iterator[str]:
        match step:
            case t.Apply() | t.Move() | t.Length():
                yield f"{self._variable(step.target)} = {self._expression(step)};"
            case t.Load() | t.Store():
                yield from self._access(step)
            case t.Clear(array):
                assert isinstance(array.type, ArrayOf)
                name, length, dtype = self._read(array), array.local_length, array.type.dtype
                self._locals[f"{name}[{length}]"] = c_type(dtype)
                zero = scalars.literal(self._source, 0, dtype)
                yield f"for (int k = 0; k < {length}; k++) {name}[k] = {zero};"
            case t.Span(start, stop, matrix):
                yield f"{self._variable(start)} = {self._read(matrix)}.start;"
                yield f"{self._variable(stop)} = {self._read(matrix)}.stop;"
            case t.Entry(column, value, matrix, position):
                self._locals[place := f"place{column.number}"] = "int32"
                targets = place, self._variable(column), self._variable(value)
                yield walks.load_entry(self._read(matrix), self._read(position), *targets)
            case t.Choose():
                yield from self._choose(step)
            case t.Locate():
                yield from self._locate(step)
            case t.Check(fails, shown=shown) if self._is_checked(step):
                yield self._fail_if(self._read(fails), step, *([shown] if shown else []))
            case t.Inlined(label, body):
                yield from self._left_by("return", label, body)
                yield f"after{label}:;"
            case t.Branch(test, then, otherwise):
                yield f"if ({self._read(test)}) {{\n{self._block(then)}"
                yield f"}} else {{\n{self._block(otherwise)}\n}}" if otherwise else "}"
            case t.Loop():
                yield from self._loop(step)
            case t.Jump(moves, to):
                yield from (line for move in moves for line in self._step(move))
                yield "continue;" if to == "continue" else f"goto after{self._labels[to][-1]};"

    def _left_by(self, jump: str, label: int, body: t.Block) -> Iterator[str]:
        self._labels[jump].append(label)
        yield self._block(body)
        self._labels[jump].pop()

    def _expression(self, step: t.Apply | t.Move | t.Length) -> str:
        match step:
            case t.Apply(_, ufunc, operands):
                name = exact.function(self._source, ufunc)
                name = name or scalars.function(self._source, ufunc, operands[0].type.dtype)
                return f"{name}({', '.join(map(self._read, operands))})"
            case t.Move(target, value):
                truncates = value.kind == "f" and target.kind in "iu"
                cast = scalars.truncate if truncates else scalars.cast
                return cast(self._source, self._read(value), value.type.dtype, target.type.dtype)
            case t.Length(_, array, axis):
                return f"{self._read(array)}.length{axis}"

    def _is_checked(self, step: t.Step) -> bool:
        return self._typed.site_of[id(step)] in self._checks

    def _fail_if(self, test: str, step: t.Step, *shown: t.Value | t.Reference) -> str:
        site = self._typed.site_of[id(step)]
        record = record_fault(self._source, self._typed, site, *map(self._read, shown))
        return f"if (__builtin_expect({test}, 0)) {{ {record} return 0; }}"

    def _access(self, step: t.Load | t.Store) -> Iterator[str]:
        """A cell that is summed reads as 0, so what is stored there is the amount to add."""
        place, position = self._place(step.place), step.place.reference.path[0]
        if position in self._races.claimed:
            row, word = self._typed.parameters[0], self._place(step.place, f"claims{position}")
            granted = claim(self._source, word, self._read(row), isinstance(step, t.Store))
            yield self._fail_if(f"!{granted}", step, row)
        is_summed = position in self._races.summed
        if isinstance(step, t.Load):
            yield f"{self._variable(step.target)} = {0 if is_summed else place};"
        elif is_summed:
            add = self._source.helper("ADD_ATOMICALLY", _ADD_ATOMICALLY)
            word = f"uint{8 * step.place.type.dtype.itemsize}"
            yield f"{add}(({word} *)&{place}, ({word}){self._read(step.value)});"
        else:
            yield f"{place} = {self._read(step.value)};"

    def _choose(self, step: t.Choose) -> Iterator[str]:
        target, position = self._variable(step.target), self._read(step.position)
        first, *others = map(self._read, step.options)
        if len(others) == 1:
            yield f"{target} = {position} ? {others[0]} : {first};"
            return
        yield f"switch ({position}) {{"
        for case, option in enumerate(others, 1):
            yield f"  case {case}: {target} = {option}; break;"
        yield f"  default: {target} = {first};\n}}"

    def _locate(self, step: t.Locate) -> Iterator[str]:
        target = self._variable(step.target)
        index, length = self._read(step.index), self._read(step.length)
        wrapped = f"{index} < 0 ? {index} + {length} : " if step.wraps else ""
        yield f"{target} = {wrapped}{index};"
        if self._is_checked(step):
            test = f"(uint64){target} >= (uint64){length}"
            yield self._fail_if(test, step, step.index, step.length)

    def _loop(self, loop: t.Loop) -> Iterator[str]:
        if unrolls(loop):
            yield self._source.helper("UNROLL_ON_GPU", _UNROLL_ON_GPU)
        site = self._typed.site_of[id(loop)]
        if site in self._polls:
            opening, closing = self._with_polls(loop, record_fault(self._source, self._typed, site))
        elif loop.range:
            first, k, before, stop, advance, assign = self._counting(loop.range, f"k{loop.label}")
            opening, closing = f"for ({first}; {k} {before} {stop}; {advance}) {{\n  {assign}", "}"
        else:
            opening, closing = "for (;;) {", "}"
        yield opening
        yield from self._left_by("break", loop.label, loop.body)
        yield closing
        yield from (line for move in loop.exhausted for line in self._step(move))
        yield f"after{loop.label}:;"

    def _with_polls(self, loop: t.Loop, record: str) -> tuple[str, str]:
        """A `for` polls between strips of turns, so a short one never does, and C can vectorise."""
        cost = min(turn_cost(loop), CREDIT)
        if not loop.range:
            return "do {", f"}} while (!must_stop(fault, watch, {cost}));\n{record} return 0;"
        first, k, before, stop, advance, assign = self._counting(loop.range, f"k{loop.label}")
        turns = 1 << (STRIP // cost).bit_length()
        left, sign = (f"{stop} - {k}", "+") if before == "<" else (f"{k} - {stop}", "-")
        opening = (
            f"for ({first}, {k}_end; {k} {before} {stop};) {{\n"
            f"{k}_end = (uint64){left} > {turns} ? {k} {sign} {turns} : {stop};\n"
            f"for (; {k} {before} {k}_end; {advance}) {{\n  {assign}"
        )
        closing = (
            f"}}\nif (__builtin_expect({k}_end == {stop}, 1)) break;\n"
            f"if (must_stop(fault, watch, {turns * cost})) {{ {record} return 0; }}\n}}"
        )
        return opening, closing

    def _counting(self, range_: t.Range, k: str) -> _Counting:
        """Trips are counted, unless the step is so small that the counter cannot overflow."""
        counter = self._variable(range_.counter)
        start, stop, step = map(self._read, (range_.start, range_.stop, range_.step))
        if range_.step.constant in (1, -1):
            before, advance = "<" if range_.step.constant == 1 else ">", f"{k} += {step}"
            return _Counting(f"int64 {k} = {start}", k, before, stop, advance, f"{counter} = {k};")
        trips = f"{range_.trips}ULL"
        if range_.trips is None:
            trips = f"{self._source.helper('range_trips', _TRIPS)}({start}, {stop}, {step})"
        assign = f"{counter} = (int64)({start} + {k} * {step});"
        first = f"uint64 {k} = 0, {k}_trips = {trips}"
        return _Counting(first, k, "<", f"{k}_trips", f"{k}++", assign)
