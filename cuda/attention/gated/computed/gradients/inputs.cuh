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
  LINATTN_DEVICE RoundInputs(const Problem& problem, int round)
      : problem_(problem), memory_(Memory<R>::get()), first_channel_(round * kRoundChannels) {}

  LINATTN_DEVICE void fetch() const {
    __syncwarp();  // the round before has stored these rows
#pragma unroll 1
    for (int input = 0; input < R::kInputs; ++input) {
      const SpanRows rows = memory_.tensors[Tensors::kInputs + input];
      for_each_row([&](int row, int token) {
        token = R::source(input, token);
        rows.fetch(memory_.inputs[input].vector(row, index()), token, place(2),
                   memory_.is_live(input, token));
      });
    }
    if (!problem_.decays_per_channel()) return;
    const SpanRows rows = memory_.tensors[Tensors::kGates];
#pragma unroll 1
    for (int part = 0; part < (has_narrow_gates() ? 1 : 2); ++part) {
      for_each_row([&](int row, int token) {
        rows.fetch(memory_.gates.vector(row, has_narrow_gates() ? 2 * index() : index() + 8 * part),
                   token, place(has_narrow_gates() ? 2 : 4) + 128 * part,
                   memory_.is_live(kKey, token));
      });
    }
  }

  // Once this thread's copies have arrived: gives every channel a gate in float32.
  LINATTN_DEVICE void widen_gates() const {
    if (problem_.decays_per_channel() && !has_narrow_gates()) return;
    for_each_row([&](int row, int token) {
      GateVector& low = memory_.gates.vector(row, 2 * index());
      const Floats logs =
          problem_.decays_per_channel()
              ? times(Half{{low.pairs[0], low.pairs[1], low.pairs[2], low.pairs[3]}})
              : times(RowValues::all(memory_.token_gates[token]));
      low = GateVector::of(logs[0], logs[1], logs[2], logs[3]);
      memory_.gates.vector(row, 2 * index() + 1) =
          GateVector::of(logs[4], logs[5], logs[6], logs[7]);
    });
  }

  LINATTN_DEVICE void store_grads() const {
#pragma unroll 1
    for (int input = 0; input < R::kInputs; ++input) {
      const SpanRows rows = memory_.tensors[Tensors::kInputGrads + input];
      for_each_row([&](int row, int token) {
        store(rows, input, R::source(input, token), place(2),
              memory_.inputs[input].vector(row, index()));
      });
    }
    if (!problem_.grad.log_decay) return;
    const SpanRows rows = memory_.tensors[Tensors::kGateGrads];
    if (!problem_.decays_per_channel()) return add_token_gate_grads(rows);
#pragma unroll 1
    for (int part = 0; part < 2; ++part) {
      for_each_row([&](int row, int token) {
        store(rows, kKey, token, place(4) + 128 * part,
              memory_.gates.vector(row, index() + 8 * part));
      });
    }
  }

 private:
  LINATTN_DEVICE static int index() { return thread_index() % 8; }
  LINATTN_DEVICE int place(int element_bytes) const {
    return first_channel_ * element_bytes + index() * 16;
  }
  LINATTN_DEVICE bool has_narrow_gates() const {
    return problem_.log_decay.dtype != DType::kFloat32;
  }

  // Calls visit(row of shared memory, token) on this thread's rows.
  template <class Visit>
  LINATTN_DEVICE static void for_each_row(Visit visit) {
    const int row = thread_index() / 8;
#pragma unroll
    for (int first = 0; first < R::kSpan; first += kTile)
      visit(first + row, first + channel_at(row));
  }

  template <class Vector>
  LINATTN_DEVICE void store(const SpanRows& rows, int input, int token, int place,
                            const Vector& vector) const {
    if (token < memory_.tokens)
      rows.store(token, place, memory_.is_live(input, token) ? vector : Vector{});
  }

  // The gradient of a decay per token is the sum over the channels, and so over the rounds.
  LINATTN_DEVICE void add_token_gate_grads(const SpanRows& rows) const {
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
      float& total = *reinterpret_cast<float*>(rows.address(token, 0));
      total = (first_channel_ == 0 ? 0 : total) + (memory_.is_live(kKey, token) ? sum : 0);
    });
  }

  const Problem& problem_;
  Memory<R>& memory_;
  int first_channel_;
};

}  // namespace linattn::cuda::attention::gated::gradients
