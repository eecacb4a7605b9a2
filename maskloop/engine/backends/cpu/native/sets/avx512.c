/* Intel's servers since Skylake. */
#include "../sets.h"

#ifdef __x86_64__
TARGET("avx2,fma,f16c,avx512f,avx512bw")
#define SET avx512
#define LANES 16
#define TILE_ROWS 12
#include "../instance.h"
END_TARGET
#endif
