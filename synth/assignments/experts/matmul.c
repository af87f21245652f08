void kernel(const float *a, const float *b, float *out) { multiply(a, b, out, M, N, K, N, 1); }
