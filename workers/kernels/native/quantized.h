// Products with a quantized matrix.
//
// The inputs are cut into spans, by the matrix's shape alone. A span's products are summed with the
// stored values, which widen exactly; then the sums are scaled and added up in the spans' order.
#pragma once

#include "matmul.h"

namespace sliceway {
namespace {

constexpr int kSpan = 256;  // At most. A widened span of panels fits the L1 cache.
// With more rows than this it pays to widen a span once, and not in every tile. The bits are equal.
constexpr int kFusedRows = 2 * kTileRows;

template <Item kItem, bool kPairs>
void WidenSpan(const Word* lines, int words, Word* out) {
  for (int word = 0; word < words; ++word, lines += (kPairs ? 2 : 1) * kLineWords, out += kPanel) {
    Words line[kPerPanel];
    SLICEWAY_UNROLL
    for (int v = 0; v < kPerPanel; ++v) line[v] = WidenToWords<kItem, kPairs>(lines, v);
    SLICEWAY_UNROLL
    for (int v = 0; v < kPerPanel; ++v) Store((Floats)line[v], (float*)out + v * kLanes);
  }
}

// sums[rows, kMostFeatures] = the inputs [start, start + size) times one tile's width of panels.
void MultiplySpan(const MatmulTask& task, int feature, int features, int start, int size,
                  float* sums) {
  constexpr int kWidePanels = TileFeatures(kTileRows) / kPanel;
  const bool pairs = task.bf16 && !kWidens, widen = task.rows > kFusedRows;
  const int words = pairs ? size / 2 : size, count = (features + kPanel - 1) / kPanel;
  const int64_t panel_words = int64_t{task.inputs} * kLineWords;
  const Word* panels = task.panels + feature / kPanel * panel_words;
  const Word* lines = panels + start * kLineWords;
  // Between them, the spans fetch all of the next panels.
  const Word* next = panels + count * (panel_words + start * kLineWords);

  alignas(64) Word wide[kWidePanels * kSpan * kPanel];
  for (int p = 0; widen && p < count; ++p) {
    WithBytes(task.item, pairs, [&](auto item, auto paired) {
      WidenSpan<Item(item.value), paired.value>(lines + p * panel_words, words,
                                                wide + p * kSpan * kPanel);
    });
  }
  const Word* first = widen ? wide : lines;
  const int64_t apart = widen ? kSpan * kPanel : panel_words;
  Multiply(
      widen ? Item::kWord : task.item, pairs,
      {task.x + (pairs ? start / 2 : start), task.rows, words, task.x_stride},
      [&](int n) { return first + Min(n, count - 1) * apart; }, [&](int, int) { return next; },
      pairs ? 2 * kPanel : kPanel, sums, kMostFeatures, count * kPanel);
}

void QuantizedMatmul(const MatmulTask& task) {
  alignas(64) float sums[kMostTaskRows * kMostFeatures];
  const int width = TileFeatures(task.rows);
  for (int feature = 0; feature < task.features; feature += width) {
    const int features = Min(width, task.features - feature);
    for (int start = 0, size; start < task.inputs; start += size) {
      size = Min(kSpan, task.tile - start % task.tile);
      MultiplySpan(task, feature, features, start, size, sums);
      const float* scales = task.scales + start / task.tile * task.scale_stride + feature;
      for (int i = 0; i < features; i += kLanes) {
        const Floats scale = Load(scales + i) * Gain(task.item);
        float* out = task.out + feature + i;
        for (int row = 0; row < task.rows; ++row, out += task.out_stride) {
          const Floats before = start ? Load(out, features - i) : Floats{};
          Store(MulAdd(Load(sums + row * kMostFeatures + i), scale, before), out, features - i);
        }
      }
    }
  }
}

}  // namespace
}  // namespace sliceway
