// The XLA FFI entry points: each cuts an operation into tasks for the chosen instruction set.
//
// Arrays are padded to a compiled size. Only their first `rows` rows are computed, and the rest of
// each result is left as it was. cpu.py is the only caller and fixes the shapes.

#include <algorithm>
#include <cstring>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "isa.h"
#include "thread_pool.h"
#include "xla/ffi/api/ffi.h"

namespace sliceway {
namespace {

namespace ffi = xla::ffi;
using FloatsIn = ffi::Buffer<ffi::F32>;
using IntsIn = ffi::Buffer<ffi::S32>;
using WordsIn = ffi::Buffer<ffi::U32>;
using FloatsOut = ffi::Result<FloatsIn>;
using IntsOut = ffi::Result<IntsIn>;
using WordsOut = ffi::Result<WordsIn>;

#if defined(__x86_64__)
bool HasAvx512Bf16() {
  unsigned a = 0, b, c, d;
  __get_cpuid_count(7, 1, &a, &b, &c, &d);  // Older compilers have no name for this bit.
  return (a >> 5 & 1) && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
}
#endif

// By their place in INSTRUCTION_SETS in cpu.py; null where this processor lacks one.
const Isa* FindIsa(int32_t number) {
#if defined(__x86_64__)
  static const Isa* const isas[] = {
      HasAvx512Bf16() ? Avx512Isa() : nullptr,
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? Avx2Isa() : nullptr,
      PortableIsa()};
#else
  static const Isa* const isas[] = {nullptr, nullptr, PortableIsa()};
#endif
  return isas[number];
}

int CeilDiv(int amount, int unit) { return (amount + unit - 1) / unit; }

int LiveRows(const IntsIn& rows, const FloatsIn& array) {
  return std::clamp<int>(rows.typed_data()[0], 0, array.dimensions()[0]);
}

// This thread's scratch memory of one type. The next call on the thread reuses it.
template <typename T>
T* Scratch(size_t size) {
  thread_local std::vector<T> memory;
  if (memory.size() < size) memory.resize(size);
  return memory.data();
}

// x [capacity, inputs], weight [panels, words, kPanel] -> [capacity, features]
ffi::Error Matmul(int32_t isa_number, IntsIn live, FloatsIn x, WordsIn weight, bool bf16,
                  FloatsOut out) {
  constexpr int kBlockWords = 48 << 10;  // These inputs and a task's panels fit the L2 cache.
  constexpr int kBlockUnit = 6;          // The rows of a full tile on x86.
  const Isa& isa = *FindIsa(isa_number);
  const int rows = LiveRows(live, x), features = out->dimensions()[1];
  const int64_t inputs = x.dimensions()[1], words = weight.dimensions()[1];
  if (rows == 0) return ffi::Error::Success();

  const int64_t stride = isa.input_words(bf16, words);
  Word* packed = Scratch<Word>(rows * stride);
  ParallelFor(rows, rows * words / 4, [&](int row) {
    isa.pack(bf16, x.typed_data() + row * inputs, inputs, packed + row * stride);
  });
  const int block_rows = std::clamp<int>(kBlockWords / stride / kBlockUnit, 6, 16) * kBlockUnit;
  // Narrow tasks, so that a small matrix is shared out evenly too.
  const int width = std::max(isa.tile_features(rows), 2 * kPanel);
  const int across = CeilDiv(features, width), down = CeilDiv(rows, block_rows);
  const int units = CeilDiv(rows, kBlockUnit);
  ParallelFor(across * down, rows * words * features / kPanel, [&](int task) {
    const int feature = task % across * width, block = task / across;
    const int top = units * block / down * kBlockUnit;
    const int bottom = std::min(units * (block + 1) / down * kBlockUnit, rows);
    isa.matmul({bf16, packed + top * stride, bottom - top, int(words),
                weight.typed_data() + feature * words, std::min(width, features - feature),
                out->typed_data() + int64_t{top} * features + feature, features});
  });
  return ffi::Error::Success();
}

// qkv [capacity, heads + 2 * kv_heads, head_dim], pool [pages, kv_heads, words]
// -> [capacity, heads, head_dim], and the pool, in place, with the new keys and values.
ffi::Error Attention(int32_t isa_number, IntsIn live, FloatsIn qkv, WordsIn, IntsIn positions,
                     IntsIn sequences, IntsIn table, IntsIn first_page, bool bf16, int32_t window,
                     float scale, FloatsOut out, WordsOut pool) {
  constexpr int kTokensPerRun = 4;
  const Isa& isa = *FindIsa(isa_number);
  const int rows = LiveRows(live, qkv), heads = out->dimensions()[1], size = qkv.dimensions()[2];
  const int kv_heads = pool->dimensions()[1], group = heads / kv_heads;
  const int64_t head_words = pool->dimensions()[2], row_size = qkv.dimensions()[1] * size;
  const int key_words = bf16 ? size / 2 : size;
  const PageFormat format{bf16, size, key_words, int(head_words / kPanel) - key_words,
                          kv_heads * head_words};
  const int64_t offset = first_page.typed_data()[0], table_width = table.dimensions()[1];
  const int32_t *position = positions.typed_data(), *sequence = sequences.typed_data();
  auto pages_of = [&](int row) { return table.typed_data() + sequence[row] * table_width; };

  // The table comes from the network, so it is checked before any page is touched.
  int64_t cost = 0;
  std::vector<int> runs;  // The first rows of a few tokens that read their keys together.
  for (int row = 0; row < rows; ++row) {
    bool valid = sequence[row] >= 0 && sequence[row] < table.dimensions()[0] &&
                 position[row] >= 0 && position[row] < table_width * kPanel;
    const bool follows = row > 0 && sequence[row - 1] == sequence[row];
    for (int n = follows ? position[row - 1] / kPanel : 0; valid && n <= position[row] / kPanel; ++n)
      valid = pages_of(row)[n] >= 0 && pages_of(row)[n] + offset < pool->dimensions()[0];
    if (!valid) return ffi::Error::InvalidArgument("a token's page is outside the KV pool");
    if (!follows || position[row] != position[row - 1] + 1 || row - runs.back() == kTokensPerRun)
      runs.push_back(row);
    cost += int64_t{position[row] + kPanel} * heads * size / 4;
  }

  Word* layer = pool->typed_data() + offset * format.page_stride;
  ParallelFor(rows, int64_t{rows} * kv_heads * size, [&](int row) {
    Word* page = layer + pages_of(row)[position[row] / kPanel] * format.page_stride;
    const float* keys = qkv.typed_data() + row * row_size + heads * size;
    for (int head = 0; head < kv_heads; ++head)
      isa.store_kv(format, keys + head * size, keys + (kv_heads + head) * size,
                   position[row] % kPanel, page + head * head_words);
  });
  const int count = runs.size(), span = window > 0 ? window : table_width * kPanel;
  runs.push_back(rows);
  ParallelFor(count * kv_heads, cost, [&](int task) {
    const int row = runs[task % count], tokens = runs[task % count + 1] - row, head = task / count;
    const int64_t stride = std::min(position[row], span) + tokens + 2 * kPanel;
    isa.attend({format, layer + head * head_words, pages_of(row), position[row], tokens, span,
                qkv.typed_data() + row * row_size + head * group * size, row_size, group, scale,
                out->typed_data() + (int64_t{row} * heads + head * group) * size, heads * size,
                Scratch<Word>(tokens * group * isa.input_words(bf16, key_words)),
                Scratch<float>(tokens * group * stride), stride});
  });
  return ffi::Error::Success();
}

// x [capacity, ..., size], weight [size] -> the shape of x
ffi::Error RmsNorm(int32_t isa_number, IntsIn live, FloatsIn x, FloatsIn weight, int32_t divisor,
                   float eps, FloatsOut out) {
  const Isa& isa = *FindIsa(isa_number);
  const int64_t size = weight.element_count();
  const int count = LiveRows(live, x) * (x.element_count() / x.dimensions()[0] / size);
  ParallelFor(count, count * size / 8, [&](int n) {
    isa.rms_norm(x.typed_data() + n * size, weight.typed_data(), size, divisor, eps,
                 out->typed_data() + n * size);
  });
  return ffi::Error::Success();
}

// x [capacity, 2 * size] -> [capacity, size]
ffi::Error Swiglu(int32_t isa_number, IntsIn live, FloatsIn x, FloatsOut out) {
  const Isa& isa = *FindIsa(isa_number);
  const int64_t size = out->dimensions()[1];
  const int rows = LiveRows(live, x);
  ParallelFor(rows, rows * size, [&](int row) {
    const float* gate = x.typed_data() + 2 * row * size;
    isa.swiglu(gate, gate + size, size, out->typed_data() + row * size);
  });
  return ffi::Error::Success();
}

// Rotates the first `heads` heads of x [capacity, all heads, head_dim], and copies the others.
ffi::Error Rotate(int32_t isa_number, IntsIn live, FloatsIn x, FloatsIn cos, FloatsIn sin,
                  int32_t heads, FloatsOut out) {
  const Isa& isa = *FindIsa(isa_number);
  const int64_t size = x.dimensions()[2], half = size / 2, row_size = x.dimensions()[1] * size;
  const int rows = LiveRows(live, x);
  ParallelFor(rows, rows * row_size / 4, [&](int row) {
    const float* from = x.typed_data() + row * row_size;
    float* to = out->typed_data() + row * row_size;
    for (int head = 0; head < heads; ++head)
      isa.rotate(cos.typed_data() + row * half, sin.typed_data() + row * half, half,
                 from + head * size, to + head * size);
    std::copy(from + heads * size, from + row_size, to + heads * size);
  });
  return ffi::Error::Success();
}

// a and b [capacity, size] -> the same shape
ffi::Error Add(int32_t isa_number, IntsIn live, FloatsIn a, FloatsIn b, bool to_bf16,
               FloatsOut out) {
  const Isa& isa = *FindIsa(isa_number);
  const int64_t size = a.dimensions()[1];
  const int rows = LiveRows(live, a);
  ParallelFor(rows, rows * size / 8, [&](int row) {
    isa.add(a.typed_data() + row * size, b.typed_data() + row * size, size, to_bf16,
            out->typed_data() + row * size);
  });
  return ffi::Error::Success();
}

// raw and logits [capacity, vocab], settings [capacity, 6] -> the fields of Samples
ffi::Error Sample(int32_t isa_number, IntsIn live, FloatsIn raw, FloatsIn logits, FloatsIn settings,
                  IntsOut tokens, FloatsOut logprobs, IntsOut top_ids, FloatsOut top_logprobs) {
  const Isa& isa = *FindIsa(isa_number);
  const int64_t vocab = logits.dimensions()[1], top = top_ids->dimensions()[1];
  const int rows = LiveRows(live, logits);
  ParallelFor(rows, rows * vocab, [&](int row) {
    SamplingSettings own;
    std::memcpy(&own, settings.typed_data() + row * settings.dimensions()[1], sizeof own);
    own.logprobs = std::min<float>(own.logprobs, top);
    float* scratch = Scratch<float>(3 * vocab);
    isa.sample({raw.typed_data() + row * vocab, logits.typed_data() + row * vocab, int(vocab), own,
                scratch, scratch + vocab, tokens->typed_data() + row, logprobs->typed_data() + row,
                top_ids->typed_data() + row * top, top_logprobs->typed_data() + row * top});
  });
  return ffi::Error::Success();
}

auto Bind() { return ffi::Ffi::Bind().Attr<int32_t>("isa").Arg<IntsIn>(); }

}  // namespace

#pragma GCC visibility push(default)

extern "C" int sliceway_has_isa(int number) { return FindIsa(number) != nullptr; }
extern "C" void sliceway_start_threads(int count) { StartThreads(count); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    sliceway_matmul, Matmul,
    Bind().Arg<FloatsIn>().Arg<WordsIn>().Attr<bool>("bf16").Ret<FloatsIn>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    sliceway_attention, Attention,
    Bind().Arg<FloatsIn>().Arg<WordsIn>().Arg<IntsIn>().Arg<IntsIn>().Arg<IntsIn>().Arg<IntsIn>()
        .Attr<bool>("bf16").Attr<int32_t>("window").Attr<float>("scale")
        .Ret<FloatsIn>().Ret<WordsIn>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    sliceway_rms_norm, RmsNorm,
    Bind().Arg<FloatsIn>().Arg<FloatsIn>().Attr<int32_t>("divisor").Attr<float>("eps")
        .Ret<FloatsIn>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sliceway_swiglu, Swiglu, Bind().Arg<FloatsIn>().Ret<FloatsIn>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    sliceway_rotate, Rotate,
    Bind().Arg<FloatsIn>().Arg<FloatsIn>().Arg<FloatsIn>().Attr<int32_t>("heads").Ret<FloatsIn>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    sliceway_add, Add, Bind().Arg<FloatsIn>().Arg<FloatsIn>().Attr<bool>("to_bf16").Ret<FloatsIn>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    sliceway_sample, Sample,
    Bind().Arg<FloatsIn>().Arg<FloatsIn>().Arg<FloatsIn>()
        .Ret<IntsIn>().Ret<FloatsIn>().Ret<IntsIn>().Ret<FloatsIn>());

#pragma GCC visibility pop

}  // namespace sliceway
