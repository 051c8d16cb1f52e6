// Products of a few rows with a matrix that is not in the cache, for AVX2.
//
// MKL first copies the matrix, or else waits for memory line by line. These copy nothing, and
// fetch the next expert's matrix while they work on this one's.
#pragma once

#include <immintrin.h>

#include <cstdint>

extern "C" int MKL_Get_Max_Threads();

namespace pp::few_rows {

constexpr int64_t kMostRows = 96, kLargestMatrix = 1 << 16;  // Two fit a core's 512 KiB of L2.

// For `rows` rows and a matrix of `height` × `width`.
inline bool Serves(int64_t rows, int64_t height, int64_t width) {
  const bool is_even = height % 4 == 0 && width % 16 == 0 && height * width > 0;
  return is_even && rows <= kMostRows && height * width <= kLargestMatrix &&
         MKL_Get_Max_Threads() == 1;
}

// Spreads the prefetches of `count` floats over so many steps. None can fault.
struct Prefetcher {
  Prefetcher(const float* start, int64_t count, int64_t steps)
      : at(reinterpret_cast<uintptr_t>(start)), stride((4 * count + steps - 1) / steps) {}

  void Step() {
    __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    at += stride;
  }

  uintptr_t at, stride;
};

#define PP_UNROLLED(i, count) _Pragma("GCC unroll 6") for (int i = 0; i < count; ++i)

// out[kRows, n] (+)= a[kRows, k] @ b[k, n], where a's rows and columns have these strides.
template <int kRows, bool kAdds>
void Strip(int64_t n, int64_t k, const float* a, int64_t down, int64_t across, const float* b,
           float* out, Prefetcher& shared) {
  Prefetcher next = shared;  // In registers.
  for (int64_t column = 0; column < n; column += 16) {
    __m256 sums[kRows][2] = {};
    for (int64_t p = 0; p < k; ++p) {
      const float* row = b + p * n + column;
      const __m256 low = _mm256_loadu_ps(row), high = _mm256_loadu_ps(row + 8);
      PP_UNROLLED(i, kRows) {
        const __m256 factor = _mm256_set1_ps(a[i * down + p * across]);
        sums[i][0] = _mm256_fmadd_ps(factor, low, sums[i][0]);
        sums[i][1] = _mm256_fmadd_ps(factor, high, sums[i][1]);
      }
      next.Step();
    }
    PP_UNROLLED(i, kRows) PP_UNROLLED(half, 2) {
      float* to = out + i * n + column + 8 * half;
      _mm256_storeu_ps(to, kAdds ? sums[i][half] + _mm256_loadu_ps(to) : sums[i][half]);
    }
  }
  shared = next;
}

// out[m, n] (+)= a[m, k] @ b[k, n]. `next` has as many elements as b, or with kAdds as out.
template <bool kAdds>
void Multiply(int64_t m, int64_t n, int64_t k, const float* a, int64_t down, int64_t across,
              const float* b, float* out, const float* next) {
  constexpr decltype(&Strip<1, kAdds>) kStrips[] = {Strip<1, kAdds>, Strip<2, kAdds>,
                                                    Strip<3, kAdds>, Strip<4, kAdds>,
                                                    Strip<5, kAdds>, Strip<6, kAdds>};
  int64_t strips = (m + 5) / 6;
  Prefetcher ahead(next, (kAdds ? m : k) * n, strips * (n / 16) * k);
  for (int64_t first = 0; strips; --strips) {
    const int64_t rows = (m - first) / strips;  // A thin last strip would idle the multipliers.
    kStrips[rows - 1](n, k, a + first * down, down, across, b, out + first * n, ahead);
    first += rows;
  }
}

// out[kRows, 4] = a[kRows, k] @ b[4, k].T
template <int kRows>
inline void Dots(int64_t n, int64_t k, const float* a, const float* b, float* out,
                 Prefetcher& next) {
  __m256 sums[kRows][4] = {};
  for (int64_t p = 0; p < k; p += 8) {
    __m256 left[kRows];
    PP_UNROLLED(i, kRows) left[i] = _mm256_loadu_ps(a + i * k + p);
    PP_UNROLLED(j, 4) {
      __m256 right = _mm256_loadu_ps(b + j * k + p);
      asm("" : "+x"(right));  // Or the compiler loads it again for each row.
      PP_UNROLLED(i, kRows) sums[i][j] = _mm256_fmadd_ps(left[i], right, sums[i][j]);
    }
    next.Step();
  }
  PP_UNROLLED(i, kRows) {
    const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(sums[i][0], sums[i][1]),
                                         _mm256_hadd_ps(sums[i][2], sums[i][3]));
    _mm_storeu_ps(out + i * n, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
  }
}

// out[m, n] = a[m, k] @ b[n, k].T
inline void MultiplyTransposed(int64_t m, int64_t n, int64_t k, const float* a, const float* b,
                               float* out, const float* next) {
  Prefetcher ahead(next, n * k, (m + 2) / 3 * (n / 4) * (k / 8));
  for (int64_t column = 0; column < n; column += 4, b += 4 * k, out += 4) {
    int64_t row = 0;
    for (; row + 3 <= m; row += 3) Dots<3>(n, k, a + row * k, b, out + row * n, ahead);
    if (m - row == 2) Dots<2>(n, k, a + row * k, b, out + row * n, ahead);
    if (m - row == 1) Dots<1>(n, k, a + row * k, b, out + row * n, ahead);
  }
}

}  // namespace pp::few_rows
