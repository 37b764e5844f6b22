/* The kernel for AVX-512: 32 registers of 16 floats. */
#include "kernel.h"
#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx2,fma")
#endif

#define VARIANT dubito_avx512
#define LANES 16
#define UNITS 4
#define SPAN 4
#define OUTER_WIDTH 4
#define INTRINSIC(name) _mm512_##name##_ps
#define DOUBLE_INTRINSIC(name) _mm512_##name##_pd
#include "variant.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
