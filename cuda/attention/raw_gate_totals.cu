// Takes the gradients of the log decay and of beta back to the raw gates. One launch applies the
// chain rule, and a second sums its shares of the gradients of A_log and dt_bias.
#include "cuda/attention/backend.h"
#include "cuda/attention/gated/raw_decay.cuh"
#include "cuda/attention/head_sums.cuh"
#include "cuda/attention/work.h"

namespace linattn::cuda::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kAtOnce = 8;  // tokens, whose loads all start before any is used

// A thread takes one channel of one value head through a run of tokens.
struct Runs {
  int width;
  int heads;
  int length;
  std::int64_t in_row;
  std::int64_t threads;

  Runs(const Problem& problem, int gate_width)
      : width(gate_width),
        heads(problem.heads / problem.value.sharing),
        length(width > 1 ? 8 * kAtOnce : kAtOnce),
        in_row(ceil_div<std::int64_t>(problem.key_length, length)),
        threads(problem.batch * in_row * heads * width) {}

  LINATTN_INLINE std::int64_t blocks() const { return ceil_div<std::int64_t>(threads, kThreads); }
};

// One gate's way back. Beta is a bounded decay without A_log or dt_bias.
struct Chain {
  RawGates form;
  Runs runs;
  Gates operand;  // a or b
  Rows grads;     // of the gate, for each output head
  Gates result;
  Rows log_rate_shares = {};  // [B, value heads, runs, width]
  Rows bias_shares = {};
};

struct Chains {
  Chain of[2];
  std::int64_t length;
  int sharing;  // of a value head
};

// `count` numbers of a column, from `first` on, and then zeros.
template <class Stored>
LINATTN_DEVICE void load_column(const std::byte* first, std::int64_t stride, int count,
                                Stored (&to)[kAtOnce]) {
#pragma unroll
  for (int n = 0; n < kAtOnce; ++n, first += stride)
    to[n] = n < count ? *reinterpret_cast<const Stored*>(first) : 0;
}

// RawDecay's gates without a division, for gradients that are rounded to 16 bits.
LINATTN_DEVICE void find_fast_gates(const RawGates& form, float rate, const float (&x)[kAtOnce],
                                    SlopedGate<float> (&to)[kAtOnce]) {
  if (form.decay == DecayForm::kBounded) {
    const auto bound = static_cast<float>(form.lower_bound);
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const float gate = bound * fast_sigmoid(rate * x[n]);
      to[n] = {gate, gate * fast_sigmoid(-rate * x[n]) * rate};
    }
  } else {
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n)
      to[n] = {-rate * gated::fast_softplus(x[n]), -rate * fast_sigmoid(x[n])};
  }
}

// One thread's run, of an operand in kDType.
template <class T, DType kDType>
LINATTN_DEVICE void take_run(const Chains& chains, const Chain& chain, std::int64_t index) {
  constexpr bool kIsHalf = size_of(kDType) == 2;
  using Stored = std::conditional_t<kIsHalf, std::uint16_t, T>;
  const Runs& runs = chain.runs;
  const std::int64_t row = index / (runs.width * std::int64_t{runs.heads});
  const auto column = static_cast<unsigned>(index - row * runs.width * runs.heads);
  const auto head = static_cast<int>(column / runs.width);
  const auto channel = static_cast<int>(column % runs.width);
  const std::int64_t batch = row / runs.in_row;
  const std::int64_t run = row - batch * runs.in_row;
  const std::int64_t first = run * runs.length;
  const int out_head = head * chains.sharing;
  const RawDecay<T> gate_at(chain.form, out_head);
  const float fast_rate = kIsHalf ? gated::FastDecay::of(chain.form, out_head).rate : 0;
  const T bias = chain.form.bias.of_head<T>(out_head, channel);
  const std::byte* from = chain.operand.rows.at(batch, out_head, first) + channel * sizeof(Stored);
  const std::byte* from_grads = chain.grads.at(batch, out_head, first) + channel * sizeof(T);
  std::byte* to = chain.result.rows.at(batch, out_head, first) + channel * sizeof(Stored);
  const std::int64_t strides[3] = {chain.operand.rows.row_stride, chain.grads.row_stride,
                                   chain.result.rows.row_stride};

  T log_rate_grad = 0;
  T bias_grad = 0;
#pragma unroll 1
  for (auto left = static_cast<int>(lesser<std::int64_t>(chains.length - first, runs.length));
       left > 0;
       left -= kAtOnce, from += kAtOnce * strides[0], from_grads += kAtOnce * strides[1]) {
    Stored operands[kAtOnce];
    T grads[kAtOnce];
    load_column(from, strides[0], left, operands);
    load_column(from_grads, strides[1], left, grads);
#pragma unroll 1
    for (int other = 1; other < chains.sharing; ++other) {
      T more[kAtOnce];
      load_column(from_grads + other * chain.grads.head_stride, strides[1], left, more);
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) grads[n] += more[n];
    }
    T x[kAtOnce];
    SlopedGate<T> gates[kAtOnce];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      x[n] = bias + load_element<T>(kDType, reinterpret_cast<const std::byte*>(operands), n);
      if constexpr (!kIsHalf) gates[n] = gate_at(x[n]);
    }
    if constexpr (kIsHalf) find_fast_gates(chain.form, fast_rate, x, gates);
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n, to += strides[2]) {
      const T grad = chained(grads[n], gates[n].slope);
      log_rate_grad += gate_at.log_rate_grad(x[n], gates[n], grads[n]);
      bias_grad += grad;
      if (n < left) store_element(kDType, to, 0, grad);
    }
  }
  if (!chain.bias_shares) return;
  chain.log_rate_shares.at<T>(batch, out_head, run)[channel] = log_rate_grad;
  chain.bias_shares.at<T>(batch, out_head, run)[channel] = bias_grad;
}

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? 3 : 1)
    chain_rule_kernel(const __grid_constant__ Chains chains) {
  const std::int64_t first_blocks = chains.of[0].runs.blocks();
  const bool is_second = blockIdx.x >= first_blocks;
  const Chain& chain = chains.of[is_second ? 1 : 0];
  const std::int64_t index =
      (blockIdx.x - (is_second ? first_blocks : 0)) * kThreads + thread_index();
  if (index >= chain.runs.threads) return;
  if constexpr (sizeof(T) == 4) {
    const DType dtype = chain.operand.dtype;
    if (dtype == DType::kBFloat16) return take_run<T, DType::kBFloat16>(chains, chain, index);
    if (dtype == DType::kFloat16) return take_run<T, DType::kFloat16>(chains, chain, index);
  }
  take_run<T, sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64>(chains, chain, index);
}

// Two blocks for each value head.
template <class T>
__global__ void __launch_bounds__(kSummingThreads)
    weight_sums_kernel(const __grid_constant__ Chain chain,
                       const __grid_constant__ RawGateTotals totals, std::int64_t batch) {
  const bool of_bias = blockIdx.x % 2 == 1;
  const Rows& shares = of_bias ? chain.bias_shares : chain.log_rate_shares;
  sum_head<T>(shares, batch, chain.runs.in_row * chain.runs.width,
              static_cast<int>(blockIdx.x / 2) * shares.sharing,
              of_bias ? totals.bias : totals.log_rate);
}

}  // namespace

std::int64_t raw_gate_share_bytes(const Problem& problem) {
  if (!problem.backward || !problem.raw_gates.has_decay()) return 0;
  return 2 * Runs(problem, problem.log_decay.width).threads * size_of(state_dtype(problem.dtype));
}

void finish_raw_gates(const Problem& problem, const RawGateTotals& totals, std::byte* workspace,
                      void* stream) {
  const bool is_double = problem.dtype == DType::kFloat64;
  auto* const queue = static_cast<cudaStream_t>(stream);
  const int sharing = problem.value.sharing;
  Chain decay{problem.raw_gates, Runs(problem, totals.a.width), problem.log_decay,
              problem.grad.log_decay, totals.a};
  const Chain beta{{.log_rate = {},
                    .bias = {},
                    .lower_bound = static_cast<double>(problem.raw_gates.largest_beta),
                    .decay = DecayForm::kBounded},
                   Runs(problem, totals.b.width),
                   DeltaRule::betas(problem),
                   DeltaRule::beta_grads(problem),
                   totals.b};
  const bool has_weights = totals.log_rate || totals.bias;
  if (has_weights) {
    const std::int64_t row = decay.runs.width * size_of(state_dtype(problem.dtype));
    const std::int64_t head = decay.runs.in_row * row;
    decay.log_rate_shares = {workspace, decay.runs.heads * head, head, row, sharing};
    decay.bias_shares = decay.log_rate_shares;
    decay.bias_shares.data += raw_gate_share_bytes(problem) / 2;
  }
  launch(is_double ? chain_rule_kernel<double> : chain_rule_kernel<float>,
         {decay.runs.blocks() + beta.runs.blocks(), kThreads}, queue,
         {{decay, beta}, problem.key_length, sharing});
  launch(is_double ? weight_sums_kernel<double> : weight_sums_kernel<float>,
         {has_weights ? 2 * std::int64_t{decay.runs.heads} : 0, kSummingThreads, kSummingBytes},
         queue, decay, totals, problem.batch);
}

}  // namespace linattn::cuda::attention
