// The two passes of attention/shift.h. A warp takes one head of one segment.
#include "cuda/attention/backend.h"
#include "cuda/attention/work.h"
#include "cuda/tiles/packs.cuh"

namespace linattn::cuda::attention {
namespace {

constexpr int kWarps = 4;

// A column always belongs to the same lane, so a lane reads only what it has written itself.
template <class T>
struct WarpTeam {
  using Lanes = Pack<T>;

  struct Columns {
    int pack;
    int width;  // of the row

    LINATTN_DEVICE Lanes load(DType dtype, const std::byte* row) const {
      return GlobalRow<T>(const_cast<std::byte*>(row), width, dtype).load(pack);
    }
    LINATTN_DEVICE void store(DType dtype, std::byte* row, Lanes x) const {
      GlobalRow<T>(row, width, dtype).store(pack, x);
    }
  };

  template <class Visit>
  LINATTN_DEVICE static void for_each(int width, Visit visit) {
#pragma unroll 1
    for (int p = lane(); p * Lanes::kSize < width; p += kWarp) visit(Columns{p, width});
  }

  LINATTN_DEVICE static T sum(Lanes x) { return sum_lanes(x.sum()); }

  LINATTN_DEVICE static void store_one(DType dtype, std::byte* row, int column, T x) {
    if (lane() == column / Lanes::kSize % kWarp) store_element(dtype, row, column, x);
  }
};

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp)
    shift_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Shift shift,
                 ShiftPass pass) {
  const std::int64_t task = std::int64_t{blockIdx.x} * kWarps + warp();
  if (task >= Shift::segments(problem) * problem.heads) return;
  const auto head = static_cast<int>(task % problem.heads);
  ShiftSegment<T, WarpTeam<T>>(problem, shift, task / problem.heads).run(pass, head, head + 1);
}

}  // namespace

void run_shift(const Problem& problem, const Shift& shift, ShiftPass pass, void* stream) {
  const Device device = current_device();
  auto* const queue = static_cast<cudaStream_t>(stream);
  const auto blocks = ceil_div<std::int64_t>(Shift::segments(problem) * problem.heads, kWarps);
  launch(problem.dtype == DType::kFloat64 ? shift_kernel<double> : shift_kernel<float>,
         {blocks, kWarps * kWarp}, queue, problem, shift, pass);
  if (pass == ShiftPass::kAfter && problem.offsets) launch_clear_tail(problem, device, queue);
}

}  // namespace linattn::cuda::attention
