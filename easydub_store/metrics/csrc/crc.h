/* CRC-32C by the processor's instruction. It takes three cycles and can start every cycle, so three stripes of the
   bytes are summed at once, and joined by tables that move a sum past one stripe. */
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <nmmintrin.h>
#define CRC_TARGET __attribute__((target("sse4.2")))
#define HAS_CRC __builtin_cpu_supports("sse4.2")
#define CRC_OF_EIGHT _mm_crc32_u64
#define CRC_OF_FOUR _mm_crc32_u32
#elif defined(__aarch64__) && defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define CRC_TARGET
#define HAS_CRC 1
#define CRC_OF_EIGHT __crc32cd
#define CRC_OF_FOUR __crc32cw
#elif defined(__aarch64__) && defined(__linux__) && !defined(__clang__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define CRC_TARGET __attribute__((target("+crc")))
#define HAS_CRC ((getauxval(AT_HWCAP) & HWCAP_CRC32) != 0)
#define CRC_OF_EIGHT __crc32cd
#define CRC_OF_FOUR __crc32cw
#else
#define CRC_TARGET
#define HAS_CRC 0
#define CRC_OF_EIGHT(crc, word) ((crc) ^ (word)) /* never run */
#define CRC_OF_FOUR CRC_OF_EIGHT
#endif

enum { STRIPE = 440 }; /* a chunk's usual row of 4,000 bytes is three rounds, and little more */

static uint32_t past_stripe[4][256];

CRC_TARGET static void prepare_crc(void)
{
    for (int place = 0; place < 4; place++)
        for (uint32_t byte = 0; byte < 256; byte++) {
            uint64_t crc = byte << (8 * place);
            for (int k = 0; k < STRIPE; k += 8)
                crc = CRC_OF_EIGHT(crc, 0);
            past_stripe[place][byte] = (uint32_t)crc;
        }
}

static inline uint32_t moved(uint64_t crc)
{
    return past_stripe[0][crc & 255] ^ past_stripe[1][crc >> 8 & 255] ^ past_stripe[2][crc >> 16 & 255] ^
           past_stripe[3][crc >> 24 & 255];
}

static inline uint64_t eight_at(const char *bytes)
{
    uint64_t word;
    memcpy(&word, bytes, sizeof(word));
    return word;
}

/* Continues a sum, which starts as all ones and is inverted at the end. `n` is a multiple of 4. */
CRC_TARGET static uint32_t add_to_crc(uint64_t crc, const char *bytes, size_t n)
{
    for (; n >= 3 * STRIPE; bytes += 3 * STRIPE, n -= 3 * STRIPE) {
        uint64_t first = 0, second = 0, third = 0;
        for (int k = 0; k < STRIPE; k += 8) {
            first = CRC_OF_EIGHT(first, eight_at(bytes + k));
            second = CRC_OF_EIGHT(second, eight_at(bytes + STRIPE + k));
            third = CRC_OF_EIGHT(third, eight_at(bytes + 2 * STRIPE + k));
        }
        crc = moved(moved(moved(crc) ^ first) ^ second) ^ third;
    }
    for (; n >= 8; bytes += 8, n -= 8)
        crc = CRC_OF_EIGHT(crc, eight_at(bytes));
    if (n) {
        uint32_t word;
        memcpy(&word, bytes, sizeof(word));
        crc = CRC_OF_FOUR((uint32_t)crc, word);
    }
    return (uint32_t)crc;
}
