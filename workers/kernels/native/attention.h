// Paged attention for one token. Its sums follow absolute positions, so it does not matter whether
// the token is being prefilled or decoded, or which pages it has.
#pragma once

#include "matmul.h"

namespace sliceway {
namespace {

void StoreKv(const PageFormat& format, const float* key, const float* value, int slot, Word* page) {
  const int size = format.head_dim, words = format.value_words;
  Word* values = page + format.key_words * kPanel + slot * words;
  if (!format.bf16) {
    for (int i = 0; i < size; ++i) memcpy(page + i * kPanel + slot, key + i, sizeof(Word));
    memcpy(values, value, size * sizeof(Word));
    return;
  }
  for (int i = 0; i < format.key_words; ++i)
    page[i * kPanel + slot] = RoundToBf16(key[2 * i]) | RoundToBf16(key[2 * i + 1]) << 16;
  for (int i = 0; i < Min(words, size); ++i)
    values[i] = RoundToBf16(value[i]) | (i + words < size ? RoundToBf16(value[i + words]) << 16 : 0);
}

// Turns `size` scores, a whole number of pages, into weights that sum to one over [first, end).
// The slots outside that range may hold anything, including NaN.
void Softmax(float* scores, int size, int first, int end, float scale) {
  for (int i = 0; i < first; ++i) scores[i] = -kInfinity;
  for (int i = end; i < size; ++i) scores[i] = -kInfinity;
  Floats most = Splat(-kInfinity), total{};
  for (int i = 0; i < size; i += kLanes) most = Max(Load(scores + i), most);
  const float peak = MaxOfLanes(most);
  for (int i = 0; i < size; i += kLanes) {
    const Floats weights = Exp((Load(scores + i) - peak) * scale);
    Store(weights, scores + i);
    total += weights;
  }
  const float share = 1 / SumOfLanes(total);
  for (int i = 0; i < size; i += kLanes) Store(Load(scores + i) * share, scores + i);
}

// Sums the values, weighted, for the kRows heads from `head` on and kVectors vectors from `word` on.
template <bool kBf16, int kRows, int kVectors>
SLICEWAY_ALONE void MixValues(const AttentionTask& task, int head, int word) {
  constexpr int kParts = kBf16 ? 2 : 1;
  const PageFormat& format = task.format;
  const int size = format.head_dim, words = format.value_words;
  const int64_t stride = task.score_stride;
  const float* weights = task.scores + head * stride + task.first % kPanel;
  Floats sums[kRows][kVectors][kParts] = {};
  for (int position = task.first; position < task.end;) {
    const Word* values = task.pool + task.pages[position / kPanel] * format.page_stride +
                         format.key_words * kPanel + position % kPanel * words + word;
    const int page_end = Min((position / kPanel + 1) * kPanel, task.end);
    for (; position < page_end; ++position, ++weights, values += words) {
      SLICEWAY_UNROLL
      for (int part = 0; part < kParts; ++part) {
        SLICEWAY_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Words stored = Load((part ? Afresh(values) : values) + v * kLanes);
          const Floats value = kBf16 ? Halves(stored, part) : (Floats)stored;
          SLICEWAY_UNROLL
          for (int r = 0; r < kRows; ++r)
            sums[r][v][part] = InOrder(MulAdd(value, Splat(weights[r * stride]), sums[r][v][part]));
        }
      }
    }
  }
  SLICEWAY_UNROLL
  for (int r = 0; r < kRows; ++r) {
    SLICEWAY_UNROLL
    for (int n = 0; n < kVectors * kParts; ++n) {
      const int feature = word + n / kParts * kLanes + n % kParts * words;
      Store(sums[r][n / kParts][n % kParts], task.out + (head + r) * size + feature, size - feature);
    }
  }
}

template <bool kBf16, int kRows>
void MixHeads(const AttentionTask& task, int head) {
  constexpr int kVectors = Min(TileVectors(kRows) / (kBf16 ? 2 : 1), 4);
  const int words = Min(task.format.value_words, task.format.head_dim);
  int word = 0;
  for (; word + kVectors * kLanes <= words; word += kVectors * kLanes)
    MixValues<kBf16, kRows, kVectors>(task, head, word);
  for (; word < words; word += kLanes) MixValues<kBf16, kRows, 1>(task, head, word);
}

void Attend(const AttentionTask& task) {
  const PageFormat& format = task.format;
  const int first_page = task.first / kPanel, last_page = (task.end - 1) / kPanel;
  const int base = first_page * kPanel, size = (last_page + 1) * kPanel - base;
  Pack(format.bf16, task.queries, task.heads * format.head_dim, task.packed);

  // A page's keys are laid out as a panel, so the scores are a matmul.
  const auto keys = [&](int n) {
    return task.pool + task.pages[Min(first_page + n, last_page)] * format.page_stride;
  };
  const auto values = [&](int n, int) { return keys(n) + format.key_words * kPanel; };
  Multiply(format.bf16, task.packed, task.heads, format.key_words, keys, values, task.scores,
           task.score_stride, size);
  for (int head = 0; head < task.heads; ++head)
    Softmax(task.scores + head * task.score_stride, size, task.first - base, task.end - base,
            task.scale);
  for (int head = 0; head < task.heads; head += kTileRows) {
    WithRowCount(task.heads - head, [&](auto height) {
      constexpr int kRows = decltype(height)::value;
      (format.bf16 ? MixHeads<true, kRows> : MixHeads<false, kRows>)(task, head);
    });
  }
}

}  // namespace
}  // namespace sliceway
