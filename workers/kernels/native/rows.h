// The small operations between matmuls, one row at a time.
#pragma once

#include "vectors.h"

namespace sliceway {
namespace {

void RmsNorm(const float* x, const float* weight, int size, int divisor, float eps, float* out) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats values = Load(x + i, size - i);
    squares = MulAdd(values, values, squares);
  }
  const float scale = 1 / __builtin_sqrtf(SumOfLanes(squares) / divisor + eps);
  for (int i = 0; i < size; i += kLanes)
    Store(Load(x + i, size - i) * scale * Load(weight + i, size - i), out + i, size - i);
}

void Swiglu(const float* gate, const float* up, int size, float* out) {
  for (int i = 0; i < size; i += kLanes) {
    const Floats g = Load(gate + i, size - i);
    const Floats small = Exp(g < Floats{} ? g : -g);  // e^-|g| cannot overflow.
    const Floats silu = (g < Floats{} ? g * small : g) / (small + 1.0f);
    Store(silu * Load(up + i, size - i), out + i, size - i);
  }
}

void Rotate(const float* cos, const float* sin, int half, const float* head, float* out) {
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const Floats c = Load(cos + i, left), s = Load(sin + i, left);
    const Floats a = Load(head + i, left), b = Load(head + half + i, left);
    Store(a * c - b * s, out + i, left);
    Store(b * c + a * s, out + half + i, left);
  }
}

void Add(const float* __restrict a, const float* __restrict b, float scale, int size, bool to_bf16,
         float* __restrict out) {
  for (int i = 0; i < size; ++i) {
    const float sum = a[i] + b[i] * scale;
    const Word rounded = RoundToBf16(sum) << 16;
    out[i] = to_bf16 ? FloatOfBits(rounded) : sum;
  }
}

}  // namespace
}  // namespace sliceway
