/* Vector types and elementary functions, each good to a few float32 roundings. */

#define INLINE static inline __attribute__((always_inline))
#if defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define VECTORS (TILE / LANES) /* in one column of a tile */

/* Aligned like a float, so that callers' arrays need no special alignment. */
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

/* Room for n floats that ends on a pair of whole vectors in every variant. */
INLINE size_t padded(int64_t n) { return (size_t)(n + 2 * WIDEST - 1) / (2 * WIDEST) * 2 * WIDEST; }

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }
INLINE vec keep(ivec mask, vec x) { return (vec)(mask & (ivec)x); }

/* Both bounds pass a NaN on, so that it reaches the caller's check. */
#ifdef INTRINSIC
INLINE vec at_least(float bound, vec x) { return INTRINSIC(max)(splat(bound), x); }
INLINE vec at_most(float bound, vec x) { return INTRINSIC(min)(splat(bound), x); }
INLINE vec square_root(vec x) { return INTRINSIC(sqrt)(x); }
#else
INLINE vec at_least(float bound, vec x) { return choose(x < bound, splat(bound), x); }
INLINE vec at_most(float bound, vec x) { return choose(x > bound, splat(bound), x); }
INLINE vec square_root(vec x) {
    for (int lane = 0; lane < LANES; lane++) x[lane] = sqrtf(x[lane]);
    return x;
}
#endif

INLINE float lane_sum(vec x) {
    typedef float quad __attribute__((vector_size(16)));
    union { vec whole; quad parts[LANES / 4]; } quads = {x};
    quad sum = quads.parts[0];
    UNROLL for (int part = 1; part < LANES / 4; part++) sum += quads.parts[part];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

#if LANES == 4
#define EVERY_SECOND(k) k, k + 2, k + 4, k + 6
#elif LANES == 8
#define EVERY_SECOND(k) k, k + 2, k + 4, k + 6, k + 8, k + 10, k + 12, k + 14
#else
#define EVERY_SECOND(k)                                                                          \
    k, k + 2, k + 4, k + 6, k + 8, k + 10, k + 12, k + 14, k + 16, k + 18, k + 20, k + 22, k + 24, \
        k + 26, k + 28, k + 30
#endif
#if defined(__clang__)
#define ALTERNATE(a, b, k) __builtin_shufflevector(a, b, EVERY_SECOND(k))
#else
#define ALTERNATE(a, b, k) __builtin_shuffle(a, b, (ivec){EVERY_SECOND(k)})
#endif

/* Returns the `lane_sum` of each of LANES vectors as one vector, and leaves them 0. Each round adds
 * neighbouring lanes.
 */
INLINE vec taken_sums(vec *x) {
    vec sums[LANES];
    UNROLL for (int i = 0; i < LANES; i++) sums[i] = x[i], x[i] = (vec){0};
    UNROLL for (int count = LANES / 2; count; count /= 2)
        UNROLL for (int i = 0; i < count; i++)
            sums[i] = ALTERNATE(sums[2 * i], sums[2 * i + 1], 0) +
                      ALTERNATE(sums[2 * i], sums[2 * i + 1], 1);
    return sums[0];
}

#define LOG2_E 1.44269504f

/* 2^f for |f| <= 1/2, by a minimax polynomial. */
INLINE vec small_power_of_two(vec f) {
    vec p = f * 1.326472721e-3f + 9.671512812e-3f;
    p = p * f + 5.550733745e-2f;
    p = p * f + 2.402224208e-1f;
    p = p * f + 6.931469776e-1f;
    return p * f + 1.0f;
}

/* x = n + f, with n the nearest integer. `whole` is in the form that `scaled` takes. */
typedef struct {
    vec whole, fraction;
} Split;

#if LANES == 16 /* AVX-512 has an instruction for each part, and they saturate by themselves. */
INLINE Split split(vec x) {
    vec fraction = _mm512_reduce_ps(x, _MM_FROUND_NO_EXC);
    return (Split){x - fraction, fraction};
}
INLINE vec scaled(vec x, vec whole) { return _mm512_scalef_ps(x, whole); }
#else
INLINE Split split(vec x) {
    /* Adding 1.5 * 2^23 + 127 leaves the exponent field of 2^n in the low bits. */
    const float rounder = 12582912.0f + 127.0f;
    x = at_most(125.0f, at_least(-125.0f, x));
    vec shifted = x + rounder;
    return (Split){(vec)((uvec)shifted << 23), x - (shifted - rounder)};
}
INLINE vec scaled(vec x, vec whole) { return x * whole; }
#endif

INLINE vec power_of_two(vec x) {
    Split parts = split(x);
    return scaled(small_power_of_two(parts.fraction), parts.whole);
}

/* 1/(1 + 2^x). The minimax ratio q(f)/q(-f) of quadratics is within 5e-7 of 2^f, and shares the
 * division that is needed anyway.
 */
INLINE vec falling_sigmoid(vec x) {
    Split parts = split(x);
    vec f = parts.fraction, even = f * f + 25.0391067f;
    vec below = even - 8.67783884f * f;
    return below / (below + scaled(even + 8.67783884f * f, parts.whole));
}

INLINE vec exponential(vec x) { return power_of_two(x * LOG2_E); }

/* For x > 0: x = 2^n m with m in [1/sqrt 2, sqrt 2), and log m = 2 artanh((m - 1)/(m + 1)). */
INLINE vec logarithm(vec x) {
    ivec n = (ivec)((uvec)x - 0x3f3504f3u) >> 23;
    vec m = (vec)((uvec)x - ((uvec)n << 23));
    vec s = (m - 1.0f) / (m + 1.0f), s2 = s * s;
    vec series = (((s2 * (2.0f / 9) + 2.0f / 7) * s2 + 2.0f / 5) * s2 + 2.0f / 3) * s2 + 2.0f;
    return __builtin_convertvector(n, vec) * 0.693147181f + s * series;
}

/* Sum of a[i] b[i] over padded arrays. */
static double dot(const float *a, const float *b, size_t n) {
    const size_t run = 64 * LANES; /* short float32 sums, joined in float64 */
    double total = 0;
    for (size_t start = 0; start < n; start += run) {
        vec even = {0}, odd = {0};
        for (size_t i = start; i < n && i < start + run; i += 2 * LANES) {
            even += *(const vec *)(a + i) * *(const vec *)(b + i);
            odd += *(const vec *)(a + i + LANES) * *(const vec *)(b + i + LANES);
        }
        total += lane_sum(even + odd);
    }
    return total;
}
