/* Arm cores with dot products, such as Neoverse N1 and Cortex-A76. */
#include "../sets.h"

#ifdef BUILDS_ARM_DOTS
#ifdef __clang__
TARGET("dotprod")
#else
TARGET("arch=armv8.2-a+dotprod")
#endif
#define SET sdot
#define LANES 4
#define TILE_ROWS 8
#define SDOT
#include "../instance.h"
END_TARGET
#endif
