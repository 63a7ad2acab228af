// Products of rows with panels. Each result has a lane to itself and is summed in input order.
#pragma once

#include "vectors.h"

namespace sliceway {
namespace {

constexpr int kTileWidth = kTileVectors * kLanes;
constexpr int kTilePanels = kTileWidth / kPanel;

void Pack(bool bf16, const float* __restrict values, int size, Word* __restrict out) {
  if (!bf16) {
    memcpy(out, values, size * sizeof(float));
    return;
  }
  for (int i = 0; i < size / 2; ++i)
    out[i] = RoundToBf16(values[2 * i]) | RoundToBf16(values[2 * i + 1]) << 16;
  if (size % 2) out[size / 2] = RoundToBf16(values[size - 1]);
}

// out[kRows, features] = x[kRows, words] times the kTilePanels panels. Meanwhile it asks the cache
// for `words` lines at `ahead`, which need not be valid memory.
template <bool kBf16, int kRows>
void MultiplyTile(const Word* x, int words, const Word* const* panels, uintptr_t ahead, float* out,
                  int64_t out_stride, int features) {
  const Word* columns[kTileVectors];
  Floats sums[kRows][kTileVectors];
  SLICEWAY_UNROLL
  for (int v = 0; v < kTileVectors; ++v) {
    columns[v] = panels[v * kLanes / kPanel] + v * kLanes % kPanel;
    SLICEWAY_UNROLL
    for (int r = 0; r < kRows; ++r) sums[r][v] = Floats{};
  }
  for (int64_t k = 0; k < words; ++k) {
    __builtin_prefetch((const void*)(ahead + k * kPanel * sizeof(Word)), 0, 2);
    Words weights[kTileVectors];
    SLICEWAY_UNROLL
    for (int v = 0; v < kTileVectors; ++v) weights[v] = Load(columns[v] + k * kPanel);
    SLICEWAY_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words input = Words{} + x[r * int64_t{words} + k];
      SLICEWAY_UNROLL
      for (int v = 0; v < kTileVectors; ++v)
        sums[r][v] = DotAdd<kBf16>(weights[v], input, sums[r][v]);
    }
  }
  SLICEWAY_UNROLL
  for (int r = 0; r < kRows; ++r) {
    SLICEWAY_UNROLL
    for (int v = 0; v < kTileVectors; ++v)
      Store(sums[r][v], out + r * out_stride + v * kLanes, features - v * kLanes);
  }
}

// Any number of rows. `next` is where the caller's next kTilePanels panels begin.
void MultiplyRows(bool bf16, const Word* x, int rows, int words, const Word* const* panels,
                  const Word* next, float* out, int64_t out_stride, int features) {
  // Tiles of equal height: a last tile of one row would wait on its own sums.
  const int tiles = (rows + kTileRows - 1) / kTileRows;
  for (int tile = 0, row = 0; tile < tiles; ++tile) {
    const int count = (rows - row + tiles - tile - 1) / (tiles - tile);
    const uintptr_t ahead =
        (uintptr_t)next + uintptr_t(tile % kTilePanels) * words * kPanel * sizeof(Word);
    WithRowCount(count, [&](auto height) {
      constexpr int kRows = decltype(height)::value;
      (bf16 ? MultiplyTile<true, kRows> : MultiplyTile<false, kRows>)(
          x + int64_t{row} * words, words, panels, ahead, out + row * out_stride, out_stride,
          features);
    });
    row += count;
  }
}

void Matmul(const MatmulTask& task) {
  const int64_t panel_words = int64_t{task.words} * kPanel;
  const int last = (task.features - 1) / kPanel;
  for (int first = 0; first <= last; first += kTilePanels) {
    // Past the end, the last panel stands in, and its extra results are not stored.
    const Word* panels[kTilePanels];
    for (int p = 0; p < kTilePanels; ++p)
      panels[p] = task.panels + Min(first + p, last) * panel_words;
    MultiplyRows(task.bf16, task.x, task.rows, task.words, panels,
                 panels[kTilePanels - 1] + panel_words, task.out + first * kPanel, task.out_stride,
                 task.features - first * kPanel);
  }
}

}  // namespace
}  // namespace sliceway
