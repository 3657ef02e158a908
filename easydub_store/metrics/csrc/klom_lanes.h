/* The kernel at one vector width. klom.c includes it once per width, with NAMED, TARGET, LANES, LOWER and HIGHER set. */

#define Floats NAMED(Floats)
#define Ints NAMED(Ints)
#define VECTORS (TILE / LANES)

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

/* The upper edge of each bin, rounded step by step as numpy.linspace rounds float32. */
TARGET static inline void NAMED(find_edges)(Floats lo, Floats hi, Floats edges[N_BINS])
{
    hi = SELECT(lo >= hi, lo + 1.0f, hi);
    const Floats range = hi - lo, step = range / (float)N_BINS;
    const Ints step_underflows = step == 0.0f;
    for (int k = 1; k < N_BINS; k++) {
        const Floats edge = SELECT(step_underflows, range * ((float)k / N_BINS), step * (float)k) + lo;
        edges[k - 1] = LOWER(edge, hi);
    }
    edges[N_BINS - 1] = hi;
}

/* Half of the edges at a time, so that the counters stay in registers. */
TARGET static inline void NAMED(count_below)(const Floats *values, size_t n, const Floats *edges, Ints *below)
{
    enum { HALF = N_BINS / 2 };
    for (int first = 0; first < N_BINS; first += HALF) {
        Ints counts[HALF] = {{0}};
        for (size_t row = 0; row < n; row++)
            for (int k = 0; k < HALF; k++)
                counts[k] -= values[row] < edges[first + k];
        for (int k = 0; k < HALF; k++)
            below[first + k] = counts[k];
    }
}

/* Copies `width` samples of every model into `tile`, as VECTORS runs of one vector per model. */
TARGET static inline void NAMED(copy_tile)(const KlomJob *job, size_t start, size_t width, Floats *tile)
{
    const size_t n_rows = job->n_p + job->n_q;
    const int more_follow = start + 2 * TILE <= job->n_samples;
    float padded[TILE] = {0};
    for (size_t row = 0; row < n_rows; row++) {
        const float *source = job->rows[row] + start;
        if (more_follow) {
            /* Hundreds of rows are more streams than the hardware follows. */
            __builtin_prefetch(source + TILE + 15, 0, 2);
            __builtin_prefetch(source + TILE + 31, 0, 2);
        } else if (width < TILE) {
            source = memcpy(padded, source, width * sizeof(float));
        }
        for (size_t v = 0; v < VECTORS; v++)
            memcpy(&tile[v * n_rows + row], source + v * LANES, sizeof(Floats));
    }
}

TARGET static inline void NAMED(score_vector)(const KlomJob *job, Floats *values, size_t start, size_t width)
{
    const Floats top = (Floats){0} + CLIP, bottom = -top;
    Floats lo = top, hi = bottom;
    Ints nan = {0};
    for (size_t row = 0; row < job->n_p + job->n_q; row++) {
        nan |= values[row] != values[row];
        const Floats capped = LOWER(values[row], top), value = HIGHER(capped, bottom);
        lo = LOWER(lo, value);
        hi = HIGHER(hi, value);
        values[row] = value;
    }

    Floats edges[N_BINS];
    union {
        Ints bins[N_BINS];
        int32_t flat[N_BINS * LANES];
    } p, q;
    NAMED(find_edges)(lo, hi, edges);
    NAMED(count_below)(values, job->n_p, edges, p.bins);
    NAMED(count_below)(values + job->n_p, job->n_q, edges, q.bins);

    const Ints empty = (p.bins[N_BINS - 1] == 0) | (q.bins[N_BINS - 1] == 0), clipped = (hi >= top) | (lo <= bottom);
    const Ints flags = (empty & (int)KLOM_EMPTY_SIDE) | (clipped & (int)KLOM_CLIPPED) | (nan & (int)KLOM_NAN);
    for (size_t lane = 0; lane < width; lane++) {
        job->scores[start + lane] = divergence(job, p.flat + lane, q.flat + lane, LANES);
        job->flags[start + lane] = (uint8_t)flags[lane];
    }
}

TARGET static int NAMED(run)(const KlomJob *job)
{
    const size_t n_rows = job->n_p + job->n_q;
    char *memory = malloc(n_rows * TILE * sizeof(float) + TILE_ALIGNMENT);
    if (!memory)
        return -1;
    Floats *tile = (Floats *)(memory + TILE_ALIGNMENT - (uintptr_t)memory % TILE_ALIGNMENT);
    for (size_t start = 0; start < job->n_samples; start += TILE) {
        const size_t width = job->n_samples - start < TILE ? job->n_samples - start : TILE;
        NAMED(copy_tile)(job, start, width, tile);
        for (size_t done = 0; done < width; done += LANES)
            NAMED(score_vector)(job, tile + done / LANES * n_rows, start + done,
                                width - done < LANES ? width - done : LANES);
    }
    free(memory);
    return 0;
}

#undef Floats
#undef Ints
#undef VECTORS
#undef NAMED
#undef TARGET
#undef LANES
#undef LOWER
#undef HIGHER
