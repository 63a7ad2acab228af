// Products with an int8 matrix, in integers, which take half the instructions that floats would.
//
// A row's inputs are cut into spans, by the matrix's shape alone. Each span is rounded to int16
// multiples of a power of two, which keeps 15 bits of its largest input: in all, less error than
// rounding to bf16. For float32 a second pass adds the next 15 bits. A pass's sum is exact; the
// sums are scaled and added up in order.
#pragma once

#include "matmul.h"
#include "spans.h"

namespace sliceway {
namespace {

constexpr int kPairWords = 2 * kPanel / sizeof(Word);  // A line has two inputs of each output.

// Vector `v` of a line, as pairs of int16.
SLICEWAY_INLINE Words WidenPairs(const Word* line, int v) {
#if defined(__AVX512BF16__)
  return (Words)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i*)line));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)line + v));
#else
  return (Words)((Shorts)Doubled(line + v / 2 * kLanes, v % 2) >> 8);
#endif
}

// Adds to each lane the dot product of that lane's two pairs of int16.
SLICEWAY_INLINE Words DotAddPairs(Words a, Words b, Words sum) {
#if defined(__AVX512BF16__)
  return (Words)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return InOrder(sum + (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b));
#elif defined(__SSE2__)
  return sum + (Words)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  return sum + (Words)(((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16)) +
         (Words)(((Ints)a >> 16) * ((Ints)b >> 16));
#endif
}

// A packed row has, for each span and pass, its unit as a float and then these words. Where a span
// begins or ends inside a pair, the other half is zero.
constexpr int PairsOf(Span span) { return (span.start + span.size + 1) / 2 - span.start / 2; }
constexpr int Passes(const MatrixFormat& format) { return format.bf16 ? 1 : 2; }

int Int8RowWords(const MatrixFormat& format) {
  int words = 0;
  for (Span span = FirstSpan(format); span.size; span = NextSpan(format, span))
    words += Passes(format) * (1 + PairsOf(span));
  return words;
}

void Int8Pack(const MatrixFormat& format, const float* row, Word* out) {
  constexpr float kRounder = 12582912.0f;  // Adding it leaves the nearest integer in the low bits.
  for (Span span = FirstSpan(format); span.size; span = NextSpan(format, span)) {
    const float* values = row + span.start;
    int peak = 32 << 23;  // As bits, among which NaN is largest. The floor keeps the units normal.
    for (int i = 0; i < span.size; ++i) peak = Max(peak, BitsOfFloat(values[i]) & 0x7FFFFFFF);
    const Word exponent = (Word(peak) + 0x100) >> 23;  // With room to round up.
    float unit = exponent < 255 ? FloatOfBits((exponent - 14) << 23) : __builtin_nanf("");
    float rest[kSpan], factor = 1 / unit;
    for (int pass = 0; pass < Passes(format); ++pass, values = rest, factor = 0x1p15f) {
      uint16_t codes[kSpan + 2], *own = codes + span.start % 2;
      codes[0] = own[span.size] = 0;
      for (int i = 0; i < span.size; ++i) {
        const float exact = values[i] * factor, rounded = exact + kRounder;
        own[i] = BitsOfFloat(rounded);
        rest[i] = exact - (rounded - kRounder);
      }
      *out++ = BitsOfFloat(pass ? unit * 0x1p-15f : unit);
      memcpy(out, codes, PairsOf(span) * sizeof(Word));
      out += PairsOf(span);
    }
  }
}

// Adds one pass over one span to `totals`. `x` is at the pass's unit. The cache is asked for what
// lies `ahead` bytes after each line, which need not exist.
template <int kRows, int kVectors>
SLICEWAY_ALONE void Int8Tile(const Word* x, int pairs, int64_t stride, const Word* const* panels,
                             int offset, uintptr_t ahead, const float* const* scales,
                             Floats* totals) {
  constexpr int kPanels = kVectors / kPerPanel;
  const Word *units = x++, *lines[kPanels];
  Words sums[kRows][kVectors] = {};
  for (int p = 0; p < kPanels; ++p) lines[p] = panels[p] + offset;
  const Word* end = x + pairs;
  do {
    SLICEWAY_UNROLL
    for (const Word* line : lines) __builtin_prefetch((const void*)((uintptr_t)line + ahead));
    Words inputs[kRows], weights[kVectors];
    SLICEWAY_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      weights[v] = WidenPairs(lines[v / kPerPanel], v % kPerPanel);
      // A wide tile keeps its inputs in registers, and a tall one its weights.
      SLICEWAY_UNROLL
      for (int r = 0; kVectors > kRows && r < kRows; ++r) {
        if (v == 0) inputs[r] = Words{} + x[r * stride];
        sums[r][v] = DotAddPairs(weights[v], inputs[r], sums[r][v]);
      }
    }
    SLICEWAY_UNROLL
    for (int r = 0; kVectors <= kRows && r < kRows; ++r) {
      const Words input = Words{} + x[r * stride];
      SLICEWAY_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = DotAddPairs(weights[v], input, sums[r][v]);
    }
    SLICEWAY_UNROLL
    for (const Word*& line : lines) line = Afresh(line + kPairWords);
  } while ((x = Afresh(x + 1)) != end);
  SLICEWAY_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const float unit = FloatOfBits(units[r * stride]);
    SLICEWAY_UNROLL
    for (int v = 0; v < kVectors; ++v, ++totals)
      *totals = MulAdd(__builtin_convertvector((Ints)sums[r][v], Floats) * unit,
                       Load(scales[v / kPerPanel] + v % kPerPanel * kLanes), *totals);
  }
}

void Int8Matmul(const MatmulTask& task) {
  const MatrixFormat& format = task.format;
  const auto tiling = CutIntoTiles(task.rows, [](auto rows, auto vectors) {
    return Int8Tile<decltype(rows)::value, decltype(vectors)::value>;
  });
  const int count = tiling.panels, vectors = count * kPerPanel, last = (task.features - 1) / kPanel;
  const int64_t panel_words = int64_t{(format.inputs + 1) / 2} * kPairWords;
  // Four panels at once keep memory busy with a short lead. Otherwise, fetch the next panels.
  const bool wide = count >= 4 && tiling.tiles == 1;
  const uintptr_t ahead = wide ? 512 : count * panel_words * sizeof(Word);
  for (int first = 0; first <= last; first += count) {
    for (int tile = 0, row = 0; tile < tiling.tiles; row += tiling.Rows(tile++)) {
      Floats totals[kTileRows * kMostFeatures / kLanes];
      for (int n = 0; n < tiling.Rows(tile) * vectors; ++n) totals[n] = Floats{};
      const Word *x = task.x + row * task.x_stride, *panels[kMostFeatures / kPanel];
      const float* scales[kMostFeatures / kPanel];
      for (Span span = FirstSpan(format); span.size; span = NextSpan(format, span)) {
        for (int p = 0; p < count; ++p) {
          const int panel = Min(first + p, last);  // Results past the end are not stored.
          panels[p] = task.panels + panel * panel_words;
          scales[p] = task.scales + span.tile * task.scale_stride + panel * kPanel;
        }
        for (int pass = 0; pass < Passes(format); ++pass, x += 1 + PairsOf(span))
          tiling.Of(tile)(x, PairsOf(span), task.x_stride, panels, span.start / 2 * kPairWords,
                          ahead, scales, totals);
      }
      for (int r = 0; r < tiling.Rows(tile); ++r)
        for (int v = 0, i = first * kPanel; v < vectors; ++v, i += kLanes)
          Store(totals[r * vectors + v], task.out + (row + r) * task.out_stride + i,
                task.features - i);
    }
  }
}

}  // namespace
}  // namespace sliceway
