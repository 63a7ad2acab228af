// Latent attention, and the products by head around it. Both widen a block of stored rows, and then
// take dot products with them or add them up. A result's sums never depend on its neighbours.
#pragma once

#include "fp8.h"
#include "sampling.h"

namespace sliceway {
namespace {

void WidenRow(Stored type, const void* row, int size, float* __restrict out) {
  if (type == Stored::kFloat32) {
    memcpy(out, row, size * sizeof(float));
  } else if (type == Stored::kBf16) {
    for (int i = 0; i < size; ++i) out[i] = FloatOfBits(Word{((const uint16_t*)row)[i]} << 16);
  } else if (type == Stored::kInt8) {
    for (int i = 0; i < size; ++i) out[i] = ((const int8_t*)row)[i];
  } else {
    for (int i = 0; i < size; i += kPanel) {
      Word line[kLineWords] = {};
      if (size - i >= kPanel) memcpy(line, (const uint8_t*)row + i, kPanel);
      else memcpy(line, (const uint8_t*)row + i, size - i);
      SLICEWAY_UNROLL
      for (int v = 0; v < kPerPanel; ++v)
        Store(Widen(line, v) * Gain(Item::kFp8), out + i + v * kLanes, size - i - v * kLanes);
    }
  }
}

void NarrowRow(Stored type, const float* row, int size, void* out) {
  if (type == Stored::kFloat32) memcpy(out, row, size * sizeof(float));
  for (int i = 0; type == Stored::kBf16 && i < size; ++i) ((uint16_t*)out)[i] = RoundToBf16(row[i]);
  for (int i = 0; type == Stored::kFp8 && i < size; ++i) ((uint8_t*)out)[i] = RoundToFp8(row[i]);
}

constexpr int kDotRows = 3, kDotColumns = 4;

template <int kRows>
SLICEWAY_ALONE void DotTile(const float* a, int64_t a_stride, const float* const* b, int size,
                            float* out, int64_t out_stride, int columns) {
  Floats sums[kRows][kDotColumns] = {};
  const auto add = [&](int i, int count) __attribute__((always_inline)) {
    Floats left[kRows];
    SLICEWAY_UNROLL
    for (int r = 0; r < kRows; ++r) left[r] = Load(a + r * a_stride + i, count);
    SLICEWAY_UNROLL
    for (int c = 0; c < kDotColumns; ++c) {
      const Floats right = Load(b[c] + i, count);
      SLICEWAY_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][c] = InOrder(MulAdd(left[r], right, sums[r][c]));
    }
  };
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) add(i, kLanes);
  if (i < size) add(i, size - i);
  SLICEWAY_UNROLL
  for (int r = 0; r < kRows; ++r) {
    SLICEWAY_UNROLL
    for (int c = 0; c < kDotColumns; ++c)
      if (c < columns) out[r * out_stride + c] = SumOfLanes(sums[r][c]);
  }
}

// out[r, c] is the dot product of row r of `a` with row c of `b`, over `size` features.
void Dots(Rows a, Rows b, int size, float* out, int64_t out_stride) {
  for (int column = 0; column < b.count; column += kDotColumns) {
    const float* right[kDotColumns];
    for (int c = 0; c < kDotColumns; ++c) right[c] = b.start + Min(column + c, b.count - 1) * b.stride;
    for (int row = 0; row < a.count; row += kDotRows)
      WithRowCount<kDotRows>(a.count - row, [&](auto height) {
        DotTile<decltype(height)::value>(a.start + row * a.stride, a.stride, right, size,
                                         out + row * out_stride + column, out_stride,
                                         b.count - column);
      });
  }
}

// kWhole says that all of the tile's lanes lie within the `size` features that are left.
template <int kRows, int kVectors, bool kWhole>
SLICEWAY_ALONE void SumTile(const float* weights, int64_t stride, Rows b, int size, float* out,
                            int64_t out_stride) {
  const auto left = [&](int v) { return kWhole ? kLanes : size - v * kLanes; };
  Floats sums[kRows][kVectors];
  SLICEWAY_UNROLL
  for (int r = 0; r < kRows; ++r) {
    SLICEWAY_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = Load(out + r * out_stride + v * kLanes, left(v));
  }
  for (int n = 0; n < b.count; ++n) {
    Floats values[kVectors];
    SLICEWAY_UNROLL
    for (int v = 0; v < kVectors; ++v) values[v] = Load(b.start + n * b.stride + v * kLanes, left(v));
    SLICEWAY_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats weight = Splat(weights[r * stride + n]);
      SLICEWAY_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = InOrder(MulAdd(values[v], weight, sums[r][v]));
    }
  }
  SLICEWAY_UNROLL
  for (int r = 0; r < kRows; ++r) {
    SLICEWAY_UNROLL
    for (int v = 0; v < kVectors; ++v) Store(sums[r][v], out + r * out_stride + v * kLanes, left(v));
  }
}

// Adds to row r of `out` the rows of `b`, each times its weight in row r of `weights`.
void AddWeighted(Rows weights, Rows b, int size, float* out, int64_t out_stride) {
  constexpr int kVectors = TileVectors(kTileRows);
  for (int i = 0; i < size; i += kVectors * kLanes) {
    const Rows part{b.start + i, b.count, b.stride};
    for (int row = 0; row < weights.count; row += kTileRows)
      WithRowCount(weights.count - row, [&](auto height) {
        constexpr int kRows = decltype(height)::value;
        (size - i >= kVectors * kLanes ? SumTile<kRows, kVectors, true>
                                       : SumTile<kRows, kVectors, false>)(
            weights.start + row * weights.stride, weights.stride, part, size - i,
            out + row * out_stride + i, out_stride);
      });
  }
}

// A running softmax over blocks of rows.
void AttendLatents(const LatentTask& task) {
  const int heads = task.queries.count, width = task.width;
  float peaks[kMostLatentHeads], totals[kMostLatentHeads], scores[kMostLatentHeads][kLatentBlock];
  for (int head = 0; head < heads; ++head) peaks[head] = -kInfinity, totals[head] = 0;
  memset(task.out, 0, heads * task.size * sizeof(float));
  for (int first = 0; first < task.count; first += kLatentBlock) {
    const Rows block{task.block, Min(kLatentBlock, task.count - first), width};
    for (int n = 0; n < block.count; ++n) {
      const int position = task.chosen ? task.chosen[first + n] : first + n;
      const int64_t row = int64_t{task.pages[position / kPanel]} * kPanel + position % kPanel;
      WidenRow(task.type, task.pool + row * task.row_bytes, width, task.block + n * width);
    }
    Dots(task.queries, block, width, scores[0], kLatentBlock);
    for (int head = 0; head < heads; ++head) {
      const float own = Peak(scores[head], block.count);
      const float peak = peaks[head] > own ? peaks[head] : own;
      const float fade = Exp(Splat((peaks[head] - peak) * task.scale))[0];
      totals[head] =
          totals[head] * fade + Weigh(scores[head], block.count, peak, task.scale, scores[head]);
      peaks[head] = peak;
      for (int i = 0; fade != 1 && i < task.size; ++i) task.out[head * task.size + i] *= fade;
    }
    AddWeighted({scores[0], heads, kLatentBlock}, block, task.size, task.out, task.size);
  }
  for (int head = 0; head < heads; ++head) {
    const float share = 1 / totals[head];
    for (int i = 0; i < task.size; ++i) task.out[head * task.size + i] *= share;
  }
}

}  // namespace
}  // namespace sliceway
