// All that the kernels take from the C library: memcpy, memset and libm. A freestanding compiler has no header for them.
#include <stddef.h>
#include <stdint.h>

#if __STDC_HOSTED__
#include <math.h>
#include <string.h>
#else
#define memcpy __builtin_memcpy
#define memset __builtin_memset
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

#define UNARY(name) double name(double); float name##f(float);
UNARY(fabs) UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(nearbyint)
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(erf) UNARY(erfc) UNARY(lgamma)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
#undef UNARY
#define BINARY(name) double name(double, double); float name##f(float, float);
BINARY(copysign) BINARY(fmin) BINARY(fmax) BINARY(fmod) BINARY(pow) BINARY(atan2) BINARY(hypot) BINARY(nextafter)
#undef BINARY
double fma(double, double, double);

// Such a compiler takes no name for the instruction that it stands for.
#define fabsf __builtin_fabsf
#define sqrtf __builtin_sqrtf
#define copysignf __builtin_copysignf
#endif

// MinGW's are calls.
#undef isnan
#undef isfinite
#define isnan __builtin_isnan
#define isfinite __builtin_isfinite

#ifndef M_PI
#define M_PI 3.14159265358979323846
#endif
