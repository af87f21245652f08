void kernel(const float *a, const float *x, float *out) {
  for (int i = 0; i < M; i++) out[i] = dot(a + i * N, x, N);
}
