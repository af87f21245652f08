static float scores[M * N];

void kernel(const float *q, const float *k, const float *v, float *out) {
  multiply(q, k, scores, M, N, K, 1, K);
  for (int i = 0; i < M; i++) softmax(scores + i * N, scores + i * N, N, 1 / sqrtf(K));
  multiply(scores, v, out, M, K, N, K, 1);
}
