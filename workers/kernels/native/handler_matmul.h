// Cuts a matmul into tasks. One matrix is the case of one group.
#pragma once

#include "handler_base.h"

namespace sliceway {
namespace {

// Rows that meet the same matrix, and few enough to stay in the cache meanwhile.
struct Block {
  int top, rows, group;
};

// Appends blocks of nearly equal size for the rows [top, top + rows), of `stride` words each.
void CutIntoBlocks(int top, int rows, int group, int64_t stride, std::vector<Block>& blocks) {
  constexpr int kBlockWords = 48 << 10;  // These inputs and a task's panels fit the L2 cache.
  constexpr int kUnit = 6;               // The rows of a full tile on x86.
  const int most = std::clamp<int>(kBlockWords / stride / kUnit, 6, kMostTaskRows / kUnit);
  const int units = CeilDiv(rows, kUnit), count = CeilDiv(units, most);
  for (int n = 0; n < count; ++n) {
    const int first = units * n / count * kUnit;
    blocks.push_back({top + first, std::min(units * (n + 1) / count * kUnit, rows) - first, group});
  }
}

// x [capacity, inputs] holds groups of `sizes` rows, end to end. Group n is multiplied by matrix
// base + n of weight [(matrices,) panels, lines, kPanel], which if it is quantized has
// scales [(matrices,) tiles, panels * kPanel] -> [capacity, features]
ffi::Error Matmul(int32_t isa_number, IntsIn sizes, FloatsIn x, ffi::AnyBuffer weight,
                  FloatsIn scales, IntsIn base, int32_t item, bool bf16, FloatsOut out) {
  const Isa& isa = *FindIsa(isa_number);
  const Multiplier& multiplier = isa.multipliers[item];
  const bool quantized = Item(item) != Item::kWord, stacked = weight.dimensions().size() == 4;
  const int groups = sizes.element_count(), features = out->dimensions()[1];
  const int inputs = x.dimensions()[1], tiles = quantized ? scales.dimensions()[stacked] : 1;
  const MatrixFormat format{bf16, inputs, inputs / tiles};
  const int64_t first = base.typed_data()[0], stride = multiplier.row_words(format);
  if (first < 0 || first + groups > (stacked ? weight.dimensions()[0] : 1))
    return ffi::Error::InvalidArgument("a layer's experts are outside their stack");
  const int64_t outputs = weight.dimensions()[stacked] * kPanel;  // With padding.
  const int64_t lines = weight.dimensions()[stacked + 1];
  const int64_t panel_words = lines * kPanel * ffi::ByteWidth(weight.element_type()) / sizeof(Word);

  thread_local std::vector<Block> own_blocks;
  std::vector<Block>& blocks = own_blocks;  // Helpers must see this thread's.
  blocks.clear();
  int rows = 0;
  for (int group = 0; group < groups; ++group) {
    const int size = std::clamp<int>(sizes.typed_data()[group], 0, x.dimensions()[0] - rows);
    CutIntoBlocks(rows, size, group, stride, blocks);
    rows += size;
  }

  Word* packed = Scratch<Word>(rows * stride);
  ParallelFor(rows, rows * lines / 4, [&](int row) {
    multiplier.pack(format, x.typed_data() + int64_t{row} * inputs, packed + row * stride);
  });
  int width = 2 * kPanel;  // Narrow tasks, so that a small matrix is shared out evenly too.
  for (const Block& block : blocks) width = std::max(width, isa.tile_features(block.rows));
  const int across = CeilDiv(features, width);
  ParallelFor(across * blocks.size(), rows * lines * features / kPanel, [&](int task) {
    const Block& block = blocks[task / across];
    const int64_t matrix = first + block.group, feature = task % across * width;
    const int64_t offset = (matrix * outputs + feature) / kPanel * panel_words;
    multiplier.multiply(
        {format, packed + block.top * stride, stride, block.rows,
         static_cast<const Word*>(weight.untyped_data()) + offset,
         std::min<int>(width, features - feature),
         out->typed_data() + int64_t{block.top} * features + feature, features,
         quantized ? scales.typed_data() + matrix * tiles * outputs + feature : nullptr, outputs});
  });
  return ffi::Error::Success();
}

}  // namespace
}  // namespace sliceway
