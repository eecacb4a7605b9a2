/* All the kernels, for the instruction set that a file in sets/ has just described. Each part uses those above it. */

/* The output columns that a tile computes. */
#define PANEL (2 * LANES)

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#ifdef __x86_64__
#include "x86.h"
#else
#include "arm.h"
#endif

#include "vectors.h"

#include "inputs.h"

#include "packing.h"

#include "tiles.h"

#include "linear.h"

#include "attention.h"

#include "state.h"

#include "cached.h"

#include "mlp.h"

#include "decoder.h"

#define QUOTED(name) #name
#define KERNELS(name, bfloat16_format) \
    {QUOTED(name), PANEL, bfloat16_format, pack, look_up, linear, attention, activate_all, token_bytes, decode}

const struct kernels SET = KERNELS(SET, BFLOAT16);
