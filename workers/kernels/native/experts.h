// What a mixture of experts does for one token, around its matmuls.
#pragma once

#include "sampling.h"

namespace sliceway {
namespace {

// The `count` largest logits, best first and the lower number first among equals. Whatever the
// logits hold, the experts are distinct and in range; if any is NaN, so are all the gates.
void Choose(const float* logits, int experts, int count, bool normalize, float* scratch,
            int32_t* chosen, float* gates) {
  for (int expert = 0; expert < experts; ++expert) {
    int place = Min(expert, count);
    for (; place > 0 && logits[expert] > logits[chosen[place - 1]]; --place)
      if (place < count) chosen[place] = chosen[place - 1];
    if (place < count) chosen[place] = expert;
  }
  float total = Weigh(logits, experts, Peak(logits, experts), 1, scratch);
  if (normalize) {
    total = 0;
    for (int n = 0; n < count; ++n) total += scratch[chosen[n]];
  }
  for (int n = 0; n < count; ++n) gates[n] = scratch[chosen[n]] / total;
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
