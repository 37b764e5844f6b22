/* Vectors of float64, for predictions. Their functions are good to about 1e-12. */

#define DOUBLES (LANES / 2)

typedef double dvec __attribute__((vector_size(4 * LANES), aligned(8)));
typedef int64_t dmask __attribute__((vector_size(4 * LANES)));
typedef uint64_t dbits __attribute__((vector_size(4 * LANES)));

INLINE dvec d_splat(double x) { return x - (dvec){0}; }
INLINE dvec d_choose(dmask mask, dvec a, dvec b) {
    return (dvec)((mask & (dmask)a) | (~mask & (dmask)b));
}
INLINE dvec d_abs(dvec x) { return (dvec)((dmask)x & INT64_MAX); }

#ifdef DOUBLE_INTRINSIC
INLINE dvec d_max(dvec a, dvec b) { return DOUBLE_INTRINSIC(max)(a, b); }
INLINE dvec d_min(dvec a, dvec b) { return DOUBLE_INTRINSIC(min)(a, b); }
INLINE dvec d_sqrt(dvec x) { return DOUBLE_INTRINSIC(sqrt)(x); }
#else
INLINE dvec d_max(dvec a, dvec b) { return d_choose(a > b, a, b); }
INLINE dvec d_min(dvec a, dvec b) { return d_choose(a < b, a, b); }
INLINE dvec d_sqrt(dvec x) {
    for (int lane = 0; lane < DOUBLES; lane++) x[lane] = sqrt(x[lane]);
    return x;
}
#endif

INLINE dvec d_clamp(dvec x, double low, double high) {
    return d_min(d_splat(high), d_max(d_splat(low), x));
}

INLINE int d_any(dmask mask) {
    int64_t any = 0;
    UNROLL for (int lane = 0; lane < DOUBLES; lane++) any |= mask[lane];
    return any != 0;
}

#define LN_2 0.693147180559945309
/* Adding this to a small whole number leaves it in the low bits. */
#define ROUNDER 0x1.8p52

/* e^x = 2^n e^r, with e^r by its Taylor series. It underflows to 0, and stops rising at 1e304. */
INLINE dvec d_exp(dvec x) {
    dvec bounded = d_clamp(x, -700, 700), shifted = bounded * (1 / LN_2) + (ROUNDER + 1023);
    dvec r = bounded - (shifted - (ROUNDER + 1023)) * LN_2, sum = d_splat(1.0 / 39916800);
    double coefficient = 1.0 / 39916800;
    UNROLL for (int k = 11; k > 0; k--) sum = sum * r + (coefficient *= k);
    return sum * (dvec)(((dbits)shifted << 52) & (dbits)(x > -700));
}

/* For x > 0, in the way of `logarithm`. */
INLINE dvec d_log(dvec x) {
    const uint64_t one = (uint64_t)1023 << 52;
    dbits field = ((dbits)x - 0x3fe6a09e667f3bcdu + one) >> 52;
    dvec m = (dvec)((dbits)x - (field << 52) + one), s = (m - 1) / (m + 1), sum = {0};
    UNROLL for (int k = 17; k > 0; k -= 2) sum = sum * (s * s) + 2.0 / k;
    return ((dvec)(field | (dbits)d_splat(ROUNDER)) - (ROUNDER + 1023)) * LN_2 + s * sum;
}

/* P(z > x) for a standard normal z, which also leaves exp(-x^2 / 2) in `bell`. The tail over that is
 * t p(2t - 1) with t = 5/(5 + |x|), where p interpolates at Chebyshev nodes to within 5e-13.
 */
INLINE dvec d_above(dvec x, dvec *bell) {
    static const double p[] = {
        4.5863465334282967e-08,  4.4357153199065346e-08,  -4.9085075790351419e-07,
        -7.6167967376280887e-07, 3.2813257034803973e-06,  9.9226767454571917e-06,
        -1.1847134451576649e-05, -1.0896458483504696e-04, -1.5958210487460313e-04,
        5.986708836402308e-04,   4.1590146531749472e-03,  1.3823728443366779e-02,
        3.3004073142030937e-02,  6.2706631284465172e-02,  9.9061123195932396e-02,
        1.3307650057904596e-01,  1.5383860995001225e-01,
    };
    dvec t = 5 / (5 + d_abs(x)), u = 2 * t - 1, even = d_splat(p[0]), odd = {0};
    UNROLL for (int k = 1; k < 17; k += 2) {
        odd = odd * (u * u) + p[k];
        even = even * (u * u) + p[k + 1];
    }
    *bell = d_exp(-0.5 * x * x);
    dvec tail = *bell * t * (even + u * odd);
    return d_choose(x < 0, 1 - tail, tail);
}
