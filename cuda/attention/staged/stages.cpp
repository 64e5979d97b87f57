// The order of the staged kernels' launches.
#include "cuda/attention/staged/plan.h"

namespace linattn::cuda::attention::staged {
namespace {

template <DType kDType, Kind kKind, bool kPerChannel>
class Stages {
  using Kernels = ChunkKernels<kDType, kKind, kPerChannel>;
  using enum Sweep;
  static constexpr Format kFormat{kDType, kKind, kPerChannel};

 public:
  static void run(const Problem& problem, const Plan& plan, const Device& device,
                  std::byte* workspace, cudaStream_t stream) {
    for (std::int64_t row = 0; row < problem.batch; row += plan.slab_rows) {
      const auto slab = [&](std::int64_t n) {
        return Stages(plan.slab(problem, workspace, row, n), plan, device, stream);
      };
      if (problem.backward) {
        for (std::int64_t n = 0; n < plan.slabs() - 1; ++n) slab(n).skip();
        for (std::int64_t n = plan.slabs() - 1; n >= 0; --n) slab(n).backward();
      } else {
        for (std::int64_t n = 0; n < plan.slabs(); ++n) slab(n).forward();
      }
    }
  }

 private:
  Stages(const Work& work, const Plan& plan, const Device& device, cudaStream_t stream)
      : work_(work),
        device_(device),
        stream_(stream),
        usual_sequences_(work.problem.offsets ? ceil_div(work.problem.sequences, plan.slabs())
                                              : work.rows.size()),
        value_tiles_(work.layout.value_tiles),
        all_tiles_(value_tiles_ + (work.problem.normalize ? 1 : 0)) {}

  void forward() const {
    Kernels::prepare(work_, stream_);
    if (work_.problem.normalize) {
      sweep({value_tiles_, all_tiles_, kForward, kForward});
      launch_weigh(work_, kFormat.chunk(), stream_);
    }
    sweep({0, value_tiles_, kForward, kForward});
  }

  // Only finds the state that the next slab starts from.
  void skip() {
    work_.has_queries = false;
    Kernels::prepare(work_, stream_);
    sweep({0, all_tiles_, kForward, kForward});
  }

  void backward() const {
    Kernels::prepare(work_, stream_);
    if (work_.problem.normalize) {
      sweep({0, all_tiles_, kForward, kForward});
      launch_weigh(work_, kFormat.chunk(), stream_);
      sweep({0, all_tiles_, kReverse, kReverse});
    } else {
      sweep({0, all_tiles_, kForward, kReverse});
    }
    Kernels::find_gradients(work_, stream_);
  }

  // If the blocks would leave half of the multiprocessors idle, each takes fewer tiles. Then fewer
  // warps compete for one multiprocessor's shared memory.
  void sweep(Sweeps sweeps) const {
    sweeps.set_tiles_per_block(kBlockWarps);
    while (sweeps.tiles_per_block > 1 &&
           2 * sweeps.blocks(work_, usual_sequences_) <= device_.multiprocessors)
      sweeps.set_tiles_per_block(sweeps.tiles_per_block / 2);
    launch_sweeps<kDType, kKind, kFormat.sweeps_per_channel()>(work_, sweeps, stream_);
  }

  Work work_;
  const Device& device_;
  cudaStream_t stream_;
  std::int64_t usual_sequences_;  // in a slab
  int value_tiles_;
  int all_tiles_;
};

template <DType kDType, Kind kKind>
auto stages_of(const Format& format) {
  return format.per_channel ? Stages<kDType, kKind, true>::run : Stages<kDType, kKind, false>::run;
}

template <DType kDType>
auto stages_of(const Format& format) {
  if (format.kind == Kind::kAdditive) return stages_of<kDType, Kind::kAdditive>(format);
  if (format.kind == Kind::kTwoWrites) return Stages<kDType, Kind::kTwoWrites, true>::run;
  return format.erases() ? stages_of<kDType, Kind::kDelta>(format)
                         : stages_of<kDType, Kind::kQuotient>(format);
}

}  // namespace

void attend(const Problem& problem, const Device& device, std::byte* workspace,
            cudaStream_t stream) {
  const Plan plan(problem, device);
  const auto run = problem.dtype == DType::kBFloat16 ? stages_of<DType::kBFloat16>(plan.format)
                                                     : stages_of<DType::kFloat16>(plan.format);
  run(problem, plan, device, workspace, stream);
}

}  // namespace linattn::cuda::attention::staged
