// Dot products of the rows of x with those of the weight, which is read as it lies. The build
// compiles this file once for each instruction set.
#include "cpu/linear/kernels.h"

#include "cpu/tiles/storage.h"

namespace linattn::cpu::linear::LINATTN_ISA {
namespace {

using namespace cpu::LINATTN_ISA;

constexpr int kWidth = kLanes<float>;
constexpr int kMostRows = kRegisters / (2 * kStreams);  // half of the registers hold sums
constexpr int kLineBytes = 64;
constexpr int kPrefetchBytes = 2048;

// The last `count` numbers of a row of `length`, in some of the lanes, and zeros in the others.
template <class Stored>
LINATTN_INLINE Vec<float> load_end(const Stored* row, std::int64_t length, int count) {
  if (length < kWidth) return load_some<float>(row, count);
  const Vec<float> last = load(row + length - kWidth);
  return lane_numbers<float>() < static_cast<float>(kWidth - count) ? Vec<float>{} : last;
}

// Sets sums[r][s][column] to row r of x times the row of weights of stream s.
template <int kRows, class Stored>
void dot_products(const Stored* x, const Stored* const (&weights)[kStreams], std::int64_t length,
                  float (*sums)[kStreams][kBand], int column) {
  Vec<float> partial[kRows][kStreams] = {};
  const auto add = [&](auto read) LINATTN_LAMBDA {
    Vec<float> w[kStreams];
    each<kStreams>([&](int s) LINATTN_LAMBDA { w[s] = read(weights[s]); });
    each<kRows>([&](int r) LINATTN_LAMBDA {
      const Vec<float> row = read(x + r * length);
      each<kStreams>([&](int s) LINATTN_LAMBDA { partial[r][s] += row * w[s]; });
    });
  };
  const auto add_at = [&](std::int64_t i) LINATTN_LAMBDA {
    add([&](const Stored* row) LINATTN_LAMBDA { return load(row + i); });
  };
  constexpr int kLine = kLineBytes / sizeof(Stored);
  constexpr int kAhead = kPrefetchBytes / sizeof(Stored);
  std::int64_t i = 0;
  for (; i + kLine <= length; i += kLine) {
    each<kStreams>([&](int s) LINATTN_LAMBDA { __builtin_prefetch(weights[s] + i + kAhead); });
    each<kLine / kWidth>([&](int v) LINATTN_LAMBDA { add_at(i + v * kWidth); });
  }
  for (; i + kWidth <= length; i += kWidth) add_at(i);
  if (const int rest = static_cast<int>(length - i); rest > 0)
    add([&](const Stored* row) LINATTN_LAMBDA { return load_end(row, length, rest); });
  each<kRows>([&](int r) LINATTN_LAMBDA {
    each<kStreams>([&](int s)
                       LINATTN_LAMBDA { sums[r][s][column] = sum_lanes<float>(partial[r][s]); });
  });
}

// Computes `count` outputs of each stream from its `first` on, for up to kRows rows from `row` on.
template <int kRows, class Stored>
void multiply_rows(const Problem& problem, std::int64_t row, std::int64_t first, int count) {
  if constexpr (kRows > 1) {
    if (problem.rows - row < kRows)
      return multiply_rows<kRows - 1, Stored>(problem, row, first, count);
  }
  const std::int64_t stream = outputs_per_stream(problem);
  const auto* x = static_cast<const Stored*>(problem.x) + row * problem.inputs;
  float sums[kRows][kStreams][kBand] = {};
  for (int c = 0; c < count; ++c) {
    const Stored* weights[kStreams];
    each<kStreams>([&](int s) LINATTN_LAMBDA {  // past the end, the last row is read again
      const std::int64_t output = lesser(s * stream + first + c, problem.outputs - 1);
      weights[s] = static_cast<const Stored*>(problem.weight) + output * problem.inputs;
    });
    dot_products<kRows>(x, weights, problem.inputs, sums, c);
  }
  for (int s = 0; s < kStreams; ++s) {
    const std::int64_t output = s * stream + first;
    if (output >= problem.outputs) break;
    const auto width = static_cast<int>(lesser<std::int64_t>(count, problem.outputs - output));
    float bias[kBand] = {};
    if (problem.bias != nullptr) {
      read_row(static_cast<const Stored*>(problem.bias) + output, width, bias,
               [](Vec<float> b, int) LINATTN_LAMBDA { return b; });
    }
    for (int r = 0; r < kRows; ++r) {
      write_row<float>(static_cast<Stored*>(problem.out) + (row + r) * problem.outputs + output,
                       width,
                       [&](int c) LINATTN_LAMBDA { return load(sums[r][s] + c) + load(bias + c); });
    }
  }
}

void run(const Problem& problem, int band, Queue& queue) {
  with_storage<float>(problem.dtype, [&]<class Stored>() LINATTN_LAMBDA {
    for (std::int64_t task = 0; take(queue, task);) {
      const std::int64_t first = task * band;
      const auto count = lesser<std::int64_t>(band, outputs_per_stream(problem) - first);
      for (std::int64_t row = 0; row < problem.rows; row += kMostRows)
        multiply_rows<kMostRows, Stored>(problem, row, first, static_cast<int>(count));
    }
  });
}

}  // namespace

extern const Kernels kKernels{run};

}  // namespace linattn::cpu::linear::LINATTN_ISA
