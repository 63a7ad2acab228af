// Quantized weights, keys and values: lines of kPanel bytes, and the floats that they stand for.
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
  typedef uint16_t Shorts __attribute__((vector_size(32)));
  const Shorts bits = (Shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)line)) << 7;
  return (__m256i)(bits ^ ((bits + 0x80) & 0x4000));
}
#endif

// Vector `v` of a line, over Gain(kItem). It is exact, and so is its upper half as a bf16.
template <Item kItem>
SLICEWAY_INLINE Floats Widen(const Word* line, int v) {
  typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
#if defined(__AVX512BF16__)
  // Without a mask these are the same instructions, but GCC 12 warns about its own header.
  if (kItem == Item::kFp8) return _mm512_maskz_cvtph_ps(0xFFFF, AsFloat16(line));
  const Ints codes = (Ints)_mm512_maskz_cvtepi8_epi32(0xFFFF, _mm_loadu_si128((const __m128i*)line));
#elif defined(__AVX2__)
  if (kItem == Item::kFp8) {
    const __m256i both = AsFloat16(line);
    return _mm256_cvtph_ps(v ? _mm256_extracti128_si256(both, 1) : _mm256_castsi256_si128(both));
  }
  const Ints codes = (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)(line + 2 * v)));
#else
  // Interleaving with itself twice puts a byte at the top of each lane. Every target can do that.
  typedef uint8_t Bytes __attribute__((vector_size(16)));
  typedef uint16_t Shorts __attribute__((vector_size(16)));
  const Bytes b = (Bytes)Load(line);
  const int i = v / 2 * 8, j = v % 2 * 4;
  const Shorts s = (Shorts)Bytes{b[i],     b[i],     b[i + 1], b[i + 1], b[i + 2], b[i + 2],
                                 b[i + 3], b[i + 3], b[i + 4], b[i + 4], b[i + 5], b[i + 5],
                                 b[i + 6], b[i + 6], b[i + 7], b[i + 7]};
  const Ints codes =
      (Ints)Shorts{s[j], s[j], s[j + 1], s[j + 1], s[j + 2], s[j + 2], s[j + 3], s[j + 3]} >> 24;
  if (kItem == Item::kFp8) {
    const Ints magnitude = codes & 0x7F;
    const Floats normal = (Floats)((magnitude << 20) + (112 << 23));
    const Floats size = magnitude < 8 ? normal + normal - 0x1p-14f : normal;
    return (Floats)((Words)size | (Words)(magnitude == 0x7F) | ((Words)codes & 0x80000000u));
  }
#endif
  return __builtin_convertvector(codes, Floats);
}

// As Widen, or if kPairs the bf16 pairs that this line makes with the next.
template <Item kItem, bool kPairs>
SLICEWAY_INLINE Words WidenToWords(const Word* line, int v) {
  const Words first = (Words)Widen<kItem>(line, v);
  return kPairs ? first >> 16 | (Words)Widen<kItem>(line + kLineWords, v) : first;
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
