"""The values that stand where paths merge.

In Python a variable has the type that its last assignment gave it. Where that depends on the path,
the value is `Mixed`: it carries a tag, and each operation on it is written once for each type. Most
tags are constant on each path, so the C compiler removes them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from . import bounds
from .builder import TypedBuilder, constant
from .typed import NOTHING, Block, Branch, Choose, Mixed, Move, Number, Refused, Unchecked, Value
from .types import BOOL, DTYPES, INT, NONE, UNSIGNED, WEAK, Scalar

_TYPES = (NONE, *WEAK.values(), *map(Scalar, sorted(DTYPES, key=str)))
_TAG = Scalar(np.dtype(np.int32))


def tag_of(value: Value) -> int:
    return _TYPES.index(INT if value.type == UNSIGNED else value.type)


def variants(item: Number) -> dict[int, Value]:
    """The value that a number has for each type that it may have, by the types' tags."""
    if isinstance(item, Unchecked):
        item = replace(item.low_bits, bounds=item.bounds)
    return {
        tag_of(value): value for value in (item.variants if isinstance(item, Mixed) else [item])
    }


def is_fixed(value: Value) -> bool:
    return value is NOTHING or value.constant is not None


def _tag(item: Value | Mixed) -> Value:
    return item.tag if isinstance(item, Mixed) else constant(tag_of(item), _TAG)


class Paths(TypedBuilder):
    def settled(self, item: Number) -> Value | Mixed:
        """Makes the checks that an int has put off."""
        if not isinstance(item, Unchecked):
            return item
        for check in item.checks:
            self.add_check(check)
        return replace(item.low_bits, bounds=item.bounds) if self.checked else item.low_bits

    def common(self, items: Sequence[Number]) -> Value | Mixed:
        """Variables that can hold any of them."""
        by_tag: dict[int, list[Value]] = {}
        for item in items:
            for tag, value in variants(item).items():
                by_tag.setdefault(tag, []).append(value)
        each = tuple(self._common_of_one_type(by_tag[tag]) for tag in sorted(by_tag))
        return each[0] if len(each) == 1 else Mixed(self.variable(_TAG), each)

    def _common_of_one_type(self, values: list[Value]) -> Value:
        first = values[0]
        if all(map(is_fixed, values)) and len({repr(value.constant) for value in values}) == 1:
            return first
        type_, known = first.type, bounds.union(value.bounds for value in values)
        if type_ in (INT, UNSIGNED):
            is_large = known.within(bounds.UINT64) and not known.within(bounds.INT64)
            type_ = UNSIGNED if is_large else INT
        return self.variable(type_, known)

    def assign(self, target: Value | Mixed, item: Number) -> None:
        """Moves an item into variables that `common` has made."""
        item, places = self.settled(item), variants(target)
        if isinstance(target, Mixed):
            self.block.append(Move(target.tag, _tag(item)))
        for tag, value in variants(item).items():
            if not is_fixed(place := places[tag]):
                self.block.append(Move(place, self._held_as(place, item, value)))

    def _held_as(self, place: Value, item: Value | Mixed, variant: Value) -> Value:
        """Only an int can fail to fit, and only while the item is that int."""
        if not variant.bounds.within(bounds.limits(place.type.dtype)):
            with self.when(self._has_type(item, variant)):
                self.cast(variant, place.type)
        return self.convert(variant, place.type)

    def _has_type(self, item: Value | Mixed, variant: Value) -> Value:
        return self.apply("equal", BOOL, _tag(item), _tag(variant))

    def merge(self, items: Sequence[Number], paths: Sequence[Block]) -> Value | Mixed:
        """Each path, at its end, sets the result to its own item."""
        target = self.common(items)
        for item, path in zip(items, paths, strict=True):
            with self.into(path):
                self.assign(target, item)
        return target

    def either(
        self, test: Value, then: Callable[[], Number], otherwise: Callable[[], Number]
    ) -> Number:
        if test.constant is not None:
            return then() if test.constant else otherwise()
        paths: tuple[Block, Block] = [], []
        self.block.append(Branch(test, *paths))
        items = []
        for path, compute in zip(paths, (then, otherwise), strict=True):
            with self.into(path):
                items.append(compute())
        return self.merge(items, paths)

    def choose(self, position: Value, options: Sequence[Number]) -> Number:
        if position.constant is not None:
            return options[position.bounds.low]
        items = list(map(self.settled, options))
        target = self.common(items)
        if isinstance(target, Mixed):
            self.block.append(Choose(target.tag, position, tuple(map(_tag, items))))
        for tag, place in variants(target).items():
            if not is_fixed(place):
                held = [
                    self._held_as(place, item, own) if (own := variants(item).get(tag)) else None
                    for item in items
                ]
                spare = next(filter(None, held))
                self.block.append(Choose(place, position, tuple(own or spare for own in held)))
        return target

    def truth(self, item: Number) -> Value:
        def of_one(value: Value) -> Value:
            return constant(False) if value is NOTHING else self.convert(value, BOOL)

        return single(self._for_each_type(of_one, [self.settled(item)]))

    def each(self, build: Callable[..., Number], *items: Number, lazy: bool = False) -> Number:
        """Calls `build` for each combination of the types that the items may have.

        It is given `Value`s, or if `lazy`, `Unchecked` ints too.
        """

        def of_numbers(*values: Number) -> Number:
            if NOTHING in values:
                raise Refused("this uses the result of a kernel that returns nothing")
            return build(*values)

        return self._for_each_type(of_numbers, items if lazy else list(map(self.settled, items)))

    def cast_each(self, item: Number, type_: Scalar, strict: bool = False) -> Value:
        return single(self.each(lambda value: self.cast(value, type_, strict), item))

    def _for_each_type(self, build: Callable[..., Number], items: Sequence[Number]) -> Number:
        """A type that is refused becomes a fault, as in Python, unless all of them are."""
        mixed = next((item for item in items if isinstance(item, Mixed)), None)
        if mixed is None:
            return build(*items)
        results, paths, refusals = [], [], []
        were_certain, self.types_are_certain = self.types_are_certain, False
        for variant, path in self._cases(mixed):
            with self.into(path):
                try:
                    given = [variant if item is mixed else item for item in items]
                    results.append(self._for_each_type(build, given))
                    paths.append(path)
                except Refused as refusal:
                    refusals.append(refusal.with_traceback(None))
                    path.clear()
                    self.check(constant(True), TypeError, str(refusal))
        merged = self.merge(results, paths) if results else None
        self.types_are_certain = were_certain
        if merged is None:
            raise refusals[-1]
        return merged

    def _cases(self, mixed: Mixed) -> Iterator[tuple[Value, Block]]:
        block = self.block
        for variant in mixed.variants[:-1]:
            with self.into(block):
                branch = Branch(self._has_type(mixed, variant), [], [])
            block.append(branch)
            yield variant, branch.then
            block = branch.otherwise
        yield mixed.variants[-1], block


def single(item: Number) -> Value:
    """For the result of an operation that has one type."""
    assert isinstance(item, Value)
    return item
