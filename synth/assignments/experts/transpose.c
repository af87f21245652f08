typedef float four __attribute__((vector_size(16), aligned(4), may_alias));
typedef int picks __attribute__((vector_size(16)));
#define PICK(a, b, ...) __builtin_shuffle(a, b, (picks){__VA_ARGS__})

INLINE void turn(const float *x, float *out) {
  four a = *(four *)x, b = *(four *)(x + N), c = *(four *)(x + 2 * N), d = *(four *)(x + 3 * N);
  four e = PICK(a, b, 0, 4, 1, 5), f = PICK(a, b, 2, 6, 3, 7);
  four g = PICK(c, d, 0, 4, 1, 5), h = PICK(c, d, 2, 6, 3, 7);
  *(four *)out = PICK(e, g, 0, 1, 4, 5);
  *(four *)(out + M) = PICK(e, g, 2, 3, 6, 7);
  *(four *)(out + 2 * M) = PICK(f, h, 0, 1, 4, 5);
  *(four *)(out + 3 * M) = PICK(f, h, 2, 3, 6, 7);
}

void kernel(const float *x, float *out) {
  enum { TILE = 32 };
  for (int left = 0; left < N; left += TILE)
    for (int top = 0; top < M; top += TILE) {
      int i = top + TILE > M ? M - TILE : top, j = left + TILE > N ? N - TILE : left;
      for (int c = j; c < j + TILE; c += 4)
        for (int r = i; r < i + TILE; r += 4) turn(x + r * N + c, out + c * M + r);
    }
}
