// Takes tokens to their experts and back. The arrays are those of Routes in batch.py.
#pragma once

#include "handler_base.h"

namespace sliceway {
namespace {

// logits [capacity, all experts], and `bias` and `scales` for all experts or for none
// -> the fields of Routes, for the experts from `first` on
ffi::Error Route(int32_t isa_number, IntsIn live, FloatsIn logits, IntsIn first, FloatsIn bias,
                 FloatsIn scales, bool normalize, int32_t groups, int32_t top_groups, float scale,
                 IntsOut tokens, IntsOut places, FloatsOut gates, IntsOut sizes, IntsOut total) {
  const Isa& isa = *FindIsa(isa_number);
  const int rows = LiveRows(live, logits), held = sizes->element_count();
  const int64_t experts = logits.dimensions()[1], each = places->dimensions()[1];
  int32_t *place = places->typed_data(), *size = sizes->typed_data();
  const Router router{int(experts), int(each), normalize, groups, top_groups,
                      bias.element_count() ? bias.typed_data() : nullptr, scale};
  ParallelFor(rows, rows * experts * each / 4, [&](int row) {
    float* own = gates->typed_data() + row * each;
    isa.choose(router, logits.typed_data() + row * experts, Scratch<float>(3 * experts),
               place + row * each, own);
    for (int n = 0; scales.element_count() && n < each; ++n)
      own[n] *= scales.typed_data()[place[row * each + n]];
  });

  // A counting sort. Until its last pass, a choice's place holds its expert.
  std::fill_n(size, held, 0);
  for (int n = 0; n < rows * each; ++n) {
    const int64_t expert = int64_t{place[n]} - first.typed_data()[0];
    place[n] = expert >= 0 && expert < held ? expert : -1;
    if (place[n] >= 0) ++size[expert];
  }
  int32_t *next = Scratch<int32_t>(held), sum = 0;
  for (int expert = 0; expert < held; sum += size[expert++]) next[expert] = sum;
  total->typed_data()[0] = sum;
  for (int n = 0; n < rows * each; ++n) {
    if (place[n] < 0) continue;
    place[n] = next[place[n]]++;
    tokens->typed_data()[place[n]] = n / each;
  }
  return ffi::Error::Success();
}

// x [any, size], tokens [capacity] -> [capacity, size]
ffi::Error Dispatch(int32_t, IntsIn live, FloatsIn x, IntsIn tokens, FloatsOut out) {
  const int64_t size = x.dimensions()[1];
  const int rows = LiveRows(live, *out);
  const int32_t* token = tokens.typed_data();
  if (std::any_of(token, token + rows, [&](int n) { return n < 0 || n >= x.dimensions()[0]; }))
    return ffi::Error::InvalidArgument("a route begins outside the batch");
  ParallelFor(rows, rows * size / 8, [&](int row) {
    std::copy_n(x.typed_data() + token[row] * size, size, out->typed_data() + row * size);
  });
  return ffi::Error::Success();
}

// y [any, size], places and gates [capacity, choices] -> [capacity, size]
ffi::Error Combine(int32_t isa_number, IntsIn live, FloatsIn y, IntsIn places, FloatsIn gates,
                   FloatsOut out) {
  const Isa& isa = *FindIsa(isa_number);
  const int64_t size = y.dimensions()[1], each = places.dimensions()[1];
  const int rows = LiveRows(live, gates);
  const int32_t* place = places.typed_data();
  if (std::any_of(place, place + rows * each, [&](int n) { return n >= y.dimensions()[0]; }))
    return ffi::Error::InvalidArgument("a route ends outside the experts' rows");
  ParallelFor(rows, rows * each * size / 8, [&](int row) {
    isa.combine(y.typed_data(), place + row * each, gates.typed_data() + row * each, each, size,
                out->typed_data() + row * size);
  });
  return ffi::Error::Success();
}

}  // namespace
}  // namespace sliceway
