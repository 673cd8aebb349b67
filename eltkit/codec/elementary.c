// Elementary functions from sums, products and quotients alone, since each libm rounds its own in its own way.
// They work in double and have no branches, so they vectorize, and a float result is as good as libm's.
#include <float.h>
#include <math.h>
#include <stdint.h>

#if defined __FAST_MATH__ || __FINITE_MATH_ONLY__ || FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2 || FLT_EVAL_METHOD < 0
#error "compressed files need plain IEEE arithmetic: take the flags out of CC"
#endif
_Static_assert(sizeof 1.0 == 8, "compressed files need constants in double: take the flags out of CC");
#if defined __AVX512F__ && !defined __clang__
#pragma GCC target "prefer-vector-width=512"
#endif

#define SERIES(power, first, step) _Pragma("GCC unroll 16") for (int power = first; power > 0; power -= step)

typedef union { float real; uint32_t bits; } Float;
typedef union { double real; uint64_t bits; } Double;
static const double LN_2 = 0.6931471805599453, PI = 3.141592653589793;
static const double ROUNDER = 0x1.8p52;  // a sum with it is a whole number, which stands in its low bits

// With x = n ln 2 + rest, it is 2^n times the series of the rest.
static inline double own_exp(double x) {
    double within = x < -708 ? -708 : x > 709 ? 709 : x;
    Double n = {within * (1 / LN_2) + ROUNDER};
    double rest = within - (n.real - ROUNDER) * LN_2, series = 1;
    SERIES(power, 12, 1) series = 1 + series * (rest * (1.0 / power));
    double result = series * (Double){.bits = (n.bits + 1023) << 52}.real;
    return x < -708 ? 0 : x > 709 ? INFINITY : result;
}

// The same in float, for attention's many weights. Those that could make a product too tiny to be fast are zero.
static inline float exp_of_negative(float x) {
    Float n = {x * (float)(1 / LN_2) + 0x1.8p23f}, power = {.bits = (n.bits + 127) << 23};
    float rest = x - (n.real - 0x1.8p23f) * (float)LN_2, series = 1;
    SERIES(term, 6, 1) series = 1 + series * (rest * (1.0f / term));
    return x < -40 ? 0 : series * power.real;
}

// With x = m 2^e and m near 1, it is e ln 2 + 2 atanh((m - 1) / (m + 1)).
static inline double own_log(double x) {
    uint64_t biased = (Double){x * 1.4142135623730951}.bits >> 52;
    double mantissa = (Double){.bits = (Double){x}.bits - ((biased - 1023) << 52)}.real;
    double ratio = (mantissa - 1) / (mantissa + 1), series = 0;
    SERIES(power, 19, 2) series = series * (ratio * ratio) + 1.0 / power;
    double result = ((int)biased - 1023) * LN_2 + 2 * ratio * series;
    return x == 0 ? -INFINITY : x == INFINITY ? x : x > 0 ? result : NAN;
}

static inline double own_pow(double base, double exponent) {
    double size = own_exp(exponent * own_log(fabs(base)));
    double sign = base >= 0 || exponent == 2 * floor(exponent / 2) ? 1 : exponent == floor(exponent) ? -1 : NAN;
    return exponent == 0 ? 1 : sign * size;
}

// The series of the cosine if `odd` is 0, and of the sine if it is 1, after whole turns are taken off.
static inline double own_wave(double x, int odd) {
    double turns = (x * (0.5 / PI) + ROUNDER) - ROUNDER;
    double rest = x - turns * (2 * PI), series = 1;
    SERIES(power, 26, 2) series = 1 - series * (rest * rest * (1.0 / ((power + odd) * (power + odd - 1))));
    return odd ? series * rest : series;
}

static inline double own_tanh(double x) {
    double result = 1 - 2 / (own_exp(2 * x) + 1);
    return fabs(x) < 1e-5 ? x : result;
}

// Abramowitz and Stegun's 7.1.26, which errs by at most 1.5e-7.
static inline double own_erf(double x) {
    double t = 1 / (1 + 0.3275911 * fabs(x));
    double series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    return copysign(1 - series * own_exp(-x * x), x);
}

// Integer division as Python rounds it. No divisor traps.
static inline int64_t floor_divide(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return a * b;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// An index as Python reads it, kept within its axis.
static inline int64_t within_axis(int64_t index, int64_t size) {
    index += index < 0 ? size : 0;
    return index < 0 ? 0 : index < size ? index : size - 1;
}
