INLINE float larger(float a, float b) { return a > b ? a : b; }

void kernel(const float *restrict x, float *restrict out) {
  for (int i = 0; i < M; i++, x += 4 * N, out += N)
    for (int j = 0; j < N; j++)
      out[j] = larger(larger(x[2 * j], x[2 * N + 2 * j]), larger(x[2 * j + 1], x[2 * N + 2 * j + 1]));
}
