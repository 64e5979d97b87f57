// Linear attention on CUDA. It knows nothing of torch: the caller lends it a stream and a
// workspace.
//
// Calls go to the current device and never wait for it. Rows of query, key, value, the output and
// their gradients must start on a multiple of kRowAlignment bytes if their size is such a multiple.
// The workspace must start on one too.
#pragma once

#include "attention/problem.h"
#include "attention/shift.h"
#include "cuda/attention/gated/format.h"

namespace linattn::cuda::attention {

using namespace linattn::attention;

inline constexpr int kRowAlignment = 16;

// What attend() runs: fused, gated or general.
enum class Kernels : std::uint8_t { kFused, kGated, kGeneral };

// It reads no length and asks no device, since the shapes of fake tensors depend on it too.
inline Kernels kernels_for(const Problem& problem) {
  if (size_of(problem.dtype) != 2 || problem.key_dim > gated::kMaxKeyDim) return Kernels::kGeneral;
  // With so few channels, the roundings of decayed keys do not average out in what they erase.
  if (erases(problem) && problem.key_dim < 4) return Kernels::kGeneral;
  const bool is_aligned = problem.key_dim % 8 == 0 && problem.value_dim % 8 == 0;
  if (problem.state_space) return is_aligned ? Kernels::kGated : Kernels::kGeneral;
  const bool fits = is_aligned && greater(problem.key_dim, problem.value_dim) <= 128;
  // Only the gated kernels take a pool, and an invariant call must give a step's bits.
  const bool is_like_step =
      problem.in_place || (problem.is_invariant && problem.causal && !problem.backward);
  return fits && !decays(problem) && !is_like_step ? Kernels::kFused : Kernels::kGated;
}

// What attend() needs for this problem, a backward pass's scratch included. Its contents do not
// matter.
std::int64_t workspace_bytes(const Problem& problem);

// Over how many neighbouring heads a backward call sums the gradients of the query and the key. It
// divides the sharing of both, and must be the sharing of their gradients.
int summed_heads(const Problem& problem);

// How many shares of D's gradient a backward call stores for each head and row of the batch.
std::int64_t skip_shares(const Problem& problem);

// A forward or a backward call. `stream` is a cudaStream_t.
void attend(const Problem& problem, std::byte* workspace, void* stream);

// After a backward call with a state space, whose shares must be dense within a head.
void finish_state_space(const Problem& problem, const StateSpaceTotals& totals, void* stream);

// After a backward call with raw gates, with the same workspace.
void finish_raw_gates(const Problem& problem, const RawGateTotals& totals, std::byte* workspace,
                      void* stream);

// One of the two passes around attend(), which itself takes no bonus.
void run_shift(const Problem& problem, const Shift& shift, ShiftPass pass, void* stream);

// The most tokens of a sequence for which step() is faster than attend().
inline std::int64_t most_steps(const Problem& /*problem*/) { return 8; }

// Runs a step's sequences that go token by token, and attend() its others; see
// attention/stepping.h.
void step(const Problem& problem, void* stream);

}  // namespace linattn::cuda::attention
