// Sizes that are the same for every instruction set.
#pragma once

namespace linattn::cpu {

inline constexpr int kChunk = 16;  // tokens; work inside a chunk grows with its square
inline constexpr int kCacheLine = 64;

}  // namespace linattn::cpu
