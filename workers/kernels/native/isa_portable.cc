#include "isa_table.h"

const sliceway::Isa* sliceway::PortableIsa() { return &kIsa; }
