// The kernels, as compiled for the instruction set of the file that includes this.
#pragma once

#include "attention.h"
#include "experts.h"
#include "matmul.h"
#include "quantized.h"
#include "rows.h"
#include "sampling.h"

namespace sliceway {
namespace {

constexpr Isa kIsa = {InputWords, Pack,   TileFeatures, Matmul, QuantizedMatmul, StoreKv, Attend,
                      RmsNorm,    Swiglu, Rotate,       Add,    Choose,          Combine, Sample};

}  // namespace
}  // namespace sliceway
