/* The machine's limits, as kernels. IDLE does nothing, MEMORY streams through the inputs and the
 * output, and ARITHMETIC does FLOPS operations in registers. SIZES lists the arrays' lengths.
 * LANES must be as in the experts' vectors.h. That cannot include a file of ours, as it is part of
 * every task's bundle. */
#if defined __AVX512F__
#define LANES 16
#elif defined __AVX__
#define LANES 8
#else
#define LANES 4
#endif
#define CHAINS 12

typedef float vector __attribute__((vector_size(4 * LANES)));

void kernel(vector *a, vector *b, vector *c, vector *d) {
#ifndef IDLE
  const long sizes[] = {SIZES}, inputs = sizeof sizes / sizeof *sizes - 1;
  vector *arrays[] = {a, b, c, d}, *out = arrays[inputs], sums[CHAINS], x = *a * 0.01f, total = x;
  for (int j = 0; j < CHAINS; j++) sums[j] = x + (float)j;
#ifdef MEMORY
  for (long step = 0, steps = sizes[0] / LANES / 8; step < steps; step++)
#pragma GCC unroll 4
    for (int n = 0; n <= inputs; n++)
      for (long j = 0, share = sizes[n] / LANES / steps; j < share; j++)
        if (n < inputs) sums[j % CHAINS] += arrays[n][step * share + j];
        else out[step * share + j] = sums[j % CHAINS];
#else
  for (long i = 0; i < FLOPS / (2 * LANES * CHAINS); i++)
    for (int j = 0; j < CHAINS; j++) sums[j] = sums[j] * x + total;
#endif
  for (int j = 0; j < CHAINS; j++) total += sums[j];
  *out = total;
#endif
}
