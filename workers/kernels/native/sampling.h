// Samples one row of logits exactly, without sorting it. plain_sampling.py is the reference.
#pragma once

#include "vectors.h"

namespace sliceway {
namespace {

// The largest logit, or NaN if any is NaN.
float Peak(const float* logits, int size) {
  Floats most = Splat(-kInfinity), nan{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats values = Load(logits + i, size - i, -kInfinity);
    most = Max(values, most);
    nan = values != values ? values : nan;
  }
  return MaxOfLanes(most) + SumOfLanes(nan);
}

// Writes e^((logit - peak) * scale) and returns the sum.
float Weigh(const float* logits, int size, float peak, float scale, float* weights) {
  Floats total{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats values = Exp((Load(logits + i, size - i, -kInfinity) - peak) * scale);
    Store(values, weights + i, size - i);
    total += values;
  }
  return SumOfLanes(total);
}

// The weight of the tokens whose logit is at least `floor`. With null weights, their number.
float WeightFrom(const float* logits, const float* weights, int size, float floor) {
  constexpr int kChains = 4;
  Floats totals[kChains] = {};
  for (int start = 0; start < size; start += kChains * kLanes) {
    SLICEWAY_UNROLL
    for (int c = 0; c < kChains; ++c) {
      const int i = start + c * kLanes;
      const Floats values = weights ? Load(weights + i, size - i) : Splat(1);
      totals[c] += Load(logits + i, size - i, __builtin_nanf("")) >= floor ? values : Floats{};
    }
  }
  return SumOfLanes((totals[0] + totals[1]) + (totals[2] + totals[3]));
}

// Maps unsigned integers onto floats, keeping their order.
float FloatOfRank(Word rank) { return FloatOfBits(rank >> 31 ? rank ^ 0x80000000u : ~rank); }

// The highest floor that leaves at least `wanted` weight, or with null weights that many tokens.
float HighestFloor(const SampleTask& task, const float* weights, float peak, float wanted) {
  // Few tokens lie near the peak, so a few passes over all of them give a short list that is enough.
  float bottom = -kInfinity;
  for (float depth = 3; depth < 64 && bottom == -kInfinity; depth *= 1.5f) {
    const float trial = peak - depth * task.settings.temperature;
    if (WeightFrom(task.logits, weights, task.vocab, trial) >= wanted) bottom = trial;
  }
  float *listed = task.shortlist, *own_weights = listed + task.vocab;
  int size = 0;
  for (int start = 0; start < task.vocab; start += kLanes) {
    if (!AnyAtLeast(Load(task.logits + start, task.vocab - start), bottom)) continue;
    for (int i = start; i < Min(start + kLanes, task.vocab); ++i) {
      listed[size] = task.logits[i];
      own_weights[size] = weights ? weights[i] : 1;
      size += task.logits[i] >= bottom;
    }
  }
  Word rank = 0;  // It is found a bit at a time.
  for (Word bit = 1u << 31; bit; bit >>= 1) {
    const float trial = FloatOfRank(rank | bit);
    if (trial > peak) continue;
    if (trial <= bottom || WeightFrom(listed, own_weights, size, trial) >= wanted) rank |= bit;
  }
  return rank ? FloatOfRank(rank) : -kInfinity;
}

// Zeroes the weights of tokens below either floor.
void Drop(const float* logits, float floor, float* weights, float least_weight, int size) {
  for (int i = 0; i < size; i += kLanes) {
    const Floats values = Load(weights + i, size - i);
    const Floats kept = values >= least_weight ? values : Floats{};
    Store(Load(logits + i, size - i) >= floor ? kept : Floats{}, weights + i, size - i);
  }
}

float SumOf(const float* values, int size) {
  Floats total{};
  for (int i = 0; i < size; i += kLanes) total += Load(values + i, size - i);
  return SumOfLanes(total);
}

// The token at which the running sum of weights passes `noise` times their total.
int Draw(const float* weights, int size, float noise) {
  constexpr int kBlock = 8 * kLanes;
  double total = 0;
  for (int i = 0; i < size; i += kBlock) total += SumOf(weights + i, Min(kBlock, size - i));
  double left = noise * total;
  int start = 0;
  for (; start + kBlock < size; start += kBlock) {
    const double block = SumOf(weights + start, kBlock);
    if (left < block) break;
    left -= block;
  }
  int token = start;
  for (; token < Min(start + kBlock, size) - 1; ++token) {
    if (left < weights[token]) return token;
    left -= weights[token];
  }
  while (token > 0 && weights[token] == 0) --token;  // Rounding must not pick a dropped token.
  return token;
}

int Choose(const SampleTask& task, float peak) {
  const SamplingSettings& settings = task.settings;
  const float* logits = task.logits;
  float* weights = task.weights;
  const int size = task.vocab;
  if (settings.temperature == 0) {
    int token = 0;
    while (token + kLanes <= size && !AnyAtLeast(Load(logits + token), peak)) token += kLanes;
    while (logits[token] != peak) ++token;
    return token;
  }
  Weigh(logits, size, peak, 1 / settings.temperature, weights);
  float floor = -kInfinity;
  if (settings.top_k > 0 && settings.top_k < size)
    floor = HighestFloor(task, nullptr, peak, settings.top_k);
  if (settings.top_p < 1) {
    // The likeliest token weighs 1, so a wish for less than that keeps just that token.
    const float wanted = settings.top_p * WeightFrom(logits, weights, size, floor);
    const float nucleus = HighestFloor(task, weights, peak, wanted > 1 ? wanted : 1);
    floor = nucleus > floor ? nucleus : floor;
  }
  if (floor > -kInfinity || settings.min_p > 0) Drop(logits, floor, weights, settings.min_p, size);
  return Draw(weights, size, settings.noise);
}

void ReportLogprobs(const SampleTask& task) {
  const float* raw = task.raw;
  const float peak = Peak(raw, task.vocab);
  const float log_total = __builtin_logf(Weigh(raw, task.vocab, peak, 1, task.weights));
  *task.logprob = raw[*task.token] - peak - log_total;

  const int wanted = (int)task.settings.logprobs;
  int32_t* top = task.top_ids;
  int found = 0;
  for (int token = 0; wanted > 0 && token < task.vocab; ++token) {
    if (found == wanted && raw[token] <= raw[top[found - 1]]) continue;
    int place = found < wanted ? found++ : found - 1;
    for (; place > 0 && raw[token] > raw[top[place - 1]]; --place) top[place] = top[place - 1];
    top[place] = token;
  }
  for (int i = 0; i < found; ++i) task.top_logprobs[i] = raw[top[i]] - peak - log_total;
}

void Sample(const SampleTask& task) {
  const float peak = Peak(task.logits, task.vocab);
  if (!__builtin_isfinite(peak)) {
    *task.token = -1;
    return;
  }
  *task.token = Choose(task, peak);
  if (task.settings.logprobs >= 0) ReportLogprobs(task);
}

}  // namespace
}  // namespace sliceway
