// A chunk's decay in the general kernel; roles.cuh numbers its gates.
//
// A decay per token is a table: decays(i, j) is the product of the gates between writer j and
// reader i for j < i, and else 0. Row kEnd stands for the chunk's end, and column kState for the
// state. Without such a decay those products are 1.
//
// A decay per channel stays a panel, gates(n, k), and is applied gate by gate.
//
// For both, total_high + total_low is the DecayFactor of the whole chunk.
#pragma once

#include "cuda/attention/general/job.cuh"

namespace linattn::cuda::attention {

template <class T>
class GeneralDecay {
 public:
  static constexpr int kEnd = kGeneralChunk;
  static constexpr int kState = kGeneralChunk;

  LINATTN_DEVICE explicit GeneralDecay(const GeneralJob<T>& job)
      : job_(job),
        log_decay_(job.problem.log_decay, job.problem.mask, job.task.batch, job.task.head) {}

  LINATTN_DEVICE explicit operator bool() const { return job_.is_bare || job_.problem.log_decay; }
  LINATTN_DEVICE bool per_token() const { return *this && !per_channel(); }
  LINATTN_DEVICE bool per_channel() const {
    return !job_.is_bare && (job_.token_rows > 1 || job_.problem.log_decay.width > 1);
  }

  // Key channels are the columns of either the selectors or the contents.
  LINATTN_DEVICE bool on_selectors() const { return per_channel() && !transposes_state(job_.role); }
  LINATTN_DEVICE bool on_contents() const { return per_channel() && transposes_state(job_.role); }

  // Once for a job. A barrier must follow.
  LINATTN_DEVICE void start() const {
    if (reread::warp() == 0) fill_table(1);
  }

  // Starts to load a decay per token, for load(): thread n takes the log of gate n.
  LINATTN_DEVICE T fetch(const GeneralTokens& tokens) const {
    const int row = reread::thread_index() - first_gate(job_.sweep);
    if (!per_token() || row < 0 || row >= tokens.size()) return 0;
    if (!job_.has_raw_decay) return log_decay_(tokens.token(row));
    return job_.problem.template log_decay_of<T>(job_.task.batch,
                                                 job_.task.head)(tokens.token(row));
  }

  // `ignored` is about the team's token. A barrier must follow.
  LINATTN_DEVICE void load(const GeneralTokens& tokens, T fetched, bool ignored) const {
    if (per_channel()) {
      const Gates& logs = job_.problem.log_decay;
      const int row = RowTeam::mine().row;
      const bool is_live = row < tokens.size() && !ignored;
      load_channels({logs.rows.at(job_.task.batch, job_.task.head, tokens.token(row)),
                     is_live ? logs.width : 0, logs.dtype},
                    is_live && job_.has_raw_decay);
    } else if (per_token() && reread::warp() == 0) {
      set_per_token(fetched);
    }
  }

  // By one warp, whose lane n brings the log of gate n.
  LINATTN_DEVICE void set_per_token(T log) const {
    fill_table(decay_of(log));
    const T log_total = sum_lanes(log);
    if (reread::lane() == 0) set_total(0, log_total);
  }

  // Each team loads its `row` of logs, and then a thread to a channel sums them and turns them into
  // gates. A row that `is_raw` holds a, from which the logs are formed.
  LINATTN_DEVICE void load_channels(const GlobalRow<T>& row, bool is_raw = false) const {
    const Panel<T> gates = job_.scratch.gates();
    const int first = first_gate(job_.sweep);
    const int packs = job_.packs_of(Input::kKey);
    const RowTeam team = RowTeam::mine();
    team.for_each_pack(packs, [&](int p) { gates.pack(first + team.row, p) = row.load(p); });
    if (is_raw) form_decays(team, gates, first + team.row);
    __syncthreads();
#pragma unroll 1
    for (int k = reread::thread_index(); k < packs * Pack<T>::kSize; k += kPanelThreads) {
      T log_total = 0;
#pragma unroll 4
      for (int n = 0; n < kGeneralChunk; ++n) {
        T& gate = gates(first + n, k);
        log_total += gate;
        gate = decay_of(gate);
      }
      gates(first == 0 ? kEnd : 0, k) = 1;
      set_total(k, log_total);
    }
  }

  LINATTN_DEVICE T between(int reader, int writer) const {
    return job_.scratch.decays()(reader, writer);
  }

  LINATTN_DEVICE DecayFactor<T> total(int channel) const {
    const int k = per_channel() ? channel : 0;
    return {job_.scratch.total_high()[k], job_.scratch.total_low()[k]};
  }

  LINATTN_DEVICE DecayFactor<Pack<T>> totals(int p) const {
    return {job_.scratch.total_high().pack(p), job_.scratch.total_low().pack(p)};
  }

  // Applies a decay per channel to the writers' features, up to the chunk's end.
  LINATTN_DEVICE void carry(Panel<T> features) const {
    const RowTeam team = RowTeam::mine();
    team.update(features, job_.packs_of(Input::kKey), [&](Pack<T> x, int p) {
#pragma unroll 4
      for (int n = team.row + 1; n <= kEnd; ++n) x = x * job_.scratch.gates().pack(n, p);
      return x;
    });
  }

 private:
  // Turns the team's row of a into log decays. Each lane keeps to the packs that it has loaded.
  LINATTN_DEVICE void form_decays(RowTeam team, Panel<T> gates, int row) const {
    const RawGates& raw = job_.problem.raw_gates;
    const RawDecay<T> decay(raw, job_.task.head);
    team.for_each_pack(job_.packs_of(Input::kKey), [&](int p) {
      const int end = lesser((p + 1) * Pack<T>::kSize, job_.problem.key_dim);
#pragma unroll 1
      for (int k = p * Pack<T>::kSize; k < end; ++k)
        gates(row, k) = decay(gates(row, k) + raw.bias.of_head<T>(job_.task.head, k)).value;
    });
  }

  // By one warp, whose lane n brings gate n and fills column n.
  LINATTN_DEVICE void fill_table(T gate) const {
    const int column = reread::lane();
    const int writer = column == kState ? -1 : column;
    T product = 1;
#pragma unroll
    for (int n = 0; n <= kEnd; ++n) {
      const T nth = __shfl_sync(~0U, gate, n);
      if (n > writer) product *= nth;
      if (column <= kState) job_.scratch.decays()(n, column) = n > writer ? product : 0;
    }
  }

  LINATTN_DEVICE void set_total(int channel, T log) const {
    const DecayFactor<T> total = decay_factor(log);
    job_.scratch.total_high()[channel] = total.high;
    job_.scratch.total_low()[channel] = total.low;
  }

  const GeneralJob<T>& job_;
  const GateReader<T> log_decay_;  // as it is stored
};

}  // namespace linattn::cuda::attention
