// A step on a pool, for the convolution's and the scans' contracts.
#pragma once

#include <array>
#include <vector>

#include "array.h"
#include "base/pool.h"

namespace linattn::test {

// Each way to use rows, on short sequences and on ones that the back ends split. Row 0 is a prefix
// that several read, and tokens follow the last sequence.
struct PoolCase {
  enum class Use : std::uint8_t { kUpdate, kDryRun, kCommit };
  static constexpr std::array kUses{Use::kUpdate, Use::kDryRun, Use::kCommit};
  static constexpr int kRows = 14;

  explicit PoolCase(Use how) : use(how) {}

  // clang-format off
  std::vector<std::int32_t> offsets        = {0,  1,  2,  2,  7,  8, 22, 342, 352, 462, 562};
  std::vector<std::int32_t> slots          = {1,  2,  3,  4, -1,  5,  6,   7,   8,  -1};
  std::vector<std::int32_t> read_slots     = {1, -1,  0,  9,  0, 10,  6,   0,  11,   0};
  std::vector<std::int32_t> snapshot_slots = {-1, -1, -1, 9, -1, 10, 12,  13,  11,  -1};
  std::vector<std::int32_t> snapshot_at    = {0, -1, -1,  2, -1,  1, 285,  0,  64,  -1};
  std::vector<std::int32_t> accepted       = {1,  0,  0,  3,  1, 11, 300,  2,  70,   5};
  // clang-format on
  Use use;
  bool is_even = false;

  // Gives a contract's case these sequences.
  template <class Case>
  void shape(Case& of) const {
    of.batch = is_even ? static_cast<int>(slots.size()) : 1;
    of.length = is_even ? offsets[1] : offsets.back() + 3;
    if (!is_even) of.offsets = offsets;
  }

  // The same rows for sequences that all have `length` tokens, so that they need no offsets.
  PoolCase evened(int length) const {
    PoolCase even = *this;
    for (std::size_t n = 0; n < slots.size(); ++n) {
      even.offsets[n + 1] = even.offsets[n] + length;
      even.accepted[n] = lesser(accepted[n], length);
      even.snapshot_at[n] = lesser(snapshot_at[n], even.accepted[n]);
    }
    even.is_even = true;
    return even;
  }

  Pool pool() const {
    const auto view = [](const std::vector<std::int32_t>& x, bool is_used = true) {
      return is_used ? Integers{x.data(), 1, false} : Integers{};
    };
    const bool dry_run = use == Use::kDryRun;
    return {view(slots),
            kRows,
            view(read_slots),
            view(snapshot_at, !dry_run),
            view(snapshot_slots, !dry_run),
            view(accepted, use == Use::kCommit),
            dry_run};
  }

  PoolRows rows_of(int n) const { return pool().rows_of(n, offsets[n + 1] - offsets[n]); }

  void clear_skipped(Array& out) const {
    const auto [batch, heads, length, channels] = out.shape();
    for (std::size_t n = 0; n < slots.size(); ++n) {
      for (int t = offsets[n]; slots[n] < 0 && t < offsets[n + 1]; ++t)
        out.set_row(t / length, 0, t % length, std::vector<double>(channels));
    }
  }
};

}  // namespace linattn::test
