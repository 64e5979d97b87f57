// Takes d(out) back through Mamba-2's gate: dz = d(out) y silu'(z), and dy = d(out) silu(z).
#include "cuda/attention/gated/variant.cuh"

namespace linattn::cuda::attention::gated {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 8;

struct Ungating {
  Problem problem;
  Rows outputs[2];  // the terms of y
  Rows ungated;
};

// Both results are 0 for an ignored token, and for one outside all packed sequences.
template <DType kDType>
LINATTN_DEVICE void ungate(const Ungating& work, std::int64_t batch, int head, std::int64_t token,
                           int vector, bool counts) {
  using Half = Halves<kDType>;
  const Problem& problem = work.problem;
  const auto at = [&](const Rows& rows) -> Half& {
    return rows.at<Half>(batch, head, token)[vector];
  };
  Floats gate_grads = {};
  Floats ungated = {};
  if (counts && !problem.has_zero_output(batch, token)) {
    const Half gates = at(problem.state_space.gate);
    const Half out_grads = at(problem.grad.out);
    Split<kDType == DType::kFloat16 ? 2 : 1> outputs;
    const Rows* rows = work.outputs;
#pragma unroll
    for (auto& term : outputs.terms)
      term = rows++->at<Halves<DType::kBFloat16>>(batch, head, token)[vector];
    const Floats sigmoids = Floats::of(
        [&](int e) { return sigmoid_from(gates[e], ptx::exp2(-magnitude(gates[e]) * kLog2E)); });
    const Floats slopes = Floats::of([&](int e) { return silu_slope(gates[e], sigmoids[e]); });
    gate_grads = times(value_of(outputs), slopes, out_grads);
    ungated = times(gates, sigmoids, out_grads);
  }
  at(problem.grad.state_space.gate) = Half::from(gate_grads);
  at(work.ungated) = Half::from(ungated);
}

// A block takes some whole tokens at a time, and a thread eight channels of one head.
template <DType kDType>
__global__ void __launch_bounds__(kThreads)
    ungate_kernel(const __grid_constant__ Ungating work, int tokens_at_once) {
  const Problem& problem = work.problem;
  const Sequences sequences = problem.key_sequences();
  const Range packed = problem.offsets
                           ? Range{sequences.offset(0), sequences.offset(sequences.count)}
                           : Range{0, problem.key_length};
  const unsigned in_head = problem.value_dim / kPerLane;
  const unsigned in_token = problem.heads * in_head;
  const std::int64_t slices = ceil_div<std::int64_t>(problem.key_length, tokens_at_once);
  for (std::int64_t slice = blockIdx.x; slice < problem.batch * slices; slice += gridDim.x) {
    const Range tokens = Range{0, problem.key_length}.slice(slice % slices, tokens_at_once);
    for (unsigned n = thread_index(); n < tokens.size() * in_token; n += kThreads) {
      const std::int64_t token = tokens.begin + n / in_token;
      ungate<kDType>(work, slice / slices, static_cast<int>(n % in_token / in_head), token,
                     static_cast<int>(n % in_head), token >= packed.begin && token < packed.end);
    }
  }
}

}  // namespace

void launch_ungate(const Work& work, const Rows& ungated, const Device& device,
                   cudaStream_t stream) {
  const Problem& problem = work.problem;
  const int tokens_at_once = ceil_div(4 * kThreads, problem.heads * problem.value_dim / kPerLane);
  const std::int64_t slices =
      problem.batch * ceil_div<std::int64_t>(problem.key_length, tokens_at_once);
  launch(
      problem.dtype == DType::kFloat16 ? ungate_kernel<DType::kFloat16>
                                       : ungate_kernel<DType::kBFloat16>,
      {lesser<std::int64_t>(slices, kBlocksPerMultiprocessor * device.multiprocessors), kThreads},
      stream, {problem, {work.forward.values[0], work.forward.values[1]}, ungated}, tokens_at_once);
}

}  // namespace linattn::cuda::attention::gated
