/* Intel since Haswell, and AMD since Zen. */
#include "../sets.h"

#ifdef __x86_64__
TARGET("avx2,fma,f16c")
#define SET avx2
#define LANES 8
#define TILE_ROWS 5
#include "../instance.h"
END_TARGET
#endif
