#include "epsilon.h"

#include <math.h>

#define MAX_EPSILON 50.0
#define MOST_THRESHOLDS 100000.0

enum { N_ENDS = 400, N_LEFT_ENDS = 2 * N_ENDS - 1 };

/* Neighbouring ends that have the same numbers of values before them, and so make the same attacks. */
typedef struct {
    int first, last;
    ptrdiff_t narrow, wide;
} Run;

static double greatest(EpsilonSide side) { return side.values[side.n - 1]; }
static double spread(EpsilonSide side) { return greatest(side) - side.values[0]; }
static double median(EpsilonSide side) { return (side.values[(side.n - 1) / 2] + side.values[side.n / 2]) / 2; }
static double larger(double a, double b) { return a > b ? a : b; }

/* How many values lie before `end`, given that at least `count` do. */
static size_t count_before(EpsilonSide side, size_t count, double end, int is_inclusive)
{
    while (count < side.n && (side.values[count] < end || (is_inclusive && side.values[count] == end)))
        count++;
    return count;
}

static double by_threshold(EpsilonSide positive, EpsilonSide negative)
{
    const double lo = fmin(positive.values[0], negative.values[0]), hi = fmax(greatest(positive), greatest(negative));
    const int n = (int)fmax(0, fmin(ceil(100 * (hi - lo)), MOST_THRESHOLDS));
    const double step = n > 1 ? (hi - lo) / (n - 1) : 0;
    size_t missed = 0, rejected = 0;
    double best = 0;
    for (int k = 0; k < n; k++) {
        const double threshold = k > 0 && k == n - 1 ? hi : k * step + lo; /* as numpy.linspace rounds */
        missed = count_before(positive, missed, threshold, 0);
        rejected = count_before(negative, rejected, threshold, 0);
        best = larger(best, positive.table[(positive.n - missed) * (negative.n + 1) + (negative.n - rejected)]);
    }
    return best;
}

/* Returns the number of runs among `n_ends` ends from `start`. */
static int find_runs(EpsilonSide narrow, EpsilonSide wide, double start, int n_ends, int is_inclusive, Run *runs)
{
    int n_runs = 0;
    ptrdiff_t in_narrow = 0, in_wide = 0;
    for (int k = 0; k < n_ends; k++) {
        const double end = start + 4.0 * k / (N_ENDS - 1);
        in_narrow = count_before(narrow, in_narrow, end, is_inclusive);
        in_wide = count_before(wide, in_wide, end, is_inclusive);
        if (n_runs == 0 || runs[n_runs - 1].narrow != in_narrow || runs[n_runs - 1].wide != in_wide)
            runs[n_runs++] = (Run){k, k, in_narrow, in_wide};
        runs[n_runs - 1].last = k;
    }
    return n_runs;
}

/* Right end k goes with the left ends k to k + N_ENDS - 1. One attack stands for each pair of runs. */
static double by_interval(EpsilonSide narrow, EpsilonSide wide)
{
    Run rights[N_ENDS], lefts[N_LEFT_ENDS];
    const int n_rights = find_runs(narrow, wide, greatest(narrow) - 2, N_ENDS, 1, rights);
    const int n_lefts = find_runs(narrow, wide, narrow.values[0] - 4, N_LEFT_ENDS, 0, lefts);
    const Run *earliest = lefts;
    double best = 0;
    for (const Run *right = rights; right < rights + n_rights; right++) {
        while (earliest->last < right->first)
            earliest++;
        for (const Run *left = earliest; left < lefts + n_lefts && left->first < right->last + N_ENDS; left++) {
            const ptrdiff_t hits = right->narrow > left->narrow ? right->narrow - left->narrow : 0;
            const ptrdiff_t false_alarms = right->wide > left->wide ? right->wide - left->wide : 0;
            best = larger(best, narrow.table[hits * (wide.n + 1) + false_alarms]);
        }
    }
    return best;
}

double best_epsilon(EpsilonSide unlearned, EpsilonSide oracle)
{
    const int is_unlearned_positive = median(unlearned) >= median(oracle);
    const EpsilonSide positive = is_unlearned_positive ? unlearned : oracle;
    const EpsilonSide negative = is_unlearned_positive ? oracle : unlearned;
    const int is_positive_narrow = spread(positive) < spread(negative);
    const EpsilonSide narrow = is_positive_narrow ? positive : negative;
    const EpsilonSide wide = is_positive_narrow ? negative : positive;
    if (spread(narrow) < 0.01 * spread(wide))
        return MAX_EPSILON;
    return larger(by_threshold(positive, negative), by_interval(narrow, wide));
}
