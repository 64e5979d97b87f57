// A round's 64 channels of the inputs and gates on their way into shared memory, and their
// gradients on the way out. Eight threads take a row.
#pragma once

#include "cuda/attention/gated/computed/gradients/memory.cuh"

namespace linattn::cuda::attention::gated::gradients {

template <class R>
class RoundInputs {
  using Half = typename R::Half;
  using GateVector = typename GateChunk<R::kSpan>::Vector;

 public:
  LINATTN_DEVICE RoundInputs(const Problem& problem, const Tensors& tensors, int round)
      : problem_(problem),
        tensors_(tensors),
        memory_(Memory<R>::get()),
        first_channel_(round * kRoundChannels) {}

  LINATTN_DEVICE void fetch() const {
    __syncwarp();  // the round before has stored these rows
    const std::uint64_t live[2] = {memory_.live[0], memory_.live[1]};
    const auto from = [&](int tensor, int input, int token, int element_bytes) {
      return place(tensor, token, element_bytes, (live[lesser(input, 1)] >> token & 1) != 0);
    };
    for_each_row(tensors_.inputs_aligned, [&]<bool kAligned>(int row, int token) {
      RowPlace places[R::kInputs];
#pragma unroll
      for (int n = 0; n < R::kInputs; ++n)
        places[n] = from(Tensors::kInputs + n, n, R::source(n, token), 2);
#pragma unroll
      for (int n = 0; n < R::kInputs; ++n)
        places[n].template fetch<kAligned>(0, memory_.inputs[n].vector(row, index()));
    });
    if (!problem_.decays_per_channel()) return;
    const bool is_narrow = has_narrow_gates();
    // A thread that goes on to change its gates fetches eight neighbouring channels.
    const bool changes = is_narrow || has_raw_channels<R>(problem_);
    const int offset = changes && !is_narrow ? 16 * index() : 0;
    for_each_row(tensors_.gates_aligned, [&]<bool kAligned>(int row, int token) {
      const RowPlace gates = from(Tensors::kGates, kKey, token, is_narrow ? 2 : 4);
      const int first = changes ? 2 * index() : index();
      const int step = changes ? 1 : 8;
      gates.fetch<kAligned>(offset, memory_.gates.vector(row, first));
      if (!is_narrow)
        gates.fetch<kAligned>(offset + 16 * step, memory_.gates.vector(row, first + step));
    });
  }

  // Once this thread's copies have arrived: gives every channel a log decay in float32.
  LINATTN_DEVICE void widen_gates() const {
    if (has_raw_channels<R>(problem_)) return form_decays();
    if (problem_.decays_per_channel() && !has_narrow_gates()) return;
    for_each_row([&](int row, int token) {
      store_gates(row, problem_.decays_per_channel()
                           ? narrow_gates(row)
                           : times(RowValues::all(memory_.token_gates[token])));
    });
  }

  LINATTN_DEVICE void store_grads() const {
    if (problem_.mask.data != nullptr) clear_ignored_rows();
    for_each_row(tensors_.inputs_aligned, [&]<bool kAligned>(int row, int token) {
#pragma unroll
      for (int n = 0; n < R::kInputs; ++n) {
        const int own = R::source(n, token);
        const Half grad = memory_.inputs[n].vector(row, index());
        place(Tensors::kInputGrads + n, own, 2, own < memory_.tokens)
            .template store<kAligned>(0, grad);
      }
    });
    if (!problem_.grad.log_decay) return;
    if (!problem_.decays_per_channel()) return add_token_gate_grads();
    for_each_row(tensors_.gates_aligned, [&]<bool kAligned>(int row, int token) {
      const RowPlace to = place(Tensors::kGateGrads, token, 4, token < memory_.tokens);
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const GateVector grad = memory_.gates.vector(row, index() + 8 * n);
        to.store<kAligned>(128 * n, grad);
      }
    });
  }

 private:
  LINATTN_DEVICE static int index() { return thread_index() % 8; }
  LINATTN_DEVICE RowPlace place(int tensor, int token, int element_bytes, bool is_present) const {
    return memory_.place(tensors_, tensor, token, first_channel_ * element_bytes + index() * 16,
                         is_present);
  }
  LINATTN_DEVICE bool has_narrow_gates() const {
    return problem_.log_decay.dtype != DType::kFloat32;
  }

  // This thread's eight channels of a row of gates.
  LINATTN_DEVICE Floats narrow_gates(int row) const {
    const GateVector own = memory_.gates.vector(row, 2 * index());
    return times(Half{{own.pairs[0], own.pairs[1], own.pairs[2], own.pairs[3]}});
  }
  LINATTN_DEVICE Floats wide_gates(int row) const {
    return Floats::of([&](int e) {
      return __uint_as_float(memory_.gates.vector(row, 2 * index() + e / 4).pairs[e % 4]);
    });
  }
  LINATTN_DEVICE void store_gates(int row, const Floats& logs) const {
    memory_.gates.vector(row, 2 * index()) = GateVector::of(logs[0], logs[1], logs[2], logs[3]);
    memory_.gates.vector(row, 2 * index() + 1) = GateVector::of(logs[4], logs[5], logs[6], logs[7]);
  }

  LINATTN_DEVICE void form_decays() const {
    for_each_row(false, [&]<bool>(int row, int token) {
      Floats logs[1] = {has_narrow_gates() ? narrow_gates(row) : wide_gates(row)};
      memory_.raw_decays.apply(problem_.raw_gates, first_channel_ + kPerLane * index(), logs);
      store_gates(row, memory_.is_live(kKey, token) ? logs[0] : Floats{});
    });
  }

  // Calls visit(row of shared memory, token) on this thread's rows.
  template <class Visit>
  LINATTN_DEVICE static void for_each_row(Visit visit) {
    const int row = thread_index() / 8;
#pragma unroll
    for (int first = 0; first < R::kSpan; first += kTile)
      visit(first + row, first + channel_at(row));
  }

  // The same, as visit<kAligned>(). Rows that are not aligned take a loop, which keeps the code
  // short.
  template <class Visit>
  LINATTN_DEVICE static void for_each_row(bool is_aligned, Visit visit) {
    const int row = thread_index() / 8;
    if (is_aligned)
      return for_each_row([&](int own, int token) { visit.template operator()<true>(own, token); });
#pragma unroll 1
    for (int first = 0; first < R::kSpan; first += kTile)
      visit.template operator()<false>(first + row, first + channel_at(row));
  }

  // An ignored token's gradients are zeros, whatever the others' are.
  LINATTN_DEVICE void clear_ignored_rows() const {
    for_each_row([&](int row, int token) {
#pragma unroll
      for (int n = 0; n < R::kInputs; ++n) {
        if (!memory_.is_live(n, R::source(n, token))) memory_.inputs[n].vector(row, index()) = {};
      }
      if (memory_.is_live(kKey, token)) return;
      memory_.gates.vector(row, index()) = {};
      memory_.gates.vector(row, index() + 8) = {};
    });
  }

  // The gradient of a decay per token is the sum over the channels, and so over the rounds.
  LINATTN_DEVICE void add_token_gate_grads() const {
    for_each_row([&](int row, int token) {
      float sum = 0;
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const int channel = 4 * (index() + n / 4 * 8) + n % 4;
        const float grad = __uint_as_float(memory_.gates.vector(row, channel / 4).pairs[n % 4]);
        sum += first_channel_ + channel < problem_.key_dim ? grad : 0;
      }
      sum = sum_lanes<8>(sum);
      if (index() != 0 || token >= memory_.tokens) return;
      float& total =
          *memory_.place(tensors_, Tensors::kGateGrads, token, 0, true).template at<float>(0);
      total = (first_channel_ == 0 ? 0 : total) + sum;
    });
  }

  const Problem& problem_;
  const Tensors& tensors_;
  Memory<R>& memory_;
  int first_channel_;
};

}  // namespace linattn::cuda::attention::gated::gradients
