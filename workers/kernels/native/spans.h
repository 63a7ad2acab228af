// The runs of a quantized matrix's inputs that are summed before they are scaled.
#pragma once

#include "vectors.h"

namespace sliceway {
namespace {

// At most. This many products of int8 and int16 fit an int32, and widened fp8 panels the L1 cache.
constexpr int kSpan = 256;

// It lies within one tile of scales. The span after the last has no size.
struct Span {
  int start, size, tile;
};

constexpr Span FirstSpan(const MatrixFormat& format) { return {0, Min(kSpan, format.tile), 0}; }

constexpr Span NextSpan(const MatrixFormat& format, Span span) {
  const int start = span.start + span.size;
  const int tile = span.tile + (start == (span.tile + 1) * format.tile);
  return {start, Min(kSpan, Min((tile + 1) * format.tile, format.inputs) - start), tile};
}

}  // namespace
}  // namespace sliceway
