#define _FILE_OFFSET_BITS 64
#define _DEFAULT_SOURCE
#include "strips.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

#include "crc.h"

enum { MOST_ROWS = 256 }; /* so that a chunk's places fit one call */

/* Where the bytes of one chunk go, in their order in the file. */
typedef struct {
    struct iovec places[3 * MOST_ROWS + 1];
    int n_places;
} Scatter;

typedef struct {
    int64_t path;
    int descriptor;
    float *unwanted; /* for the values that only the checksum needs */
    int64_t n_unwanted;
} Reader;

int prepare_strips(void)
{
    if (HAS_CRC)
        prepare_crc();
    return HAS_CRC != 0;
}

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

static void add_place(Scatter *scatter, float *values, int64_t n)
{
    struct iovec *end = scatter->places + scatter->n_places;
    if (scatter->n_places && (char *)end[-1].iov_base + end[-1].iov_len == (char *)values)
        end[-1].iov_len += n * sizeof(float);
    else if (n)
        scatter->places[scatter->n_places++] = (struct iovec){values, n * sizeof(float)};
}

static int read_chunk(const StripsJob *job, const Strip *strip, int64_t number, const Reader *reader)
{
    const int64_t first = strip->first_column + number * strip->width;
    const int64_t from = most(job->start - first, 0), to = least(job->start + job->n_columns - first, strip->width);
    const int64_t out_column = first + from - job->start;
    Scatter scatter;
    scatter.n_places = 0;
    for (int64_t row = 0; row < strip->n_rows; row++) {
        const int64_t target = job->targets[strip->targets + row];
        float *const unwanted = reader->unwanted + row * strip->width;
        float *const wanted = target < 0 ? unwanted + from : job->out + target * job->n_columns + out_column;
        add_place(&scatter, unwanted, from);
        add_place(&scatter, wanted, to - from);
        add_place(&scatter, unwanted + to, strip->width - to);
    }
    uint32_t checks[2];
    const size_t check_bytes = (strip->tag < 0 ? 1 : 2) * sizeof(uint32_t);
    const int64_t n_bytes = strip->n_rows * strip->width * sizeof(float) + check_bytes;
    scatter.places[scatter.n_places] = (struct iovec){checks, check_bytes};
    if (preadv(reader->descriptor, scatter.places, scatter.n_places + 1, strip->offset + number * n_bytes) != n_bytes)
        return 0;
    uint32_t crc = ~0u;
    for (int k = 0; k < scatter.n_places; k++)
        crc = add_to_crc(crc, scatter.places[k].iov_base, scatter.places[k].iov_len);
    crc = ~crc;
    return crc == checks[0] && (strip->tag < 0 || (crc ^ (uint32_t)(strip->tag + number)) == checks[1]);
}

static int get_ready(const StripsJob *job, const Strip *strip, Reader *reader)
{
    if (reader->path != strip->path) {
        if (reader->descriptor >= 0)
            close(reader->descriptor);
        reader->path = strip->path;
        reader->descriptor = open(job->paths + strip->path, O_RDONLY | O_CLOEXEC);
    }
    if (reader->n_unwanted < strip->n_rows * strip->width) {
        free(reader->unwanted);
        reader->n_unwanted = strip->n_rows * strip->width;
        reader->unwanted = malloc(reader->n_unwanted * sizeof(float));
    }
    return reader->descriptor >= 0 && reader->unwanted && strip->n_rows <= MOST_ROWS;
}

int read_strips(const StripsJob *job)
{
    Reader reader = {.path = -1, .descriptor = -1};
    int is_sound = 1;
    for (const Strip *strip = job->strips; is_sound && strip < job->strips + job->n_strips; strip++) {
        const int64_t from = most(job->start, strip->first_column) - strip->first_column;
        const int64_t to = least(job->start + job->n_columns, strip->stop_column) - strip->first_column;
        if (from >= to)
            continue;
        is_sound = get_ready(job, strip, &reader);
        for (int64_t number = from / strip->width; is_sound && number * strip->width < to; number++)
            is_sound = read_chunk(job, strip, number, &reader);
    }
    if (reader.descriptor >= 0)
        close(reader.descriptor);
    free(reader.unwanted);
    return is_sound;
}
