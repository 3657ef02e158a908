/* Chooses among the kernels. Each is lanes.h, compiled by a file that supplies one processor's instructions. */
#include "klom.h"

int klom_avx512(const KlomJob *job);
int klom_avx2(const KlomJob *job);
int klom_neon(const KlomJob *job);
int klom_baseline(const KlomJob *job);

KlomKernel klom_kernel(size_t place)
{
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && place-- == 0)
        return (KlomKernel){"avx512", klom_avx512};
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && place-- == 0)
        return (KlomKernel){"avx2", klom_avx2};
#elif defined(__aarch64__)
    if (place-- == 0)
        return (KlomKernel){"neon", klom_neon};
#endif
    return (KlomKernel){place == 0 ? "baseline" : NULL, klom_baseline};
}
