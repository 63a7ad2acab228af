// Cuts latent attention, and the products by head around it, into tasks.
#pragma once

#include "handler_base.h"

namespace sliceway {
namespace {

// Caches hold the bits of narrow floats as integers.
Stored StoredAs(ffi::DataType type) {
  if (type == ffi::DataType::S8) return Stored::kInt8;
  const size_t bytes = ffi::ByteWidth(type);
  return bytes == 4 ? Stored::kFloat32 : bytes == 2 ? Stored::kBf16 : Stored::kFp8;
}

// x [capacity, heads, any], weight [heads * rows of each, inputs], scales [tiles, all rows] or none
// -> [capacity, heads, height], by each head's `height` rows from `top` on. If `transposed`, the
// first `height` features of x meet those rows instead -> [capacity, heads, inputs].
ffi::Error HeadMatmul(int32_t isa_number, IntsIn live, FloatsIn x, ffi::AnyBuffer weight,
                      FloatsIn scales, int32_t top, int32_t height, bool transposed, FloatsOut out) {
  constexpr int kTokens = 96, kRows = 32;  // Those of a task, and those widened at once.
  const Isa& isa = *FindIsa(isa_number);
  const int rows = LiveRows(live, x), heads = x.dimensions()[1], blocks = CeilDiv(rows, kTokens);
  const int64_t outputs = weight.dimensions()[0], inputs = weight.dimensions()[1];
  const int64_t size = x.dimensions()[2], out_size = out->dimensions()[2];
  const int tiles = scales.element_count() / outputs;
  const int64_t row_bytes = inputs * ffi::ByteWidth(weight.element_type());
  ParallelFor(heads * blocks, (rows + 4) * heads * height * inputs / kPanel, [&](int task) {
    const int head = task / blocks, first = task % blocks * kTokens;
    const int tokens = std::min(kTokens, rows - first);
    const float* own = x.typed_data() + (int64_t{first} * heads + head) * size;
    float* to = out->typed_data() + (int64_t{first} * heads + head) * out_size;
    // Rows a power of two apart would evict each other from the cache.
    const int64_t stride = inputs + kPanel;
    float* wide = Scratch<float>((kRows + kTokens) * stride);
    float* tokens_rows = wide + kRows * stride;
    for (int n = 0; n < tokens; ++n) {
      if (transposed) std::fill_n(tokens_rows + n * stride, inputs, 0.0f);
      else std::copy_n(own + n * heads * size, inputs, tokens_rows + n * stride);
    }
    for (int start = 0; start < height; start += kRows) {
      const Rows block{wide, std::min(kRows, height - start), stride};
      for (int n = 0; n < block.count; ++n) {
        const int64_t row = outputs / heads * head + top + start + n;
        isa.widen_row(StoredAs(weight.element_type()),
                      static_cast<const char*>(weight.untyped_data()) + row * row_bytes, inputs,
                      wide + n * stride);
        for (int tile = 0, each = tiles ? inputs / tiles : 0; tile < tiles; ++tile) {
          const float scale = scales.typed_data()[tile * outputs + row];
          for (int i = tile * each; i < (tile + 1) * each; ++i) wide[n * stride + i] *= scale;
        }
      }
      if (transposed)
        isa.add_weighted({own + start, tokens, heads * size}, block, inputs, tokens_rows, stride);
      else
        isa.dots({tokens_rows, tokens, stride}, block, inputs, to + start, heads * out_size);
    }
    for (int n = 0; transposed && n < tokens; ++n)
      std::copy_n(tokens_rows + n * stride, inputs, to + n * heads * out_size);
  });
  return ffi::Error::Success();
}

// absorbed [capacity, heads, size], whole [capacity, heads, ending in the rotated features],
// entries [capacity, width], choices [capacity, any] or none, pool [pages * kPanel, width]
// -> [capacity, heads, size], and the pool, in place, with the entries.
ffi::Error LatentAttention(int32_t isa_number, IntsIn live, ffi::AnyBuffer, FloatsIn absorbed,
                           FloatsIn whole, FloatsIn entries, IntsIn positions, IntsIn sequences,
                           IntsIn table, IntsIn first_page, IntsIn choices, float scale,
                           FloatsOut out, ffi::Result<ffi::AnyBuffer> pool) {
  const Isa& isa = *FindIsa(isa_number);
  const int rows = LiveRows(live, entries), heads = absorbed.dimensions()[1];
  const int size = absorbed.dimensions()[2], width = entries.dimensions()[1];
  const int64_t most = choices.element_count() / entries.dimensions()[0];
  const int64_t offset = first_page.typed_data()[0];
  const int64_t row_bytes = width * ffi::ByteWidth(pool->element_type());
  const Stored type = StoredAs(pool->element_type());
  const PageTable pages{positions, sequences, table};
  if (!pages.IsWithin(rows, pool->dimensions()[0] / kPanel - offset))
    return ffi::Error::InvalidArgument("a token's page is outside the KV pool");

  char* layer = static_cast<char*>(pool->untyped_data()) + offset * kPanel * row_bytes;
  int64_t cost = 0;
  for (int row = 0; row < rows; ++row) {
    const int position = pages.Position(row);
    const int64_t place = int64_t{pages.Of(row)[position / kPanel]} * kPanel + position % kPanel;
    isa.narrow_row(type, entries.typed_data() + int64_t{row} * width, width,
                   layer + place * row_bytes);
    cost += int64_t{position + 1} * heads * width / 8;
  }
  const int each = rows < 4 ? 8 : kMostLatentHeads, parts = CeilDiv(heads, each);
  ParallelFor(rows * parts, cost, [&](int task) {
    const int row = rows - 1 - task / parts, head = task % parts * each;  // The longest first.
    const int count = std::min(each, heads - head), position = pages.Position(row);
    const int64_t first = int64_t{row} * heads + head, whole_size = whole.dimensions()[2];
    float* queries = Scratch<float>((count + kLatentBlock) * width);
    for (int n = 0; n < count; ++n) {
      std::copy_n(absorbed.typed_data() + (first + n) * size, size, queries + n * width);
      std::copy_n(whole.typed_data() + (first + n + 1) * whole_size - (width - size), width - size,
                  queries + n * width + size);
    }
    const int32_t* chosen = most ? choices.typed_data() + row * most : nullptr;
    // Choices may come from the network too.
    const auto ends = [&](int32_t token) { return token < 0 || token > position; };
    const int seen = chosen ? std::find_if(chosen, chosen + most, ends) - chosen : position + 1;
    isa.attend_latents({type, layer, row_bytes, pages.Of(row), chosen, seen, {queries, count, width},
                        width, size, scale, out->typed_data() + first * size,
                        queries + count * width});
  });
  return ffi::Error::Success();
}

}  // namespace
}  // namespace sliceway
