"""C functions for what Python's ints do and NumPy's ufuncs do not."""

from ..codegen.ctext.source import Source

_LOWEST = "(-0x7fffffffffffffffLL - 1)"
_TWO = "int64 a, int64 b"

_MULTIPLY = """
#ifdef __CUDACC__
  return __mul64hi(a, b) != (int64)((uint64)a * b) >> 63;
#else
  return __builtin_mul_overflow(a, b, &a);
#endif
"""
_POWER = """
  if (a >= -1 && a <= 1) return 0;
  for (int64 result = 1; b > 0; b--, result *= a) if (multiply_overflows(result, a)) return 1;
  return 0;
"""
# Long division to 56 bits, the last of which also says whether anything is left.
_QUOTIENT = """
  if ((a | b) >> 53 == 0 || !a || !b) return (float64)a / (float64)b;
  uint64 whole = a / b, rest = a % b;
  float64 scale = 1;
  for (; whole >> 55 == 0; scale *= 0.5) {
    const int bit = rest >= b - rest;
    whole = 2 * whole + bit, rest = 2 * rest - (bit ? b : 0);
  }
  return (float64)(whole | (rest != 0)) * scale;
"""

_FUNCTIONS = {
    "add_overflows": (
        "bool8", _TWO, "const int64 c = (uint64)a + b; return ((a ^ c) & (b ^ c)) < 0;"
    ),
    "subtract_overflows": (
        "bool8", _TWO, "const int64 c = (uint64)a - b; return ((a ^ b) & (a ^ c)) < 0;"
    ),
    "multiply_overflows": ("bool8", _TWO, _MULTIPLY),
    "power_overflows": ("bool8", _TWO, _POWER),
    "negative_overflows": ("bool8", "int64 a", f"return a == {_LOWEST};"),
    "absolute_overflows": ("bool8", "int64 a", f"return a == {_LOWEST};"),
    "floor_divide_overflows": ("bool8", _TWO, f"return a == {_LOWEST} && b == -1;"),
    "left_shift_overflows": (
        "bool8", _TWO, "return (uint64)b > 63 ? a != 0 : (int64)((uint64)a << b) >> b != a;"
    ),
    "rounded_quotient": ("float64", "uint64 a, uint64 b", _QUOTIENT),
    "rounding_of_int64": (
        "int64", "int64 a", "const float64 b = a; return b < 0x1p63 ? a - (int64)b : -1;"
    ),
    "rounding_of_uint64": (
        "int64", "uint64 a", "const float64 b = a; return b < 0x1p64 ? a - (uint64)b : -1;"
    ),
}  # fmt: skip


def function(source: Source, name: str) -> str | None:
    """Defines the C function of this name and returns the name, or None if there is none here."""
    if name not in _FUNCTIONS:
        return None
    returns, parameters, body = _FUNCTIONS[name]
    for other in _FUNCTIONS:
        if f"{other}(" in body:
            function(source, other)
    return source.helper(name, f"FUNCTION {returns} {name}({parameters}) {{ {body} }}")
