/* Reads memory and does almost nothing else. */

#include <stdint.h>

/* A wider vector than AVX2 has would go through the stack, and measure that instead. */
typedef uint64_t Line __attribute__((vector_size(32), aligned(8)));

enum { LINES_AHEAD = 32 };

/* Walks `streams` equal parts of the data side by side. The result keeps the compiler from dropping the loads. */
uint64_t read_all(const Line *data, long bytes, long streams) {
    long length = bytes / sizeof(Line) / streams;
    Line seen = {0};
    for (long line = 0; line < length; line++)
        for (long stream = 0; stream < streams; stream++) {
            const Line *at = data + stream * length + line;
            __builtin_prefetch(at + LINES_AHEAD, 0, 2);
            seen ^= *at;
        }
    uint64_t sum = 0;
    for (int lane = 0; lane < 4; lane++) sum += seen[lane];
    return sum;
}
