// The kernels, as compiled for the instruction set of the file that includes this.
#pragma once

#include "attention.h"
#include "matmul.h"
#include "rows.h"
#include "sampling.h"

namespace sliceway {
namespace {

constexpr Isa kIsa = {InputWords, Pack,   TileFeatures, Matmul, StoreKv, Attend,
                      RmsNorm,    Swiglu, Rotate,       Add,    Sample};

}  // namespace
}  // namespace sliceway
