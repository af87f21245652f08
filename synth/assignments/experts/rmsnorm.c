void kernel(const float *restrict x, const float *restrict w, float *restrict out) {
  for (int i = 0; i < M; i++, x += N, out += N) {
    float scale = 1 / sqrtf(dot(x, x, N) / N + 1e-5f);
    for (int j = 0; j < N; j++) out[j] = x[j] * scale * w[j];
  }
}
