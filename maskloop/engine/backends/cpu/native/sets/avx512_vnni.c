/* Intel's servers since Cascade Lake, and AMD since Zen 4. Only avx512_bf16 runs a bfloat16 instruction. */
#include "../sets.h"

#ifdef BUILDS_AVX512_VNNI
TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vnni,avx512bf16")
#define SET avx512_vnni
#define LANES 16
#define TILE_ROWS 12
#define VNNI ""
#define DOTS_BFLOAT16
#include "../instance.h"
const struct kernels avx512_bf16 = KERNELS(avx512_bf16, BFLOAT16_DOT);
END_TARGET
#endif
