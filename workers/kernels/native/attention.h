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

// Sums the values, weighted, for the kRows heads from `head` on.
template <bool kBf16, int kRows>
void MixValues(const AttentionTask& task, int head) {
  const PageFormat& format = task.format;
  const int base = task.first / kPanel * kPanel, size = format.head_dim;
  const int words = format.value_words;
  const float* weights = task.scores + head * task.score_stride;
  for (int word = 0; word < Min(words, size); word += kLanes) {
    Floats low[kRows], high[kRows];
    SLICEWAY_UNROLL
    for (int r = 0; r < kRows; ++r) low[r] = high[r] = Floats{};
    for (int position = task.first; position < task.end;) {
      const Word* values = task.pool + task.pages[position / kPanel] * format.page_stride +
                           format.key_words * kPanel + position % kPanel * words + word;
      const int page_end = Min((position / kPanel + 1) * kPanel, task.end);
      for (; position < page_end; ++position, values += words) {
        const Words value = Load(values);
        SLICEWAY_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Floats weight = Splat(weights[r * task.score_stride + position - base]);
          low[r] = MulAdd(kBf16 ? LowHalves(value) : (Floats)value, weight, low[r]);
          if (kBf16) high[r] = MulAdd(HighHalves(value), weight, high[r]);
        }
      }
    }
    SLICEWAY_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* out = task.out + (head + r) * size + word;
      Store(low[r], out, size - word);
      if (kBf16) Store(high[r], out + words, size - word - words);
    }
  }
}

void Attend(const AttentionTask& task) {
  const PageFormat& format = task.format;
  const int first_page = task.first / kPanel, last_page = (task.end - 1) / kPanel;
  const int base = first_page * kPanel, size = (last_page + 1) * kPanel - base;
  Pack(format.bf16, task.queries, task.heads * format.head_dim, task.packed);

  // A page's keys are laid out as a panel, so the scores are a matmul.
  for (int page = first_page; page <= last_page; page += kTilePanels) {
    const Word* panels[kTilePanels];
    for (int p = 0; p < kTilePanels; ++p)
      panels[p] = task.pool + task.pages[Min(page + p, last_page)] * format.page_stride;
    const int done = page * kPanel - base;
    MultiplyRows(format.bf16, task.packed, task.heads, format.key_words, panels,
                 panels[0] + format.key_words * kPanel, task.scores + done, task.score_stride,
                 size - done);
  }
  for (int head = 0; head < task.heads; ++head)
    Softmax(task.scores + head * task.score_stride, size, task.first - base, task.end - base,
            task.scale);
  for (int head = 0; head < task.heads; head += kTileRows) {
    WithRowCount(task.heads - head, [&](auto height) {
      constexpr int kRows = decltype(height)::value;
      (format.bf16 ? MixValues<true, kRows> : MixValues<false, kRows>)(task, head);
    });
  }
}

}  // namespace
}  // namespace sliceway
