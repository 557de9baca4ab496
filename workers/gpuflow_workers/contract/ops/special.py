"""The ufuncs of `scipy.special` that kernels have, for floats. `ufuncs` explains the notation."""

# Halley's method on erfc, from the tail's estimate in Abramowitz and Stegun's 26.2.23.
_ERFCINV = """
  if (!(a > 0 && a < 2)) return a == 0 ? INF : a == 2 ? -INF : INF - INF;
  const T tail = a < 1 ? a : 2 - a, t = @sqrt(-2 * @log(tail / 2));
  if (tail > (T)0.5) return $central_erfinv(1 - a);
  T x = (T)0.7071067811865476 * (t - ((T)2.515517 + t * ((T)0.802853 + t * (T)0.010328))
    / (1 + t * ((T)1.432788 + t * ((T)0.189269 + t * (T)0.001308))));
  for (int turn = 0; turn < 3; turn++) {
    const T step = (@erfc(x) - tail) * (T)0.886226925452758 / @exp(-x * x);
    x += step / (1 - x * step);
  }
  return a < 1 ? x : -x;
"""
_CENTRAL_ERFINV = """
  T x = (T)0.886226925452758 * a * (1 + (T)0.2617993877991494 * a * a);
  for (int turn = 0; turn < 3; turn++) {
    const T step = (a - @erf(x)) * (T)0.886226925452758 * @exp(x * x);
    x += step / (1 - x * step);
  }
  return x;
"""
# Far out, erfc underflows, and its asymptotic series is exact to rounding.
_ERFCX = """
  const double x = a;
  if (!(x > 25)) return exp(x * x) * erfc(x);
  double sum = 1;
  for (int k = 8; k; k--) sum = 1 - (2 * k - 1) * sum / (2 * x * x);
  return sum * 0.5641895835477563 / x;
"""
_LOG_NDTR = """
  const T x = a * (T)0.7071067811865476;
  return a < -1 ? @log($erfcx(-x) / 2) - x * x : @log1p(-@erfc(x) / 2);
"""
# By reflection, the recurrence, and the asymptotic series.
_PSI = """
  if (a <= 0 && a == @floor(a)) return a == 0 ? @copysign((T)INF, -a) : INF - INF;
  double x = a, sum = 0;
  if (x < 0) sum = -3.141592653589793 / tan(3.141592653589793 * (x - rint(x))), x = 1 - x;
  for (; x < 14; x++) sum -= 1 / x;
  const double y = 1 / (x * x), last = 1. / 240 - y * (1. / 132 - y * 691 / 32760);
  return sum + log(x) - 0.5 / x - y * (1. / 12 - y * (1. / 120 - y * (1. / 252 - y * last)));
"""
_REL_ENTR = """
  if (a > 0 && b > 0)
    return a < 2 * b && b < 2 * a ? a * @log1p((a - b) / b) : a * (@log(a) - @log(b));
  return a != a || b != b ? a + b : a == 0 && b >= 0 ? 0 : INF;
"""

OF_ONE = {
    "entr": "a > 0 ? -a * @log(a) : a == 0 ? 0 : a < 0 ? -INF : a",
    "erf": "@erf(a)",
    "erfc": "@erfc(a)",
    "erfcinv": _ERFCINV,
    "erfcx": _ERFCX,
    "erfinv": "@fabs(a) <= (T)0.5 ? $central_erfinv(a) : @copysign($erfcinv(1 - @fabs(a)), a)",
    "central_erfinv": _CENTRAL_ERFINV,
    "expit": "1 / (1 + @exp(-a))",
    "exprel": "a == 0 ? 1 : a == INF ? a : @expm1(a) / a",
    "gamma": "@tgamma(a)",
    "gammaln": "@lgamma(a)",
    "j0": "@j0(a)",
    "j1": "@j1(a)",
    "log_expit": "a < 0 ? a - @log1p(@exp(a)) : -@log1p(@exp(-a))",
    "log_ndtr": _LOG_NDTR,
    "logit": "a > (T)0.3 && a < (T)0.7 ? 2 * @atanh(2 * a - 1) : @log(a / (1 - a))",
    "ndtr": "@erfc(a * (T)-0.7071067811865476) / 2",
    "ndtri": "(T)-1.4142135623730951 * $erfcinv(2 * a)",
    "psi": _PSI,
    "y0": "@y0(a)",
    "y1": "@y1(a)",
}
OF_TWO = {
    "huber": "a < 0 ? INF : @fabs(b) <= a ? b * b / 2 : a * (@fabs(b) - a / 2)",
    "kl_div": "a > 0 && b > 0 ? $rel_entr(a, b) - a + b : a == 0 && b >= 0 ? b : $rel_entr(a, b)",
    "rel_entr": _REL_ENTR,
    "xlog1py": "a == 0 && b == b ? 0 : a * @log1p(b)",
    "xlogy": "a == 0 && b == b ? 0 : a * @log(b)",
}
SPECIAL = OF_ONE | OF_TWO
