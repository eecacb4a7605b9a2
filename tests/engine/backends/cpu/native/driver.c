/* `driver` lists the instruction sets of this CPU, and `driver SET CHECK` runs a check on one. */
#include "driver.h"

const struct kernels *set;
struct pool *one_thread, *three_threads;
char subject[200] = "driver";

void *exactly(long bytes) {
    void *memory;
    EXPECT(!posix_memalign(&memory, LINE_BYTES, bytes), "there is no memory for %ld bytes", bytes);
    return memset(memory, 0xff, bytes);
}

static uint32_t draw(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return state >> 32;
}

double uniform(double least, double most) { return least + (most - least) * (draw() * 0x1p-32); }
long between(long least, long most) { return least + draw() % (most - least + 1); }

float *random_floats(long count, double least, double most) {
    float *floats = NEW(float, count);
    for (long i = 0; i < count; i++) floats[i] = uniform(least, most);
    return floats;
}

int main(int count, char **arguments) {
    for (int i = 0; instruction_set(i); i++) {
        if (count == 1) puts(instruction_set(i)->name);
        else if (!strcmp(instruction_set(i)->name, arguments[1])) set = instruction_set(i);
    }
    if (count == 1) return 0;
    EXPECT(count == 3 && set, "give a set that this CPU runs, and a check");
    one_thread = pool_open(1), three_threads = pool_open(3);
    if (!strcmp(arguments[2], "matrices")) check_matrices();
    else if (!strcmp(arguments[2], "attention")) check_attention();
    else if (!strcmp(arguments[2], "decoder")) check_decoder();
    else EXPECT(false, "there is no check called %s", arguments[2]);
    pool_close(one_thread), pool_close(three_threads);
}
