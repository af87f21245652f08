/* What the experts share. The sizes M, N and K are defined before it. */
#include <math.h>
#include <string.h>

#if defined __AVX512F__
#define LANES 16
#elif defined __AVX__
#define LANES 8
#else
#define LANES 4
#endif
#define INLINE static inline __attribute__((always_inline))

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int integers __attribute__((vector_size(4 * LANES), aligned(4)));
#define AT(pointer) (*(vector *)(pointer))

INLINE float sum_of(vector v) {
  float sum = 0;
  for (int i = 0; i < LANES; i++) sum += v[i];
  return sum;
}

INLINE float dot(const float *a, const float *b, int n) {
  vector sums[4] = {0};
  int i = 0;
  for (; i + 4 * LANES <= n; i += 4 * LANES)
    for (int j = 0; j < 4; j++) sums[j] += AT(a + i + j * LANES) * AT(b + i + j * LANES);
  for (; i + LANES <= n; i += LANES) sums[0] += AT(a + i) * AT(b + i);
  float sum = sum_of(sums[0] + sums[1] + sums[2] + sums[3]);
  for (; i < n; i++) sum += a[i] * b[i];
  return sum;
}

/* For x within 80 of 0: a power of two, times a series in what is left over. */
INLINE vector exponential(vector x) {
  const float rounder = 12582912;
  vector shifted = x * 1.44269504f + rounder, r = x - (shifted - rounder) * 0.693147181f;
  vector series = 1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f)))));
  return (vector)((integers)series + ((integers)shifted << 23));
}

/* Normal inputs are small enough to need no maximum taken off. */
INLINE void softmax(const float *x, float *out, int n, float scale) {
  vector sums = {0};
  int i = 0;
  for (; i + LANES <= n; i += LANES) sums += AT(out + i) = exponential(AT(x + i) * scale);
  float sum = sum_of(sums);
  for (; i < n; i++) sum += out[i] = expf(x[i] * scale);
  sum = 1 / sum;
  for (i = 0; i < n; i++) out[i] *= sum;
}

/* c = a b, in tiles of six rows and two vectors. b[p][j] lies at p * down + j * across. */
INLINE void multiply(const float *a, const float *b, float *c, int m, int n, int k, int down,
                     int across) {
  enum { ROWS = 6, WIDTH = 2 * LANES };
  float panel[k][WIDTH] __attribute__((aligned(64)));
  for (int left = 0; left < n; left += WIDTH) {
    int j = left + WIDTH > n ? n - WIDTH : left; /* the last tile overlaps the one before it */
    for (int p = 0; p < k; p++)
      for (int t = 0; t < WIDTH; t++) panel[p][t] = b[p * down + (j + t) * across];
    for (int top = 0; top < m; top += ROWS) {
      int i = top + ROWS > m ? m - ROWS : top;
      vector sums[ROWS][2] = {0};
      for (int p = 0; p < k; p++) {
        vector one = AT(panel[p]), other = AT(panel[p] + LANES);
        for (int r = 0; r < ROWS; r++) {
          sums[r][0] += a[(i + r) * k + p] * one;
          sums[r][1] += a[(i + r) * k + p] * other;
        }
      }
      for (int r = 0; r < ROWS; r++)
        for (int t = 0; t < 2; t++) AT(c + (i + r) * n + j + t * LANES) = sums[r][t];
    }
  }
}
