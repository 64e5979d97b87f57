// Takes one band of a state through a sequence's tokens, for one output head.
#pragma once

#include "cuda/attention/step/round.cuh"
#include "cuda/attention/step/tile.cuh"

namespace linattn::cuda::attention::stepping {

// Each number of the pool is read and written by the same thread, so a sweep may write the row that
// it or an earlier sweep of its block has read.
template <class T, class Rule, bool kValuesFirst>
class Sweep {
  using Tile = stepping::Tile<T, kValuesFirst>;
  static constexpr int kSize = Pack<T>::kSize;

 public:
  // The band starts at column `left`.
  LINATTN_DEVICE Sweep(const Problem& problem, const Shape& shape, std::int64_t batch, int head,
                       int left)
      : problem_(problem),
        shape_(shape),
        head_(head),
        is_last_band_(left + shape.band >= problem.value_dim),
        round_(problem, shape, batch, head, left),
        tile_(problem, shape.width.quotient(warp()) * kTileRows,
              left + shape.width.remainder(warp()) * kTileColumns<T>) {}

  // The sequence starts at position `begin` of its row of the batch.
  LINATTN_DEVICE void run(std::int64_t begin, const PoolRows& rows) {
    if (rows.read != kNoRow) tile_.start_load(kv(rows.read), problem_.final.kv.row_stride);
    if (holds_z()) load_z(rows.read);
    for (std::int64_t done = 0;; done += shape_.round) {
      const auto count = static_cast<int>(lesser<std::int64_t>(rows.tokens - done, shape_.round));
      const bool is_last = done + count == rows.tokens;
      round_.load(begin + done, count);
      __syncthreads();
      if (done == 0) tile_.finish_load();
      // How many of the round's tokens come before each store. -1 or count + 1 is never.
      const int before_final = is_last && rows.written != kNoRow ? count : -1;
      const int before_snapshot =
          rows.snapshot == kNoRow
              ? -1
              : static_cast<int>(clamped<std::int64_t>(rows.snapshot_at - done, -1, count + 1));
#pragma unroll 1
      for (int t = 0; t < count + (is_last ? 1 : 0); ++t) {
        // One call, in a loop, keeps a single copy of the stores in the kernel.
#pragma unroll 1
        for (int n = t == before_snapshot ? 0 : 1; n < (t == before_final ? 2 : 1); ++n)
          store(n == 0 ? rows.snapshot : rows.written);
        if (t < count) run_token(t);
      }
      __syncthreads();
      if (problem_.pool.needs_outputs()) round_.store_outputs(begin + done, count);
      __syncthreads();
      if (is_last) return;
    }
  }

 private:
  LINATTN_DEVICE std::byte* kv(std::int64_t row) const {
    return row_at(problem_.final.kv, row, head_);
  }

  // The last warp keeps z, in shared memory. Every band needs all of it, and the last stores it.
  LINATTN_DEVICE bool holds_z() const {
    return problem_.normalize && uniform_warp() == warp_count() - 1;
  }

  LINATTN_DEVICE GlobalRow<T> z(std::int64_t row) const {
    return {row_at(problem_.final.z, row, head_), problem_.key_dim, problem_.pool_dtype};
  }

  LINATTN_DEVICE void load_z(std::int64_t row) const {
    round_.for_each_pack(
        [&](int p) { round_.z().pack(p) = row == kNoRow ? Pack<T>{} : z(row).load(p); });
  }

  // Also finds q . z.
  LINATTN_DEVICE void update_z(int t) const {
    T sum = 0;
    round_.for_each_pack([&](int p) {
      Pack<T>& held = round_.z().pack(p);
      if (!round_.token(t).is_ignored) held = decays(t, p)(held, round_.operand(t, kKey).pack(p));
      sum += (round_.operand(t, kQuery).pack(p) * held).sum();
    });
    sum = sum_lanes(sum);
    if (lane() == 0) round_.token(t).query_dot_z = sum;
  }

  LINATTN_DEVICE void store(std::int64_t row) {
    tile_.store(kv(row), problem_.final.kv.row_stride);
    if (holds_z() && is_last_band_)
      round_.for_each_pack([&](int p) { z(row).store(p, round_.z().pack(p)); });
  }

  LINATTN_DEVICE void run_token(int t) {
    if (holds_z()) update_z(t);
    if (round_.has_bonus()) {
      if (uniform_warp() == 0) round_.score_own_write(t);
      read_output(t);
    }
    if (!round_.token(t).is_ignored) write(t);
    if (!round_.has_bonus() && problem_.pool.needs_outputs()) read_output(t);
  }

  // This lane's pack of the band's columns.
  LINATTN_DEVICE int column_pack() const {
    return shape_.width.remainder(warp()) * kColumnLanes + Tile::column_lane();
  }

  LINATTN_DEVICE static void leave_share(Pack<T>* shares, Pack<T> share) {
    if (Tile::row_lane() == 0) shares[warp() * kColumnLanes + Tile::column_lane()] = share;
  }

  LINATTN_DEVICE void read_output(int t) {
    leave_share(round_.token(t).outputs,
                tile_.read([&](int p) { return round_.operand(t, kQuery).pack(p); }));
  }

  // reader^T S over all rows, for this lane's columns.
  template <class Reader>
  LINATTN_DEVICE Pack<T> recall(int t, Reader reader) {
    const Pack<T> share = tile_.read(reader);
    if (shape_.depth == 1) return share;
    leave_share(round_.token(t).recalled, share);
    __syncthreads();
    return round_.total(round_.token(t).recalled, column_pack());
  }

  LINATTN_DEVICE DecayFactor<Pack<T>> decays(int t, int p) const {
    return {round_.operand(t, kDecayHigh).pack(p), round_.operand(t, kDecayLow).pack(p)};
  }

  LINATTN_DEVICE void write(int t) {
    const Vector<T> keys = round_.operand(t, kKey);
    Pack<T> recalled{};
    if constexpr (Rule::kWrites == 2) {
      recalled = recall(t, [&](int p) { return round_.operand(t, kSecondReader).pack(p); });
    } else if constexpr (Rule::kErases) {
      recalled = recall(t, [&](int p) { return decays(t, p)(keys.pack(p), Pack<T>{}); });
    }
    Pack<T> values = round_.token(t).values[column_pack()];
    if constexpr (std::is_same_v<Rule, DeltaRule>) {
      values = DeltaRule::Write<T>{round_.token(t).gain}(values, recalled);
    } else {
      values = values * round_.token(t).gain;
    }
    tile_.write([&](int p) {
      const DecayFactor<Pack<T>> decay = decays(t, p);
      const Pack<T> key = keys.pack(p);
      const Pack<T> second_key = Rule::kWrites == 2 ? round_.operand(t, kSecondKey).pack(p) : key;
      return [=](T before, int r, int c) {
        T added = key[r] * values[c];
        if (Rule::kWrites == 2) added += second_key[r] * recalled[c];
        return DecayFactor<T>{decay.high[r], decay.low[r]}(before, added);
      };
    });
  }

  const Problem& problem_;
  const Shape& shape_;
  const int head_;
  const bool is_last_band_;
  Round<T, Rule> round_;
  Tile tile_;
};

}  // namespace linattn::cuda::attention::stepping
