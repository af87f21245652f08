void kernel(const float *x, const float *y, float *out) {
  int i = 0;
  for (; i + LANES <= M * N; i += LANES)
    AT(out + i) = AT(x + i) * AT(y + i) / (1 + exponential(-AT(x + i)));
  for (; i < M * N; i++) out[i] = x[i] * y[i] / (1 + expf(-x[i]));
}
