// A sweep's products for bfloat16 tokens, on dot products of bfloat16 pairs, which have twice the
// rate of float32's. The state, all sums and the work within a chunk stay float32, and so does any
// product whose rounding errors could pile up (rounding.h).
//
// Without a decay per channel, the features are *factored*: they enter the products as they were in
// memory, and so exactly. The decay and the factor of "l2norm" then scale the other operand, or the
// result. The build compiles this file once for each instruction set.
#if LINATTN_VECTOR_BYTES == 64

#include "cpu/attention/multiplier.h"
#include "cpu/attention/paired/matrices.h"
#include "cpu/attention/paired/rounding.h"

namespace linattn::cpu::attention::LINATTN_ISA {
namespace {

static_assert(kLanes<float> == kChunk, "a vector has a lane for each token");
using Lanes = Vec<float>;

// The factors of "l2norm" without their exponents. A row of features that is divided by its
// mantissa is the stored row times a power of two, so it is exact in bfloat16, and in range.
LINATTN_INLINE Lanes mantissas(const Features<float>& features) {
  return bit_cast<Lanes>((bit_cast<Words>(load(features.factors)) & 0x007fffff) | 0x3f800000);
}

// A chunk of features as pairs of channels, with a column and a factor for each token.
struct FactoredFeatures {
  void take(const Features<float>& features) {
    float inverses[kChunk];
    store(factors, mantissas(features));
    store(inverses, 1 / load(factors));
    pair_columns(features, pairs, [&](int i) LINATTN_LAMBDA { return inverses[i]; });
  }

  TokenColumns<float> pairs;
  float factors[kChunk] = {};
};

// The sum of the squares in each lane, over the rows and vectors of a matrix of pairs.
Lanes sum_squares(View<float> pairs, int rows, int columns) {
  constexpr int kChains = kPad / 2;
  Lanes sums[kChains] = {};
  for (int r = 0; r < rows; r += kChains) {
    for (int c = 0; c < columns; c += kLanes<float>) {
      each<kChains>([&](int i) LINATTN_LAMBDA {
        const Lanes x = load(pairs[r + i] + c);
        add_dot_products(sums[i], x, x);
      });
    }
  }
  for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
  return sums[0];
}

template <Sweep kSweep>
class PairedMultiplier final : public PlainMultiplier<float, kSweep> {
  using Plain = PlainMultiplier<float, kSweep>;
  using Plain::state_, Plain::decay_, Plain::ahead_, Plain::columns_, Plain::used_;
  using Rows = TokenRows<float>;
  static constexpr bool kForward = kSweep == Sweep::kForward;

 public:
  PairedMultiplier(const SweepParts<float, kSweep>& parts, const PairGemm& gemm)
      : Plain(parts),
        problem_(parts.problem),
        erases_(erases(problem_)),
        factored_(!(decay_ && decay_->per_channel()) &&
                  (!erases_ || problem_.feature_map != FeatureMap::kElu)),
        channel_pairs_(state_.kv.rows / 2),
        products_(gemm, state_.kv.rows, greater(channel_pairs_, kChunk), ahead_) {}

  void take_state() override { has_state_pairs_ = false; }

  void inspect(const Features<float>& keys, const float* betas,
               const Features<float>* queries) override {
    float sizes[kChunk];
    if (compares_keys()) {
      key_pairs_.take(keys);
      if (queries != nullptr) query_pairs_.take(*queries);
      multiply(key_pairs_, key_pairs_, gram_);
      for (int j = 0; j < kChunk; ++j) sizes[j] = gram_(j, j);
    } else {
      dot_rows<float>(keys, keys, keys.columns, sizes);
    }
    const Lanes gains = load(sizes) * load(betas);
    // Later tokens must not change an output's bits, so the forward pass decides reader by reader.
    rounded_readers_ = count_damping(gains);
    may_round_ = rounded_readers_ == kChunk && compares_keys() && are_unlike(gram_, betas, gains);
    if (may_round_ && queries != nullptr) {
      multiply(key_pairs_, query_pairs_, dots_);
      may_round_ = outlast_keys(*queries, dots_, betas, gains);
    }
    if (problem_.backward && !may_round_) rounded_readers_ = 0;
  }

  void inspect(const float* gains) override { rounded_readers_ = count_damping(load(gains)); }

  bool may_round() const override { return may_round_ && stood_out_; }

  void score(const Features<float>& writers, const Features<float>& readers, Sees sees,
             Matrix<float>& scores) override {
    readers_ = &readers;
    if (!factored_) {
      Plain::score(writers, readers, sees, scores);
      return pair_rows(columns_, decayed_pairs_);
    }
    // Under a rule that erases, inspect() has paired the keys, and in reverse the queries too.
    const bool has_gram = &writers == &readers;
    reader_pairs_ = kForward && !has_gram ? &query_pairs_ : &key_pairs_;
    if (!has_gram && (kForward || !erases_)) query_pairs_.take(kForward ? readers : writers);
    if (sees == Sees::kNone) return;
    if (!erases_) key_pairs_.take(kForward ? writers : readers);
    if (!has_gram) multiply(kForward ? key_pairs_ : query_pairs_, *reader_pairs_, dots_);
    const View<float> dots = has_gram ? gram_ : dots_;
    each<kChunk>([&](int j) LINATTN_LAMBDA {
      const Lanes all = load(dots[j]) * (decay_ ? load(decay_->from_writer(j)) : splat(1.0F));
      const Lanes readers = lane_numbers<float>();
      store(scores[j], (kForward ? readers >= float(j) : readers <= float(j)) ? all : Lanes{});
    });
  }

  void read_z(const Matrix<float>& scores, float* sums) const override {
    if (!factored_) return Plain::read_z(scores, sums);
    dot_rows<float>(*readers_, {state_.z[0], 0}, readers_->columns, sums);
    Lanes total = load(sums) * reader_decays();
    each<kChunk>([&](int j) LINATTN_LAMBDA { total += load(scores[j]); });
    store(sums, total);
  }

  void read(const Rows* targets, Rows& out) override {
    read_state({.out = out}, /*feeds_back=*/true, targets);
  }

  void read_then_write(const Features<float>& writers, const Rows& values, const float* z_weights,
                       const Matrix<float>& scores, Sees sees, const float* weights,
                       Rows& out) override {
    const bool writes_again = erases_ && !kForward;
    read_state({out, sees, scores, values, weights}, /*feeds_back=*/writes_again, nullptr);
    if (sees == Sees::kNone) return;
    if (!writes_again) return write(writers, values, z_weights);
    first_writers_ = &writers;
    first_values_ = &values;
  }

  void write(const Features<float>& writers, const Rows& values, const float* z_weights) override {
    if (!rounds_writes()) {
      write_tiles<PlainProduct>(decay_->carry(writers), values, used_.end, true);
      return;
    }
    pair_writes(writers, values, 0);
    // The lent product generates code for each new shape.
    const int pairs = ceil_div(products_.lends_pairs() ? kChunk : used_.end, 2);
    write_tiles<PairProduct>(writer_pairs_, value_pairs_, pairs, decay_ != nullptr);
    if (!problem_.normalize) return;
    this->with_decay(writers, [&](const Rows& carried, auto join) {
      state_.add_to_z(carried, z_weights, join.transposed());
    });
  }

  // In pairs, both writes of the chunk take one trip through the state.
  void write_again(const Features<float>& writers, const Rows& values) override {
    if (!rounds_writes()) {
      Plain::write(*first_writers_, *first_values_, nullptr);
      return write_tiles<PlainProduct>(decay_->carry(writers), values, kChunk, /*decays=*/false);
    }
    pair_writes(*first_writers_, *first_values_, 0);
    pair_writes(writers, values, kChunk / 2);
    write_tiles<PairProduct>(writer_pairs_, value_pairs_, kChunk, /*decays=*/true);
  }

 private:
  // out[i] = weights[i] * (readers[i]^T state + sum_j scores[j][i] values[j])
  struct Reading {
    View<float> out;
    Sees sees = Sees::kNone;
    View<float> scores = {};
    View<float> values = {};
    const float* weights = nullptr;
  };

  // A rounded key would write beside its own direction, where no later token erases the error.
  bool rounds_writes() const { return may_round_ && (factored_ || !erases_); }

  // Whether anything depends on how alike a chunk's keys are.
  bool compares_keys() const { return erases_ && (factored_ || problem_.backward); }

  // What factored readers lack of their decay.
  Lanes reader_decays() const {
    return factored_ && decay_ ? load(decay_->to_readers()) : splat(1.0F);
  }

  // dots[j][i] = writers[j] . readers[i]
  void multiply(const FactoredFeatures& writers, const FactoredFeatures& readers,
                View<float> dots) const {
    Tile<float, kChunk, 1> tile{0, 0};
    tile.add_product(Transposed<float>{writers.pairs}, readers.pairs, 0, channel_pairs_,
                     PairProduct{});
    const Lanes rows = load(writers.factors);
    const Lanes columns = load(readers.factors);
    tile.store_to(dots,
                  [&](Lanes sum, int j, int) LINATTN_LAMBDA { return sum * columns * rows[j]; });
  }

  // What `feeds_back` is written into the state again, so its errors may pile up.
  void read_state(const Reading& reading, bool feeds_back, const Rows* targets) {
    for (int i = used_.end; i < kChunk; ++i)
      std::memset(reading.out[i], 0, state_.kv.columns * sizeof(float));
    const int rounded = lesser(feeds_back ? rounded_readers_ : kChunk, used_.end);
    if (rounded < used_.end) read_exactly(reading);
    if (rounded == 0) return;
    if (!has_state_pairs_) pair_rows(state_.kv, state_pairs_);
    has_state_pairs_ = uses_state_pairs_ = true;
    const View<float> readers = factored_ ? reader_pairs_->pairs : decayed_pairs_;
    const Lanes factors = factored_ ? load(reader_pairs_->factors) * reader_decays() : splat(1.0F);
    read_tiles<PairProduct>(readers, factors, state_pairs_, rounded, reading);
    if (!feeds_back || !problem_.backward) return;
    const float expected =
        sum_lanes<float>(sum_squares(readers, channel_pairs_, kChunk) * factors * factors) *
        sum_lanes<float>(sum_squares(state_pairs_, channel_pairs_, state_pairs_.columns)) /
        float(problem_.key_dim);
    stood_out_ = stands_out(reading.out, state_.kv.columns, targets, expected);
    if (!stood_out_) read_exactly(reading);
  }

  void read_exactly(const Reading& reading) {
    if (factored_) columns_.transpose_from(*readers_);
    read_tiles<PlainProduct>(columns_, reader_decays(), state_.kv, used_.end, reading);
  }

  // Stores the first `count` rows of the reading, for readers that still lack their `factors`.
  template <class Product>
  __attribute__((noinline)) void read_tiles(View<float> readers, Lanes factors,
                                            const Matrix<float>& state, int count,
                                            const Reading& reading) {
    const Reading local = reading;  // which the stores cannot alias
    float lacking[kChunk];
    store(lacking, factors);
    const auto finish = [&](auto& tile) LINATTN_LAMBDA {
      scale_rows(tile, lacking);
      if (local.sees != Sees::kNone) {
        tile.add_product(Transposed<float>{local.scores}, local.values, kForward ? 0 : tile.row,
                         kForward ? tile.row_end() : kChunk);
      }
      if (local.weights != nullptr) scale_rows(tile, local.weights);
      for_each_sum(tile, local.out, [&](Lanes sum, int i, float* at) LINATTN_LAMBDA {
        if (i < count) store(at, sum);
      });
    };
    products_.multiply<Product>(readers, state, state.rows, kChunk, count, state.columns, finish);
  }

  // Fills half of writer_pairs_ and value_pairs_, from the row `first` on.
  void pair_writes(const Features<float>& writers, const Rows& values, int first) {
    float writer_factors[kChunk];
    float value_factors[kChunk];
    const Lanes own = factored_ ? mantissas(writers) : splat(1.0F);
    store(writer_factors, 1 / own);
    store(value_factors, factored_ && decay_ ? own * load(decay_->from_writers()) : own);
    const auto pair = [=](const Rows& from, const float* factors, View<float> to) {
      pair_rows(from, kChunk, from.columns, {to[first], to.stride},
                [=](int j) LINATTN_LAMBDA { return factors[j]; });
    };
    pair(factored_ ? writers : decay_->carry(writers), writer_factors, writer_pairs_);
    pair(values, value_factors, value_pairs_);
  }

  // state = state * decay + left^T right, where a second write does without the decay. It renews
  // the state's pairs if the chunk has read them.
  template <class Product>
  __attribute__((noinline)) void write_tiles(View<float> left, View<float> right, int count,
                                             bool decays) {
    const Matrix<float>& state = state_.kv;
    const ChannelDecays<float> total = decays ? decay_->total() : ChannelDecays<float>{};
    const float* high = total.high;
    const float* low = total.low;
    const bool per_row = decays && decay_->per_channel();
    const View<float> sums = state;
    const View<float> pairs = state_pairs_;
    const bool renews = has_state_pairs_ = uses_state_pairs_;
    uses_state_pairs_ = false;
    const auto finish = [&](auto& tile) LINATTN_LAMBDA {
      const auto join = [&](auto joined) LINATTN_LAMBDA {
        for_each_sum(tile, sums, [&](Lanes& sum, int r, float* at) LINATTN_LAMBDA {
          store(at, sum = joined(load(at), sum, r));
        });
      };
      // A factor that all rows share has a high part of 1 or a low part of 0, which saves a
      // product.
      if (!decays) {
        join([](Lanes before, Lanes sum, int) LINATTN_LAMBDA { return before + sum; });
      } else if (per_row) {
        join([=](Lanes before, Lanes sum, int r)
                 LINATTN_LAMBDA { return DecayFactor<float>{high[r], low[r]}(before, sum); });
      } else if (const float weak = *low; weak != 0) {
        join([=](Lanes before, Lanes sum, int)
                 LINATTN_LAMBDA { return before + (before * weak + sum); });
      } else {
        const float strong = *high;
        join([=](Lanes before, Lanes sum, int) LINATTN_LAMBDA { return before * strong + sum; });
      }
      if (renews) store_pairs(tile, pairs);
    };
    products_.multiply<Product>(left, right, count, state.rows, state.rows, state.columns, finish);
  }

  const Problem& problem_;
  const bool erases_;
  const bool factored_;
  const int channel_pairs_;
  TileProducts products_;

  // What inspect() allows this chunk.
  int rounded_readers_ = kChunk;  // of those that feed back
  bool may_round_ = true;
  bool stood_out_ = true;  // the last reading that fed back

  Matrix<float> state_pairs_{channel_pairs_, problem_.value_dim};
  bool has_state_pairs_ = false;   // whether those are current
  bool uses_state_pairs_ = false;  // whether they were read since the last write

  FactoredFeatures key_pairs_{TokenColumns<float>(channel_pairs_)};
  FactoredFeatures query_pairs_{TokenColumns<float>(channel_pairs_)};
  const FactoredFeatures* reader_pairs_ = nullptr;  // one of those two
  const Features<float>* readers_ = nullptr;
  const Features<float>* first_writers_ = nullptr;  // of the write that waits for write_again()
  const Rows* first_values_ = nullptr;
  TokenColumns<float> decayed_pairs_{channel_pairs_};  // the readers, unless they are factored
  Rows gram_{kChunk};
  Rows dots_{kChunk};
  Rows writer_pairs_{problem_.key_dim};
  Rows value_pairs_{problem_.value_dim};
};

}  // namespace

template <Sweep kSweep>
std::unique_ptr<Multiplier<float>> make_paired_multiplier(const SweepParts<float, kSweep>& parts,
                                                          const PairGemm& gemm) {
  return std::make_unique<PairedMultiplier<kSweep>>(parts, gemm);
}

template std::unique_ptr<Multiplier<float>> make_paired_multiplier(
    const SweepParts<float, Sweep::kForward>&, const PairGemm&);
template std::unique_ptr<Multiplier<float>> make_paired_multiplier(
    const SweepParts<float, Sweep::kReverse>&, const PairGemm&);

}  // namespace linattn::cpu::attention::LINATTN_ISA

#endif
