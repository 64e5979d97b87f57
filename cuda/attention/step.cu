// The decode step: one pass over the caller's state, which writes it and reads it.
#include "attention/normalizer.h"
#include "attention/rules.h"
#include "cuda/attention/features.cuh"

namespace linattn::cuda::attention {
namespace {

// The state is cut into bands of value channels, and a band into panels of key channels. A block
// holds one panel in registers, so with K up to kPanel a rule that erases still loads the state
// only once.
constexpr int kWarps = 8;
constexpr int kPanel = 128;
constexpr int kBand = 64;
constexpr int kRowGroup = 32;  // K is padded to a multiple, so that a group's rows need no branches

// Which rows (key channels) and columns (value channels) of a panel a thread holds. A warp's lanes
// lie along the channels that are adjacent in memory.
template <bool kValuesFirstOf>
struct Layout {
  static constexpr bool kValuesFirst = kValuesFirstOf;
  static constexpr int kRowStep = kValuesFirst ? kWarp : kWarps;
  static constexpr int kColumnStep = kValuesFirst ? kWarps : kWarp;
  static constexpr int kRows = kPanel / kRowStep;
  static constexpr int kColumns = kBand / kColumnStep;
  static constexpr int kSummingWarps = kValuesFirst ? 1 : kWarps;  // that add to one column

  LINATTN_DEVICE static int row(int r) { return r * kRowStep + (kValuesFirst ? lane() : warp()); }
  LINATTN_DEVICE static int column(int c) {
    return c * kColumnStep + (kValuesFirst ? warp() : lane());
  }
};

// One output head, on some bands of its state.
template <class T, class Rule, class Layout>
class Step {
  static constexpr bool kWritesTwice = Rule::kWrites == 2;
  static constexpr int kSecondSize = kWritesTwice ? kMaxDim : 1;

 public:
  struct alignas(16) Shared {  // or the compiler's 16-byte loads could pass its end
    T query[kMaxDim];          // after phi, but for the factor of "l2norm"
    T key[kMaxDim];            // likewise
    T value[kMaxDim];
    T second_reader[kSecondSize];  // a, b and S^T a
    T second_key[kSecondSize];
    T second_value[kSecondSize];
    DecayFactor<T> decays[kMaxDim];
    T sums[Layout::kSummingWarps][kBand];
    T query_dot_z[kWarps];
  };

  LINATTN_DEVICE Step(const Problem& problem, std::int64_t batch, std::int64_t row, int head,
                      bool writes)
      : problem_(problem),
        shared_(*reinterpret_cast<Shared*>(ptx::shared_memory())),
        batch_(batch),
        row_(row),
        head_(head),
        writes_(writes) {}

  LINATTN_DEVICE void run(int first_column, int end_column) {
    hold(first_column, 0);  // these loads are in flight while the token's are
    load_token();
    if (problem_.normalize) update_z();
    for (int first = first_column; first < end_column; first += kBand) {
      if constexpr (Rule::kErases) {
        if (writes_) erase_band(first);
      }
      const auto reader = [&](int k) { return query(k); };
      writes_ ? sweep_band<true>(first, reader) : sweep_band<false>(first, reader);
      __syncthreads();
      store_band(first);
      __syncthreads();
    }
  }

 private:
  LINATTN_DEVICE bool has_state_space() const { return !Rule::kErases && problem_.state_space; }
  LINATTN_DEVICE bool has_bonus() const { return !Rule::kErases && problem_.bonus; }

  // Only the delta rule has raw gates.
  LINATTN_DEVICE auto decay_reader() const {
    if constexpr (std::is_same_v<Rule, DeltaRule>) {
      return problem_.log_decay_of<T>(batch_, head_);
    } else {
      return GateReader<T>(problem_.log_decay, problem_.mask, batch_, head_);
    }
  }

  LINATTN_DEVICE void load_token() {
    const auto read = [&](const Rows& rows, int c) {
      return load_element<T>(problem_.dtype, rows.at(batch_, head_), c);
    };
    const auto log_decay = decay_reader();
    typename StateSpaceRule::Decays<T>::Gate step;
    if (has_state_space()) step = StateSpaceRule::Decays<T>(problem_, batch_, head_).gate(0);
    const int width = round_up(greater(problem_.key_dim, problem_.value_dim), kRowGroup);
    for (int c = thread_index(); c < width; c += thread_count()) {
      const int k = lesser(c, problem_.key_dim - 1);
      const T query = read(problem_.query, k);
      const T key = read(problem_.key, k);
      const T value = read(problem_.value, lesser(c, problem_.value_dim - 1));
      const T gate =
          has_state_space() ? step.log : log_decay(0, problem_.log_decay.width > 1 ? k : 0);
      shared_.query[c] = c == k ? feature(problem_.feature_map, query, T(1)) : 0;
      shared_.key[c] = c == k ? feature(problem_.feature_map, key, T(1)) : 0;
      shared_.value[c] = value;
      if constexpr (kWritesTwice) {
        shared_.second_reader[c] = c == k ? read(problem_.low_rank.a, k) : 0;
        shared_.second_key[c] = c == k ? read(problem_.low_rank.b, k) : 0;
      }
      shared_.decays[c] = decay_factor(gate);
    }
    __syncthreads();
    if (has_state_space()) key_factor_ = step.step.size;
    if (has_bonus()) own_score_ = score_own_write();
    if (problem_.feature_map != FeatureMap::kL2Norm) return;
    query_factor_ = l2_factor(sum_of_squares(shared_.query));
    key_factor_ = l2_factor(sum_of_squares(shared_.key));
  }

  // q . u k
  LINATTN_DEVICE T score_own_write() const {
    T sum = 0;
    for (int k = lane(); k < problem_.key_dim; k += kWarp)
      sum += shared_.query[k] * problem_.bonus.of_head<T>(head_, k) * shared_.key[k];
    return sum_lanes(sum);
  }

  LINATTN_DEVICE T sum_of_squares(const T* row) const {
    T sum = 0;
    for (int k = lane(); k < problem_.key_dim; k += kWarp) sum += row[k] * row[k];
    return sum_lanes(sum);
  }

  LINATTN_DEVICE T query(int k) const { return shared_.query[k] * query_factor_; }
  LINATTN_DEVICE T key(int k) const { return shared_.key[k] * key_factor_; }

  LINATTN_DEVICE T updated(T before, T added, int k) const {
    return shared_.decays[k](before, added);
  }

  LINATTN_DEVICE T band_total(int column) const {
    T total = 0;
    for (int w = 0; w < Layout::kSummingWarps; ++w) total += shared_.sums[w][column];
    return total;
  }

  // Finds what the rule writes, which takes a sweep over the band of its own.
  LINATTN_DEVICE void erase_band(int first) {
    if constexpr (kWritesTwice) {
      recall(
          first, [&](int k) { return shared_.second_reader[k]; },
          [&](int v, T recalled) { shared_.second_value[v] = recalled; });
    } else {
      const auto write = Rule::template write<T>(problem_, batch_, head_);
      recall(
          first, [&](int k) { return updated(key(k), 0, k); },
          [&](int v, T recalled) { shared_.value[v] = write(shared_.value[v], recalled); });
    }
  }

  // Calls take(v, reader^T S[:, v]) for the band's columns.
  template <class Reader, class Take>
  LINATTN_DEVICE void recall(int first, Reader reader, Take take) {
    sweep_band<false>(first, reader);
    __syncthreads();
    if (const int v = first + thread_index(); thread_index() < kBand && v < problem_.value_dim)
      take(v, band_total(thread_index()));
    __syncthreads();
  }

  LINATTN_DEVICE void update_z() {
    T* z = problem_.final.z.at<T>(row_, head_);
    T sum = 0;
    for (int k = thread_index(); k < problem_.key_dim; k += thread_count()) {
      if (writes_) z[k] = updated(z[k], key(k), k);
      sum += query(k) * z[k];
    }
    sum = sum_lanes(sum);
    if (lane() == 0) shared_.query_dot_z[warp()] = sum;
  }

  // Calls visit(k, held, stored) for this thread's rows of a panel. Its element c of row k is
  // held[c], and stored(c) if the state has it.
  template <class Visit>
  LINATTN_DEVICE void for_each_row(int first, int top, Visit visit) {
    constexpr std::int64_t kAdjacent = sizeof(T);
    const std::int64_t apart = problem_.final.kv.row_stride;
    const std::int64_t row_stride = Layout::kValuesFirst ? kAdjacent : apart;
    const std::int64_t column_stride = Layout::kValuesFirst ? apart : kAdjacent;
    std::byte* row = problem_.final.kv.at(row_, head_) + (top + Layout::row(0)) * row_stride +
                     (first + Layout::column(0)) * column_stride;
#pragma unroll
    for (int r = 0; r < Layout::kRows; ++r, row += Layout::kRowStep * row_stride) {
      const int offset = r * Layout::kRowStep;
      if (offset % kRowGroup == 0 && top + offset >= problem_.key_dim) break;
      visit(top + Layout::row(r), held_[r], [=](int c) -> T& {
        return *reinterpret_cast<T*>(row + c * Layout::kColumnStep * column_stride);
      });
    }
  }

  LINATTN_DEVICE bool has_column(int first, int c) const {
    return first + Layout::column(c) < problem_.value_dim;
  }

  LINATTN_DEVICE bool has_element(int first, int k, int c) const {
    return k < problem_.key_dim && has_column(first, c);
  }

  // Loads the panel at this column and row, unless it is held already.
  LINATTN_DEVICE void hold(int first, int top) {
    if (first == held_first_ && top == held_top_) return;
    held_first_ = first;
    held_top_ = top;
    for_each_row(first, top, [&](int k, T* held, auto stored) {
#pragma unroll
      for (int c = 0; c < Layout::kColumns; ++c) held[c] = has_element(first, k, c) ? stored(c) : 0;
    });
  }

  // Sums reader(k) S[k], after the token has written if kWrites, or with a bonus before.
  template <bool kWrites, class Reader>
  LINATTN_DEVICE void sweep_band(int first, Reader reader) {
    T sums[Layout::kColumns] = {};
    T values[Layout::kColumns];
    T second_values[Layout::kColumns] = {};
#pragma unroll
    for (int c = 0; c < Layout::kColumns; ++c) {
      const int v = first + Layout::column(c);
      values[c] = has_column(first, c) ? shared_.value[v] : 0;
      if (kWrites && kWritesTwice && has_column(first, c))
        second_values[c] = shared_.second_value[v];
    }
    for (int top = 0; top < problem_.key_dim; top += kPanel) {
      hold(first, top);
      for_each_row(first, top, [&](int k, const T* held, auto stored) {
        const T weight = reader(k);
        T row[Layout::kColumns];
#pragma unroll
        for (int c = 0; c < Layout::kColumns; ++c) {
          T added = key(k) * values[c];
          if (kWritesTwice) added += shared_.second_key[k] * second_values[c];
          row[c] = kWrites ? updated(held[c], added, k) : held[c];
          sums[c] += weight * (has_bonus() ? held[c] : row[c]);
        }
#pragma unroll
        for (int c = 0; c < Layout::kColumns; ++c) {
          if (kWrites && has_element(first, k, c)) stored(c) = row[c];
        }
      });
    }
#pragma unroll
    for (int c = 0; c < Layout::kColumns; ++c) {
      if constexpr (Layout::kValuesFirst) {
        const T total = sum_lanes(sums[c]);
        if (lane() == 0) shared_.sums[0][Layout::column(c)] = total;
      } else {
        shared_.sums[warp()][Layout::column(c)] = sums[c];
      }
    }
  }

  LINATTN_DEVICE void store_band(int first) {
    const int column = thread_index();
    if (column >= kBand || first + column >= problem_.value_dim) return;
    T query_dot_z = 0;
    for (int w = 0; problem_.normalize && w < kWarps; ++w) query_dot_z += shared_.query_dot_z[w];
    if (first + column == 0) save_denominator(problem_, batch_, head_, 0, query_dot_z);
    const T weight =
        problem_.normalize ? output_weight<T>(problem_, query_dot_z) : T(problem_.scale);
    T out = band_total(column);
    if (has_bonus()) out += own_score_ * shared_.value[first + column];
    out *= weight;
    if (has_state_space()) out = skip_and_gate(out, first + column);
    store_element(problem_.dtype, problem_.out.at(batch_, head_), first + column, out);
  }

  LINATTN_DEVICE T skip_and_gate(T y, int v) const {
    const StateSpace& space = problem_.state_space;
    if (space.skip) y += space.skip_of<T>(head_, v) * shared_.value[v];
    if (!space.gate) return y;
    const T gate = load_element<T>(problem_.dtype, space.gate.at(batch_, head_), v);
    return y * (gate * sigmoid(gate));
  }

  const Problem& problem_;
  Shared& shared_;
  const std::int64_t batch_;
  const std::int64_t row_;  // of the states
  const int head_;
  const bool writes_;
  T query_factor_ = 1;
  T key_factor_ = 1;
  T own_score_ = 0;
  T held_[Layout::kRows][Layout::kColumns] = {};
  int held_first_ = -1;
  int held_top_ = -1;
};

// Each band has a block of its own, unless all of them need z, which only one block may update.
LINATTN_INLINE int blocks_per_state(const Problem& problem) {
  return problem.normalize ? 1 : ceil_div(problem.value_dim, kBand);
}

// Of the output heads that share a value head, the first updates the state, or with a bonus the
// last.
template <class T, class Rule, class Layout>
__global__ void __launch_bounds__(kWarps* kWarp)
    step_kernel(const __grid_constant__ Problem problem) {
  const unsigned blocks = blocks_per_state(problem);
  const unsigned states = problem.heads / problem.value.sharing;  // of a sequence
  const unsigned state = blockIdx.x / blocks;
  const std::int64_t batch = state / states;
  const int first_head = static_cast<int>(state % states) * problem.value.sharing;
  const int first_column = static_cast<int>(blockIdx.x % blocks) * kBand;
  const int end_column = blocks == 1 ? problem.value_dim : first_column + kBand;
  const std::int64_t row = problem.pool.row_of(batch);
  const int writer = problem.bonus ? first_head + problem.value.sharing - 1 : first_head;
  for (int head = first_head; head < first_head + problem.value.sharing; ++head) {
    if (row == Pool::kSkipped || problem.has_zero_output(batch, 0)) {
      const int end = lesser(end_column, problem.value_dim);
      for (int v = first_column + thread_index(); v < end; v += thread_count())
        store_element(problem.dtype, problem.out.at(batch, head), v, T(0));
      continue;
    }
    const bool writes = head == writer && !problem.mask.ignores(batch, 0);
    Step<T, Rule, Layout>(problem, batch, row, head, writes).run(first_column, end_column);
  }
}

template <class T, class Layout>
void launch_in(const Problem& problem, cudaStream_t stream) {
  const std::int64_t states = problem.batch * (problem.heads / problem.value.sharing);
  with_rule(problem, [&]<class Chosen>(Chosen) {
    using Rule = std::conditional_t<Chosen::kErases, Chosen, AdditiveRule>;  // also for Mamba-2
    constexpr std::size_t kShared = sizeof(typename Step<T, Rule, Layout>::Shared);
    launch(step_kernel<T, Rule, Layout>,
           {states * blocks_per_state(problem), kWarps * kWarp, kShared}, stream, problem);
  });
}

template <class T>
void launch_as(const Problem& problem, cudaStream_t stream) {
  (problem.values_first ? launch_in<T, Layout<true>> : launch_in<T, Layout<false>>)(problem,
                                                                                    stream);
}

}  // namespace

void launch_step(const Problem& problem, cudaStream_t stream) {
  (problem.dtype == DType::kFloat64 ? launch_as<double> : launch_as<float>)(problem, stream);
}

}  // namespace linattn::cuda::attention
