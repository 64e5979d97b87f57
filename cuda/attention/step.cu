// The decode step: one pass over the caller's state, which writes it and reads it.
#include "attention/normalizer.h"
#include "attention/rules.h"
#include "cuda/attention/features.cuh"

namespace linattn::cuda::attention {
namespace {

constexpr int kWarps = 8;
constexpr int kColumnsPerLane = 4;
constexpr int kBand = kColumnsPerLane * kWarp;

// A block takes a value head. Its warps share out the state's rows, a band of columns at a time.
template <class T>
class Step {
 public:
  struct Shared {
    T query[kMaxDim];
    T key[kMaxDim];
    T value[kMaxDim];
    DecayFactor<T> decays[kMaxDim];
    T sums[kWarps][kBand];
    T query_dot_z[kWarps];
  };

  LINATTN_DEVICE Step(const Problem& problem, std::int64_t batch, int head, bool writes)
      : problem_(problem),
        shared_(*reinterpret_cast<Shared*>(ptx::shared_memory())),
        batch_(batch),
        head_(head),
        writes_(writes),
        decays_(writes && problem.log_decay) {}

  LINATTN_DEVICE void run() {
    load_token();
    __syncthreads();
    if (problem_.normalize) update_z();
    for (int first = 0; first < problem_.value_dim; first += kBand) {
      with_rule(problem_, [&](auto rule) {
        if constexpr (decltype(rule)::kErases) {
          if (writes_) erase_band(first, rule);
        }
      });
      sweep_band(first, writes_, [&](int k) { return shared_.query[k]; });
      __syncthreads();
      store_band(first);
      __syncthreads();
    }
  }

 private:
  LINATTN_DEVICE void load_token() {
    const auto read = [&](const Rows& rows, FeatureMap map, int width, T* to) {
      read_features(problem_.dtype, map, rows.at(batch_, head_), width, to);
    };
    if (warp() == 0) read(problem_.query, problem_.feature_map, problem_.key_dim, shared_.query);
    if (!writes_) return;
    if (warp() == 1) read(problem_.key, problem_.feature_map, problem_.key_dim, shared_.key);
    if (warp() == 2) read(problem_.value, FeatureMap::kIdentity, problem_.value_dim, shared_.value);
    const auto log_decay = problem_.log_decay_of<T>(batch_, head_);
    for (int k = thread_index(); decays_ && k < problem_.key_dim; k += thread_count()) {
      shared_.decays[k] = decay_factor(log_decay(0, problem_.log_decay.width == 1 ? 0 : k));
    }
  }

  LINATTN_DEVICE T updated(T before, T added, int k) const {
    return decays_ ? shared_.decays[k](before, added) : before + added;
  }

  LINATTN_DEVICE T band_total(int column) const {
    T total = 0;
    for (int w = 0; w < kWarps; ++w) total += shared_.sums[w][column];
    return total;
  }

  // Turns v into what the rule writes, which takes a pass over the band of its own.
  template <class Rule>
  LINATTN_DEVICE void erase_band(int first, Rule /*rule*/) {
    sweep_band(first, false, [&](int k) { return updated(shared_.key[k], 0, k); });
    __syncthreads();
    if (const int v = first + thread_index(); thread_index() < kBand && v < problem_.value_dim) {
      const auto write = Rule::template write<T>(problem_, batch_, head_);
      shared_.value[v] = write(shared_.value[v], band_total(thread_index()));
    }
    __syncthreads();
  }

  LINATTN_DEVICE void update_z() {
    T* z = problem_.final.z.at<T>(batch_, head_);
    T sum = 0;
    for (int k = thread_index(); k < problem_.key_dim; k += thread_count()) {
      if (writes_) z[k] = updated(z[k], shared_.key[k], k);
      sum += shared_.query[k] * z[k];
    }
    sum = sum_lanes(sum);
    if (lane() == 0) shared_.query_dot_z[warp()] = sum;
  }

  // Sums reader(k) S[k], after the token has written if `writes`. It loads several rows before it
  // stores any, since the compiler must assume that they overlap.
  template <class Reader>
  LINATTN_DEVICE void sweep_band(int first, bool writes, Reader reader) {
    constexpr int kRows = 4;
    std::byte* state = problem_.final.kv.at(batch_, head_);
    T sums[kColumnsPerLane] = {};
    for (int top = warp() * kRows; top < problem_.key_dim; top += kWarps * kRows) {
      T held[kRows][kColumnsPerLane];
      const auto for_each_element = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < kRows * kColumnsPerLane; ++i) {
          const int r = i / kColumnsPerLane;
          const int c = i % kColumnsPerLane;
          const int k = top + r;
          const int v = first + c * kWarp + lane();
          if (k >= problem_.key_dim || v >= problem_.value_dim) continue;
          visit(reinterpret_cast<T*>(state + k * problem_.final.kv.row_stride)[v], held[r][c],
                sums[c], k, v);
        }
      };
      for_each_element([](const T& stored, T& x, T&, int, int) { x = stored; });
      for_each_element([&](T& stored, T& x, T& sum, int k, int v) {
        if (writes) stored = x = updated(x, shared_.key[k] * shared_.value[v], k);
        sum += reader(k) * x;
      });
    }
#pragma unroll
    for (int c = 0; c < kColumnsPerLane; ++c) shared_.sums[warp()][c * kWarp + lane()] = sums[c];
  }

  LINATTN_DEVICE void store_band(int first) {
    const int column = thread_index();
    if (column >= kBand || first + column >= problem_.value_dim) return;
    T query_dot_z = 0;
    for (int w = 0; problem_.normalize && w < kWarps; ++w) query_dot_z += shared_.query_dot_z[w];
    const T weight =
        problem_.normalize ? output_weight<T>(problem_, query_dot_z) : T(problem_.scale);
    store_element(problem_.dtype, problem_.out.at(batch_, head_), first + column,
                  band_total(column) * weight);
  }

  const Problem& problem_;
  Shared& shared_;
  const std::int64_t batch_;
  const int head_;
  const bool writes_;
  const bool decays_;
};

// Of the output heads that share a value head, the first updates the state.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarp)
    step_kernel(const __grid_constant__ Problem problem) {
  const int sharing = problem.value.sharing;
  const std::int64_t batch = std::int64_t{blockIdx.x} * sharing / problem.heads;
  const int first = static_cast<int>(std::int64_t{blockIdx.x} * sharing % problem.heads);
  for (int head = first; head < first + sharing; ++head) {
    Step<T>(problem, batch, head, head == first && !problem.mask.ignores(batch, 0)).run();
  }
}

template <class T>
void launch_as(const Problem& problem, cudaStream_t stream) {
  const std::int64_t states = problem.batch * (problem.heads / problem.value.sharing);
  launch(step_kernel<T>, {states, kWarps * kWarp, sizeof(typename Step<T>::Shared)}, stream,
         problem);
}

}  // namespace

void launch_step(const Problem& problem, cudaStream_t stream) {
  (problem.dtype == DType::kFloat64 ? launch_as<double> : launch_as<float>)(problem, stream);
}

}  // namespace linattn::cuda::attention
