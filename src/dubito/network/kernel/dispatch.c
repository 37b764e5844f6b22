/* Picks the instruction set at run time and spreads chains over threads. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

/* Denormals cost some hundred cycles each, and saturated units produce them in bulk. */
#if defined(__x86_64__)
#include <xmmintrin.h>
static const uint64_t FLUSH_DENORMALS = 0x8040;
static uint64_t float_mode(void) { return _mm_getcsr(); }
static void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
#elif defined(__aarch64__)
static const uint64_t FLUSH_DENORMALS = 1 << 24;
static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
static const uint64_t FLUSH_DENORMALS = 0;
static uint64_t float_mode(void) { return 0; }
static void set_float_mode(uint64_t mode) { (void)mode; }
#endif

int64_t dubito_best_variant(void) {
#if defined(__x86_64__)
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") ? AVX512
                                                                                       : AVX2;
#endif
    return BASELINE;
}

static const Variant *find_variant(int64_t variant) {
#if defined(__x86_64__)
    if (variant == AVX512) return &dubito_avx512;
    if (variant == AVX2) return &dubito_avx2;
#endif
    (void)variant;
    return &dubito_baseline;
}

typedef struct {
    const Job *job;
    int64_t task;
    const void *arguments;
    _Atomic int64_t next_chain;
} Queue;

static void *drain(void *shared) {
    Queue *queue = shared;
    const Variant *variant = find_variant(queue->job->variant);
    size_t bytes = variant->scratch_floats(queue->job, queue->task) * sizeof(float);
    void *scratch;
    if (posix_memalign(&scratch, WIDEST * sizeof(float), bytes)) return NULL;

    memset(scratch, 0, bytes);
    uint64_t mode = float_mode();
    set_float_mode(mode | FLUSH_DENORMALS);
    for (int64_t chain; (chain = queue->next_chain++) < queue->job->chains;)
        variant->tasks[queue->task](queue->job, queue->arguments, chain, scratch);
    set_float_mode(mode);
    free(scratch);
    return NULL;
}

int64_t dubito_run(const Job *job, int64_t task, const void *arguments) {
    enum { MAX_HELPERS = 255 };
    Queue queue = {job, task, arguments, 0};
    pthread_t helpers[MAX_HELPERS];
    int64_t started = 0;
    /* A thread that fails to start or to get memory leaves its chains to the others. */
    while (started < MAX_HELPERS && started + 1 < job->threads && started + 1 < job->chains &&
           !pthread_create(&helpers[started], NULL, drain, &queue))
        started++;
    drain(&queue);
    while (started) pthread_join(helpers[--started], NULL);
    return queue.next_chain >= job->chains ? 0 : -1;
}
