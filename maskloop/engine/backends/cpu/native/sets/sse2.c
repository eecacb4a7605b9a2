/* Any x86-64 CPU. */
#include "../sets.h"

#ifdef __x86_64__
#define SET sse2
#define LANES 4
#define TILE_ROWS 4
#include "../instance.h"
#endif
