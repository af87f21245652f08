void kernel(const float *x, float *out) {
  for (int i = 0; i < M; i++) softmax(x + i * N, out + i * N, N, 4);
}
