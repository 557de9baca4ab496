"""NumPy's ufuncs as C, for each kind of dtype: b(ool), i(nteger), f(loat) and c(omplex).

An entry is an expression of `a`, `b` and `c`, or statements if it has a `return`. In it,
`T` is the operands' type, `U` an unsigned type that C does not promote, `R` the type of its real
part, `Z(re, im)` a complex value, `@name` a function of math.h, and `$name` another entry for the
same dtype. U(nsigned) integers use the entry for "i" unless they have their own.
"""

from .special import OF_TWO, SPECIAL

_LIBM = {
    "arccos": "acos", "arccosh": "acosh", "arcsin": "asin", "arcsinh": "asinh", "arctan": "atan",
    "arctanh": "atanh", "cbrt": "cbrt", "cos": "cos", "cosh": "cosh", "exp": "exp", "exp2": "exp2",
    "expm1": "expm1", "fabs": "fabs", "log": "log", "log10": "log10", "log1p": "log1p",
    "log2": "log2", "sin": "sin", "sinh": "sinh", "sqrt": "sqrt", "tan": "tan", "tanh": "tanh",
}  # fmt: skip
_ORDER = {"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}

_MERGE_BITS = """
  union { T value; uint32 words[sizeof(T) / 4]; } x = {a}, y = {b};
  for (int w = 0; w < (int)sizeof(T) / 4; w++) x.words[w] |= y.words[w];
  return x.value;
"""
_COMPLEX_DIVIDE = """
  if (b.re == 0 && b.im == 0) return Z(a.re / @fabs(b.re), a.im / @fabs(b.re));
  if (@fabs(b.re) >= @fabs(b.im)) {
    const R ratio = b.im / b.re, scale = b.re + b.im * ratio;
    return Z((a.re + a.im * ratio) / scale, (a.im - a.re * ratio) / scale);
  }
  const R ratio = b.re / b.im, scale = b.im + b.re * ratio;
  return Z((a.re * ratio + a.im) / scale, (a.im * ratio - a.re) / scale);
"""
_COMPLEX_SQRT = """
  if (a.re == 0 && a.im == 0) return Z(0, a.im);
  const R large = @sqrt(@fabs(a.re) / 2 + $absolute(a) / 2), small = @fabs(a.im) / (2 * large);
  return a.re >= 0 ? Z(large, @copysign(small, a.im)) : Z(small, @copysign(large, a.im));
"""
_COMPLEX_POWER = """
  if (b.im == 0 && b.re == @rint(b.re) && @fabs(b.re) < 100) {
    T result = Z(1, 0);
    for (int n = @fabs(b.re); n; n /= 2, a = $square(a)) if (n % 2) result = $multiply(result, a);
    return b.re < 0 ? $reciprocal(result) : result;
  }
  return !$truth(a) && b.re > 0 ? a : $exp($multiply(b, $log(a)));
"""
_COMPLEX_TANH = """
  if (@fabs(a.re) > 20) return Z(@copysign((R)1, a.re), 0);
  return $divide($sinh(a), $cosh(a));
"""
_INTEGER_POWER = """
  if (b < 0) return a == 1 || a == -1 ? (b % 2 ? a : 1) : 0;
  U result = 1;
  for (U base = a; b; b /= 2, base *= base) if (b % 2) result *= base;
  return result;
"""
_FLOAT_FLOOR_DIVIDE = """
  if (b == 0) return a / b;
  const T rest = @fmod(a, b);
  const T near = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0)), whole = @floor(near);
  return near == 0 ? @copysign((R)0, a / b) : whole + (near - whole > (R)0.5);
"""
_FLOAT_REMAINDER = """
  const T rest = @fmod(a, b);
  return rest == 0 ? @copysign((R)0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
"""
_INTEGER_REMAINDER = """
  const T rest = $fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
"""

_ENTRIES: dict[str, dict[str, str]] = {
    "add": {"b": "a | b", "i": "(U)a + b", "f": "a + b", "c": "Z(a.re + b.re, a.im + b.im)"},
    "subtract": {"i": "(U)a - b", "f": "a - b", "c": "Z(a.re - b.re, a.im - b.im)"},
    "multiply": {
        "b": "a & b",
        "i": "(U)a * b",
        "f": "a * b",
        "c": "Z(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)",
    },
    "divide": {"f": "a / b", "c": _COMPLEX_DIVIDE},
    "floor_divide": {
        "i": "b == 0 ? 0 : b == -1 ? $negative(a) : a / b - (a % b != 0 && (a < 0) != (b < 0))",
        "u": "b == 0 ? 0 : a / b",
        "f": _FLOAT_FLOOR_DIVIDE,
    },
    "remainder": {"i": _INTEGER_REMAINDER, "f": _FLOAT_REMAINDER},
    "fmod": {"i": "b == 0 || b == -1 ? 0 : a % b", "u": "b == 0 ? 0 : a % b", "f": "@fmod(a, b)"},
    "power": {"i": _INTEGER_POWER, "f": "@pow(a, b)", "c": _COMPLEX_POWER},
    "float_power": {"fc": "$power(a, b)"},
    "negative": {"i": "0 - (U)a", "f": "-a", "c": "Z(-a.re, -a.im)"},
    "positive": {"ifc": "a"},
    "conjugate": {"bif": "a", "c": "Z(a.re, -a.im)"},
    "square": {"ifc": "$multiply(a, a)"},
    "reciprocal": {"f": "1 / a", "c": "$divide(Z(1, 0), a)"},
    "absolute": {
        "b": "a",
        "i": "a < 0 ? $negative(a) : a",
        "f": "@fabs(a)",
        "c": "@hypot(a.re, a.im)",
    },
    "sign": {
        "if": "a > 0 ? 1 : a < 0 ? -1 : a",
        "c": "$truth(a) ? Z(a.re / $absolute(a), a.im / $absolute(a)) : a",
    },
    "maximum": {"bif": "a >= b || a != a ? a : b", "c": "$greater(a, b) || $isnan(a) ? a : b"},
    "minimum": {"bif": "a <= b || a != a ? a : b", "c": "$less(a, b) || $isnan(a) ? a : b"},
    "fmax": {"bif": "a >= b || b != b ? a : b"},
    "fmin": {"bif": "a <= b || b != b ? a : b"},
    "equal": {"bif": "a == b", "c": "a.re == b.re && a.im == b.im"},
    "not_equal": {"bifc": "!$equal(a, b)"},
    "logical_and": {"bifc": "$truth(a) && $truth(b)"},
    "logical_or": {"bifc": "$truth(a) || $truth(b)"},
    "logical_xor": {"bifc": "$truth(a) != $truth(b)"},
    "logical_not": {"bifc": "!$truth(a)"},
    "bitwise_and": {"bi": "a & b"},
    "bitwise_or": {"bi": "a | b"},
    "bitwise_xor": {"bi": "a ^ b"},
    "invert": {"b": "!a", "i": "~a"},
    "left_shift": {"i": "(U)b < 8 * sizeof(T) ? (U)a << b : 0"},
    "right_shift": {
        "i": "a >> LESSER((U)b, 8 * sizeof(T) - 1)",
        "u": "b < 8 * sizeof(T) ? a >> b : 0",
    },
    "isnan": {"bif": "a != a", "c": "a.re != a.re || a.im != a.im"},
    "isinf": {"bi": "0", "f": "@fabs(a) == INF", "c": "@fabs(a.re) == INF || @fabs(a.im) == INF"},
    "isfinite": {"bifc": "!$isnan(a) && !$isinf(a)"},
    "signbit": {"f": "@copysign((R)1, a) < 0"},
    "floor": {"bi": "a", "f": "@floor(a)"},
    "ceil": {"bi": "a", "f": "@ceil(a)"},
    "trunc": {"bi": "a", "f": "@trunc(a)"},
    "rint": {"f": "@rint(a)", "c": "Z(@rint(a.re), @rint(a.im))"},
    "arctan2": {"f": "@atan2(a, b)"},
    "hypot": {"f": "@hypot(a, b)"},
    "copysign": {"f": "@copysign(a, b)"},
    "nextafter": {"f": "@nextafter(a, b)"},
    "heaviside": {"f": "a != a ? a : a == 0 ? b : a > 0"},
    "logaddexp": {"f": "a == b ? a + @log((R)2) : $maximum(a, b) + @log1p(@exp(-@fabs(a - b)))"},
    "deg2rad": {"f": "a * (T)0.017453292519943295"},
    "rad2deg": {"f": "a * (T)57.29577951308232"},
    "radians": {"f": "$deg2rad(a)"},
    "degrees": {"f": "$rad2deg(a)"},
    "exp": {"c": "Z(@exp(a.re) * @cos(a.im), a.im == 0 ? a.im : @exp(a.re) * @sin(a.im))"},
    "log": {"c": "Z(@log($absolute(a)), @atan2(a.im, a.re))"},
    "sqrt": {"c": _COMPLEX_SQRT},
    "sin": {"c": "Z(@sin(a.re) * @cosh(a.im), @cos(a.re) * @sinh(a.im))"},
    "cos": {"c": "Z(@cos(a.re) * @cosh(a.im), -@sin(a.re) * @sinh(a.im))"},
    "sinh": {"c": "Z(@sinh(a.re) * @cos(a.im), @cosh(a.re) * @sin(a.im))"},
    "cosh": {"c": "Z(@cosh(a.re) * @cos(a.im), @sinh(a.re) * @sin(a.im))"},
    "tanh": {"c": _COMPLEX_TANH},
    # The rest are not ufuncs, but the compiler uses them as such.
    "real": {"c": "a.re"},
    "imag": {"c": "a.im"},
    "complex": {"c": "Z(a.re, b.re)"},
    "precedes": {"bifc": "$less(a, b) || ($isnan(b) && !$isnan(a))"},
    "merge_bits": {"bi": "a | b", "fc": _MERGE_BITS},
    "truth": {"bif": "a != 0", "c": "a.re != 0 || a.im != 0"},
    "fma": {
        "bi": "$add($multiply(a, b), c)",
        "f": "@fma(a, b, c)",
        "c": "Z(@fma(a.re, b.re, @fma(-a.im, b.im, c.re)),"
        " @fma(a.re, b.im, @fma(a.im, b.re, c.im)))",
    },
}
_ENTRIES |= {name: {"f": text} for name, text in SPECIAL.items()}
for _name, _function in _LIBM.items():
    _ENTRIES.setdefault(_name, {})["f"] = f"@{_function}(a)"
for _name, _sign in _ORDER.items():
    _ENTRIES[_name] = {
        "bif": f"a {_sign} b",
        "c": f"a.re == b.re ? a.im {_sign} b.im : a.re {_sign} b.re",
    }

UFUNCS = {
    (name, kind): text
    for name, entry in _ENTRIES.items()
    for kinds, text in entry.items()
    for kind in kinds
}
UFUNCS = {(name, "u"): text for (name, kind), text in UFUNCS.items() if kind == "i"} | UFUNCS
PREDICATES = (
    {"equal", "not_equal", "isnan", "isinf", "isfinite", "signbit", "truth", "precedes"}
    | {*_ORDER}
    | {name for name in _ENTRIES if name.startswith("logical_")}
)
REAL_VALUED = {"absolute", "real", "imag"}
ARITY = {
    "real": 1,
    "imag": 1,
    "truth": 1,
    "complex": 2,
    "merge_bits": 2,
    "precedes": 2,
    "fma": 3,
} | {name: 1 + (name in OF_TWO) for name in SPECIAL}
"""The number of operands of each entry that is not one of NumPy's ufuncs."""
