/* Arm cores with 8-bit matrix products, such as Neoverse V1 and N2. */
#include "../sets.h"

#ifdef BUILDS_ARM_DOTS
#ifdef __clang__
TARGET("dotprod,i8mm")
#else
TARGET("arch=armv8.2-a+dotprod+i8mm")
#endif
#define SET i8mm
#define LANES 4
#define TILE_ROWS 8
#define SDOT
#define I8MM
#include "../instance.h"
END_TARGET
#endif
