#include "isa.h"

#if defined(__AVX2__)
#include "isa_table.h"
const sliceway::Isa* sliceway::Avx2Isa() { return &kIsa; }
#else
const sliceway::Isa* sliceway::Avx2Isa() { return nullptr; }
#endif
