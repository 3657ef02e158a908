/* Per-sample KLOM with samples in the vector lanes. klom_numpy.py is its twin. */
#ifndef EASYDUB_KLOM_H
#define EASYDUB_KLOM_H

#include <stddef.h>
#include <stdint.h>

enum { KLOM_EMPTY_SIDE = 1, KLOM_CLIPPED = 2, KLOM_NAN = 4 };
enum { KLOM_LEAST_LOGS = 64 }; /* entries of log_count that may be read, however few the models */

typedef struct {
    const float **rows; /* the unlearned models, then the oracles */
    size_t n_unlearned, n_oracles, n_samples;
    /* NULL to score all unlearned models as one group. Otherwise (group, unlearned model), nonzero for a member.
       With no oracles, a group is scored against the models that it leaves out. */
    const uint8_t *members;
    size_t n_groups;
    const double *log_count; /* ln 0 ... ln of the larger side's count, with any finite value below -50 for ln 0 */
    int is_bench;            /* KL(oracles || unlearned), whose second side is rescaled to sum to 1 */
    double *scores;          /* (group, sample) */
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
