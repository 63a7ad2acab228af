// Cuts a delta net into tasks: one for each sequence and key head, with that head's value heads.
#pragma once

#include <cmath>

#include "handler_base.h"

namespace sliceway {
namespace {

// The arrays are those of DeltaInputs in recurrent.py and of Batch. States are
// [slots, heads, key size, value size], and tails [slots * their length, channels].
// -> [capacity, heads * value size], and both caches, in place.
ffi::Error DeltaNet(int32_t isa_number, IntsIn live, FloatsIn, FloatsIn, FloatsIn qkvz,
                    FloatsIn rates, FloatsIn taps, FloatsIn decay, FloatsIn norm, IntsIn starts,
                    IntsIn kv_lens, IntsIn slots, IntsIn state_moves, IntsIn first_slot, float eps,
                    bool silu, FloatsOut out, FloatsOut states, FloatsOut tails) {
  const Isa& isa = *FindIsa(isa_number);
  const int capacity = slots.element_count(), seqs = std::clamp(live.typed_data()[0], 0, capacity);
  const int heads = states->dimensions()[1], key_size = states->dimensions()[2];
  const int value_size = states->dimensions()[3], channels = taps.dimensions()[0];
  const int tap_count = taps.dimensions()[1], length = std::max(tap_count - 1, 1);
  const int key_heads = (channels - heads * value_size) / (2 * key_size), group = heads / key_heads;
  const int64_t stride = qkvz.dimensions()[1], first = first_slot.typed_data()[0];
  const int32_t *start = starts.typed_data(), *sources = state_moves.typed_data();
  const int32_t* const targets[] = {slots.typed_data(), sources + 2 * capacity};
  const int32_t* const ends[] = {sources + capacity, sources + 3 * capacity};
  for (int seq = 0; seq < seqs; ++seq)
    for (const int32_t slot : {sources[seq], targets[0][seq], targets[1][seq]})
      if (slot < 0 || first + slot >= states->dimensions()[0])
        return ffi::Error::InvalidArgument("a sequence's state is outside its slots");

  const int64_t cost = int64_t{start[seqs] + 2 * seqs} * heads * key_size * value_size / 4;
  ParallelFor(seqs * key_heads, cost, [&](int task) {
    const int seq = task / key_heads, key_head = task % key_heads, top = start[seq];
    const int tokens = start[seq + 1] - top, begin = kv_lens.typed_data()[seq] - tokens;
    const int values = group * value_size, width = 2 * key_size + values + kPanel;
    const int widest = std::max(key_size, values);
    float* mixed = Scratch<float>(int64_t{tokens} * (width + 2) + (length + tap_count) * widest +
                                  (2 * key_size + 1) * kPanel);
    float *decays = mixed + int64_t{tokens} * width, *strengths = decays + tokens;
    float *tail = strengths + tokens, *weights = tail + length * widest;
    const auto tail_of = [&](int slot) { return tails->typed_data() + (first + slot) * length * channels; };

    // Its query, its key and its values each lie in a run of the channels.
    const int runs[][2] = {{key_head * key_size, key_size},
                           {(key_heads + key_head) * key_size, key_size},
                           {2 * key_heads * key_size + key_head * values, values}};
    float* to = mixed;
    for (const auto& [channel, count] : runs) {
      const float* inputs = qkvz.typed_data() + top * stride + channel;
      for (int n = 0; n < length; ++n) {
        if (begin) std::copy_n(tail_of(sources[seq]) + n * channels + channel, count, tail + n * count);
        else std::fill_n(tail + n * count, count, 0.0f);
      }
      for (int i = 0; i < count; ++i)
        for (int tap = 0; tap < tap_count; ++tap)
          weights[tap * count + i] = taps.typed_data()[(channel + i) * tap_count + tap];
      isa.convolve({inputs, stride, tokens, count, tail, length, weights, tap_count, to, width});
      for (int write = 0; write < 2; ++write) {
        const int after = ends[write][seq] - begin;
        for (int n = 0; after > 0 && after <= tokens && n < length; ++n) {
          const int token = after - length + n;
          std::copy_n(token < 0 ? tail + (length + token) * count : inputs + token * stride, count,
                      tail_of(targets[write][seq]) + n * channels + channel);
        }
      }
      to += count;
    }
    for (int64_t token = 0; token < tokens; ++token) {
      isa.scale_to_length(mixed + token * width, key_size, 1 / std::sqrt(float(key_size)));
      isa.scale_to_length(mixed + token * width + key_size, key_size, 1);
    }

    for (int n = 0; n < group; ++n) {
      const int head = key_head * group + n;
      const float strength = std::exp(decay.typed_data()[head]);
      for (int token = 0; token < tokens; ++token) {
        const float* own = rates.typed_data() + int64_t{top + token} * 2 * heads + head;
        const float step = own[heads] + decay.typed_data()[heads + head];
        const float softplus = std::max(step, 0.0f) + std::log1p(std::exp(-std::abs(step)));
        decays[token] = std::exp(-strength * softplus);
        strengths[token] = 1 / (1 + std::exp(-own[0]));
      }
      const auto state_of = [&](int slot) {
        return states->typed_data() + ((first + slot) * heads + head) * key_size * value_size;
      };
      isa.delta_rule({tokens, key_size, value_size, mixed, mixed + key_size,
                      mixed + 2 * key_size + n * value_size, width, decays, strengths,
                      begin ? state_of(sources[seq]) : nullptr,
                      {{ends[0][seq] - begin, state_of(targets[0][seq])},
                       {ends[1][seq] - begin, state_of(targets[1][seq])}},
                      norm.typed_data(), eps,
                      qkvz.typed_data() + top * stride + channels + head * value_size, stride, silu,
                      out->typed_data() + (int64_t{top} * heads + head) * value_size,
                      heads * value_size, weights + tap_count * widest});
    }
  });
  return ffi::Error::Success();
}

}  // namespace
}  // namespace sliceway
