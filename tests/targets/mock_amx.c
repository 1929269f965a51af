// Carries out AMX's instructions on a processor that lacks them, by Intel's manual: each raises SIGILL.
// Anything else, or a use of registers that are not configured as 16 rows of 64 bytes, aborts.
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

long products;  // how many times TDPBF16PS has run
static __thread union { uint16_t halves[16][32]; float sums[16][16]; } tiles[8];
static __thread int configured;
static const int NUMBERED[16] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                 REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
enum { NONE = 0, F3 = 2, F2 = 3 };  // VEX's prefixes

static float widen(uint16_t half) {
  union { uint32_t bits; float number; } x = {half & 0x7f80 ? (uint32_t)half << 16 : 0};  // subnormals count as zero
  return x.number;
}

static void multiply(int c, int a, int b) {
  if (c == a || c == b || a == b) abort();
  for (int m = 0; m < 16; m++) {
    float parts[2][16] = {0};  // even and odd terms are summed apart
    for (int k = 0; k < 32; k++)
      for (int n = 0; n < 16; n++)
        parts[k & 1][n] += widen(tiles[a].halves[m][k]) * widen(tiles[b].halves[k / 2][2 * n + (k & 1)]);
    for (int n = 0; n < 16; n++) tiles[c].sums[m][n] += parts[0][n] + parts[1][n];
  }
  __atomic_add_fetch(&products, 1, __ATOMIC_RELAXED);
}

static void configure(const uint8_t *bytes) {
  for (int n = 0; n < 64; n++)
    if (bytes[n] != (n == 0 ? 1 : n >= 16 && n < 32 && n % 2 == 0 ? 64 : n >= 48 && n < 56 ? 16 : 0)) abort();
  configured = 1;
}

static void emulate(int signal, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const uint8_t *code = (const uint8_t *)registers[REG_RIP], *next = code + 5;
  if (code[0] != 0xc4 || (code[1] & 31) != 2) abort();
  int prefix = code[2] & 3, opcode = code[3], mode = code[4] >> 6, tile = code[4] >> 3 & 7, low = code[4] & 7;
  char *start = 0;
  long stride = 0;
  if (mode != 3) {
    if (low == 4) {
      int index = (*next >> 3 & 7) | (~code[1] >> 3 & 8);
      stride = index == 4 ? 0 : registers[NUMBERED[index]] << (*next >> 6);
      low = *next++ & 7;
    }
    if (mode == 0 && low == 5) abort();  // it has no base register
    start = (char *)registers[NUMBERED[low | (~code[1] >> 2 & 8)]];
    start += mode == 1 ? *(const int8_t *)next : mode == 2 ? *(const int32_t *)next : 0;
    next += mode == 2 ? 4 : mode;
  }
  if (opcode == 0x49 && prefix == NONE && mode != 3) configure((const uint8_t *)start + stride);
  else if (!configured) abort();
  else if (opcode == 0x49 && prefix == NONE) configured = 0;
  else if (opcode == 0x49 && prefix == F2) memset(&tiles[tile], 0, sizeof *tiles);
  else if (opcode == 0x4b && prefix == F2) for (int m = 0; m < 16; m++) memcpy(tiles[tile].sums[m], start + m * stride, 64);
  else if (opcode == 0x4b && prefix == F3) for (int m = 0; m < 16; m++) memcpy(start + m * stride, tiles[tile].sums[m], 64);
  else if (opcode == 0x5c && prefix == F3) multiply(tile, low, ~code[2] >> 3 & 7);
  else abort();
  registers[REG_RIP] = (greg_t)next;
}

static struct sigaction before;

void start(void) { sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, &before); }

void stop(void) { sigaction(SIGILL, &before, 0); }
