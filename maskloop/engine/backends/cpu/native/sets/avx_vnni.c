/* Intel's desktops and laptops since Alder Lake. */
#include "../sets.h"

#ifdef BUILDS_AVX_VNNI
TARGET("avx2,fma,f16c,avxvnni")
#define SET avx_vnni
#define LANES 8
#define TILE_ROWS 5
#define VNNI "%{vex%} "
#include "../instance.h"
END_TARGET
#endif
