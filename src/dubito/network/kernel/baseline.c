/* The kernel for any processor: vectors of 4 floats, which is SSE2 or NEON. */
#include <math.h>
#include <string.h>

#include "kernel.h"

#define VARIANT dubito_baseline
#define LANES 4
#if defined(__x86_64__)
#include <xmmintrin.h>
#define INTRINSIC(name) _mm_##name##_ps
#define BLOCK 2
#else
#define BLOCK 4
#endif
#include "variant.h"
