// One role of roles.cuh for one job, on tensor cores.
//
// M^T stays in float32 registers, 16 of its rows in each warp. So a warp computes the transposed
// result for its 16 channels, and only the chunk's scores pass between warps.
#pragma once

#include "cuda/tensor_core_results.cuh"

namespace linattn::cuda {

template <DType kDType, class S, Role kRole>
class TensorCoreSweep : public TensorCoreResults<kDType, S, kRole> {
  using Base = TensorCoreResults<kDType, S, kRole>;
  using Base::centred, Base::share_state, Base::start, Base::store_results;
  using Base::kKey, Base::kLikeResult, Base::kReader, Base::kValue;
  using Base::kLeavesTerms, Base::kSweep, Base::kTerms;
  using Base::readers_, Base::keys_, Base::values_, Base::like_results_, Base::inputs_,
      Base::reader_dots_;
  using Base::work_, Base::problem_, Base::route_, Base::shared_, Base::scratch_, Base::state_,
      Base::z_;
  using typename Base::Big, typename Base::Operand, typename Base::Piece, typename Base::Rounded;
  using typename Base::Stage, typename Base::Tokens;

 public:
  using Base::Base;

  LINATTN_DEVICE void run() {
    start();
    if (problem_.causal && route_.target < 0) {
      for_each_span(
          problem_, work_.plan, route_, kLeavesTerms && passes_marks(problem_, route_, kRole),
          [&](Range tokens) { sweep<true, true>(tokens); },
          [&](std::int64_t entry) { share_state().mark(work_, route_, entry); });
    } else {
      sweep<false, true>(route_.written);
      if constexpr (!S::kDecays) sweep<true, false>(route_.read);
    }
    if (State<float>::is_wanted(problem_, route_, kRole)) share_state().finish(work_, route_);
  }

 private:
  struct Upcoming {
    Token<float> token;
    float log_decay = 0;
  };

  template <bool kReads, bool kWrites>
  LINATTN_DEVICE void sweep(Range tokens) {
    Tokens chunk = Tokens::first_of(tokens, kSweep);
    if (chunk.size() == 0) return;
    // Each chunk is one group of copies, even if it is empty.
    const auto fetch = [&](const Tokens& which, Stage& stage) {
      if (kReads) readers_.fetch(which, stage.readers);
      if (kWrites) keys_.fetch(which, stage.keys);
      if (kWrites) values_.fetch(which, stage.values);
      ptx::commit_copies();
    };
    // Loaded a chunk ahead and published later, so that no one waits for global memory.
    const auto token_of = [&](const Tokens& which) {
      const Task& task = route_.task;
      const int row = thread_index();
      Upcoming next{load_token<float>(problem_, task, kRole, which, row, kReads, kWrites)};
      if (S::kDecays && row < which.size()) {
        next.log_decay = GateReader<float>(problem_, problem_.log_decay, task.batch,
                                           task.head)(which.token(row));
      }
      return next;
    };
    fetch(chunk, scratch_.stages[0]);
    fetch(chunk.next(), scratch_.stages[1]);
    publish(token_of(chunk), scratch_.stages[0]);
    __syncthreads();

    for (int turn = 0; chunk.size() > 0; chunk = chunk.next(), turn ^= 1) {
      Stage& stage = scratch_.stages[turn];
      const Upcoming next_token = token_of(chunk.next());
      ptx::wait_for_copies<1>();
      if (kWrites) prepare_writers(chunk, stage);
      if (kReads) prepare_readers(chunk, stage);
      __syncthreads();

      Floats result[S::kTokenTiles] = {};
      if (kReads && kWrites) score(stage);
      if (kReads) read_state(stage, result);
      if (kReads && kWrites) __syncthreads();

      if (kReads && has_features(kLikeResult)) load_inputs(chunk);
      if (kReads && kWrites) read_chunk(stage, result);
      if (kReads) hand_over(stage, result, kWrites);
      if constexpr (S::kDecays) {
        write_decayed_state(stage);
      } else if (kWrites) {
        write_state(stage, kReads);
      }
      if (kWrites && kRole == Role::kOutput) z_.store(shared_.z + warp() * kTile);
      publish(next_token, scratch_.stages[turn ^ 1]);
      __syncthreads();

      if (!kLeavesTerms) fetch(chunk.next(2), stage);
      if (kReads) store_results(chunk, stage, kWrites);
      if (kLeavesTerms) fetch(chunk.next(2), stage);  // store_results() has read the values
    }
    ptx::wait_for_copies<0>();
    __syncthreads();
  }

  LINATTN_DEVICE static void publish(const Upcoming& next, Stage& stage) {
    if (thread_index() >= S::kChunk) return;
    stage.tokens[thread_index()] = next.token;
    if constexpr (S::kDecays) stage.decay.template set<kSweep>(next.log_decay);
  }

  template <Input kInput>
  LINATTN_DEVICE void prepare(const Tokens& chunk, const Stage& stage, Operand& operand) const {
    prepare_operand<kInput>(problem_, chunk, stage.tokens, centred() ? shared_.centre : nullptr,
                            operand);
  }

  LINATTN_DEVICE void prepare_writers(const Tokens& chunk, Stage& stage) const {
    prepare<kKey>(chunk, stage, stage.keys);
    prepare<kValue>(chunk, stage, stage.values);
  }

  LINATTN_DEVICE void prepare_readers(const Tokens& chunk, Stage& stage) {
    prepare<kReader>(chunk, stage, stage.readers);
#pragma unroll
    for (int tile = 0; tile < S::kTokenTiles; ++tile) {
      if (kSweep == Sweep::kForward) {
        const Piece reader = stage.readers.piece(tile);
        reader_dots_[tile] =
            dot(reader, piece_of<S>(kRole == Role::kOutput ? shared_.z : shared_.centre));
      }
    }
  }

  LINATTN_DEVICE void load_inputs(const Tokens& chunk) {
#pragma unroll
    for (int tile = 0; tile < S::kTokenTiles; ++tile)
      inputs_[tile] = like_results_.load(chunk, tile);
  }

  LINATTN_DEVICE static constexpr int score_index(int i, int j) { return i * (i + 1) / 2 + j; }

  // scores[i][j] = weight_j (reader_i . key_j + bias_j) for j <= i. The warps share out the tiles.
  LINATTN_DEVICE void score(Stage& stage) {
#pragma unroll 1
    for (int index = warp(); index < S::kScoreTiles; index += S::kWarps) {
      int i = 0;
      while (score_index(i + 1, 0) <= index) ++i;
      const int j = index - score_index(i, 0);
      Floats dots = {};
#pragma unroll
      for (int c = 0; c < S::kWarps; ++c)
        add_product(dots, stage.readers.tile(i, c, Side::kLeft),
                    stage.keys.tile(j, c, Side::kRight));
      const Rounded scores = Rounded::from(Floats::of([&](int e) {
        if (i == j && column_of(e) > row_of(e)) return 0.0F;
        const Token<float>& writer = stage.tokens[j * kTile + column_of(e)];
        float score = kSweep == Sweep::kForward ? dots[e] : (dots[e] + writer.bias) * writer.weight;
        if constexpr (S::kDecays) score *= stage.decay.pair(i, j, e);
        if (!kLeavesTerms || i != j || column_of(e) != row_of(e)) return score;
        scratch_.own_scores[i * kTile + row_of(e)] = score;
        return 0.0F;
      }));
#pragma unroll
      for (int term = 0; term < kTerms; ++term) {
        scratch_.scores[term][index][lane()] = swap_middle(scores.terms[term]);
      }
      if (kRole == Role::kOutput && problem_.normalize) {
        RowValues sums = {};
        sums.add_sums([&](int e) { return scores.terms[0][e]; });
        sums.store(scratch_.score_sums[j] + i * kTile);
      }
    }
  }

  // result^T += M^T readers^T
  LINATTN_DEVICE void read_state(Stage& stage, Floats (&result)[S::kTokenTiles]) const {
#pragma unroll
    for (int i = 0; kRole == Role::kKeyGrad && i < S::kTokenTiles; ++i) {
      result[i] = Floats::of([&](int e) { return z_[e]; });
    }
#pragma unroll
    for (int c = 0; c < S::kWarps; ++c) {
      // dq always takes two: centring mends its cancellation only while the values' mean is steady.
      const auto state = Terms < Big, kRole == Role::kQueryGrad ? 2 : kTerms > ::from(state_[c]);
#pragma unroll
      for (int i = 0; i < S::kTokenTiles; ++i) {
        add_product(result[i], state, Big::from(stage.readers.tile(i, c, Side::kRight)));
      }
    }
    if constexpr (S::kDecays) {
#pragma unroll
      for (int i = 0; i < S::kTokenTiles; ++i)
        result[i] = by_token(result[i], stage.decay.readers, i);
    }
  }

  // Scales the columns of a transposed tile, which are tokens.
  template <class Numbers>
  LINATTN_DEVICE static Floats by_token(const Numbers& x, const float* factors, int tile) {
    return Floats::of([&](int e) { return x[e] * factors[tile * kTile + column_of(e)]; });
  }

  // result^T += values^T scores^T
  LINATTN_DEVICE void read_chunk(Stage& stage, Floats (&result)[S::kTokenTiles]) const {
#pragma unroll
    for (int j = 0; j < S::kTokenTiles; ++j) {
      const Big values = Big::from(stage.values.transposed_tile(j, warp(), Side::kLeft));
#pragma unroll
      for (int i = j; i < S::kTokenTiles; ++i) {
#pragma unroll
        for (int term = 0; term < kTerms; ++term) {
          const Big scores = scratch_.scores[term][score_index(i, j)][lane()];
          add_product(result[i], values, swap_middle(scores));
        }
      }
    }
  }

  // From warps, which hold channels, to threads, which hold pieces of rows.
  LINATTN_DEVICE void hand_over(Stage& stage, const Floats (&result)[S::kTokenTiles], bool causal) {
#pragma unroll
    for (int i = 0; i < S::kTokenTiles; ++i) {
      scratch_.sums[0].store_transposed(i, result[i]);
      if constexpr (kRole == Role::kQueryGrad && S::kDecays) {
        if (problem_.normalize) scratch_.sums[1].store_transposed(i, z_before(stage, i));
      } else if constexpr (kRole == Role::kQueryGrad) {
        if (!causal) scratch_.sums[1].store_transposed(i, Floats::of([&](int e) { return z_[e]; }));
      }
    }
  }

  // z as each token of a tile finds it, decayed, before its own write. A constant decay would
  // round the same way at every token, so the pairs keep all of their digits.
  LINATTN_DEVICE Floats z_before(Stage& stage, int i) const {
    Floats z = by_token(z_, stage.decay.readers, i);
#pragma unroll
    for (int j = 0; j < S::kTokenTiles; ++j) {
      if (j > i) continue;
      add_product(z, Big::from(stage.values.transposed_tile(j, warp(), Side::kLeft)), Terms < Big,
                  kDType == DType::kBFloat16 ? 3 : 2 > ::from(Floats::of([&](int e) {
                                                     return i == j && column_of(e) >= row_of(e)
                                                                ? 0
                                                                : stage.decay.pair(i, j, e);
                                                   })));
    }
    return z;
  }

  // M^T += (weights values)^T keys
  LINATTN_DEVICE void write_state(Stage& stage, bool causal) {
    using Values = std::conditional_t<kSweep == Sweep::kForward, Piece, Big>;
    Values weighted[S::kTokenTiles];
#pragma unroll
    for (int j = 0; j < S::kTokenTiles; ++j) {
      const Piece values = stage.values.transposed_tile(j, warp(), Side::kLeft);
      if constexpr (kSweep == Sweep::kForward) {
        weighted[j] = values;
        if (!problem_.normalize) continue;
        add_keys_to_z(
            kRole == Role::kOutput ? stage.keys.transposed_tile(j, warp(), Side::kLeft) : values, j,
            causal);
      } else {
        const Token<float>* tokens = stage.tokens + j * kTile;
        weighted[j] =
            Big::from(Floats::of([&](int e) { return values[e] * tokens[column_of(e)].weight; }));
        if (kRole == Role::kKeyGrad && problem_.normalize) {
          z_.add_sums([&](int e) { return weighted[j][e] * tokens[column_of(e)].bias; });
        }
      }
    }
    add_to_state<Values>(stage, 0, weighted, [](float before, float sum) { return before + sum; });
  }

  // A tile of tokens at a time, since two terms of more would not fit the registers.
  LINATTN_DEVICE void write_decayed_state(Stage& stage) {
    const Fade<float> fade = stage.decay.fade;
    RowValues added = {};
#pragma unroll 1
    for (int j = 0; j < S::kTokenTiles; ++j) {
      const Token<float>* tokens = stage.tokens + j * kTile;
      const auto carried = [&](Operand& operand) {
        return by_token(operand.transposed_tile(j, warp(), Side::kLeft), stage.decay.writers, j);
      };
      Floats values = carried(stage.values);
      if (kSweep == Sweep::kReverse) {
        values = Floats::of([&](int e) { return values[e] * tokens[column_of(e)].weight; });
      }
      const Rounded weighted[1] = {Rounded::from(values)};
      add_to_state<Big>(stage, j, weighted, j == 0 ? fade : Fade<float>{1, 0});
      if (kRole == Role::kValueGrad || !problem_.normalize) continue;
      const Floats features = kRole == Role::kOutput ? carried(stage.keys) : values;
      added.add_sums([&](int e) {
        return kRole == Role::kKeyGrad ? features[e] * tokens[column_of(e)].bias : features[e];
      });
    }
    z_ = {{fade(z_.x[0], added.x[0]), fade(z_.x[1], added.x[1])}};
  }

  // The chunk is summed from zero, then joined. Tensor cores cut each product off at the precision
  // of the sum that it enters, which in a large state would be a bias that grows with the length.
  template <class Keys, class Values, int kTiles, class Join>
  LINATTN_DEVICE void add_to_state(Stage& stage, int first_tile, const Values (&values)[kTiles],
                                   Join join) {
#pragma unroll
    for (int c = 0; c < S::kWarps; ++c) {
      Floats sum = {};
#pragma unroll
      for (int j = 0; j < kTiles; ++j) {
        add_product(sum, values[j],
                    Keys::from(stage.keys.transposed_tile(first_tile + j, c, Side::kRight)));
      }
      state_[c] = Floats::of([&](int e) { return join(state_[c][e], sum[e]); });
    }
  }

  // Sums over tokens are products too: with ones, and for each token's own z with their triangle.
  LINATTN_DEVICE void add_keys_to_z(const Piece& keys, int tokens, bool causal) {
    if constexpr (kRole == Role::kQueryGrad) {
      if (causal) {
        Floats so_far = Floats::of([&](int e) { return z_[e]; });
        add_product(
            so_far, keys,
            Piece::from(Floats::of([](int e) { return column_of(e) <= row_of(e) ? 1.0F : 0.0F; })));
        scratch_.sums[1].store_transposed(tokens, so_far);
      }
    }
    Floats sums = {};
    add_product(sums, keys, Piece::from(Floats::of([](int) { return 1.0F; })));
    z_.x[0] += sums[0];
    z_.x[1] += sums[2];
  }
};

}  // namespace linattn::cuda
