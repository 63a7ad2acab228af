// The gated delta net, a token at a time. So its bits do not depend on how a prompt is cut.
#pragma once

#include "rows.h"

namespace sliceway {
namespace {

// The input of a token of the chunk or, if that is negative, of one before it.
const float* InputAt(const ConvolutionTask& task, int token) {
  return token < 0 ? task.tail + (task.length + token) * task.channels
                   : task.inputs + token * task.stride;
}

// The convolution, and SiLU.
void Convolve(const ConvolutionTask& task) {
  for (int token = 0; token < task.tokens; ++token) {
    for (int i = 0; i < task.channels; i += kLanes) {
      const int left = task.channels - i;
      Floats sum{};
      for (int tap = 0; tap < task.taps; ++tap)
        sum = MulAdd(Load(InputAt(task, token + tap + 1 - task.taps) + i, left),
                     Load(task.weights + tap * task.channels + i, left), sum);
      Store(sum * Sigmoid(sum), task.out + token * task.out_stride + i, left);
    }
  }
}

void ScaleToLength(float* x, int size, float length) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) squares = MulAdd(Load(x + i, size - i), Load(x + i, size - i), squares);
  const float scale = length / __builtin_sqrtf(SumOfLanes(squares) + 1e-6f);
  for (int i = 0; i < size; ++i) x[i] *= scale;
}

constexpr int kStateVectors = 2;

// The columns of a state from `column` on, which stay in the L1 cache for all of the tokens.
void RunColumns(const DeltaTask& task, int column) {
  const int keys = task.key_size, left = task.value_size - column;
  Floats(*state)[kStateVectors] = (Floats(*)[kStateVectors])(((uintptr_t)task.scratch + 63) & -64);
  const auto write = [&](float* to) {
    for (int k = 0; k < keys; ++k)
      for (int v = 0; v < kStateVectors; ++v)
        Store(state[k][v], to + k * task.value_size + column + v * kLanes, left - v * kLanes);
  };
  Floats recalled[kStateVectors] = {};  // What the state gives for the next key.
  for (int k = 0; k < keys; ++k) {
    SLICEWAY_UNROLL
    for (int v = 0; v < kStateVectors; ++v) {
      const int64_t at = k * task.value_size + column + v * kLanes;
      state[k][v] = task.source ? Load(task.source + at, left - v * kLanes) : Floats{};
      recalled[v] = MulAdd(state[k][v], Splat(task.keys[k]), recalled[v]);
    }
  }
  for (int token = 0; token < task.tokens; ++token) {
    const float *query = task.queries + token * task.stride, *key = task.keys + token * task.stride;
    const float* next_key = token + 1 < task.tokens ? key + task.stride : key;
    const Floats decay = Splat(task.decays[token]);
    Floats correction[kStateVectors], result[kStateVectors] = {};
    SLICEWAY_UNROLL
    for (int v = 0; v < kStateVectors; ++v) {
      const float* value = task.values + token * task.stride + column + v * kLanes;
      correction[v] = (Load(value, left - v * kLanes) - recalled[v] * decay) * task.rates[token];
      recalled[v] = Floats{};
    }
    for (int k = 0; k < keys; ++k) {
      const Floats own = Splat(key[k]), probe = Splat(query[k]), next = Splat(next_key[k]);
      SLICEWAY_UNROLL
      for (int v = 0; v < kStateVectors; ++v) {
        const Floats updated = state[k][v] = MulAdd(own, correction[v], state[k][v] * decay);
        result[v] = MulAdd(updated, probe, result[v]);
        recalled[v] = MulAdd(updated, next, recalled[v]);
      }
    }
    SLICEWAY_UNROLL
    for (int v = 0; v < kStateVectors; ++v)
      Store(result[v], task.out + token * task.out_stride + column + v * kLanes, left - v * kLanes);
    for (const StateWrite& each : task.writes)
      if (each.tokens == token + 1) write(each.to);
  }
}

void DeltaRule(const DeltaTask& task) {
  const int size = task.value_size;
  // Columns are read a line at a time, in strides that the hardware would not fetch ahead for.
  for (int i = 0; task.source && i < task.key_size * size; i += kPanel)
    __builtin_prefetch(task.source + i, 0, 2);
  for (int column = 0; column < size; column += kStateVectors * kLanes) RunColumns(task, column);
  for (int token = 0; token < task.tokens; ++token) {
    float* out = task.out + token * task.out_stride;
    RmsNorm(out, task.norm, size, size, task.eps, out);
    for (int i = 0; i < size; i += kLanes) {
      const Floats z = Load(task.gates + token * task.gate_stride + i, size - i);
      Store(Load(out + i, size - i) * (task.silu ? z * Sigmoid(z) : Sigmoid(z)), out + i, size - i);
    }
  }
}

}  // namespace
}  // namespace sliceway
