/* The privacy loss of the best attack on one sample. `_epsilon` in forgetting_quality.py is its twin. */
#ifndef EASYDUB_EPSILON_H
#define EASYDUB_EPSILON_H

#include <stddef.h>

typedef struct {
    const double *values; /* ascending and finite */
    size_t n;
    const double *table; /* epsilon by (hits, false alarms) of an attack that calls this side positive */
} EpsilonSide;

double best_epsilon(EpsilonSide unlearned, EpsilonSide oracle);

#endif
