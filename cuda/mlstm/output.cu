// The division's kernel. A few neighbouring lanes take a row, and each loads several pieces at
// once.
#include <bit>

#include "cuda/launch.h"
#include "cuda/mlstm/backend.h"
#include "cuda/tiles/pieces.cuh"
#include "mlstm/divisor.h"

namespace linattn::cuda::mlstm {
namespace {

constexpr int kThreads = 128;
constexpr int kTogether = 4;  // pieces

// A lane's share of a row: the pieces `first`, `first + lanes`, and so on.
template <class Piece>
struct Share {
  using T = typename Piece::Number;

  const OutputProblem& problem;
  RowIndex row;
  int first, lanes;

  LINATTN_DEVICE std::byte* at(const Planes& tensor, int piece) const {
    return row.in(tensor) + std::int64_t{piece} * Piece::kWidth * size_of(problem.numerator.dtype);
  }

  // Stores the output, or the numerator's gradient. A backward call gets the share's sum of the
  // numerator times the output's gradient.
  template <bool kBackward>
  LINATTN_DEVICE T scale(T factor) const {
    const DType dtype = problem.numerator.dtype;
    const int pieces = problem.width / Piece::kWidth;
    T product = 0;
    for (int start = first; start < pieces; start += kTogether * lanes) {
      Piece numerators[kTogether], grads[kTogether];
#pragma unroll
      for (int n = 0, p = start; n < kTogether; ++n, p += lanes) {
        if (p >= pieces) continue;
        numerators[n].fetch(dtype, at(problem.numerator, p));
        if constexpr (kBackward) grads[n].fetch(dtype, at(problem.grad.out, p));
      }
#pragma unroll
      for (int n = 0, p = start; n < kTogether; ++n, p += lanes) {
        if (p >= pieces) continue;
        T numerator[Piece::kWidth], x[Piece::kWidth];
        numerators[n].widen(dtype, numerator);
        (kBackward ? grads : numerators)[n].widen(dtype, x);
#pragma unroll
        for (int e = 0; e < Piece::kWidth; ++e) {
          product += numerator[e] * x[e];
          x[e] *= factor;
        }
        Piece::store(dtype, at(kBackward ? problem.grad.numerator : problem.out, p), x);
      }
    }
    return product;
  }
};

template <class Piece, bool kBackward>
__global__ void __launch_bounds__(kThreads, 1)
    output_kernel(const __grid_constant__ OutputProblem problem, int lanes) {
  using T = typename Piece::Number;
  const std::int64_t number =
      std::int64_t{blockIdx.x} * (kThreads / lanes) + thread_index() / lanes;
  const bool has_row = number < problem.rows();  // the other lanes stay for the shuffles
  const RowIndex row = problem.row(has_row ? number : 0);
  const int first = thread_index() % lanes;
  const DType dtype = problem.numerator.dtype;
  const Divisor<T> divisor(load_element<T>(dtype, row.in(problem.denominator), 0),
                           std::exp(-*reinterpret_cast<const T*>(row.in(problem.m))),
                           static_cast<T>(problem.eps));
  const Share<Piece> share{problem, row, first, lanes};
  T product = has_row ? share.template scale<kBackward>(divisor.inverse()) : 0;
  if constexpr (kBackward) {
    for (int step = 1; step < lanes; step *= 2) product += __shfl_xor_sync(~0U, product, step);
    if (!has_row) return;
    const auto grads = divisor.gradients(product);
    if (first == 0) *reinterpret_cast<T*>(row.in(problem.grad.m)) = grads.m;
    for (int c = first; c < problem.denominator_width; c += lanes)
      store_element(dtype, row.in(problem.grad.denominator), c, c == 0 ? grads.denominator : T(0));
  }
}

// The results are fresh tensors, whose rows are aligned if they are whole pieces.
bool takes_wide_pieces(const OutputProblem& problem) {
  const auto is_aligned = [](const Planes& x) {
    const auto address = reinterpret_cast<std::intptr_t>(x.data);
    return (address | x.row_stride | x.channel_stride | x.plane_stride) % kPackBytes == 0;
  };
  return problem.width % kWidePiece == 0 && is_aligned(problem.numerator) &&
         is_aligned(problem.grad.out);
}

template <class Piece>
void launch_as(const OutputProblem& problem, cudaStream_t stream) {
  const auto wanted = static_cast<unsigned>(ceil_div(problem.width, Piece::kWidth * kTogether));
  const int lanes = lesser(static_cast<int>(std::bit_ceil(wanted)), kWarp);
  launch(problem.backward ? output_kernel<Piece, true> : output_kernel<Piece, false>,
         {ceil_div<std::int64_t>(problem.rows(), kThreads / lanes), kThreads}, stream, problem,
         lanes);
}

}  // namespace

void run(const OutputProblem& problem, void* stream) {
  auto* const queue = static_cast<cudaStream_t>(stream);
  if (problem.numerator.dtype == DType::kFloat64)
    return launch_as<Piece<double, 1>>(problem, queue);
  if (takes_wide_pieces(problem)) return launch_as<Piece<float, kWidePiece>>(problem, queue);
  launch_as<Piece<float, 1>>(problem, queue);
}

}  // namespace linattn::cuda::mlstm
