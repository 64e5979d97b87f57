// The general kernel's scratch memory, and the operations on it that every rule is made of. A warp
// loads a token, and the block shares the products.
#pragma once

#include "cuda/attention/features.cuh"
#include "cuda/attention/general/placement.h"
#include "cuda/attention/roles.cuh"
#include "cuda/tiles/block_product.cuh"

namespace linattn::cuda::attention {

using GeneralTokens = TokenChunk<kGeneralChunk>;

// Where an input's rows come from.
struct Source {
  const Rows& rows;
  DType dtype;
};

template <class T>
class GeneralChunk {
 public:
  static constexpr int kChunk = kGeneralChunk;
  static_assert(sizeof(Token<T>) == kTokenElements * sizeof(T));

  // The two memories hold chunk_elements() and state_elements().
  LINATTN_DEVICE GeneralChunk(const Work& launched, const Route& followed, Role played,
                              bool with_decay, T* chunk_memory, T* state_memory)
      : work(launched),
        problem(work.problem),
        route(followed),
        task(route.task),
        role(played),
        operands(operands_of(role)),
        inner(width_of(problem, operands.selector)),
        outer(width_of(problem, operands.content)),
        decays(with_decay),
        state{state_memory, odd_stride(outer)} {
    const auto take = [&](int elements) { return (chunk_memory += elements) - elements; };
    const auto take_rows = [&](int width) {
      return Matrix<T>{take(kChunk * odd_stride(width)), odd_stride(width)};
    };
    tokens = reinterpret_cast<Token<T>*>(take(kChunk * kTokenElements));
    l2_factors = take(kChunk);
    rule_gates = take(kChunk);
    scores = take_rows(kChunk);
    readers = take_rows(inner);
    selectors = take_rows(inner);
    contents = take_rows(outer);
    targets = take_rows(outer);
    result = take_rows(outer);
    z = take(problem.key_dim);
    centre = take(problem.value_dim);
    survival = take(problem.key_dim);
    norms = take(Sample::kMaxSize);
    gates_ = {chunk_memory, odd_stride(decay_width(problem))};
  }

  template <class Element = T>
  LINATTN_DEVICE Element* row_of(const Rows& rows, const GeneralTokens& chunk, int row) const {
    return rows.at<Element>(task.batch, task.head, chunk.token(row));
  }

  LINATTN_DEVICE void load_tokens(const GeneralTokens& chunk, bool weighted = true) {
    if (const int row = thread_index(); row < kChunk) {
      tokens[row] = load_token<T>(problem, task, role, chunk, row, reads, writes);
      if (!weighted) tokens[row].weight = 1;
    }
  }

  // to[row] = weight(row) times the source's row, treated as `input`: through phi or less the
  // centre, and masked. `factors` takes the rows' l2_factor.
  template <class Weight>
  LINATTN_DEVICE void load_rows(const GeneralTokens& chunk, Input input, Source source,
                                Weight weight, Matrix<T> to, T* factors = nullptr) const {
    const FeatureMap map = has_features(input) ? problem.feature_map : FeatureMap::kIdentity;
    const T* mean = input == Input::kValue && is_centred(problem) ? centre : nullptr;
    for (int row = warp(); row < kChunk; row += warp_count()) {
      const bool live = row < chunk.size() &&
                        !(is_masked(input) && problem.mask.ignores(task.batch, chunk.token(row)));
      const int width = live ? width_of(problem, input) : 0;
      const std::byte* from = live ? row_of<std::byte>(source.rows, chunk, row) : nullptr;
      const T factor = read_features(source.dtype, map, from, width, to[row]);
      const T row_weight = weight(row);
      for (int c = lane(); c < padded(width_of(problem, input)); c += kWarp) {
        to[row][c] = c < width ? row_weight * (to[row][c] - (mean ? mean[c] : 0)) : 0;
      }
      if (factors != nullptr && lane() == 0) factors[row] = factor;
    }
  }

  // The same for the caller's own tensor.
  LINATTN_DEVICE void load_rows(const GeneralTokens& chunk, Input input, Matrix<T> to,
                                T* factors = nullptr) const {
    const Source source{rows_of(problem, input), problem.dtype};
    load_rows(chunk, input, source, [](int) { return T(1); }, to, factors);
  }

  LINATTN_DEVICE void load_targets(const GeneralTokens& chunk) const {
    if (has_features(operands.target)) load_rows(chunk, operands.target, targets, l2_factors);
  }

  LINATTN_DEVICE void load_decay(const GeneralTokens& chunk) {
    const auto log_decay = problem.log_decay_of<T>(task.batch, task.head);
    const int width = decay_width(problem);
    for (int k = thread_index(); k < padded(width); k += thread_count()) {
      T sum = 0;
      gates_[0][k] = gates_[kChunk][k] = 1;
      for (int row = 0; row < kChunk; ++row) {
        const T log = row < chunk.size() && k < width ? log_decay(chunk.token(row), k) : 0;
        gates_[row + first_gate(route.sweep)][k] = decay_of(log);
        sum += log;
      }
      const DecayFactor<T> total = decay_factor(sum);
      gates_[kChunk + 1][k] = total.high;
      gates_[kChunk + 2][k] = total.low;
    }
  }

  // Fills `scores` and, if `from_state`, `result` with what the readers read there. It ends with a
  // barrier.
  LINATTN_DEVICE void read(bool from_state) {
    if (decays && !transposes_state(role)) {
      for (int row = warp(); row < kChunk; row += warp_count()) score_and_decay(row);
      __syncthreads();
    } else if (writes) {
      block_product<1, 2>(
          kChunk, kChunk, inner, readers, [&](int c, int j) { return selectors(j, c); },
          [&](int i, int j, T dot) { set_score(i, j, dot); });
    }
    if (from_state) {
      block_product<2, 4>(kChunk, padded(outer), inner, readers, state,
                          [&](int i, int c, T sum) { result[i][c] = sum; });
    }
    __syncthreads();
  }

  // What a row reads in column c from the state and from the writers before it, by weight(writer).
  template <class Weight>
  LINATTN_DEVICE T gather(int row, int c, T from_state, Weight weight) const {
    T sum = 0;
    if (!decays_contents()) {
      for (int j = 0; writes && j < row; ++j) sum += weight(j) * contents(j, c);
      return from_state + sum;
    }
    T through = gate(0, c);
    for (int j = 0; j < row; ++j) {
      sum = (sum + weight(j) * contents(j, c)) * gate(j + 1, c);
      through *= gate(j + 1, c);
    }
    return from_state * through + sum;
  }

  LINATTN_DEVICE T gather(int row, int c, T from_state) const {
    return gather(row, c, from_state, [&](int j) { return scores(row, j); });
  }

  // The chunk is summed from zero and then added, which keeps long sequences accurate. A chunk that
  // writes twice `decays_state` only the first time. It ends with a barrier.
  LINATTN_DEVICE void write(bool decays_state) {
    const Matrix<T> features = transposes_state(role) ? contents : selectors;
    if (decays) carry(features);
    const auto join = [&](T before, T sum, int k) {
      if (!decays_state) return before + sum;
      return DecayFactor<T>{gate(kChunk + 1, k), gate(kChunk + 2, k)}(before, sum);
    };
    block_product<4, 4>(
        padded(inner), padded(outer), kChunk,
        [&](int c, int j) { return selectors(j, c) * tokens[j].weight; }, contents,
        [&](int row, int c, T sum) {
          state[row][c] = join(state(row, c), sum, decays_contents() ? c : row);
        });
    const bool has_z = problem.normalize && role != Role::kValueGrad;
    for (int k = thread_index(); has_z && k < problem.key_dim; k += thread_count()) {
      T sum = 0;
      for (int j = 0; j < kChunk; ++j) {
        sum += features(j, k) * (role == Role::kKeyGrad ? tokens[j].weight * tokens[j].bias : 1);
      }
      z[k] = join(z[k], sum, k);
    }
    __syncthreads();
  }

  const Work& work;
  const Problem& problem;
  const Route& route;
  const Task& task;
  const Role role;
  const Operands operands;
  const int inner;  // the width of readers and selectors
  const int outer;  // of contents and results
  const bool decays;
  bool reads = false;
  bool writes = false;

  const Matrix<T> state;             // M
  T *z, *centre, *survival, *norms;  // see State
  Token<T>* tokens;
  T* l2_factors;  // of `targets`
  T* rule_gates;  // a number per token, for the rule
  Matrix<T> scores, readers, selectors, contents, result;
  Matrix<T> targets;  // the features that a gradient goes back through

 private:
  // Decay acts on key channels, which are the columns of either the selectors or the contents.
  LINATTN_DEVICE bool decays_contents() const { return decays && transposes_state(role); }

  LINATTN_DEVICE T gate(int n, int k) const {
    return gates_(n, problem.log_decay.width > 1 ? k : 0);
  }

  LINATTN_DEVICE void set_score(int i, int j, T dot) {
    scores[i][j] = j <= i ? (dot + tokens[j].bias) * tokens[j].weight : 0;
  }

  // Takes a reader back through the gates, past every writer, and leaves it as the state sees it.
  LINATTN_DEVICE void score_and_decay(int row) {
    T* reader = readers[row];
    if (lane() < kChunk && lane() > row) scores[row][lane()] = 0;
    for (int j = row; j >= 0; --j) {
      const T score = warp_dot(reader, selectors[j], inner);
      if (lane() == 0) set_score(row, j, score);
      for (int k = lane(); k < inner; k += kWarp) reader[k] *= gate(j, k);
    }
  }

  // Decays the writers' features to the chunk's end.
  LINATTN_DEVICE void carry(Matrix<T> features) {
    for (int k = thread_index(); k < problem.key_dim; k += thread_count()) {
      T factor = 1;
      for (int j = kChunk - 1; j >= 0; --j) features[j][k] *= factor *= gate(j + 1, k);
    }
    __syncthreads();
  }

  Matrix<T> gates_;
};

}  // namespace linattn::cuda::attention
