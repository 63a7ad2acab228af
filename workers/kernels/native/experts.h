// What a mixture of experts does for one token, around its matmuls.
#pragma once

#include "sampling.h"

namespace sliceway {
namespace {

// The `count` largest, best first and the lower number first among equals. Whatever the merits
// hold, the numbers are distinct and in range.
void Best(const float* merits, int size, int count, int32_t* chosen) {
  for (int number = 0; number < size; ++number) {
    int place = Min(number, count);
    for (; place > 0 && merits[number] > merits[chosen[place - 1]]; --place)
      if (place < count) chosen[place] = chosen[place - 1];
    if (place < count) chosen[place] = number;
  }
}

// Rules out the experts of all groups but those whose two best add up to the most.
void CloseGroups(const Router& router, float* merits, float* sums) {
  const int each = router.experts / router.groups;
  for (int group = 0; group < router.groups; ++group) {
    int32_t best[2];
    Best(merits + group * each, each, 2, best);
    sums[group] = merits[group * each + best[0]] + merits[group * each + best[1]];
  }
  for (int group = 0; group < router.groups; ++group) {
    int better = 0;
    for (int other = 0; other < router.groups; ++other)
      better += sums[other] > sums[group] || (sums[other] == sums[group] && other < group);
    for (int n = 0; better >= router.top_groups && n < each; ++n)
      merits[group * each + n] = -kInfinity;
  }
}

// A token's experts and their gates. If any logit is NaN, so are all the gates.
void Choose(const Router& router, const float* logits, float* scratch, int32_t* chosen,
            float* gates) {
  const int experts = router.experts;
  const float peak = Peak(logits, experts);
  float *scores = scratch, *merits = scratch + experts, total = 1;
  if (router.groups) {
    for (int i = 0; i < experts; i += kLanes) {
      const Floats own = Sigmoid(Load(logits + i, experts - i));
      Store(own, scores + i, experts - i);
      Store(router.bias ? own + Load(router.bias + i, experts - i) : own, merits + i, experts - i);
    }
    if (router.top_groups < router.groups) CloseGroups(router, merits, merits + experts);
  } else {
    total = Weigh(logits, experts, peak, 1, scores);
  }
  Best(router.groups ? merits : logits, experts, router.count, chosen);
  if (router.normalize) {
    total = 1e-20f;
    for (int n = 0; n < router.count; ++n) total += scores[chosen[n]];
  }
  for (int n = 0; n < router.count; ++n)
    gates[n] = peak == peak ? scores[chosen[n]] / total * router.scale : peak;
}

// Adds up the rows `places` of y [any, size], gated, in the order of the choices. -1 is no row.
void Combine(const float* y, const int32_t* places, const float* gates, int count, int size,
             float* out) {
  for (int i = 0; i < size; i += kLanes) {
    Floats sum{};
    for (int n = 0; n < count; ++n)
      if (places[n] >= 0)
        sum = MulAdd(Load(y + int64_t{places[n]} * size + i, size - i), Splat(gates[n]), sum);
    Store(sum, out + i, size - i);
  }
}

}  // namespace
}  // namespace sliceway
