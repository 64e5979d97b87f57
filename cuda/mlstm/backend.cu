// The kernels of the gates and of the divisor. A block takes one task.
#include "cuda/launch.h"
#include "cuda/mlstm/backend.h"
#include "cuda/tiles/elements.cuh"
#include "mlstm/divisor.h"
#include "mlstm/gates.h"

namespace linattn::cuda::mlstm {
namespace {

// The Team of mlstm/scan.h.
template <class T>
struct Block {
  using Scalar = T;
  static constexpr int kMostThreads = 4096 / sizeof(T);
  using Memory = Scratch<T, 2 * kMostThreads / kChunk>;

  LINATTN_DEVICE Memory& scratch() const {
    return *reinterpret_cast<Memory*>(ptx::shared_memory());
  }
  LINATTN_DEVICE T exp(T x) const { return std::exp(x); }

  template <class Count, class Step>
  LINATTN_DEVICE void each(Count count, Step step) const {
    for (Count i = thread_index(); i < count; i += thread_count()) step(i);
    __syncthreads();
  }

  LINATTN_DEVICE T load(const Planes& tensor, std::int64_t b, std::int64_t t, int h) const {
    return load_element<T>(tensor.dtype, tensor.at(b, t, h), 0);
  }
  LINATTN_DEVICE void store(const Planes& tensor, std::int64_t b, std::int64_t t, int h,
                            T x) const {
    store_element(tensor.dtype, tensor.at(b, t, h), 0, x);
  }
};

template <class T, template <class> class Recurrence>
__global__ void __launch_bounds__(Block<T>::kMostThreads, 1)
    gates_kernel(const __grid_constant__ GatesProblem problem) {
  run_gates<Recurrence>(Block<T>{}, problem, blockIdx.x);
}

constexpr int kDivisorThreads = 256;

template <class T>
__global__ void __launch_bounds__(kDivisorThreads, 1)
    divisor_kernel(const __grid_constant__ DivisorProblem problem) {
  run_divisors(Block<T>{}, problem, blockIdx.x);
}

// The number of threads changes no bit. The host cannot see the lengths of packed sequences, so a
// block gets a thread for each token of one that is 16 times as long as their mean.
template <class T>
void launch_in(const GatesProblem& problem, cudaStream_t stream) {
  const Sequences& sequences = problem.sequences;
  const std::int64_t in_row =
      sequences.offsets ? greater<std::int64_t>(1, sequences.count / 16) : 1;
  const auto threads =
      static_cast<int>(clamped<std::int64_t>(sequences.length / in_row, 1, Block<T>::kMostThreads));
  launch(problem.backward ? gates_kernel<T, StabilizerGradient> : gates_kernel<T, Stabilizer>,
         {problem.tasks(), round_up(threads, kWarp), sizeof(typename Block<T>::Memory)}, stream,
         problem);
}

}  // namespace

void run(const GatesProblem& problem, void* stream) {
  const auto launcher = problem.dtype == DType::kFloat64 ? launch_in<double> : launch_in<float>;
  launcher(problem, static_cast<cudaStream_t>(stream));
}

void run(const DivisorProblem& problem, void* stream) {
  launch(problem.dtype == DType::kFloat64 ? divisor_kernel<double> : divisor_kernel<float>,
         {problem.tasks(), kDivisorThreads}, static_cast<cudaStream_t>(stream), problem);
}

}  // namespace linattn::cuda::mlstm
