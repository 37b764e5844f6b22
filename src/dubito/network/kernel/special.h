/* Special functions for the likelihoods of intervals and of counts. */

#define HALF_LOG_2PI 0.918938533f

/* The standard normal's upper tail at x >= 0, times exp(x^2 / 2). It is t p(t) with t = 1/(1 + x/3),
 * where p is a least-squares fit at Chebyshev nodes, with a relative error of 1.3e-7.
 */
INLINE vec scaled_tail(vec x) {
    vec t = 3.0f / (3.0f + x), p = t * -1.911025308e-2f + 7.527464340e-2f;
    p = p * t - 8.632006945e-2f;
    p = p * t - 4.311330087e-3f;
    p = p * t + 1.551119822e-2f;
    p = p * t + 4.532993781e-2f;
    p = p * t + 8.954297997e-2f;
    p = p * t + 1.181183162e-1f;
    p = p * t + 1.329838083e-1f;
    return t * (p * t + 1.329807430e-1f);
}

/* log P(a < z <= b) for a standard normal z, and its derivatives by z's mean and log sd. */
INLINE vec log_mass(vec a, vec b, vec *by_mean, vec *by_log_sd) {
    a = at_most(1e4f, at_least(-2e4f, a));
    b = at_least(-1e4f, at_most(2e4f, b));
    ivec is_mirrored = a + b < 0.0f;
    vec near = choose(is_mirrored, -b, a), far = choose(is_mirrored, -a, b);
    /* All that follows is multiplied by exp(start^2 / 2), so that nothing underflows. */
    vec start = at_least(0.0f, near);
    vec at_near = exponential(-0.5f * (near - start) * (near + start));
    vec at_far = keep(far < 2e4f, exponential(-0.5f * (far - start) * (far + start)));
    vec tail = at_near * scaled_tail(choose(near < 0.0f, -near, near));
    vec mass = choose(near < 0.0f, 1.0f - tail, tail) - at_far * scaled_tail(far);
    mass = at_least(1e-30f, mass);
    vec factor = 0.398942280f / mass, pull = factor * (at_near - at_far);
    *by_mean = choose(is_mirrored, -pull, pull);
    *by_log_sd = factor * (near * at_near - far * at_far);
    return logarithm(mass) - 0.5f * start * start;
}

/* log(ratio), given also ratio - 1, which keeps the digits that a ratio near 1 has lost. */
INLINE vec log_ratio(vec ratio, vec excess) {
    vec s = excess / (2.0f + excess), s2 = s * s;
    vec series = (((s2 * (2.0f / 9) + 2.0f / 7) * s2 + 2.0f / 5) * s2 + 2.0f / 3) * s2 + 2.0f;
    return choose(excess * excess < 0.09f, s * series, logarithm(at_least(1e-37f, ratio)));
}

/* log Gamma(x) - (x - 1/2) log x + x - log(2 pi) / 2, which is Stirling's error, and its derivative.
 * Below 3 the series is taken at x + 3, and Gamma(x + 1) = x Gamma(x) leads back.
 */
INLINE vec stirling_error(vec x, vec *derivative) {
    ivec is_small = x < 3.0f;
    vec u = 1.0f / (x + keep(is_small, splat(3.0f))), u2 = u * u;
    vec value = u * ((u2 * (1.0f / 1260) - 1.0f / 360) * u2 + 1.0f / 12);
    vec slope = -u2 * ((u2 * (1.0f / 252) - 1.0f / 120) * u2 + 1.0f / 12);
    vec growth = logarithm(1.0f + 3.0f / x), product = (x + 1.0f) * (x + 2.0f);
    vec back = (x + 0.5f) * growth - logarithm(at_most(1e30f, product) * u2) - 3.0f;
    vec back_slope = growth - 0.5f * u - 0.5f / x - (2.0f * x + 3.0f) / product;
    *derivative = slope + keep(is_small, back_slope);
    return value + keep(is_small, back);
}
