// RWKV-7's second stage: a warp takes 16 columns of the state through the chunks. format.cuh has
// the equations.
#include "cuda/attention/staged/rules/dplr/format.cuh"
#include "cuda/attention/staged/sweep.cuh"

namespace linattn::cuda::attention::staged {

template <DType kDType, int kKeyTiles>
class ColumnSweep<Dplr<kDType>, kKeyTiles> : ColumnAccess<Dplr<kDType>, kKeyTiles> {
  using V = Dplr<kDType>;
  using Base = ColumnAccess<V, kKeyTiles>;
  using Base::operands, Base::store, Base::unmasked, Base::stretch_, Base::problem_, Base::active_;
  using Tiles = typename V::Tiles;
  using Half = typename V::Half;
  using Given = Split<V::kInputTerms>;
  using enum dplr::Pairs;
  using enum Sweep;

 public:
  LINATTN_DEVICE ColumnSweep(const Stretch& stretch, StateColumns<V, kKeyTiles>& state)
      : Base(stretch), state_(state) {}

  LINATTN_DEVICE void run() {
    if (stretch_.sweep == kReverse) return sweep_reverse();
    problem_.backward ? sweep_forward<false>() : sweep_forward<true>();
  }

 private:
  template <bool kReads>
  LINATTN_DEVICE void sweep_forward() {
    const bool records = !kReads && Base::work_.has_queries;
    auto feed = Base::template start_feed<kForward>(kReads);
    auto values = Base::template of_keys<kForward>(problem_.value);
    auto outs = Base::template of_keys<kForward>(problem_.out);
    Half next_values[V::kTiles];
    values.load(next_values);
    for (; feed.has_record(); feed.next_record()) {
      if (active_ && records) state_.record(feed.record(), kForward);

      Tiles u = {};
      Tiles out = {};
      const auto& readers = feed.readers();
      if (active_) state_.template read<V::kWriteTerms>(readers.tiles, u);
      const auto& queries = feed.queries();
      if (active_ && kReads) state_.template read<V::kStateTerms>(queries.tiles, out);

      const auto& matrices = feed.matrices();
      Given v[V::kTiles];
      dplr::Operand solved[V::kTiles];
      if (active_) {
        take(matrices, next_values, v);
        values.load(next_values);
        Base::template add_triangle<kForward>(u, v, matrices.triangles[kAK]);
        solve<kForward>(matrices, u, solved);
        if (records) record(feed.record(), 1, v, 0, solved);
        if (kReads) {
          Base::template add_triangle<kForward>(out, v, matrices.triangles[kQK]);
          Base::template add_triangle<kForward>(out, solved, matrices.triangles[kQB]);
          store(outs, out,
                [&](int i, const Half& tile) { return unmasked(matrices.scalars, i, tile); });
        }
      }

      const auto& writers = feed.writers();
      if (active_) state_.write(v, writers.tiles, writers.decays);
      const auto& second_writers = feed.second_writers();
      if (active_) state_.write(solved, second_writers.tiles, nullptr);
    }
  }

  LINATTN_DEVICE void sweep_reverse() {
    auto feed = Base::template start_feed<kReverse>(true);
    auto out_grads = Base::template of_keys<kReverse>(problem_.grad.out);
    auto value_grads = Base::template of_keys<kReverse>(problem_.grad.value);
    Half next_grads[V::kTiles];
    out_grads.load(next_grads);
    for (; feed.has_record(); feed.next_record()) {
      if (active_) state_.record(feed.record(), kReverse);

      Tiles du = {};
      Tiles dv = {};
      const auto& second_writers = feed.second_writers();
      if (active_) state_.template read<V::kValueTerms>(second_writers.tiles, du);
      const auto& writers = feed.writers();
      if (active_) state_.template read<V::kValueTerms>(writers.tiles, dv);

      const auto& matrices = feed.matrices();
      Given upstream[V::kTiles];
      dplr::Operand solved[V::kTiles];
      if (active_) {
        take(matrices, next_grads, upstream);
        out_grads.load(next_grads);
        Base::template add_triangle<kReverse>(du, upstream, matrices.triangles[kQB]);
        solve<kReverse>(matrices, du, solved);
        record(feed.record(), 0, upstream, 1, solved);
        Base::template add_triangle<kReverse>(dv, upstream, matrices.triangles[kQK]);
        Base::template add_triangle<kReverse>(dv, solved, matrices.triangles[kAK]);
        store(value_grads, dv,
              [&](int i, const Half& tile) { return unmasked(matrices.scalars, i, tile); });
      }

      const auto& queries = feed.queries();
      if (active_) state_.write(upstream, queries.tiles, queries.decays);
      const auto& readers = feed.readers();
      if (active_) state_.write(solved, readers.tiles, nullptr);
    }
  }

  LINATTN_DEVICE static void take(const typename V::Matrices& matrices,
                                  const Half (&rows)[V::kTiles], Given (&to)[V::kTiles]) {
    V::for_each_tile([&](int i) {
      to[i] = Given::from(times(transposed(unmasked(matrices.scalars, i, rows[i]))));
    });
  }

  // solved = (I + M) x, or in reverse with M^T.
  template <Sweep kSweep>
  LINATTN_DEVICE static void solve(const typename V::Matrices& matrices, Tiles& x,
                                   dplr::Operand (&solved)[V::kTiles]) {
    V::for_each_tile([&](int i) { solved[i] = dplr::Operand::from(x[i]); });
    Base::template add_triangle<kSweep>(x, solved, matrices.triangles[kAB]);
    V::for_each_tile([&](int i) { solved[i] = dplr::Operand::from(x[i]); });
  }

  LINATTN_DEVICE void record(std::byte* to, int given_place, const Given (&given)[V::kTiles],
                             int solved_place, const dplr::Operand (&solved)[V::kTiles]) const {
    V::for_each_tile([&](int i) {
      operands(to).given[given_place][i].store(given[i]);
      operands(to).writes[solved_place][i].store(solved[i]);
    });
  }

  StateColumns<V, kKeyTiles>& state_;
};

template void launch_sweeps<DType::kBFloat16, Kind::kTwoWrites, true>(const Work&, const Sweeps&,
                                                                      cudaStream_t);
template void launch_sweeps<DType::kFloat16, Kind::kTwoWrites, true>(const Work&, const Sweeps&,
                                                                     cudaStream_t);

}  // namespace linattn::cuda::attention::staged
