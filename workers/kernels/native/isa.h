// The kernels that each instruction set provides. Each call does one task on one thread.
//
// The bits of a row's result depend only on that row and the instruction set: never on how many
// rows there are, how they are tiled, or which thread computes them.
#pragma once

#include <cstdint>

namespace sliceway {

// Weights, keys and values are stored as 32-bit words: one float32, or two bf16.
using Word = uint32_t;

// Output features in a panel of weights, and tokens in a KV page. One cache line of words.
constexpr int kPanel = 16;

struct MatmulTask {
  bool bf16;
  const Word* x;  // [rows, input_words(words)]
  int rows, words;
  const Word* panels;  // [ceil(features / kPanel), words, kPanel]
  int features;
  float* out;  // [rows, out_stride]
  int64_t out_stride;
};

// A page holds, for each KV head, keys as [key_words, kPanel] and then values as
// [kPanel, value_words]. In bf16, a key word holds adjacent features, and value word j holds
// features j and j + value_words.
struct PageFormat {
  bool bf16;
  int head_dim, key_words, value_words;
  int64_t page_stride;
};

// The query heads that share one KV head, for a few consecutive tokens of one sequence.
struct AttentionTask {
  PageFormat format;
  const Word* pool;  // This KV head in page 0.
  const int32_t* pages;
  int position, tokens;
  int window;            // A token sees this many positions, up to its own.
  const float* queries;  // [tokens, query_stride], each beginning with [heads, head_dim]
  int64_t query_stride;
  int heads;
  float scale;
  float* out;  // [tokens, out_stride], likewise
  int64_t out_stride;
  Word* packed;   // Scratch, [tokens * heads, input_words(key_words)].
  float* scores;  // Scratch, [tokens * heads, score_stride], with room for every page seen.
  int64_t score_stride;
};

// The columns of a row of sampling settings; see SETTINGS in plain_sampling.py.
struct SamplingSettings {
  float temperature, top_k, top_p, min_p, noise, logprobs;
};

struct SampleTask {
  const float* raw;     // [vocab], for log-probabilities.
  const float* logits;  // [vocab], after penalties.
  int vocab;
  SamplingSettings settings;
  float* weights;    // Scratch, [vocab].
  float* shortlist;  // Scratch, [2, vocab].
  int32_t* token;
  float* logprob;
  int32_t* top_ids;
  float* top_logprobs;
};

struct Isa {
  // The length of a packed row that meets `words` words of weights or keys.
  int (*input_words)(bool bf16, int words);
  // Rounds `size` floats to a packed row.
  void (*pack)(bool bf16, const float* values, int size, Word* out);
  // The features that it multiplies this many rows by at once, which is the least for a task.
  int (*tile_features)(int rows);
  void (*matmul)(const MatmulTask&);
  void (*store_kv)(const PageFormat&, const float* key, const float* value, int slot, Word* page);
  void (*attend)(const AttentionTask&);
  void (*rms_norm)(const float* x, const float* weight, int size, int divisor, float eps,
                   float* out);
  void (*swiglu)(const float* gate, const float* up, int size, float* out);
  void (*rotate)(const float* cos, const float* sin, int half, const float* head, float* out);
  void (*add)(const float* a, const float* b, int size, bool to_bf16, float* out);
  void (*sample)(const SampleTask&);
};

// Each is null if the build left it out. None may be used unless the processor supports it.
const Isa* Avx512Isa();
const Isa* Avx2Isa();
const Isa* PortableIsa();

}  // namespace sliceway
