// Products of rows with panels. Each result has a lane to itself and is summed in input order.
#pragma once

#include "vectors.h"

namespace sliceway {
namespace {

constexpr int InputWords(bool bf16, int words) { return bf16 && kWidens ? 2 * words : words; }
constexpr int TileFeatures(int rows) { return TileVectors(Min(rows, kTileRows)) * kLanes; }

void Pack(bool bf16, const float* __restrict values, int size, Word* __restrict out) {
  if (!bf16) {
    memcpy(out, values, size * sizeof(float));
  } else if (kWidens) {
    for (int i = 0; i < size; ++i) out[i] = RoundToBf16(values[i]) << 16;
    if (size % 2) out[size] = 0;
  } else {
    for (int i = 0; i < size / 2; ++i)
      out[i] = RoundToBf16(values[2 * i]) | RoundToBf16(values[2 * i + 1]) << 16;
    if (size % 2) out[size / 2] = RoundToBf16(values[size - 1]);
  }
}

// Memory to ask the cache for during a tile, `step` bytes further for each word. It need not exist.
struct Ahead {
  uintptr_t start, step;
};

// out[kRows, features] = kRows packed rows times the panels that kVectors vectors span.
template <bool kBf16, int kRows, int kVectors>
SLICEWAY_ALONE void MultiplyTile(const Word* x, int words, const Word* const* panels, Ahead ahead,
                                 float* out, int64_t out_stride, int features) {
  constexpr int kParts = InputWords(kBf16, 1), kPerPanel = kPanel / kLanes;
  const int64_t stride = int64_t{words} * kParts;
  Floats sums[kRows][kVectors] = {};
  const Word* lines[kVectors / kPerPanel];
  for (int p = 0; p < kVectors / kPerPanel; ++p) lines[p] = panels[p];
  for (const Word* end = x + stride; x != end; x = Afresh(x + kParts), ahead.start += ahead.step) {
    __builtin_prefetch((const void*)ahead.start, 0, 2);
    SLICEWAY_UNROLL
    for (int part = 0; part < kParts; ++part) {
      Words inputs[kRows], weights[kVectors];
      SLICEWAY_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        weights[v] = Load(lines[v / kPerPanel] + v % kPerPanel * kLanes);
        if (kParts == 2) weights[v] = (Words)Halves(weights[v], part);
        // A wide tile keeps its inputs in registers, and a tall one its weights.
        SLICEWAY_UNROLL
        for (int r = 0; kVectors > kRows && r < kRows; ++r) {
          if (v == 0) inputs[r] = Words{} + x[r * stride + part];
          sums[r][v] = DotAdd<kBf16 && !kWidens>(weights[v], inputs[r], sums[r][v]);
        }
      }
      SLICEWAY_UNROLL
      for (int r = 0; kVectors <= kRows && r < kRows; ++r) {
        const Words input = Words{} + x[r * stride + part];
        SLICEWAY_UNROLL
        for (int v = 0; v < kVectors; ++v)
          sums[r][v] = DotAdd<kBf16 && !kWidens>(weights[v], input, sums[r][v]);
      }
      SLICEWAY_UNROLL
      for (const Word*& line : lines) line = Afresh(line + (part == kParts - 1 ? kPanel : 0));
    }
  }
  SLICEWAY_UNROLL
  for (int r = 0; r < kRows; ++r) {
    SLICEWAY_UNROLL
    for (int v = 0; v < kVectors; ++v)
      Store(sums[r][v], out + r * out_stride + v * kLanes, features - v * kLanes);
  }
}

// Any number of rows times any number of panels. panel_at(n) is asked for a few past the end too:
// it must give valid memory, whose results are not stored. ahead_of(n) is what to fetch during n.
template <bool kBf16, int kMostRows, typename PanelAt, typename AheadOf>
void MultiplyPanels(const Word* x, int rows, int words, PanelAt panel_at, AheadOf ahead_of,
                    float* out, int64_t out_stride, int features) {
  constexpr int kVectors = TileVectors(kMostRows), kPanels = kVectors * kLanes / kPanel;
  // Tiles of equal height: a last tile of one row would wait on its own sums.
  const int tiles = (rows + kMostRows - 1) / kMostRows;
  // Between them they fetch the next panels, so that memory is never idle while they compute.
  const uintptr_t step = kPanel * sizeof(Word) * Min(kPanels, tiles) / tiles;
  for (int first = 0; first * kPanel < features; first += kPanels) {
    const Word* panels[kPanels];
    for (int p = 0; p < kPanels; ++p) panels[p] = panel_at(first + p);
    const uintptr_t next = (uintptr_t)ahead_of(first, kPanels);
    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      const int count = (rows - row + tiles - tile - 1) / (tiles - tile);
      WithRowCount<kMostRows>(count, [&](auto height) {
        MultiplyTile<kBf16, decltype(height)::value, kVectors>(
            x + int64_t{row} * InputWords(kBf16, words), words, panels,
            {next + tile * words * step, step}, out + row * out_stride + first * kPanel, out_stride,
            features - first * kPanel);
      });
      row += count;
    }
  }
}

template <typename... Rest>
void Multiply(bool bf16, const Word* x, int rows, Rest... rest) {
  WithRowCount(rows, [&](auto height) {
    constexpr int kRows = decltype(height)::value;
    if (bf16) return MultiplyPanels<true, kRows>(x, rows, rest...);
    MultiplyPanels<false, kRows>(x, rows, rest...);
  });
}

void Matmul(const MatmulTask& task) {
  const int64_t panel_words = int64_t{task.words} * kPanel;
  const int last = (task.features - 1) / kPanel;
  Multiply(
      task.bf16, task.x, task.rows, task.words,
      [&](int n) { return task.panels + Min(n, last) * panel_words; },
      [&](int n, int count) { return task.panels + (n + count) * panel_words; }, task.out,
      task.out_stride, task.features);
}

}  // namespace
}  // namespace sliceway
