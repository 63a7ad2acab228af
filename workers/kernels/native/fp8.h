// Weights, keys and values in float8_e4m3fn: lines of kPanel bytes, and the floats they stand for.
//
// No float32 on the way is denormal, so it does not matter whether the thread flushes those.
#pragma once

#include "vectors.h"

namespace sliceway {
namespace {

constexpr int kLineWords = kPanel / sizeof(Word);

// What to multiply by to undo Widen. An fp8 is read as a float16, whose exponent bias is 8 more.
constexpr float Gain(Item item) { return item == Item::kFp8 ? 256 : 1; }

#if defined(__AVX2__)
// Sign-extended and shifted, an fp8 is a float16 whose top exponent bit repeats the sign. That bit
// must be 0, but 1 for NaN, which is the only code that carries into it when one is added.
SLICEWAY_INLINE __m256i AsFloat16(const Word* line) {
  typedef uint16_t Line __attribute__((vector_size(32)));
  const Line bits = (Line)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)line)) << 7;
  return (__m256i)(bits ^ ((bits + 0x80) & 0x4000));
}
#endif

// Vector `v` of a line, over Gain(). It is exact, and so is its upper half as a bf16.
SLICEWAY_INLINE Floats Widen(const Word* line, int v) {
#if defined(__AVX512BF16__)
  return _mm512_maskz_cvtph_ps(0xFFFF, AsFloat16(line));  // Unmasked, it makes GCC 12 warn.
#elif defined(__AVX2__)
  const __m256i both = AsFloat16(line);
  return _mm256_cvtph_ps(v ? _mm256_extracti128_si256(both, 1) : _mm256_castsi256_si128(both));
#else
  const Shorts s = (Shorts)Doubled(line, v / 2);
  const int i = v % 2 * 4;
  const Words codes =
      (Words)Shorts{s[i], s[i], s[i + 1], s[i + 1], s[i + 2], s[i + 2], s[i + 3], s[i + 3]};
  const Ints magnitude = (Ints)(codes >> 4 & 0x07F00000);
  const Floats normal = (Floats)(magnitude + (112 << 23));
  const Floats size = magnitude < 0x00800000 ? normal + normal - 0x1p-14f : normal;
  return (Floats)((Words)size | (Words)(magnitude == 0x07F00000) | (codes & 0x80000000u));
#endif
}

// As Widen, or if kPairs the bf16 pairs that this line makes with the next.
template <bool kPairs>
SLICEWAY_INLINE Words WidenToWords(const Word* line, int v) {
  const Words first = (Words)Widen(line, v);
  return kPairs ? first >> 16 | (Words)Widen(line + kLineWords, v) : first;
}

// To the nearest float8_e4m3fn, ties to even, after clipping to its range. NaN stays NaN.
SLICEWAY_INLINE uint8_t RoundToFp8(float value) {
  const Word bits = BitsOfFloat(value), magnitude = bits & 0x7FFFFFFFu;
  const Word clipped = Min(magnitude, BitsOfFloat(448));
  const Word normal = ((clipped + 0x7FFFFu + (clipped >> 20 & 1)) >> 20) - (120 << 3);
  // Floats near 2^14 lie as far apart as the subnormal codes do, so this sum rounds to one.
  const Word subnormal = BitsOfFloat(FloatOfBits(clipped) + 0x1p14f) - BitsOfFloat(0x1p14f);
  const Word code = clipped < BitsOfFloat(0x1p-6f) ? subnormal : normal;
  return (magnitude > 0x7F800000u ? 0x7F : code) | (bits >> 24 & 0x80);
}

}  // namespace
}  // namespace sliceway
