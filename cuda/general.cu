// The general kernel, and where its blocks keep their scratch.
#include "cuda/general_sweep.cuh"

namespace linattn::cuda {
namespace {

constexpr int kThreads = 128;

// What shared memory cannot hold goes to global memory: first the state, then the chunk as well.
// Few blocks then take all jobs in turn, so that this memory stays small and in the L2 cache.
struct Placement {
  int chunk_bytes;
  int shared_bytes;
  int global_bytes;  // per block
  std::int64_t max_blocks;
};

template <class T>
Placement place_as(const Problem& problem, const Device& device) {
  const int chunk = GeneralSweep<T>::chunk_elements(problem) * int{sizeof(T)};
  const int all = chunk + GeneralSweep<T>::state_elements(problem) * int{sizeof(T)};
  if (all <= device.shared_bytes) return {chunk, all, 0, std::numeric_limits<int>::max()};
  const int shared = chunk <= device.shared_bytes ? chunk : 0;
  return {chunk, shared, all - shared, 2 * device.multiprocessors};
}

Placement place(const Problem& problem, const Device& device) {
  return (problem.dtype == DType::kFloat64 ? place_as<double> : place_as<float>)(problem, device);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    general_kernel(const __grid_constant__ Work work, Placement placement, std::byte* scratch) {
  std::byte* global = scratch + std::int64_t{placement.global_bytes} * blockIdx.x;
  std::byte* chunk = placement.shared_bytes == 0 ? global : ptx::shared_memory();
  std::byte* state =
      placement.shared_bytes == placement.chunk_bytes ? global : chunk + placement.chunk_bytes;
  for (std::int64_t job = blockIdx.x; job < job_count(work); job += gridDim.x) {
    const Route route = route_of(work, job);
    if (!route.task) continue;
    GeneralSweep<T>(work, route, role_of(work, job), reinterpret_cast<T*>(chunk),
                    reinterpret_cast<T*>(state))
        .run();
  }
}

}  // namespace

std::int64_t general_scratch_bytes(const Problem& problem, const Plan& plan, const Device& device) {
  const Placement placement = place(problem, device);
  const std::int64_t most_jobs =
      task_count(problem, plan) * greater(plan.pieces, problem.backward ? 2 : 1);
  return lesser(most_jobs, placement.max_blocks) * placement.global_bytes;
}

void launch_general(const Work& work, const Device& device, std::byte* scratch,
                    cudaStream_t stream) {
  const Placement placement = place(work.problem, device);
  const Grid grid{lesser(job_count(work), placement.max_blocks), kThreads,
                  static_cast<std::size_t>(placement.shared_bytes)};
  launch(work.problem.dtype == DType::kFloat64 ? general_kernel<double> : general_kernel<float>,
         grid, stream, work, placement, scratch);
}

}  // namespace linattn::cuda
