// NumPy's elementwise functions on complex numbers. This text follows that of numbers.h.
//
// Infinities, NaN and the signs of zero on a branch cut are those of C99's annex G, wherever NumPy follows that.

namespace np {

// Each is the head of a function of `a`, or of `a` and `b`, of type complex<T>.
// clang-format off
#define NP_OF_COMPLEX(Result, name) template <class T> DEVICE Result name##_(complex<T> a)
#define NP_COMPLEX_UNARY(name) NP_OF_COMPLEX(complex<T>, name)
#define NP_COMPLEX_BINARY(name) template <class T> DEVICE complex<T> name##_(complex<T> a, complex<T> b)
#define NP_COMPLEX_RELATION(name) template <class T> DEVICE bool name##_(complex<T> a, complex<T> b)
// clang-format on

template <class T>
DEVICE complex<T> pair_(T re, T im) {
  return {re, im};
}

// Part by part, since a choice between two structs can become one between their addresses, in scratch memory.
template <class T>
DEVICE complex<T> where_(bool condition, complex<T> a, complex<T> b) {
  return {where_(condition, a.re, b.re), where_(condition, a.im, b.im)};
}

template <class T>
DEVICE complex<T> scaled(complex<T> a, T factor) {
  return {a.re * factor, a.im * factor};
}

// The cosine and the sine.
template <class T>
DEVICE complex<T> unit(T angle) {
  T sine, cosine;
  if constexpr (kSame<T, float>) {
    sincosf(angle, &sine, &cosine);
  } else {
    sincos(angle, &sine, &cosine);
  }
  return {cosine, sine};
}

// For each sign and exponent of a float, the fraction of a turn that its last bit stands for, in units of 2^-64.
struct Turns {
  unsigned long long of[512] = {};

  __device__ constexpr Turns() {
    constexpr unsigned long long kPerRadian[] = {0x28be60db9391054a, 0x7f09d5f47d4d3770, 0x36d8a5664f10e410};
    for (int exponent = 87, bit = 0; exponent < 256; ++exponent, ++bit) {
      of[exponent] = of[exponent - 1] << 1 | (kPerRadian[bit / 64] >> (63 - bit % 64) & 1);
      of[256 + exponent] = 0 - of[exponent];
    }
  }
};
template <class>
__device__ const Turns kTurns;

// The same as `unit`, to rounding of the larger part. The library's sincosf has a branch for large angles, and one
// branch for each point keeps a thread from overlapping the loads and the arithmetic of all its points.
template <class T>
DEVICE complex<T> phase_(T angle) {
  if constexpr (kSame<T, float>) {
    const unsigned bits = reinterpret<unsigned>(angle);
    const unsigned turn = ((bits & 0x7fffffu) | 0x800000u) * kTurns<T>.of[bits >> 23] >> 32;
    const unsigned quarter = (turn + (1u << 29)) >> 30;
    const T r = where_(fabs_(angle) < 0.75f, angle, int(turn << 2) * T(kPi * 0x1p-33) + angle * 0), z = r * r;
    const T sine = ((-1.95172994e-4f * z + 8.332178e-3f) * z - 0.166666552f) * z * r + r;
    const T cosine = (((2.44384519e-5f * z - 1.38873677e-3f) * z + 4.16666456e-2f) * z - 0.5f) * z + 1;
    const complex<T> turned = where_(quarter & 1, {-sine, cosine}, pair_(cosine, sine));
    return where_(quarter & 2, {-turned.re, -turned.im}, turned);
  } else {
    return unit(angle);
  }
}

NP_OF_COMPLEX(T, real) { return a.re; }
NP_OF_COMPLEX(T, imag) { return a.im; }
NP_OF_COMPLEX(T, absolute) { return hypot_(a.re, a.im); }
NP_OF_COMPLEX(T, larger_part) { return fmax_(fabs_(a.re), fabs_(a.im)); }
NP_OF_COMPLEX(bool, isnan) { return isnan_(a.re) || isnan_(a.im); }
NP_OF_COMPLEX(bool, isinf) { return isinf_(a.re) || isinf_(a.im); }
NP_OF_COMPLEX(bool, isfinite) { return isfinite_(a.re) && isfinite_(a.im); }

NP_COMPLEX_RELATION(equal) { return a.re == b.re && a.im == b.im; }
NP_COMPLEX_RELATION(not_equal) { return !equal_(a, b); }
NP_COMPLEX_RELATION(less) { return a.re == b.re ? a.im < b.im : a.re < b.re && !isnan_(a.im) && !isnan_(b.im); }
NP_COMPLEX_RELATION(less_equal) { return less_(a, b) || equal_(a, b); }
NP_COMPLEX_RELATION(greater) { return less_(b, a); }
NP_COMPLEX_RELATION(greater_equal) { return less_equal_(b, a); }

NP_COMPLEX_BINARY(add) { return {a.re + b.re, a.im + b.im}; }
NP_COMPLEX_BINARY(subtract) { return {a.re - b.re, a.im - b.im}; }
NP_COMPLEX_BINARY(multiply) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
NP_COMPLEX_UNARY(negative) { return {-a.re, -a.im}; }
NP_COMPLEX_UNARY(conjugate) { return {a.re, -a.im}; }
NP_COMPLEX_UNARY(swap) { return {a.im, a.re}; }
NP_COMPLEX_UNARY(rint) { return {rint_(a.re), rint_(a.im)}; }

// Smith's method, which squares nothing. Both numbers are first turned so that the divisor's larger part is real.
NP_COMPLEX_BINARY(divide) {
  const bool turn = fabs_(b.re) < fabs_(b.im);
  const complex<T> top = where_(turn, {a.im, -a.re}, a), bottom = where_(turn, {b.im, -b.re}, b);
  const bool by_zero = bottom.re == 0 && bottom.im == 0;
  const T slope = bottom.im / bottom.re, factor = 1 / (by_zero ? 0 : bottom.re + bottom.im * slope);
  return scaled(where_(by_zero, a, {top.re + top.im * slope, top.im - top.re * slope}), factor);
}

NP_COMPLEX_UNARY(reciprocal) {
  const bool turn = fabs_(a.re) < fabs_(a.im);
  const complex<T> bottom = where_(turn, swap_(a), a);
  const T slope = bottom.im / bottom.re, divisor = bottom.re + bottom.im * slope;
  return {(turn ? slope : 1) / divisor, -(turn ? 1 : slope) / divisor};
}

NP_COMPLEX_UNARY(sign) {
  const T size = absolute_(a);
  if (size == 0) return {0, 0};
  if (!isinf_(size)) return {a.re / size, a.im / size};
  if (!isinf_(a.re)) return {0, sign_(a.im)};
  return where_(isinf_(a.im), pair_<T>(not_a_number(), not_a_number()), {sign_(a.re), 0});
}

NP_COMPLEX_UNARY(sqrt) {
  // Scaled by an even power of two, away from both overflow and the subnormal numbers.
  const bool large = larger_part_(a) > 1;
  const complex<T> b = scaled(a, T(large ? 0x1p-2 : 0x1p60));
  const T major = sqrt_((fabs_(b.re) + absolute_(b)) / 2) * T(large ? 2 : 0x1p-30);
  const T minor = major == 0 ? 0 : fabs_(a.im) / (2 * major);
  if (isinf_(a.im)) return {infinity(), a.im};
  return {a.re < 0 ? minor : major, copysign_(a.re < 0 ? major : minor, a.im)};
}

NP_COMPLEX_UNARY(exp) {
  const complex<T> direction = phase_(where_<T>(isinf_(a.re) && !isfinite_(a.im), 0, a.im));
  // In two factors where exp(re) would overflow, since its product with a sine need not.
  const bool large = a.re > (kSame<T, float> ? 88 : 709);
  const T size = exp_(where_(large, a.re / 2, a.re));
  const complex<T> result = scaled(scaled(direction, size), where_<T>(large, size, 1));
  return {result.re, where_(a.im == 0, a.im, result.im)};
}

NP_COMPLEX_UNARY(exp2) { return exp_(scaled(a, T(kLn2))); }

NP_COMPLEX_UNARY(expm1) {
  const complex<T> direction = unit(a.im);
  return {expm1_(a.re) * direction.re - 2 * square_(sin_(a.im / 2)), exp_(a.re) * direction.im};
}

// Not log(hypot), which overflows, and loses its digits near 1.
NP_OF_COMPLEX(T, log_absolute) {
  const T large = larger_part_(a), small = minimum_(fabs_(a.re), fabs_(a.im));
  return log_(large) + log1p_(square_(small == 0 || isinf_(large) ? 0 : small / large)) / 2;
}

NP_COMPLEX_UNARY(log) { return {log_absolute_(a), arctan2_(a.im, a.re)}; }
NP_COMPLEX_UNARY(log2) { return scaled(log_(a), T(1 / kLn2)); }
NP_COMPLEX_UNARY(log10) { return scaled(log_(a), T(1 / kLn10)); }
NP_COMPLEX_UNARY(log1p) { return log_(pair_(a.re + 1, a.im)); }

NP_COMPLEX_BINARY(power) {
  if (logical_not_(b)) return {1, 0};
  if (logical_not_(a)) return scaled(pair_<T>(1, 1), T(b.re > 0 ? 0 : not_a_number()));
  if (b.im != 0 || b.re != rint_(b.re) || fabs_(b.re) >= 100) return exp_(multiply_(b, log_(a)));
  // Small whole exponents take products, which are exact where they can be.
  if (b.re == 1) return a;
  if (b.re == 2) return square_(a);
  if (b.re == 3) return multiply_(a, square_(a));
  complex<T> result = {1, 0};
  for (int n = int(fabs_(b.re)); n; n >>= 1, a = square_(a)) result = where_(n & 1, multiply_(result, a), result);
  return b.re < 0 ? divide_(pair_<T>(1, 0), result) : result;
}

NP_COMPLEX_BINARY(float_power) { return power_(a, b); }

// The hyperbolic sine if it is odd, and otherwise the cosine.
template <bool kOdd, class T>
DEVICE complex<T> hyperbolic(complex<T> a) {
  // As in exp_, a second factor keeps the first from overflowing.
  const bool large = fabs_(a.re) > 64;
  const T rest = large ? exp_(fabs_(a.re) / 2) : 1;
  const T odd = large ? copysign_(rest / 2, a.re) : sinh_(a.re), even = large ? rest / 2 : cosh_(a.re);
  complex<T> direction = unit(a.im);
  if (!isfinite_(a.im) && isinf_(a.re)) direction.re = 1;
  if (!isfinite_(a.im) && a.re == 0) direction = where_(kOdd, {1, direction.im}, pair_<T>(direction.re, 1));
  const T first = kOdd ? odd : even, second = kOdd ? even : odd;
  return {first * direction.re * rest,
          a.im == 0 ? a.im * copysign_(T(1), kOdd ? 1 : a.re) : second * direction.im * rest};
}

NP_COMPLEX_UNARY(sinh) { return hyperbolic<true>(a); }
NP_COMPLEX_UNARY(cosh) { return hyperbolic<false>(a); }

// This and the inverse functions use Kahan's formulas, in which nothing cancels.
NP_COMPLEX_UNARY(tanh) {
  const T tangent = tan_(a.im), secant2 = 1 + tangent * tangent;
  if (isinf_(a.re)) return {sign_(a.re), copysign_(T(0), tangent)};
  if (fabs_(a.re) > 20)
    return {isnan_(tangent) ? tangent : sign_(a.re), 4 * tangent / secant2 * exp_(-2 * fabs_(a.re))};
  const T sine = sinh_(a.re), divisor = 1 + secant2 * sine * sine;
  return {a.re == 0 ? a.re : secant2 * sqrt_(1 + sine * sine) * sine / divisor, a.im == 0 ? a.im : tangent / divisor};
}

// Beside a number of this size, 1 is lost in rounding. Its square is still a float.
[[maybe_unused]] constexpr double kFar = 1e10;

// The arcsine, or else the arccosine. Their imaginary parts are opposite.
template <bool kSine, class T>
DEVICE complex<T> inverse_circular(complex<T> a) {
  T along = a.re, across = fabs_(a.im), height;
  if (larger_part_(a) > T(kFar)) {
    height = log_absolute_(a) + T(kLn2);
  } else {
    const complex<T> p = sqrt_(pair_(1 + a.re, across)), q = sqrt_(pair_(1 - a.re, across));
    height = arcsinh_(p.re * q.im + p.im * q.re);
    // The real part of sqrt(1 - a * a). On the imaginary axis any will do, also beside NaN.
    across = a.re == 0 ? 1 : p.re * q.re + p.im * q.im;
  }
  return {kSine ? arctan2_(along, across) : arctan2_(across, along), copysign_(height, kSine ? a.im : -a.im)};
}

NP_COMPLEX_UNARY(arcsin) { return inverse_circular<true>(a); }
NP_COMPLEX_UNARY(arccos) { return inverse_circular<false>(a); }

NP_COMPLEX_UNARY(arccosh) {
  const complex<T> angle = arccos_(a);
  return {fabs_(angle.im), copysign_(angle.re, a.im)};
}

NP_COMPLEX_UNARY(arctanh) {
  const T x = fabs_(a.re), y = fabs_(a.im);
  T re, im;
  if (larger_part_(a) > T(kFar)) {
    const T half_size = hypot_(x / 2, y / 2);
    re = isinf_(half_size) ? 0 : x / 4 / half_size / half_size;
    im = isnan_(y) || isnan_(half_size) ? not_a_number() : T(kPi / 2);
  } else {
    // Beside the pole, the square of y may underflow.
    re = x == 1 && y < T(1 / kFar) ? (T(kLn2) - log_(y)) / 2 : log1p_(4 * x / ((1 - x) * (1 - x) + y * y)) / 4;
    im = arctan2_(2 * y, (1 - x) * (1 + x) - y * y) / 2;
  }
  return {copysign_(x == 0 ? x : re, a.re), copysign_(im, a.im)};
}

NP_COMPLEX_UNARY(sin) { return swap_(sinh_(swap_(a))); }
NP_COMPLEX_UNARY(cos) { return cosh_(pair_(-a.im, a.re)); }
NP_COMPLEX_UNARY(tan) { return swap_(tanh_(swap_(a))); }
NP_COMPLEX_UNARY(arcsinh) { return swap_(arcsin_(swap_(a))); }
NP_COMPLEX_UNARY(arctan) { return swap_(arctanh_(swap_(a))); }

}  // namespace np
