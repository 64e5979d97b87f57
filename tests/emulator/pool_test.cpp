// The chunked kernels on a pool, and under batch invariance. The step kernel does not run here, so
// its sequences must stay untouched.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "emulated.h"

namespace linattn::test {
namespace {

using Indices = std::vector<std::int32_t>;

// The arguments of a step, and the form of its pool.
struct Serving {
  Indices slots, read_slots = {}, snapshot_at = {}, snapshot_slots = {}, accepted = {};
  bool dry_run = false;
  std::optional<DType> dtype = std::nullopt;
  bool values_first = false;
  bool is_invariant = false;

  static constexpr int kRows = 12;

  Pool pool() const {
    const auto view = [](const Indices& x) { return Integers{x.empty() ? nullptr : x.data(), 1}; };
    return {view(slots),          kRows,          view(read_slots), view(snapshot_at),
            view(snapshot_slots), view(accepted), dry_run};
  }
};

Array row_of(const Array& states, std::int64_t row) {
  Array one(DType::kFloat64, {1, states.shape()[1], states.shape()[2], states.shape()[3]});
  for (std::size_t i = 0; i < one.size(); ++i)
    one.set(i, row == kNoRow ? 0 : states.get(row * one.size() + i));
  return one;
}

Array tokens_of(const Array& out, int batch, Range tokens) {
  const int size = static_cast<int>(tokens.size());
  Array some(DType::kFloat64, {1, out.shape()[1], size, out.shape()[3]});
  for (int h = 0; h < out.shape()[1]; ++h) {
    for (int t = 0; t < size; ++t)
      some.set_row(0, h, t, out.row(batch, h, static_cast<int>(tokens.begin) + t));
  }
  return some;
}

// Results whose kv and z are a pool, in which all rows differ.
Results with_pool(const Case& of, const Serving& serving) {
  Results results(of, of.dtype);
  for (Array* part : {&results.kv, &results.z}) {
    Array::Shape shape = part->shape();
    if (shape[0] > 0) shape[0] = Serving::kRows;
    *part = Array(serving.dtype.value_or(part->dtype()), shape);
    for (std::size_t i = 0; i < part->size(); ++i)
      part->set(i, std::sin(static_cast<double>(i)) + (part == &results.z ? 2 : 0));
  }
  return results;
}

void step(const Backend& backend, const Case& of, Inputs& inputs, const Serving& serving,
          Results& results) {
  if (serving.values_first) results.kv = transposed(results.kv);
  Problem problem = describe(of, inputs, results);
  problem.initial = problem.final;
  problem.in_place = true;
  problem.pool = serving.pool();
  problem.pool_dtype = results.kv.dtype();
  problem.values_first = serving.values_first;
  problem.is_invariant = serving.is_invariant;
  problem.most_steps = serving.is_invariant ? 0 : 1;
  if (!problem.pool.needs_outputs()) problem.out = {};
  backend.attend(problem);
  if (serving.values_first) results.kv = transposed(results.kv);
}

class PoolCheck {
 public:
  PoolCheck(const Case& of, const Serving& serving)
      : of_(of), serving_(serving), inputs_(lasting_inputs(of)), before_(with_pool(of, serving)) {}

  // Compares a step with the reference on the gathered rows.
  void run(const Backend& backend) {
    Results actual = before_;
    step(backend, of_, inputs_, serving_, actual);
    const Results last = reference_after(&PoolRows::tokens);
    const Results early = reference_after(&PoolRows::snapshot_at);
    std::vector<bool> is_written(Serving::kRows);
    const auto expect_state = [&](std::int64_t row, const Results& expected, int n) {
      if (row == kNoRow) return;
      is_written[row] = true;
      expect_close(row_of(actual.kv, row), row_of(expected.kv, n));
      if (of_.normalize) expect_close(row_of(actual.z, row), row_of(expected.z, n));
    };
    for (int n = 0; n < of_.sequences(); ++n) {
      SCOPED_TRACE(testing::Message() << "sequence " << n);
      const Array out = tokens_of(actual.out, batch(n), positions(n));
      if (rows(n).tokens <= 1) {
        EXPECT_TRUE(out == tokens_of(before_.out, batch(n), positions(n)));
        continue;
      }
      if (serving_.accepted.empty()) expect_close(out, tokens_of(last.out, batch(n), positions(n)));
      expect_state(rows(n).written, last, n);
      expect_state(rows(n).snapshot, early, n);
    }
    for (int row = 0; row < Serving::kRows; ++row) {
      if (is_written[row]) continue;
      EXPECT_TRUE(row_of(actual.kv, row) == row_of(before_.kv, row)) << row;
      EXPECT_TRUE(!of_.normalize || row_of(actual.z, row) == row_of(before_.z, row)) << row;
    }
  }

 private:
  int batch(int n) const { return of_.offsets.empty() ? n : 0; }
  Range positions(int n) const {
    return of_.offsets.empty() ? Range{0, of_.length} : Range{of_.offsets[n], of_.offsets[n + 1]};
  }
  PoolRows rows(int n) const { return serving_.pool().rows_of(n, positions(n).size()); }

  // With each sequence's later tokens ignored.
  Results reference_after(std::int64_t PoolRows::* count) const {
    Inputs inputs = inputs_;
    for (int n = 0; n < of_.sequences(); ++n) {
      for (auto t = positions(n).begin + rows(n).*count; t < positions(n).end; ++t)
        inputs.mask[std::int64_t{batch(n)} * of_.length + t] = 1;
      for (const auto& [to, from] : {std::pair{&inputs.kv, &before_.kv}, {&inputs.z, &before_.z}}) {
        if (to->size() == 0) continue;
        const Array first = row_of(*from, rows(n).read);
        for (std::size_t i = 0; i < first.size(); ++i) to->set(n * first.size() + i, first.get(i));
      }
    }
    return run_reference(of_, inputs);
  }

  void expect_close(const Array& actual, const Array& expected) const {
    const double bound = std::max(bound_of(of_.dtype), bound_of(before_.kv.dtype()));
    EXPECT_LE(distance(actual, expected), bound * norm_of(expected));
  }

  const Case& of_;
  const Serving& serving_;
  Inputs inputs_;
  const Results before_;
};

// One for each pipeline and rule of the gated kernels, and each rule of the general one.
std::vector<Case> under_each_rule(Case of) {
  Case additive = of;
  additive.feature_map = FeatureMap::kIdentity;
  additive.normalize = false;
  const std::vector<Case> gated = with_gates(of);
  return {of, additive, with_state_space(of), gated[0], gated[4], gated[5]};
}

// Prompts beside a one-token request, an empty and a skipped sequence. The third prompt has no
// snapshot. The others have theirs at the start, inside, and at the end in the row that is read.
const Case kMixed{.heads = 1,
                  .length = 130,
                  .key_dim = 24,
                  .masked = true,
                  .offsets = {0, 5, 6, 6, 76, 85, 105, 125}};
const Serving kPrefixes{.slots = {0, 1, 2, 3, -1, 4, 5},
                        .read_slots = {9, 1, 2, 3, 9, -1, 8},
                        .snapshot_at = {0, -1, -1, 37, 2, -1, 20},
                        .snapshot_slots = {6, -1, -1, 7, 10, 11, 8}};

TEST(Pool, EveryRuleReadsWritesAndTakesSnapshots) {
  const std::array<std::optional<DType>, 3> dtypes{std::nullopt, DType::kBFloat16, DType::kFloat16};
  int turn = 0;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    for (Case of : under_each_rule(kMixed)) {
      of.dtype = dtype;
      Serving serving = kPrefixes;
      serving.dtype = dtypes[turn % 3];
      serving.values_first = turn % 2 == 1;
      SCOPED_TRACE(turn++);
      // With one multiprocessor, a block of the gated kernels takes several sequences.
      PoolCheck(of, serving).run(emulated("", {.multiprocessors = turn % 4 < 2 ? 1 : 132}));
    }
    ++turn;
  }
}

TEST(Pool, ADraftIsVerifiedAndThenCommitted) {
  for (const DType dtype : {DType::kFloat16, DType::kFloat64}) {
    const Case batch{.dtype = dtype, .batch = 4, .heads = 1, .length = 20, .key_dim = 8};
    for (const Case& of : {batch, with_gates(batch)[4]}) {
      PoolCheck(of, {.slots = {3, 3, -1, 0}, .dry_run = true}).run(emulated("", {}));
      PoolCheck(of, {.slots = {3, 2, 1, 0}, .accepted = {17, 0, 20, 2}}).run(emulated("", {}));
    }
  }
}

// Either order of the blocks would show a read of a row that another block has written.
TEST(Pool, HeadsAndColumnsThatShareAStateAllReadTheOldOne) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    const Case wide{.dtype = dtype, .batch = 2, .length = 20, .key_dim = 10, .value_dim = 70};
    Case shared = wide;
    shared.key_sharing = shared.value_sharing = 2;
    for (const Case& of : {wide, shared}) {
      for (const bool reverse : {false, true}) {
        const Serving serving{.slots = {1, 0},
                              .dtype = reverse ? DType::kFloat32 : DType::kBFloat16,
                              .values_first = reverse};
        PoolCheck(of, serving).run(emulated("", {.reverse = reverse}));
      }
    }
  }
}

// The cuts fall on tokens 64 and 128 of the long sequence, and inside the skipped one.
TEST(Pool, ASplitSequenceStartsFromItsOldRow) {
  const Case packed{.dtype = DType::kBFloat16,
                    .heads = 1,
                    .length = 280,
                    .key_dim = 8,
                    .offsets = {0, 1, 190, 250, 275}};
  const std::vector<Case> cases = under_each_rule(packed);
  const Indices snapshots{64, 100, 0, 189, 128, 30};
  for (std::size_t n = 0; n < cases.size(); ++n) {
    SCOPED_TRACE(n);
    Serving serving{.slots = {0, 1, -1, 2},
                    .read_slots = {0, n % 2 == 0 ? 1 : 3, 0, 2},
                    .snapshot_at = {-1, snapshots[n], -1, 9},
                    .snapshot_slots = {-1, 3, -1, 4},
                    .values_first = n % 3 == 1};
    if (n == 5) serving.accepted = {1, 100, 0, 25};
    PoolCheck(cases[n], serving).run(cutting({4, 1}, true));
  }
}

TEST(Pool, TheGeneralKernelSplitsASequenceToo) {
  Case of{.heads = 1, .length = 780, .key_dim = 4, .value_dim = 4, .offsets = {0, 1, 775}};
  of.decay = Decay::kPerToken;
  for (const int at : {320, 400}) {
    Serving serving{.slots = {0, 1}, .snapshot_at = {-1, at}, .snapshot_slots = {-1, 2}};
    if (at == 400) serving.accepted = {1, 500};
    PoolCheck(of, serving).run(emulated("", {.reverse = true}));
  }
}

TEST(Pool, MoreSequencesThanTheListingBlockHasThreads) {
  Case of{.dtype = DType::kBFloat16, .heads = 1, .length = 600, .key_dim = 8, .value_dim = 8};
  Serving serving{.slots = Indices(300, -1)};
  for (int n = 0; n <= 300; ++n) of.offsets.push_back(2 * n);
  int row = 0;
  for (const int n : {0, 31, 32, 255, 256, 299}) serving.slots[n] = row++;
  PoolCheck(of, serving).run(emulated("", {.multiprocessors = 1}));
}

// 129 tokens in one forward call, in steps of 64 and 65, and the last again from a snapshot.
TEST(Invariance, StepsAndSnapshotsChangeNoBit) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    const Case whole{.dtype = dtype, .heads = 1, .length = 134, .key_dim = 8, .offsets = {5, 134}};
    for (const Case& of : under_each_rule(whole)) {
      Inputs inputs = lasting_inputs(of);
      Serving serving{.slots = {0}, .is_invariant = true};
      Results pool = with_pool(of, serving);
      Results before = pool;
      Results expected(of, of.dtype);
      Problem problem = describe(of, inputs, expected);
      problem.initial = {before.kv.rows(1), before.z.rows(1)};
      problem.is_invariant = true;
      emulated("", {}).attend(problem);

      const auto step_through = [&](int begin, int end) {
        Case part = of;
        part.offsets = {begin, end};
        step(emulated("", {.multiprocessors = 1}), part, inputs, serving, pool);
        EXPECT_TRUE(tokens_of(pool.out, 0, {begin, end}) ==
                    tokens_of(expected.out, 0, {begin, end}));
        EXPECT_TRUE(end < 134 || row_of(pool.kv, serving.slots[0]) == row_of(expected.kv, 0));
      };
      step_through(5, 69);
      serving.snapshot_at = {64};
      serving.snapshot_slots = {1};
      step_through(69, 134);
      serving = {.slots = {1}, .values_first = true, .is_invariant = true};
      step_through(133, 134);
    }
  }
}

}  // namespace
}  // namespace linattn::test
