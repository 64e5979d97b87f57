// The general kernel's scratch memory, and the steps on it that every role is made of. A warp loads
// a token, and the block shares the products.
#pragma once

#include "cuda/block_product.cuh"
#include "cuda/elements.cuh"
#include "cuda/roles.cuh"

namespace linattn::cuda {

template <class T>
class GeneralChunk {
 public:
  static constexpr int kChunk = 16;

  // The elements of T that the constructor needs at `chunk_memory` and at `state_memory`.
  LINATTN_INLINE static int chunk_elements(const Problem& problem) {
    const int widest = Matrix<T>::stride_for(greater(problem.key_dim, problem.value_dim));
    return kChunk * (kTokenElements + 1 + Matrix<T>::stride_for(kChunk) + 5 * widest) + widest +
           (problem.gated() ? kDecayRows * Matrix<T>::stride_for(decay_width(problem)) : 0);
  }
  LINATTN_INLINE static int state_elements(const Problem& problem) {
    return Matrix<T>::stride_for(problem.key_dim) * Matrix<T>::stride_for(problem.value_dim);
  }

  LINATTN_DEVICE GeneralChunk(const Work& work, const Route& route, Role role, T* chunk_memory,
                              T* state_memory)
      : work_(work),
        problem_(work.problem),
        route_(route),
        task_(route.task),
        role_(role),
        cast_(cast_of(role)),
        inner_(width_of(problem_, cast_.key)),
        outer_(width_of(problem_, cast_.value)),
        decays_inner_(problem_.gated() && !transposes_state(role)),
        decays_outer_(problem_.gated() && transposes_state(role)),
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
    decays_ = {chunk_memory, Matrix<T>::stride_for(decay_width(problem_))};
  }

 protected:
  using Tokens = Chunk<kChunk>;

  LINATTN_DEVICE T beta(const Tokens& chunk, int row) const {
    const GateReader<T> gate(problem_, problem_.beta, task_.batch, task_.head);
    return row < chunk.size() ? gate(chunk.token(row)) : 0;
  }

  LINATTN_DEVICE const T* centre() const {
    if (!problem_.backward || !problem_.centre) return nullptr;
    return problem_.centre.at<T>(task_.sequence, task_.head);
  }

  template <class Element = T>
  LINATTN_DEVICE Element* row_of(const Rows& rows, const Tokens& chunk, int row) const {
    return rows.at<Element>(task_.batch, task_.head, chunk.token(row));
  }

  // The delta rule's second writes are not `weighted`.
  LINATTN_DEVICE void load_tokens(const Tokens& chunk, bool weighted = true) {
    if (const int row = thread_index(); row < kChunk) {
      tokens_[row] = load_token<T>(problem_, task_, role_, chunk, row, reads_, writes_);
      if (!weighted) tokens_[row].weight = 1;
    }
  }

  LINATTN_DEVICE void load_rows(const Tokens& chunk, Input input, Matrix<T> to,
                                T* factors = nullptr) {
    const bool is_written = input == Input::kValue && problem_.beta && role_ != Role::kOutput;
    const Rows& rows = is_written ? problem_.grad.residuals : rows_of(problem_, input);
    const bool exact = is_written || input == Input::kErased;
    const FeatureMap map = has_features(input) ? problem_.feature_map : FeatureMap::kIdentity;
    const T* mean = input == Input::kValue ? centre() : nullptr;
    for (int row = warp(); row < kChunk; row += warp_count()) {
      const bool live = row < chunk.size() &&
                        !(is_masked(input) && problem_.mask.ignores(task_.batch, chunk.token(row)));
      const int width = live ? width_of(problem_, input) : 0;
      const T factor =
          read_features(exact ? state_dtype(problem_.dtype) : problem_.dtype, map,
                        live ? row_of<std::byte>(rows, chunk, row) : nullptr, width, to[row]);
      const T weight = is_written ? beta(chunk, row) : exact ? -1 : 1;
      for (int c = lane(); c < padded(width_of(problem_, input)); c += kWarp) {
        to[row][c] = c < width ? weight * (to[row][c] - (mean ? mean[c] : 0)) : 0;
      }
      if (factors != nullptr && lane() == 0) factors[row] = factor;
    }
  }

  LINATTN_DEVICE void load_decay(const Tokens& chunk) {
    const GateReader<T> log_decay(problem_, problem_.log_decay, task_.batch, task_.head);
    const int shift = first_gated_step(route_.sweep);
    const int width = decay_width(problem_);
    for (int k = thread_index(); k < padded(width); k += thread_count()) {
      T total = 0;
      decays_[0][k] = decays_[kChunk][k] = 1;
      for (int row = 0; row < kChunk; ++row) {
        const T log = row < chunk.size() && k < width ? log_decay(chunk.token(row), k) : 0;
        decays_[row + shift][k] = decay_of(log);
        total += log;
      }
      const Fade<T> all = fade_of(total);
      decays_[kChunk + 1][k] = all.high;
      decays_[kChunk + 2][k] = all.low;
    }
  }

  // Fills scores_ and, if `from_state`, result_ with what the readers read there. It ends with a
  // barrier.
  LINATTN_DEVICE void read(bool from_state) {
    if (decays_inner_) {
      for (int row = warp(); row < kChunk; row += warp_count()) score_and_decay(row);
      __syncthreads();
    } else if (writes_) {
      block_product<1, 2>(
          kChunk, kChunk, inner_, readers_, [&](int c, int j) { return keys_(j, c); },
          [&](int i, int j, T dot) { set_score(i, j, dot); });
    }
    if (from_state) {
      block_product<2, 4>(kChunk, padded(outer_), inner_, readers_, state_,
                          [&](int i, int c, T sum) { result_[i][c] = sum; });
    }
    __syncthreads();
  }

  // What a row reads in column c from the state and from the writers before it, by weight(writer).
  template <class Weight>
  LINATTN_DEVICE T gather(int row, int c, T from_state, Weight weight) const {
    T sum = 0;
    if (!decays_outer_) {
      for (int j = 0; writes_ && j < row; ++j) sum += weight(j) * values_(j, c);
      return from_state + sum;
    }
    T through = step(0, c);
    for (int j = 0; j < row; ++j) {
      sum = (sum + weight(j) * values_(j, c)) * step(j + 1, c);
      through *= step(j + 1, c);
    }
    return from_state * through + sum;
  }

  LINATTN_DEVICE T gather(int row, int c, T from_state) const {
    return gather(row, c, from_state, [&](int j) { return scores_(row, j); });
  }

  // The chunk is summed from zero and then added, which keeps long sequences accurate. The state
  // decays if `fades`. It ends with a barrier.
  LINATTN_DEVICE void write(bool fades) {
    const Matrix<T> features = transposes_state(role_) ? values_ : keys_;
    if (problem_.gated()) carry(features);
    const auto join = [&](T before, T sum, int k) {
      if (!fades) return before + sum;
      return Fade<T>{step(kChunk + 1, k), step(kChunk + 2, k)}(before, sum);
    };
    block_product<4, 4>(
        padded(inner_), padded(outer_), kChunk,
        [&](int c, int j) { return keys_(j, c) * tokens_[j].weight; }, values_,
        [&](int row, int c, T sum) {
          state_[row][c] = join(state_(row, c), sum, decays_outer_ ? c : row);
        });
    const bool has_z = problem_.normalize && role_ != Role::kValueGrad;
    for (int k = thread_index(); has_z && k < problem_.key_dim; k += thread_count()) {
      T sum = 0;
      for (int j = 0; j < kChunk; ++j) {
        sum += features(j, k) * (role_ == Role::kKeyGrad ? tokens_[j].weight * tokens_[j].bias : 1);
      }
      z_[k] = join(z_[k], sum, k);
    }
    __syncthreads();
  }

  // Of two rows, by a warp.
  LINATTN_DEVICE static T dot(const T* a, const T* b, int width) {
    T sum = 0;
    for (int c = lane(); c < width; c += kWarp) sum += a[c] * b[c];
    return sum_lanes(sum);
  }

  const Work& work_;
  const Problem& problem_;
  const Route& route_;
  const Task& task_;
  const Role role_;
  const Cast cast_;
  const int inner_;          // the width of readers and keys
  const int outer_;          // of values and results
  const bool decays_inner_;  // decay acts on key channels, which are the one or the other
  const bool decays_outer_;
  bool reads_ = false;
  bool writes_ = false;

  const Matrix<T> state_;  // M
  T* z_;
  Token<T>* tokens_;
  T* factors_;  // of features_, for "l2norm"
  Matrix<T> scores_, readers_, keys_, values_, result_;
  Matrix<T> features_;  // that a gradient goes back through

 private:
  static constexpr int kTokenElements = sizeof(Token<T>) / sizeof(T);
  static constexpr int kDecayRows = kChunk + 3;  // the steps, and the two terms of their Fade

  LINATTN_INLINE static int decay_width(const Problem& problem) {
    return greater(1, problem.log_decay.width);
  }

  LINATTN_DEVICE T step(int n, int k) const {
    return decays_(n, problem_.log_decay.width > 1 ? k : 0);
  }

  LINATTN_DEVICE void set_score(int i, int j, T dot) {
    scores_[i][j] = j <= i ? (dot + tokens_[j].bias) * tokens_[j].weight : 0;
  }

  // Takes a reader back through the steps, past every writer, and leaves it as the state sees it.
  LINATTN_DEVICE void score_and_decay(int row) {
    T* reader = readers_[row];
    if (lane() < kChunk && lane() > row) scores_[row][lane()] = 0;
    for (int j = row; j >= 0; --j) {
      const T score = dot(reader, keys_[j], inner_);
      if (lane() == 0) set_score(row, j, score);
      for (int k = lane(); k < inner_; k += kWarp) reader[k] *= step(j, k);
    }
  }

  // Decays the writers' features to the chunk's end.
  LINATTN_DEVICE void carry(Matrix<T> features) {
    for (int k = thread_index(); k < problem_.key_dim; k += thread_count()) {
      T factor = 1;
      for (int j = kChunk - 1; j >= 0; --j) features[j][k] *= factor *= step(j + 1, k);
    }
    __syncthreads();
  }

  Matrix<T> decays_;
};

}  // namespace linattn::cuda
