void kernel(const float *restrict x, const float *restrict w, const float *restrict b,
            float *restrict out) {
  float ones[N];
  for (int j = 0; j < N; j++) ones[j] = 1;
  for (int i = 0; i < M; i++, x += N, out += N) {
    float mean = dot(x, ones, N) / N, scale = 1 / sqrtf(dot(x, x, N) / N - mean * mean + 1e-5f);
    for (int j = 0; j < N; j++) out[j] = (x[j] - mean) * scale * w[j] + b[j];
  }
}
