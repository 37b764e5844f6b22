/* Prints the FLOP/s of multiply-adds that never leave the registers, on one thread and on two. No
 * matrix product can be faster. Where two threads gain little, they share one core's arithmetic.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

typedef float vec __attribute__((vector_size(4 * LANES)));
enum { SUMS = 12, STEPS = 10000000, ROUNDS = 21 };
static volatile float half = 0.5f;

static void *work(void *unused) {
    vec factor = half - (vec){0}, sums[SUMS];
#pragma GCC unroll 12
    for (int k = 0; k < SUMS; k++) sums[k] = factor * (float)k;
    for (int step = 0; step < STEPS; step++)
#pragma GCC unroll 12
        for (int k = 0; k < SUMS; k++) sums[k] = sums[k] * factor + factor;
#pragma GCC unroll 12
    for (int k = 0; k < SUMS; k++) __asm__ volatile("" : : "x"(sums[k]));
    return unused;
}

static double rate(int threads) {
    struct timespec start, end;
    pthread_t helper;
    clock_gettime(CLOCK_MONOTONIC, &start);
    if (threads > 1) pthread_create(&helper, NULL, work, NULL);
    work(NULL);
    if (threads > 1) pthread_join(helper, NULL);
    clock_gettime(CLOCK_MONOTONIC, &end);
    double seconds = end.tv_sec - start.tv_sec + 1e-9 * (end.tv_nsec - start.tv_nsec);
    return 2.0 * threads * LANES * SUMS * STEPS / seconds;
}

static int ascending(const void *a, const void *b) { return *(double *)a < *(double *)b ? -1 : 1; }

int main(void) {
    for (int threads = 1; threads <= 2; threads++) {
        double rates[ROUNDS];
        for (int round = 0; round < ROUNDS; round++) rates[round] = rate(threads);
        qsort(rates, ROUNDS, sizeof *rates, ascending);
        printf("%g\n", rates[ROUNDS / 2]);
    }
}
