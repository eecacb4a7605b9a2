/* Both kernels for the instruction set that kernel.c has just described. */

typedef float FLOATS __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t WORDS __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#include "attention.h"
#include "linear.h"

#undef NAME
#undef TARGET
#undef LANES
#undef TILE_ROWS
