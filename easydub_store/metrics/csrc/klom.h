/* Per-sample KLOM with samples in the vector lanes. klom_numpy.py is its twin. */
#ifndef EASYDUB_KLOM_H
#define EASYDUB_KLOM_H

#include <stddef.h>
#include <stdint.h>

enum { KLOM_EMPTY_SIDE = 1, KLOM_CLIPPED = 2, KLOM_NAN = 4 };

/* KL(p || q) for each of n_samples columns. */
typedef struct {
    const float **rows; /* the n_p models of p, then the n_q models of q */
    size_t n_p, n_q, n_samples;
    const double *log_count; /* ln 0 ... ln max(n_p, n_q), with any finite value below -50 for ln 0 */
    int rescale;             /* whether q is rescaled to sum to 1 after its empty bins are raised */
    double *scores;
    uint8_t *flags;
} KlomJob;

/* `run` returns 0, or -1 when it is out of memory. */
typedef struct {
    const char *name;
    int (*run)(const KlomJob *job);
} KlomKernel;

/* The kernel at `place` among those that this processor can run, widest first. Past the last, its name is NULL. */
KlomKernel klom_kernel(size_t place);

#endif
