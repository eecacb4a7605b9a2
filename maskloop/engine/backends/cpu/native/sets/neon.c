/* Any 64-bit Arm CPU. */
#include "../sets.h"

#ifdef __aarch64__
#define SET neon
#define LANES 4
#define TILE_ROWS 8
#include "../instance.h"
#endif
