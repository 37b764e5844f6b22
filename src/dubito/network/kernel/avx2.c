/* The kernel for AVX2: 16 registers of 8 floats. */
#include "kernel.h"
#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define VARIANT dubito_avx2
#define LANES 8
#define UNITS 6
#define SPAN 2
#define OUTER_WIDTH 3
#define INTRINSIC(name) _mm256_##name##_ps
#define DOUBLE_INTRINSIC(name) _mm256_##name##_pd
#include "variant.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
