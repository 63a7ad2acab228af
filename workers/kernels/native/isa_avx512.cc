#include "isa.h"

#if defined(__AVX512BF16__)
#include "isa_table.h"
const sliceway::Isa* sliceway::Avx512Isa() { return &kIsa; }
#else
const sliceway::Isa* sliceway::Avx512Isa() { return nullptr; }
#endif
