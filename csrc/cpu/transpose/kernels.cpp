// The entry point of one instruction set. The build compiles this file once for each.
#include "cpu/transpose/kernels.h"

#include "cpu/tiles/storage.h"

namespace linattn::cpu::transpose::LINATTN_ISA {
namespace {

using namespace cpu::LINATTN_ISA;

// Moves the bits of kRows rows and kColumns columns through a square of vectors. A lane holds one
// element, or those of two neighbouring columns in half precision.
template <class Element>
struct Tile {
  static constexpr int kPerLane = sizeof(Element) == 2 ? 2 : 1;
  using Lane = std::conditional_t<kPerLane == 2, float, Element>;
  static constexpr int kRows = kLanes<Lane>;
  static constexpr int kColumns = kRows * kPerLane;
  static_assert(kColumns <= kSmallestSide);

  LINATTN_INLINE static void copy(const Element* from, std::int64_t column_stride, Element* to,
                                  std::int64_t row_stride) {
    Vec<Lane> square[kRows];
    each<kRows>([&](int i) LINATTN_LAMBDA {
      if constexpr (kPerLane == 1) {
        square[i] = load(from);
      } else {
        square[i] = bit_cast<Vec<Lane>>(widen(load_half_words(from)) |
                                        widen(load_half_words(from + column_stride)) << 16);
      }
      from += kPerLane * column_stride;
    });
    cpu::LINATTN_ISA::transpose<Lane>(square);
    each<kRows>([&](int i) LINATTN_LAMBDA {
      std::memcpy(to, &square[i], kVectorBytes);
      to += row_stride;
    });
  }
};

// A block's last tiles overlap those before them, so that none is ragged.
template <class Element>
void copy_block(const Element* from, std::int64_t column_stride, Element* to,
                std::int64_t row_stride, Range rows, Range columns) {
  using Square = Tile<Element>;
  for (std::int64_t r = rows.begin; r < rows.end; r += Square::kRows) {
    const std::int64_t row = lesser(r, rows.end - Square::kRows);
    for (std::int64_t c = columns.begin; c < columns.end; c += Square::kColumns) {
      const std::int64_t column = lesser(c, columns.end - Square::kColumns);
      Square::copy(from + column * column_stride + row, column_stride,
                   to + row * row_stride + column, row_stride);
    }
  }
}

template <class Element>
void take_tasks(const Problem& problem, Queue& queue) {
  const Blocks rows{problem.rows};
  const Blocks columns{problem.columns};
  for (std::int64_t task = 0; take(queue, task);) {
    const std::int64_t matrix = task / rows.count() / columns.count();
    const std::byte* from = problem.from + matrix / problem.heads * problem.batch_stride +
                            matrix % problem.heads * problem.head_stride;
    copy_block(
        reinterpret_cast<const Element*>(from), problem.column_stride / problem.element_bytes,
        reinterpret_cast<Element*>(problem.to) + matrix * rows.size * columns.size, columns.size,
        rows[task % rows.count()], columns[task / rows.count() % columns.count()]);
  }
}

void run(const Problem& problem, Queue& queue) {
  if (problem.element_bytes == 2) return take_tasks<std::uint16_t>(problem, queue);
  (problem.element_bytes == 4 ? take_tasks<float> : take_tasks<double>)(problem, queue);
}

}  // namespace

extern const Kernels kKernels{run};

}  // namespace linattn::cpu::transpose::LINATTN_ISA
