/* Standard normal noise as a pure function of (seed, draw), the same on any thread.
 *
 * The bits come from Threefry-2x32 with 20 rounds (Salmon et al. 2011), which needs only
 * additions, rotations and exclusive ors; the Box-Muller transform makes them normal.
 */

INLINE void threefry(const uint32_t *seed, uvec *a, uvec *b) {
    static const int rotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
    const uint32_t keys[3] = {seed[0], seed[1], seed[0] ^ seed[1] ^ 0x1bd11bdau};
    *a += keys[0];
    *b += keys[1];
    UNROLL for (uint32_t group = 1; group <= 5; group++) {
        UNROLL for (int round = 0; round < 4; round++) {
            int bits = rotations[(group - 1) % 2 * 4 + round];
            *a += *b;
            *b = ((*b << bits) | (*b >> (32 - bits))) ^ *a;
        }
        *a += keys[group % 3];
        *b += keys[(group + 1) % 3] + group;
    }
}

/* In (0, 1), from the top 23 bits. */
INLINE vec uniform(uvec bits) {
    return (__builtin_convertvector((ivec)(bits >> 9), vec) + 0.5f) * 0x1p-23f;
}

/* Fills a padded array: n normal values, then zeros. */
static void draw_normal(const uint32_t *seed, int64_t draw, float *values, int64_t n) {
    size_t half = padded(n) / 2;
    uvec lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    for (size_t i = 0; i < half; i += LANES) {
        uvec a = lanes + (uint32_t)i, b = (uvec){0} + (uint32_t)draw;
        threefry(seed, &a, &b);
        vec radius = square_root(-2.0f * logarithm(uniform(a)));
        /* Taylor series over half a turn; a spare bit mirrors it onto the other half. */
        vec angle = (uniform(b) - 0.5f) * 3.14159265f, square = -angle * angle;
        float coefficient = 1.0f / 6227020800.0f; /* 1/13! */
        vec sine = splat(coefficient), cosine = splat(coefficient *= 13);
        UNROLL for (int k = 12; k > 0; k -= 2) {
            sine = sine * square + (coefficient *= k);
            cosine = cosine * square + (coefficient *= k - 1);
        }
        *(vec *)(values + i) = radius * sine * angle;
        *(vec *)(values + half + i) = (vec)((uvec)(radius * cosine) ^ (b << 31));
    }
    memset(values + n, 0, (2 * half - n) * sizeof(float));
}

static void noise_task(const Job *job, const void *arguments, int64_t chain, float *scratch) {
    const Noise *noise = arguments;
    draw_normal(noise->seeds + 2 * chain, noise->draw, scratch, job->size);
    memcpy(noise->values + chain * job->size, scratch, job->size * sizeof(float));
}
