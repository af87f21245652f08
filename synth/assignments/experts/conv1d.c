void kernel(const float *x, const float *w, float *out) {
  enum { WIDTH = 8 * LANES };
  float padded[K - 1 + N] = {0};
  for (int i = 0; i < M; i++, x += N, w += K, out += N) {
    memcpy(padded + K - 1, x, 4 * N);
    for (int left = 0; left < N; left += WIDTH) {
      int j = left + WIDTH > N ? N - WIDTH : left;
      vector sums[8] = {0};
#pragma GCC unroll 1
      for (int p = 0; p < K; p++)
        for (int t = 0; t < 8; t++) sums[t] += w[p] * AT(padded + j + p + t * LANES);
      for (int t = 0; t < 8; t++) AT(out + j + t * LANES) = sums[t];
    }
  }
}
