/* The kernel for any processor: vectors of 4 floats, in 16 registers of SSE2 or 32 of NEON. */
#include <math.h>
#include <string.h>

#include "kernel.h"

#define VARIANT dubito_baseline
#define LANES 4
#define UNITS 4
#if defined(__aarch64__)
#include <arm_neon.h>
#define INTRINSIC(name) v##name##q_f32
#define DOUBLE_INTRINSIC(name) v##name##q_f64
#define SPAN 4
#define OUTER_WIDTH 4
#else
#if defined(__x86_64__)
#include <emmintrin.h>
#define INTRINSIC(name) _mm_##name##_ps
#define DOUBLE_INTRINSIC(name) _mm_##name##_pd
#endif
#define SPAN 2
#define OUTER_WIDTH 2
#endif
#include "variant.h"
