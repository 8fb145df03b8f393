// NumPy's types, casts and elementwise functions on real numbers, for a compiler that has no include files.
//
// The ufunc NAME is np::NAME_. It takes the input types of one of NumPy's loops, and returns that loop's output type.
// Nearly all are templates, so that a kernel pays little for those that it does not call.

namespace np {

// Only for storage: functions compute in float, and round.
struct float16 {
  unsigned short bits;
};

template <class T>
struct alignas(2 * sizeof(T)) complex {
  T re, im;
};

// clang-format off
template <class A, class B> constexpr bool kSame = false;
template <class T> constexpr bool kSame<T, T> = true;
template <class T> constexpr bool kIsComplex = false;
template <class T> constexpr bool kIsComplex<complex<T>> = true;
template <class T> constexpr bool kIsFloat = kSame<T, float> || kSame<T, double>;
template <class T> constexpr bool kIsSigned = T(-1) < T(1);
template <bool kFirst, class A, class B> struct Choice { typedef A Type; };
template <class A, class B> struct Choice<false, A, B> { typedef B Type; };
// An unsigned type that holds T, and that C++ does not promote to int.
template <class T> using Bits = typename Choice<sizeof(T) == 8, unsigned long long, unsigned>::Type;
// The type in which sums and products of T overflow as NumPy's do.
template <class T> using Wrapping = typename Choice<kIsFloat<T>, T, Bits<T>>::Type;
// clang-format on

[[maybe_unused]] constexpr double kPi = 3.141592653589793, kLn2 = 0.6931471805599453, kLn10 = 2.302585092994046;

template <class To, class From>
DEVICE To reinterpret(From x) {
  union {
    From from;
    To to;
  } both = {x};
  return both.to;
}

DEVICE float infinity() { return reinterpret<float>(0x7f800000u); }
DEVICE float not_a_number() { return reinterpret<float>(0x7fc00000u); }

template <class T>
DEVICE bool is_negative(T x) {
  if constexpr (kIsSigned<T>) return x < 0;
  return false;
}

DEVICE float widen(float16 x) {
  const unsigned size = x.bits & 0x7fffu, rebias = size < 0x7c00 ? 127 - 15 : 255 - 31;
  const unsigned bits = size < 0x400 ? reinterpret<unsigned>(size * 0x1p-24f) : (size << 13) + (rebias << 23);
  return reinterpret<float>(bits | (x.bits & 0x8000u) << 16);
}

// To nearest, ties to even. A double does not go through float, which would round it twice.
template <class T>
DEVICE float16 narrow(T x) {
  constexpr int kDropped = sizeof(T) == 4 ? 13 : 42, kRebias = sizeof(T) == 4 ? 127 - 15 : 1023 - 15;
  const Bits<T> all = reinterpret<Bits<T>>(x), size = all << 1 >> 1;
  const T magnitude = reinterpret<T>(size);
  unsigned bits = ((size + (Bits<T>(1) << (kDropped - 1)) - 1 + (size >> kDropped & 1)) >> kDropped) - (kRebias << 10);
  if (magnitude < T(0x1p-14)) bits = unsigned(rint(magnitude * T(0x1p24)));
  if (!(magnitude < 65536)) bits = x != x ? 0x7e00 : 0x7c00;
  return {static_cast<unsigned short>(all == size ? bits : bits | 0x8000)};
}

template <class To, class From>
DEVICE To cast(From x) {
  if constexpr (kSame<To, From>) {
    return x;
  } else if constexpr (kSame<From, float16>) {
    return cast<To>(widen(x));
  } else if constexpr (kIsComplex<From> && kIsComplex<To>) {
    return {decltype(To::re)(x.re), decltype(To::re)(x.im)};
  } else if constexpr (kIsComplex<From> && kSame<To, bool>) {
    return x.re != 0 || x.im != 0;
  } else if constexpr (kIsComplex<From>) {
    return cast<To>(x.re);
  } else if constexpr (kIsComplex<To>) {
    return {decltype(To::re)(x), 0};
  } else if constexpr (kSame<To, float16>) {
    return narrow(typename Choice<kIsFloat<From>, From, float>::Type(x));
  } else if constexpr (kIsFloat<From> && !kIsFloat<To> && !kSame<To, bool>) {
    // A GPU would saturate where NumPy wraps around, as from -1.0 to uint8.
    if constexpr (sizeof(To) < 4) return To(int(x));
    if constexpr (!kIsSigned<To>) return sizeof(To) == 4 || x < 0 ? To(static_cast<long long>(x)) : To(x);
    return To(x);
  } else {
    return To(x);
  }
}

template <class T>
DEVICE T where_(bool condition, T a, T b) {
  return condition ? a : b;
}

// Each is the head of a function of `a`, or of `a` and `b`, of type T. It also defines that function for float16.
// clang-format off
#define NP_FUNCTION(name, Result, Narrow, parameters, narrow_parameters, ...)                                   \
  template <class T> DEVICE Result name##_ parameters;                                                          \
  template <class T = float> DEVICE Narrow name##_ narrow_parameters { return cast<Narrow>(name##_(__VA_ARGS__)); } \
  template <class T> DEVICE Result name##_ parameters
#define NP_UNARY(name) NP_FUNCTION(name, T, float16, (T a), (float16 a), cast<T>(a))
#define NP_PREDICATE(name) NP_FUNCTION(name, bool, bool, (T a), (float16 a), cast<T>(a))
#define NP_BINARY(name) NP_FUNCTION(name, T, float16, (T a, T b), (float16 a, float16 b), cast<T>(a), cast<T>(b))
#define NP_RELATION(name) NP_FUNCTION(name, bool, bool, (T a, T b), (float16 a, float16 b), cast<T>(a), cast<T>(b))

// Functions of the C library. Integers reach only those that leave them as they are.
#define NP_C_UNARY(name, c) \
  NP_UNARY(name) { if constexpr (kSame<T, float>) return c##f(a); else if constexpr (kIsFloat<T>) return c(a); else return a; }
#define NP_C_BINARY(name, c) NP_BINARY(name) { if constexpr (kSame<T, float>) return c##f(a, b); else return c(a, b); }
NP_C_UNARY(fabs, fabs) NP_C_UNARY(rint, rint) NP_C_UNARY(floor, floor) NP_C_UNARY(ceil, ceil) NP_C_UNARY(trunc, trunc)
NP_C_UNARY(exp, exp) NP_C_UNARY(exp2, exp2) NP_C_UNARY(expm1, expm1) NP_C_UNARY(sqrt, sqrt) NP_C_UNARY(cbrt, cbrt)
NP_C_UNARY(c_log, log) NP_C_UNARY(c_log2, log2) NP_C_UNARY(c_log10, log10) NP_C_UNARY(log1p, log1p)
NP_C_UNARY(sin, sin) NP_C_UNARY(cos, cos) NP_C_UNARY(tan, tan)
NP_C_UNARY(sinh, sinh) NP_C_UNARY(cosh, cosh) NP_C_UNARY(tanh, tanh)
NP_C_UNARY(arcsin, asin) NP_C_UNARY(arccos, acos) NP_C_UNARY(arctan, atan)
NP_C_UNARY(arcsinh, asinh) NP_C_UNARY(arccosh, acosh) NP_C_UNARY(arctanh, atanh)
NP_C_BINARY(arctan2, atan2) NP_C_BINARY(c_hypot, hypot) NP_C_BINARY(copysign, copysign)
NP_C_BINARY(float_power, pow) NP_C_BINARY(float_fmod, fmod)

// The second function compares int64 with uint64, either way round.
#define NP_COMPARISON(name, op)                                                                              \
  NP_RELATION(name) { return a op b; }                                                                       \
  template <class A, class B> DEVICE bool name##_(A a, B b) {                                                \
    static_assert(!kIsFloat<A> && !kIsFloat<B>);                                                             \
    return is_negative(a) != is_negative(b) ? is_negative(b) op is_negative(a) : Bits<double>(a) op Bits<double>(b); \
  }
NP_COMPARISON(equal, ==) NP_COMPARISON(less, <) NP_COMPARISON(less_equal, <=)
NP_COMPARISON(not_equal, !=) NP_COMPARISON(greater, >) NP_COMPARISON(greater_equal, >=)

NP_PREDICATE(isnan) { return a != a; }
// clang-format on
NP_PREDICATE(isinf) { return kIsFloat<T> && fabs_(a) == infinity(); }
NP_PREDICATE(isfinite) { return !kIsFloat<T> || fabs_(a) < infinity(); }
NP_PREDICATE(signbit) { return reinterpret<Bits<T>>(a) >> (8 * sizeof(T) - 1); }

// These serve complex numbers too.
NP_PREDICATE(logical_not) { return !cast<bool>(a); }
NP_RELATION(logical_and) { return cast<bool>(a) && cast<bool>(b); }
NP_RELATION(logical_or) { return cast<bool>(a) || cast<bool>(b); }
NP_RELATION(logical_xor) { return cast<bool>(a) != cast<bool>(b); }
NP_BINARY(maximum) { return where_(isnan_(a) || greater_equal_(a, b), a, b); }
NP_BINARY(minimum) { return where_(isnan_(a) || less_equal_(a, b), a, b); }
NP_BINARY(fmax) { return where_(isnan_(b) || greater_equal_(a, b), a, b); }
NP_BINARY(fmin) { return where_(isnan_(b) || less_equal_(a, b), a, b); }
NP_UNARY(positive) { return a; }

NP_BINARY(add) { return T(Wrapping<T>(a) + Wrapping<T>(b)); }
NP_BINARY(subtract) { return T(Wrapping<T>(a) - Wrapping<T>(b)); }
NP_BINARY(multiply) { return cast<T>(Wrapping<T>(a) * Wrapping<T>(b)); }
NP_BINARY(divide) { return a / b; }
NP_UNARY(negative) { return T(-Wrapping<T>(a)); }
NP_UNARY(conjugate) { return a; }
NP_UNARY(square) { return multiply_(a, a); }
NP_UNARY(absolute) { return !kIsFloat<T> && is_negative(a) ? negative_(a) : fabs_(a); }
NP_UNARY(sign) { return isnan_(a) ? a : T((a > 0) - is_negative(a)); }
NP_UNARY(deg2rad) { return a * T(kPi / 180); }
NP_UNARY(rad2deg) { return a * T(180 / kPi); }
NP_UNARY(radians) { return deg2rad_(a); }
NP_UNARY(degrees) { return rad2deg_(a); }
NP_BINARY(heaviside) { return a == 0 ? b : isnan_(a) ? a : T(a > 0); }

NP_UNARY(reciprocal) {
#if defined(__CUDA_ARCH__) && !defined(__HIP_DEVICE_COMPILE__)
  if constexpr (kSame<T, float>) {  // NVIDIA's division has a branch: see `phase_` in complex.h
    float guess;
    asm("rcp.approx.f32 %0, %1;" : "=f"(guess) : "f"(a));
    const float error = fmaf(-a, guess, 1);
    return where_(fabsf(error) < 1, fmaf(error, guess, guess), guess);
  }
#endif
  return kIsFloat<T> || absolute_(a) == 1 ? 1 / a : 0;
}

// In double precision, CUDA takes the negative number next to zero for zero, and its hypot overflows early.
NP_UNARY(log) { return where_<T>(a < 0, not_a_number(), c_log_(a)); }
NP_UNARY(log2) { return where_<T>(a < 0, not_a_number(), c_log2_(a)); }
NP_UNARY(log10) { return where_<T>(a < 0, not_a_number(), c_log10_(a)); }
NP_BINARY(hypot) {
  const T large = maximum_(fabs_(a), fabs_(b)), small = minimum_(fabs_(a), fabs_(b));
  return where_(kSame<T, double> && small < large * T(0x1p-30), large, c_hypot_(a, b));
}

// Equal infinities have no difference.
NP_BINARY(logaddexp) { return a == b ? a + T(kLn2) : fmax_(a, b) + log1p_(exp_(-fabs_(a - b))); }
NP_BINARY(logaddexp2) { return a == b ? a + 1 : fmax_(a, b) + log1p_(exp2_(-fabs_(a - b))) * T(1 / kLn2); }

// Whether integer division could trap: by zero, or the lowest number by -1.
template <class T>
DEVICE bool may_trap(T divisor) {
  return divisor == 0 || (kIsSigned<T> && divisor == T(-1));
}

NP_BINARY(fmod) {
  if constexpr (kIsFloat<T>) {
    return float_fmod_(a, b);
  } else {
    return may_trap(b) ? 0 : a % b;
  }
}

NP_BINARY(remainder) {
  const T rest = fmod_(a, b);
  if constexpr (kIsFloat<T>) {
    if (rest == 0) return copysign_(rest, b);
  }
  return rest != 0 && is_negative(rest) != is_negative(b) ? rest + b : rest;
}

NP_BINARY(floor_divide) {
  const T rest = fmod_(a, b), borrow = rest != 0 && is_negative(rest) != is_negative(b);
  if constexpr (kIsFloat<T>) {
    // Not floor(a / b), which is one too many if the division rounds up to a whole number.
    const T nearly = (a - rest) / b - borrow, below = floor_(nearly);
    return b == 0 ? a / b : nearly == 0 ? copysign_(nearly, a / b) : below + T(nearly - below > T(0.5));
  } else {
    return may_trap(b) ? multiply_(a, b) : a / b - borrow;
  }
}

// NumPy refuses an integer's negative power. A kernel cannot, and gives its integer part.
NP_BINARY(power) {
  if constexpr (kIsFloat<T>) {
    return float_power_(a, b);
  } else {
    Bits<T> result = 1, factor = is_negative(b) ? reciprocal_(a) : a;
    for (Bits<T> n = b; n; n >>= 1, factor *= factor) result *= n & 1 ? factor : 1;
    return T(result);
  }
}

NP_BINARY(nextafter) {
  if constexpr (kSame<T, float>) return nextafterf(a, b);
  return nextafter(a, b);
}

DEVICE float16 nextafter_(float16 a, float16 b) {
  const float from = widen(a), to = widen(b);
  if (!(from < to || from > to)) return from != from ? a : b;
  const int bits = from == 0 ? (b.bits & 0x8000) + 1 : a.bits + ((from < to) == (from > 0) ? 1 : -1);
  return {static_cast<unsigned short>(bits)};
}

template <class T, class Integer>
DEVICE T ldexp_(T a, Integer b) {
  const int exponent = int(b < -4096 ? -4096 : b > 4096 ? 4096 : b);
  if constexpr (kSame<T, double>) {
    return ldexp(a, exponent);
  } else {
    return cast<T>(ldexpf(cast<float>(a), exponent));
  }
}

NP_BINARY(bitwise_and) { return a & b; }
NP_BINARY(bitwise_or) { return a | b; }
NP_BINARY(bitwise_xor) { return a ^ b; }
NP_UNARY(invert) { return a ^ T(-1); }
NP_BINARY(left_shift) { return Bits<T>(b) < 8 * sizeof(T) ? T(Bits<T>(a) << b) : T(0); }
NP_BINARY(right_shift) { return Bits<T>(b) < 8 * sizeof(T) ? T(a >> b) : T(-int(is_negative(a))); }

// Unlike absolute_, right for the lowest number.
template <class T>
DEVICE Bits<T> magnitude(T a) {
  return is_negative(a) ? -Bits<T>(a) : Bits<T>(a);
}

NP_BINARY(gcd) {
  Bits<T> divisor = magnitude(a), rest = magnitude(b);
  while (rest) {
    const Bits<T> next = divisor % rest;
    divisor = rest, rest = next;
  }
  return T(divisor);
}

NP_BINARY(lcm) { return a == 0 ? T(0) : T(magnitude(a) / gcd_(magnitude(a), magnitude(b)) * magnitude(b)); }

}  // namespace np
