/* All the kernels for the instruction set that kernel.c has just described. */

#include "vectors.h"

#include "linear.h"

#include "attention.h"

#include "decoder.h"

#undef NAME
#undef TARGET
#undef LANES
#undef TILE_ROWS
