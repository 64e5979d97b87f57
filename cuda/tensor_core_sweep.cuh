// One role of roles.cuh for one job, on tensor cores.
//
// M^T stays in float32 registers, 16 of its rows in each warp. So a warp computes the transposed
// result for its 16 channels, and only the chunk's scores pass between warps.
#pragma once

#include "cuda/state.cuh"
#include "cuda/tensor_core_rows.cuh"

namespace linattn::cuda {

template <DType kDType, class S, Role kRole>
class TensorCoreSweep {
  using Operand = HalfChunk<kDType, S>;
  using Piece = Halves<kDType>;
  using Big = Wide<kDType>;
  using Tokens = Chunk<S::kChunk>;
  using Global = GlobalPieces<kDType, S>;

  static constexpr Input kReader = cast_of(kRole).reader;
  static constexpr Input kKey = cast_of(kRole).key;
  static constexpr Input kValue = cast_of(kRole).value;
  static constexpr Input kLikeResult = cast_of(kRole).like_result;
  static constexpr Sweep kSweep = sweep_of(kRole);

  struct Stage {
    Operand readers;
    Operand keys;
    Operand values;
    Token<float> tokens[S::kChunk];
  };

  struct Scratch {
    Stage stages[2];
    Big scores[S::kScoreTiles][kWarp];  // as each lane holds them
    float score_sums[S::kTokenTiles][S::kChunk];
    FloatChunk<S> sums[kRole == Role::kQueryGrad ? 2 : 1];  // the result; z as each token sees it
  };

 public:
  struct Shared {
    alignas(32) float z[S::kWidth];
    alignas(32) float centre[S::kWidth];
    union {
      Scratch scratch;
      float kv[S::kWidth][S::kWidth + 1];  // [K, V], before and after the sweep
    };
  };

  LINATTN_DEVICE TensorCoreSweep(const Work& work, const Route& route)
      : work_(work),
        problem_(work.problem),
        route_(route),
        readers_(global(kReader)),
        keys_(global(kKey)),
        values_(global(kValue)),
        like_results_(global(kLikeResult)),
        results_(results_of(problem_, kRole), route.task, width_of(problem_, kLikeResult)),
        shared_(*reinterpret_cast<Shared*>(ptx::shared_memory())),
        scratch_(shared_.scratch) {}

  LINATTN_DEVICE void run() {
    start();
    if (problem_.causal && route_.target < 0) {
      sweep<true, true>(route_.read);
    } else {
      sweep<false, true>(route_.written);
      sweep<true, false>(route_.read);
    }
    if (State<float>::is_wanted(problem_, route_, kRole)) finish();
  }

 private:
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
      return load_token<float>(problem_, route_.task, kRole, which, thread_index(), kReads,
                               kWrites);
    };
    fetch(chunk, scratch_.stages[0]);
    fetch(chunk.next(), scratch_.stages[1]);
    publish(token_of(chunk), scratch_.stages[0]);
    __syncthreads();

    for (int turn = 0; chunk.size() > 0; chunk = chunk.next(), turn ^= 1) {
      Stage& stage = scratch_.stages[turn];
      const Token<float> next_token = token_of(chunk.next());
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
      if (kReads) hand_over(result, kWrites);
      if (kWrites) write_state(stage, kReads);
      publish(next_token, scratch_.stages[turn ^ 1]);
      __syncthreads();

      fetch(chunk.next(2), stage);
      if (kReads) store_results(chunk, stage, kWrites);
    }
    ptx::wait_for_copies<0>();
    __syncthreads();
  }

  LINATTN_DEVICE static void publish(const Token<float>& token, Stage& stage) {
    if (thread_index() < S::kChunk) stage.tokens[thread_index()] = token;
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
      const Big scores = Big::from(Floats::of([&](int e) {
        if (i == j && column_of(e) > row_of(e)) return 0.0F;
        const Token<float>& writer = stage.tokens[j * kTile + column_of(e)];
        return kSweep == Sweep::kForward ? dots[e] : (dots[e] + writer.bias) * writer.weight;
      }));
      scratch_.scores[index][lane()] = swap_middle(scores);
      if (kRole == Role::kOutput && problem_.normalize) {
        RowValues sums = {};
        sums.add_sums([&](int e) { return scores[e]; });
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
      // dq takes two terms: centring mends its cancellation only while the values' mean holds
      // still.
      const Big high = kRole == Role::kQueryGrad ? Big::roughly(state_[c]) : Big::from(state_[c]);
      const Big low = Big::roughly(Floats::of([&](int e) { return state_[c][e] - high[e]; }));
#pragma unroll
      for (int i = 0; i < S::kTokenTiles; ++i) {
        const Big readers = Big::from(stage.readers.tile(i, c, Side::kRight));
        add_product(result[i], high, readers);
        if (kRole == Role::kQueryGrad) add_product(result[i], low, readers);
      }
    }
  }

  // result^T += values^T scores^T
  LINATTN_DEVICE void read_chunk(Stage& stage, Floats (&result)[S::kTokenTiles]) const {
#pragma unroll
    for (int j = 0; j < S::kTokenTiles; ++j) {
      const Big values = Big::from(stage.values.transposed_tile(j, warp(), Side::kLeft));
#pragma unroll
      for (int i = j; i < S::kTokenTiles; ++i) {
        const Big scores = scratch_.scores[score_index(i, j)][lane()];
        add_product(result[i], values, swap_middle(scores));
      }
    }
  }

  // From warps, which hold channels, to threads, which hold pieces of rows.
  LINATTN_DEVICE void hand_over(const Floats (&result)[S::kTokenTiles], bool causal) {
#pragma unroll
    for (int i = 0; i < S::kTokenTiles; ++i) {
      scratch_.sums[0].store_transposed(i, result[i]);
      if constexpr (kRole == Role::kQueryGrad) {
        if (!causal) scratch_.sums[1].store_transposed(i, Floats::of([&](int e) { return z_[e]; }));
      }
    }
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
    if (kRole == Role::kOutput) z_.store(shared_.z + warp() * kTile);
    // Summed from zero, then added. Tensor cores cut each product off at the precision of the sum
    // that it joins, which in a large state would be a bias that grows with the length.
#pragma unroll
    for (int c = 0; c < S::kWarps; ++c) {
      Floats sum = {};
#pragma unroll
      for (int j = 0; j < S::kTokenTiles; ++j) {
        add_product(sum, weighted[j], Values::from(stage.keys.transposed_tile(j, c, Side::kRight)));
      }
      state_[c] = Floats::of([&](int e) { return state_[c][e] + sum[e]; });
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

  LINATTN_DEVICE void store_results(const Tokens& chunk, const Stage& stage, bool causal) {
#pragma unroll
    for (int tile = 0; tile < S::kTokenTiles; ++tile) {
      Floats result = scratch_.sums[0].piece(tile);
      if constexpr (kRole == Role::kOutput) {
        const float weight = output_weight(tile, causal);
        result = Floats::of([&](int e) { return result[e] * weight; });
      } else if constexpr (has_features(kLikeResult)) {
        const auto features = PieceFeatures<S>::of(problem_.feature_map, inputs_[tile]);
        if constexpr (kRole == Role::kQueryGrad)
          result = query_grad(chunk, tile, features.y, result);
        result = features.backward(problem_.feature_map, result);
      }
      const bool ignored = is_masked(kLikeResult) && stage.tokens[S::piece_row(tile)].ignored;
      results_.store(chunk, tile, ignored ? Piece{} : Piece::from(result));
    }
  }

  LINATTN_DEVICE float output_weight(int tile, bool causal) const {
    if (!problem_.normalize) return static_cast<float>(problem_.scale);
    float query_dot_z = S::sum_row(reader_dots_[tile]);
    for (int j = 0; causal && j <= tile; ++j)
      query_dot_z += scratch_.score_sums[j][S::piece_row(tile)];
    return problem_.output_weight<float>(query_dot_z);
  }

  // From u = S d(out). Saves the token's weights for the reverse sweep.
  LINATTN_DEVICE Floats query_grad(const Tokens& chunk, int tile, const Floats& query,
                                   const Floats& u) {
    if (!problem_.normalize)
      return Floats::of([&](int e) { return u[e] * static_cast<float>(problem_.scale); });
    const Floats z = scratch_.sums[1].piece(tile);
    const TokenWeights<float> token = problem_.token_weights(
        S::sum_row(dot(query, z)), S::sum_row(dot(query, u)), S::sum_row(reader_dots_[tile]));
    if (S::piece_column() == 0 && S::piece_row(tile) < chunk.size()) {
      *problem_.grad.weights.at<TokenWeights<float>>(route_.task.batch, route_.task.head,
                                                     chunk.token(S::piece_row(tile))) = token;
    }
    return Floats::of([&](int e) { return token.weight * u[e] + token.denominator_grad * z[e]; });
  }

  LINATTN_DEVICE Global global(Input input) const {
    return {rows_of(problem_, input), route_.task, width_of(problem_, input)};
  }

  LINATTN_DEVICE bool centred() const { return problem_.backward && problem_.centre; }

  LINATTN_DEVICE State<float> shared_state() const {
    return {&shared_.kv[0][0], S::kWidth + 1, 1, shared_.z};
  }

  // Calls visit(element, k, v) for this lane's part of the state.
  template <class Visit>
  LINATTN_DEVICE void for_each_element(Visit visit) {
#pragma unroll
    for (int c = 0; c < S::kWarps; ++c) {
#pragma unroll
      for (int e = 0; e < kPerLane; ++e) {
        const int row = warp() * kTile + row_of(e);
        const int column = c * kTile + column_of(e);
        visit(state_[c].x[e], transposes_state(kRole) ? row : column,
              transposes_state(kRole) ? column : row);
      }
    }
  }

  LINATTN_DEVICE void start() {
    const Task& task = route_.task;
    const Origin origin = origin_of(problem_, work_.plan, route_);
    const bool has_state = origin.state.kv || origin.state.z;
    if (const int c = thread_index(); c < S::kWidth) {
      const bool present = centred() && c < problem_.value_dim;
      shared_.centre[c] = present ? problem_.centre.at<float>(task.sequence, task.head)[c] : 0;
      if (!has_state || c >= problem_.key_dim) shared_.z[c] = 0;
    }
    if (!has_state) return;  // a sweep and finish() both start with a barrier
    shared_state().start(work_, route_);
    for_each_element([&](float& element, int k, int v) {
      if (k < problem_.key_dim && v < problem_.value_dim) element = shared_.kv[k][v];
    });
    z_ = RowValues::load(shared_.z + warp() * kTile);
    __syncthreads();
  }

  LINATTN_DEVICE void finish() {
    __syncthreads();
    for_each_element([&](float element, int k, int v) { shared_.kv[k][v] = element; });
    z_.store(shared_.z + warp() * kTile);
    shared_state().finish(work_, route_);
  }

  const Work& work_;
  const Problem& problem_;
  const Route& route_;
  const Global readers_, keys_, values_, like_results_, results_;
  Shared& shared_;
  Scratch& scratch_;

  Floats state_[S::kWarps] = {};
  RowValues z_ = {};  // of this warp's 16 key channels
  // For each of this thread's pieces: q or k before phi, and its part of q . z or d(out) . centre.
  Piece inputs_[S::kTokenTiles] = {};
  float reader_dots_[S::kTokenTiles] = {};
};

}  // namespace linattn::cuda
