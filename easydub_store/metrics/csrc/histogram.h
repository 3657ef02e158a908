/* Histograms of LANES samples at once.

   One multiplication finds the edge nearest to a value, and one comparison with that exact edge gives its bin.
   The bin becomes a word with a bit for each edge above it, and carry-save adders count the words' bits by position. */

#define N_BINS 20

typedef struct {
    Floats lo, hi;
} Range;

/* For each bin, how many values lie below its upper edge. */
typedef struct {
    Ints below[N_BINS];
} Histogram;

typedef struct {
    Floats lo, hi, step, per_step;
    int is_regular; /* whether rounding moves no edge of any lane by more than a small part of a bin */
} Bins;

/* Some of a tile's vectors. */
typedef struct {
    const Floats *tile;
    const uint32_t *places; /* or NULL for the first n */
    size_t n;
} Values;

/* What to bring into the cache meanwhile: these lines, plus `sample` floats. Hundreds of rows are more streams than the
   hardware follows, and asking for all at once would stall. It is asked for while values are counted. */
typedef struct {
    const float *const *lines; /* or NULL */
    size_t sample;
} Ahead;

enum { LINE = 16, TILES = LINE / LANES }; /* the floats of a cache line, and its vectors */

/* The share of values k to k + 3. */
INLINE void fetch(Ahead ahead, size_t k)
{
    for (int next = 0; ahead.lines && next < 4; next += TILES) {
        const uintptr_t line = (uintptr_t)ahead.lines[(k + next) / TILES];
        __builtin_prefetch((const void *)(line + ahead.sample * sizeof(float)), 0, 2);
    }
}

INLINE Floats value_at(Values values, size_t k) { return values.tile[values.places ? values.places[k] : k]; }

INLINE Range joined(Range a, Range b) { return (Range){lower(a.lo, b.lo), higher(a.hi, b.hi)}; }

INLINE Bins bins_over(Range range)
{
    const Floats lo = range.lo, hi = SELECT(lo >= range.hi, lo + 1.0f, range.hi);
    const Floats step = (hi - lo) / (float)N_BINS;
    const Floats least_step = higher(hi, -lo) * 0x1p-19f + 0x1p-100f; /* 16 units in the last place, and no underflow */
    return (Bins){lo, hi, step, 1.0f / step, !any(step < least_step)};
}

/* For ranges of a few units in the last place, whose edges coincide. They are rounded as numpy.linspace rounds. */
TARGET static void count_by_every_edge(Values values, const Bins *bins, Histogram *counted)
{
    for (int k = 1; k <= N_BINS; k++) {
        const Floats by_share = (bins->hi - bins->lo) * ((float)k / N_BINS);
        const Floats offset = SELECT(bins->step == 0.0f, by_share, bins->step * (float)k);
        const Floats edge = k < N_BINS ? lower(offset + bins->lo, bins->hi) : bins->hi;
        Ints count = {0};
        for (size_t row = 0; row < values.n; row++)
            count -= value_at(values, row) < edge;
        counted->below[k - 1] = count;
    }
}

INLINE Bits marked(Values values, size_t k, const Bins *bins)
{
    const Floats value = value_at(values, k);
    const Floats nearest = round_product(value - bins->lo, bins->per_step);
    return mark(value, nearest, times_step(nearest, bins->step) + bins->lo, bins->hi);
}

/* 32 counters a lane, stored by planes: bit k of planes[p] is bit p of counter k. */
enum { N_PLANES = 8, MOST_PER_BATCH = 248, MOST_MARKED = 64 };

INLINE void add_from_plane(Bits planes[N_PLANES], int first, Bits carry)
{
    for (int p = first; p < N_PLANES; p++) {
        const Bits next = planes[p] & carry;
        planes[p] ^= carry;
        carry = next;
    }
}

/* Adds four words, and returns the carry out of the plane of twos. */
INLINE Bits add_four(Bits planes[N_PLANES], const Bits *marks)
{
    const Bits first = add_carrying(&planes[0], marks[0], marks[1]);
    const Bits second = add_carrying(&planes[0], marks[2], marks[3]);
    return add_carrying(&planes[1], first, second);
}

/* Adds n values from the k-th, where n is a multiple of 8. Marking and adding in one loop makes a longer chain of
   dependent steps than the processor can overlap. */
INLINE void add_values(Bits planes[N_PLANES], Values values, size_t k, size_t n, const Bins *bins, Ahead ahead)
{
    Bits marks[MOST_MARKED];
    for (size_t done = 0; done < n; done += 4) {
        fetch(ahead, k + done);
        for (int next = 0; next < 4; next++)
            marks[done + next] = marked(values, k + done + next, bins);
    }
    for (const Bits *eight = marks; eight < marks + n; eight += 8) {
        const Bits first = add_four(planes, eight), second = add_four(planes, eight + 4);
        add_from_plane(planes, 3, add_carrying(&planes[2], first, second));
    }
}

INLINE void swap_bits(Bits planes[N_PLANES], int distance, uint32_t mask)
{
    for (int p = 0; p < N_PLANES; p++)
        if (!(p & distance)) {
            const Bits difference = ((planes[p] >> distance) ^ planes[p + distance]) & mask;
            planes[p] ^= difference << distance;
            planes[p + distance] ^= difference;
        }
}

/* Transposing each 8 by 8 square of bits leaves counter k in byte k / 8 of planes[k % 8]. */
INLINE void add_counters(Bits planes[N_PLANES], Histogram *counted)
{
    swap_bits(planes, 1, 0x55555555);
    swap_bits(planes, 2, 0x33333333);
    swap_bits(planes, 4, 0x0f0f0f0f);
#pragma GCC unroll 20
    for (int bin = 0; bin < N_BINS; bin++) {
        /* The last edge is hi itself, not 20 steps from lo. Counter 20 has all that lies below hi. */
        const int k = bin < N_BINS - 1 ? bin : N_BINS;
        counted->below[bin] += (Ints)((planes[k % 8] >> (k / 8 * 8)) & 255);
    }
}

/* Every value must lie in the bins' range. */
INLINE void count(Values values, const Bins *shared_bins, Ahead ahead, Histogram *counted)
{
    if (!shared_bins->is_regular) {
        count_by_every_edge(values, shared_bins, counted);
        return;
    }
    const Bins bins = *shared_bins; /* a copy stays in registers */
    for (int bin = 0; bin < N_BINS; bin++)
        counted->below[bin] = (Ints){0};
    for (size_t k = 0; k < values.n;) {
        const size_t stop = values.n - k > MOST_PER_BATCH ? k + MOST_PER_BATCH : values.n;
        Bits planes[N_PLANES] = {{0}};
        while (k + 8 <= stop) {
            const size_t n = stop - k < MOST_MARKED ? (stop - k) / 8 * 8 : MOST_MARKED;
            add_values(planes, values, k, n, &bins, ahead);
            k += n;
        }
        for (; k < stop; k++)
            add_from_plane(planes, 0, marked(values, k, &bins));
        add_counters(planes, counted);
    }
}
