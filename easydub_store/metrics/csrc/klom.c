#include "klom.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define N_BINS 20
#define CLIP 100.0f
#define MIN_PROBABILITY 1e-5
#define LOG_MIN_PROBABILITY (-11.512925464970229)

/* Samples copied at a time: two cache lines of each model, so that a tile of 400 models stays near the core. */
#define TILE 32
#define TILE_ALIGNMENT 64

/* One sample's score, from how many values of each side lie below each bin's upper edge. */
static inline double divergence(const KlomJob *job, const int32_t *p_below, const int32_t *q_below, size_t stride)
{
    const int32_t p_total = p_below[(N_BINS - 1) * stride], q_total = q_below[(N_BINS - 1) * stride];
    if (p_total == 0)
        return 0.0;
    const double *log_count = job->log_count;
    const double log_p_total = log_count[p_total], log_q_total = q_total ? log_count[q_total] : 0.0;
    const double q_unit = q_total ? 1.0 / q_total : 0.0;
    double sum = 0.0, q_mass = 0.0;
    int32_t p_before = 0, q_before = 0;
    for (size_t bin = 0; bin < N_BINS; bin++) {
        const int32_t p = p_below[bin * stride] - p_before, q = q_below[bin * stride] - q_before;
        p_before += p;
        q_before += q;
        const double log_q = log_count[q] - log_q_total;
        sum += p * ((log_count[p] - log_p_total) - (log_q > LOG_MIN_PROBABILITY ? log_q : LOG_MIN_PROBABILITY));
        if (job->rescale)
            q_mass += p > 0 && q * q_unit < MIN_PROBABILITY ? MIN_PROBABILITY : q * q_unit;
    }
    return sum / p_total + (job->rescale ? log(q_mass) : 0.0);
}

#define SELECT(mask, a, b) ((Floats)(((mask) & (Ints)(a)) | (~(mask) & (Ints)(b))))

#if defined(__x86_64__)
#include <immintrin.h>

#define NAMED(name) name##_avx512
#define TARGET __attribute__((target("avx512f,avx512dq")))
#define LANES 16
#define LOWER _mm512_min_ps
#define HIGHER _mm512_max_ps
#include "klom_lanes.h"

#define NAMED(name) name##_avx2
#define TARGET __attribute__((target("avx2")))
#define LANES 8
#define LOWER _mm256_min_ps
#define HIGHER _mm256_max_ps
#include "klom_lanes.h"
#endif

#define NAMED(name) name##_baseline
#define TARGET
#define LANES 4
#define LOWER(a, b) SELECT((a) < (b), a, b)
#define HIGHER(a, b) SELECT((a) > (b), a, b)
#include "klom_lanes.h"

KlomKernel klom_kernel(size_t place)
{
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && place-- == 0)
        return (KlomKernel){"avx512", run_avx512};
    if (__builtin_cpu_supports("avx2") && place-- == 0)
        return (KlomKernel){"avx2", run_avx2};
#endif
    return (KlomKernel){place == 0 ? "baseline" : NULL, run_baseline};
}
