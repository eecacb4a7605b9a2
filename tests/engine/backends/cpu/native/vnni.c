/* Stands in for sets.c, to give a CPU with AVX2 the two instructions of AVX-VNNI that the kernel uses. qemu 7 lacks
 * them. The set's compiled code runs as it is, and each time the CPU refuses one, a handler does its work. */
#define _GNU_SOURCE
#include <cpuid.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

static int cpuid_with_vnni(unsigned leaf, unsigned subleaf, unsigned *a, unsigned *b, unsigned *c, unsigned *d) {
    if (!__get_cpuid_count(leaf, subleaf, a, b, c, d)) *a = *b = *c = *d = 0;
    if (leaf == 7 && subleaf == 1) *a |= bit_AVXVNNI;
    return 1;
}

#define __get_cpuid_count cpuid_with_vnni
#include "sets.c"

/* Where XSAVE puts the registers' low halves, its mask of the parts that aren't all zero, and the high halves. */
enum { LOW_HALVES = 160, PARTS_IN_USE = 512, HIGH_HALVES = 576 };
enum { VPDPBUSD = 0x50, VPDPWSSD = 0x52, INSTRUCTION_BYTES = 5 };

union vector {
    uint8_t bytes[32];
    int8_t signed_bytes[32];
    int16_t halves[16];
    uint32_t lanes[8];
};

static _Atomic bool has_emulated;

static union vector read_register(const uint8_t *saved, int number) {
    union vector v;
    memcpy(v.bytes, saved + LOW_HALVES + 16 * number, 16), memcpy(v.bytes + 16, saved + HIGH_HALVES + 16 * number, 16);
    return v;
}

static void emulate(__attribute__((unused)) int number, __attribute__((unused)) siginfo_t *details, void *context) {
    mcontext_t *machine = &((ucontext_t *)context)->uc_mcontext;
    const uint8_t *code = (const uint8_t *)machine->gregs[REG_RIP];
    /* The prefix must be VEX.256.66.0F38.W0, and the operands three registers. Anything else ends the process. */
    const bool has_prefix = code[0] == 0xc4 && (code[1] & 0x1f) == 2 && (code[2] & 0x87) == 5;
    if (!has_prefix || (code[3] != VPDPBUSD && code[3] != VPDPWSSD) || code[4] >> 6 != 3) {
        signal(SIGILL, SIG_DFL);
        return;
    }
    uint8_t *saved = (uint8_t *)machine->fpregs;
    if (!(saved[PARTS_IN_USE] & 2)) memset(saved + LOW_HALVES, 0, 16 * 16);
    if (!(saved[PARTS_IN_USE] & 4)) memset(saved + HIGH_HALVES, 0, 16 * 16);
    saved[PARTS_IN_USE] |= 6;

    const int target = (code[4] >> 3 & 7) | (code[1] & 0x80 ? 0 : 8);
    const union vector a = read_register(saved, 15 - (code[2] >> 3 & 15));
    const union vector b = read_register(saved, (code[4] & 7) | (code[1] & 0x20 ? 0 : 8));
    union vector sums = read_register(saved, target);
    for (int i = 0; code[3] == VPDPBUSD && i < 32; i++) sums.lanes[i / 4] += a.bytes[i] * b.signed_bytes[i];
    for (int i = 0; code[3] == VPDPWSSD && i < 16; i++) sums.lanes[i / 2] += a.halves[i] * b.halves[i];
    memcpy(saved + LOW_HALVES + 16 * target, sums.bytes, 16);
    memcpy(saved + HIGH_HALVES + 16 * target, sums.bytes + 16, 16);
    machine->gregs[REG_RIP] += INSTRUCTION_BYTES;
    has_emulated = true;
}

__attribute__((constructor)) static void install(void) {
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, NULL);
}

/* A CPU with AVX-512 would run the other encoding of these instructions in silence, where Alder Lake would crash. */
__attribute__((destructor)) static void report(void) {
    if (has_emulated) fputs("emulated VEX\n", stderr);
}
