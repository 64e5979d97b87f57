// Checks of csrc/cpu/tiles on their own. Like the kernels they are compiled once per instruction
// set, so they use neither GoogleTest nor containers; tiles_test.cpp runs them.
#pragma once

namespace linattn::test {

struct TileCheck {
  const char* name;
  int (*count_wrong)();
};

inline constexpr int kTileCheckCount = 11;

}  // namespace linattn::test
