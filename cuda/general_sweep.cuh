// One role of roles.cuh for one job, for any dtype and size. A warp loads and finishes a token, and
// the block shares the products. It rounds no operand, so it is also the check on the tensor cores.
#pragma once

#include "cuda/block_product.cuh"
#include "cuda/elements.cuh"
#include "cuda/state.cuh"

namespace linattn::cuda {

template <class T>
class GeneralSweep {
 public:
  static constexpr int kChunk = 16;

  // The elements of T that the constructor needs at `chunk_memory` and at `state_memory`.
  LINATTN_INLINE static int chunk_elements(const Problem& problem) {
    const int widest = Matrix<T>::stride_for(greater(problem.key_dim, problem.value_dim));
    return kChunk * (kTokenElements + 1 + Matrix<T>::stride_for(kChunk) + 5 * widest) + widest;
  }
  LINATTN_INLINE static int state_elements(const Problem& problem) {
    return Matrix<T>::stride_for(problem.key_dim) * Matrix<T>::stride_for(problem.value_dim);
  }

  LINATTN_DEVICE GeneralSweep(const Work& work, const Route& route, Role role, T* chunk_memory,
                              T* state_memory)
      : work_(work),
        problem_(work.problem),
        route_(route),
        role_(role),
        cast_(cast_of(role)),
        inner_(width_of(problem_, cast_.key)),
        outer_(width_of(problem_, cast_.value)),
        state_{state_memory, Matrix<T>::stride_for(outer_)} {
    const auto take = [&](int elements) { return (chunk_memory += elements) - elements; };
    const auto take_rows = [&](int width) {
      const int stride = Matrix<T>::stride_for(width);
      return Matrix<T>{take(kChunk * stride), stride};
    };
    tokens_ = reinterpret_cast<Token<T>*>(take(kChunk * kTokenElements));
    factors_ = take(kChunk);
    scores_ = take_rows(kChunk);
    readers_ = take_rows(inner_);
    keys_ = take_rows(inner_);
    values_ = take_rows(outer_);
    features_ = take_rows(outer_);
    result_ = take_rows(outer_);
    z_ = take(problem_.key_dim);
  }

  LINATTN_DEVICE void run() {
    const bool transposed = transposes_state(role_);
    const State<T> state{state_.data, transposed ? 1 : state_.stride,
                         transposed ? state_.stride : 1, z_};
    for (int i = thread_index(); i < state_elements(problem_); i += thread_count())
      state_.data[i] = 0;
    __syncthreads();
    state.start(work_, route_);
#pragma unroll 1
    for (int leg = 0; leg < 2; ++leg) {
      reads_ = leg == 1;
      writes_ = leg == 0 || problem_.causal;
      sweep(reads_ ? route_.read : route_.written);
    }
    if (State<T>::is_wanted(problem_, route_, role_)) state.finish(work_, route_);
    __syncthreads();
  }

 private:
  using Tokens = Chunk<kChunk>;
  static constexpr int kTokenElements = sizeof(Token<T>) / sizeof(T);

  LINATTN_DEVICE void sweep(Range tokens) {
    for (auto chunk = Tokens::first_of(tokens, route_.sweep); chunk.size() > 0;
         chunk = chunk.next()) {
      for (int row = warp(); row < kChunk; row += warp_count()) load(chunk, row);
      __syncthreads();
      if (reads_) {
        if (writes_) score();
        read_state();
        __syncthreads();
        for (int row = warp(); row < chunk.size(); row += warp_count()) store_result(chunk, row);
        __syncthreads();
      }
      if (writes_) write_state();
      __syncthreads();
    }
  }

  LINATTN_DEVICE void load(const Tokens& chunk, int row) {
    const Task& task = route_.task;
    const Token<T> token = load_token<T>(problem_, task, role_, chunk, row, reads_, writes_);
    const auto load_row = [&](Input input, T* to) {
      const bool live = row < chunk.size() && !(is_masked(input) && token.ignored);
      const int width = live ? width_of(problem_, input) : 0;
      const std::byte* from =
          live ? rows_of(problem_, input).at(task.batch, task.head, chunk.token(row)) : nullptr;
      const FeatureMap map = has_features(input) ? problem_.feature_map : FeatureMap::kIdentity;
      const T factor = read_features(problem_.dtype, map, from, width, to);
      const T* mean = input == Input::kValue ? centre() : nullptr;
      for (int c = lane(); c < padded(width_of(problem_, input)); c += kWarp) {
        to[c] = c < width ? to[c] - (mean ? mean[c] : 0) : 0;
      }
      return factor;
    };
    if (writes_) {
      load_row(cast_.key, keys_[row]);
      load_row(cast_.value, values_[row]);
    }
    if (reads_) load_row(cast_.reader, readers_[row]);
    const T factor =
        reads_ && has_features(cast_.like_result) ? load_row(cast_.like_result, features_[row]) : 1;
    if (lane() == 0) {
      tokens_[row] = token;
      factors_[row] = factor;
    }
  }

  LINATTN_DEVICE void score() {
    block_product<1, 2>(
        kChunk, kChunk, inner_, readers_, [&](int c, int j) { return keys_(j, c); },
        [&](int i, int j, T dot) {
          scores_[i][j] = j <= i ? (dot + tokens_[j].bias) * tokens_[j].weight : 0;
        });
  }

  LINATTN_DEVICE void read_state() {
    block_product<2, 4>(kChunk, padded(outer_), inner_, readers_, state_,
                        [&](int i, int c, T sum) { result_[i][c] = sum; });
  }

  // The chunk is summed from zero and then added, which keeps long sequences accurate.
  LINATTN_DEVICE void write_state() {
    block_product<4, 4>(
        padded(inner_), padded(outer_), kChunk,
        [&](int c, int j) { return keys_(j, c) * tokens_[j].weight; }, values_,
        [&](int row, int column, T sum) { state_[row][column] += sum; });
    if (!problem_.normalize || role_ == Role::kValueGrad) return;
    const Matrix<T> features = role_ == Role::kOutput ? keys_ : values_;
    for (int k = thread_index(); k < problem_.key_dim; k += thread_count()) {
      T sum = 0;
      for (int j = 0; j < kChunk; ++j) {
        sum += features(j, k) * (role_ == Role::kKeyGrad ? tokens_[j].weight * tokens_[j].bias : 1);
      }
      z_[k] += sum;
    }
  }

  // Each lane keeps to its own columns of the row.
  LINATTN_DEVICE void store_result(const Tokens& chunk, int row) {
    T* result = result_[row];
    const T* features = features_[row];
    for (int c = lane(); c < outer_; c += kWarp) {
      T sum = role_ == Role::kKeyGrad ? z_[c] : 0;
      for (int j = 0; writes_ && j <= row; ++j) sum += scores_(row, j) * values_(j, c);
      result[c] += sum;
    }
    if (route_.sweep == Sweep::kForward) weigh(chunk, row);
    const FeatureMap map =
        has_features(cast_.like_result) ? problem_.feature_map : FeatureMap::kIdentity;
    const T along = map == FeatureMap::kL2Norm ? dot(features, result, outer_) : 0;
    const bool ignored = is_masked(cast_.like_result) && tokens_[row].ignored;
    std::byte* to =
        results_of(problem_, role_).at(route_.task.batch, route_.task.head, chunk.token(row));
    for (int c = lane(); c < outer_; c += kWarp) {
      const T x = map == FeatureMap::kIdentity
                      ? result[c]
                      : input_grad(map, features[c], result[c], factors_[row], along);
      store_element<T>(problem_.dtype, to, c, ignored ? 0 : x);
    }
  }

  // Turns the numerator into the output, or u = S d(out) into the gradient of phi(q).
  LINATTN_DEVICE void weigh(const Tokens& chunk, int row) {
    T* result = result_[row];
    const auto z_seen = [&](int k) {
      T sum = 0;
      for (int j = 0; writes_ && j <= row; ++j) sum += values_(j, k);
      return z_[k] + sum;
    };
    TokenWeights<T> token{T(problem_.scale), 0};
    if (problem_.normalize && role_ == Role::kOutput) {
      const T in_chunk = sum_lanes(writes_ && lane() < kChunk ? scores_(row, lane()) : 0);
      token.weight = problem_.output_weight<T>(dot(readers_[row], z_, inner_) + in_chunk);
    } else if (problem_.normalize) {
      T query_dot_z = 0;
      for (int k = lane(); k < outer_; k += kWarp) query_dot_z += features_(row, k) * z_seen(k);
      token = problem_.token_weights(sum_lanes(query_dot_z), dot(features_[row], result, outer_),
                                     dot(readers_[row], centre(), inner_));
      if (lane() == 0) {
        *problem_.grad.weights.at<TokenWeights<T>>(route_.task.batch, route_.task.head,
                                                   chunk.token(row)) = token;
      }
    }
    for (int c = lane(); c < outer_; c += kWarp) {
      result[c] *= token.weight;
      if (token.denominator_grad != 0) result[c] += token.denominator_grad * z_seen(c);
    }
  }

  LINATTN_DEVICE static T dot(const T* a, const T* b, int width) {
    T sum = 0;
    for (int c = lane(); c < width; c += kWarp) sum += a[c] * b[c];
    return sum_lanes(sum);
  }

  LINATTN_DEVICE const T* centre() const {
    if (!problem_.backward || !problem_.centre) return nullptr;
    return problem_.centre.at<T>(route_.task.sequence, route_.task.head);
  }

  const Work& work_;
  const Problem& problem_;
  const Route& route_;
  const Role role_;
  const Cast cast_;
  const int inner_;  // the width of readers and keys
  const int outer_;  // of values and results
  bool reads_ = false;
  bool writes_ = false;

  const Matrix<T> state_;  // M
  T* z_;
  Token<T>* tokens_;
  T* factors_;  // of features_, for "l2norm"
  Matrix<T> scores_, readers_, keys_, values_, result_;
  Matrix<T> features_;  // that a gradient goes back through
};

}  // namespace linattn::cuda
