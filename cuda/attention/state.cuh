// A block's state in its scratch memory: how it starts, how its centre moves, and how it ends.
#pragma once

#include "attention/centre.h"
#include "cuda/attention/features.cuh"
#include "cuda/attention/roles.cuh"

namespace linattn::cuda::attention {

// (S, z), or its gradient in a reverse sweep. The whole block calls each member. None of this is
// hot, and unrolling its loops would take most of the time to compile a kernel.
template <class T>
struct State {
  T* kv;
  int key_stride;
  int value_stride;
  T* z;
  T* centre;  // [V]; see attention/centre.h
  // While a centre is chosen:
  T* survival;  // [K]
  T* norms;     // [Sample::kMaxSize]

  LINATTN_DEVICE T& operator()(int k, int v) const { return kv[k * key_stride + v * value_stride]; }

  // Sets the K x V elements that the route starts from, and the centre. It ends with a barrier.
  LINATTN_DEVICE void start(const Work& work, const Route& route) const {
    const Problem& problem = work.problem;
    const Origin from = origin_of(problem, work.plan, route);
    const int head = route.task.head;
    const std::byte* rows = from.state.kv ? from.state.kv.at(from.row, head) : nullptr;
#pragma unroll 1
    for (int v = reread::lane(); v < problem.value_dim; v += kWarp) {
#pragma unroll 8
      for (int k = reread::warp(); k < problem.key_dim; k += warp_count())
        (*this)(k, v) =
            rows ? reinterpret_cast<const T*>(rows + k * from.state.kv.row_stride)[v] : 0;
    }
    const T* from_z = from.state.z ? from.state.z.at<T>(from.row, head) : nullptr;
    for_each_index(problem.key_dim, [&](int k) { z[k] = from_z ? from_z[k] : 0; });
    const T* first = first_centre<T>(problem, work.plan, route);
    const bool uncentred = rows != nullptr && must_centre(problem, route);
    set_centre(problem, uncentred ? nullptr : first);
    __syncthreads();
    if (uncentred) move_centre(problem, route.sweep, first);
  }

  // Moves to the span's centre, which a forward sweep chooses. It starts and ends with a barrier.
  LINATTN_DEVICE void enter(const Work& work, const Route& route, Sweep sweep,
                            const Span& span) const {
    T* stored = stored_centre<T>(work.plan, route, span);
    __syncthreads();
    if (sweep == Sweep::kForward) choose_centre(work.problem, route.task, span, stored);
    move_centre(work.problem, sweep, stored);
  }

  // A span's centre, from a state that is complete after the first barrier in here. Thread v writes
  // column v of `to`, modulo the block's size, and so may read it at once.
  LINATTN_DEVICE void choose_centre(const Problem& problem, const Task& task, const Span& span,
                                    T* to) const {
    T survives = 1;
#pragma unroll 1
    for (int k = reread::warp(); k < problem.key_dim; k += warp_count()) {
      if (problem.log_decay.width > 1 || (problem.log_decay && k == reread::warp())) {
        const int channel = problem.log_decay.width > 1 ? k : 0;
        survives =
            decay_of(log_survival<T>(total_log_decay<T>(problem, task, span.tokens, channel)));
      }
      if (reread::lane() == 0) survival[k] = survives;
    }
    __syncthreads();

    CentreWeights<T> weights;  // which every warp finds for itself
    const std::byte* first_key = problem.key.at(task.batch, task.head, span.tokens.begin);
    const bool has_key = !problem.mask.ignores(task.batch, span.tokens.begin);
#pragma unroll 1
    for (int k = reread::lane(); k < problem.key_dim; k += kWarp) {
      const T key =
          feature(problem.feature_map, load_element<T>(problem.dtype, first_key, k), T(1));
      weights.add_channel(z[k], has_key ? key : 0, survival[k]);
    }
    weights = {sum_lanes(weights.kept), sum_lanes(weights.total)};
    if (weights.needs_sample()) store_sample_mean(problem, task, Sample(problem, task, span), to);
    for_each_index(problem.value_dim, [&](int v) {
      const T rows = sum_of(problem.key_dim, [&](int k) {
        return weights.row_weight(z[k], survival[k]) * (*this)(k, v);
      });
      const T mean = weights.centre(rows, centre[v], weights.needs_sample() ? to[v] : 0);
      // Tensor cores round v - c. With c in v's own dtype that is exact wherever the two are close.
      // The mean of a state that the caller made may be beyond float16.
      to[v] = magnitude(mean) < T(6e4) ? rounded_to(problem.dtype, mean) : mean;
    });
  }

  // Stores what the route ends with. It starts with a barrier.
  LINATTN_DEVICE void finish(const Work& work, const Route& route, Role role) const {
    const Problem& problem = work.problem;
    const Task& task = route.task;
    const bool sums = route.target >= 0;
    __syncthreads();
    if (role == Role::kKeyGrad && must_uncentre(problem, route))
      move_centre(problem, Sweep::kReverse, nullptr);
    if (sums && moves_centre(problem)) {
      T* stored = work.plan.sum_centres.at<T>(route.target, task.head);
      for_each_index(problem.value_dim, [&](int v) { stored[v] = centre[v]; });
    }
    const StateRows& callers = role == Role::kKeyGrad ? problem.grad.initial : problem.final;
    store(problem, sums ? work.plan.states : callers, sums ? route.target : task.sequence,
          task.head);
    if (role == Role::kOutput && !sums && problem.centre)
      store_mean_value(problem, problem.centre.at<T>(task.sequence, task.head));
  }

  // Whether finish() has anything to store. Of the two reverse roles, only kKeyGrad has z.
  LINATTN_DEVICE static bool is_wanted(const Problem& problem, const Route& route, Role role) {
    if (role != Role::kOutput && role != Role::kKeyGrad) return false;
    if (route.target >= 0) return true;
    if (!route.task.is_last(route.sweep)) return false;
    return role == Role::kOutput ? problem.final.kv || problem.centre
                                 : bool(problem.grad.initial.kv);
  }

  LINATTN_DEVICE void store(const Problem& problem, const StateRows& to, std::int64_t row,
                            int head) const {
    if (!to.kv.owned_by(head)) return;
    std::byte* rows = to.kv.at(row, head);
#pragma unroll 1
    for (int v = reread::lane(); v < problem.value_dim; v += kWarp) {
#pragma unroll 4
      for (int k = reread::warp(); k < problem.key_dim; k += warp_count())
        reinterpret_cast<T*>(rows + k * to.kv.row_stride)[v] = (*this)(k, v);
    }
    if (to.z) for_each_index(problem.key_dim, [&](int k) { to.z.at<T>(row, head)[k] = z[k]; });
  }

 private:
  template <class Visit>
  LINATTN_DEVICE static void for_each_index(int count, Visit visit) {
#pragma unroll 1
    for (int i = reread::thread_index(); i < count; i += thread_count()) visit(i);
  }

  template <class Term>
  LINATTN_DEVICE static T sum_of(int count, Term term) {
    T sum = 0;
#pragma unroll 4
    for (int i = 0; i < count; ++i) sum += term(i);
    return sum;
  }

  // For a state that is already shifted by `to`. Null stands for zero.
  LINATTN_DEVICE void set_centre(const Problem& problem, const T* to) const {
    for_each_index(problem.value_dim, [&](int v) { centre[v] = to ? to[v] : 0; });
  }

  // Shifts S, or in reverse dz. Meanwhile `centre` holds the change. It starts after a barrier and
  // ends with one.
  LINATTN_DEVICE void move_centre(const Problem& problem, Sweep sweep, const T* to) const {
    for_each_index(problem.value_dim, [&](int v) {
      const T change = centre[v] = (to ? to[v] : 0) - centre[v];
#pragma unroll 4
      for (int k = 0; sweep == Sweep::kForward && k < problem.key_dim; ++k)
        (*this)(k, v) -= z[k] * change;
    });
    if (sweep == Sweep::kReverse) {
      __syncthreads();
#pragma unroll 1
      for (int k = reread::warp(); k < problem.key_dim; k += warp_count()) {
        T shift = 0;
#pragma unroll 1
        for (int v = reread::lane(); v < problem.value_dim; v += kWarp)
          shift += (*this)(k, v) * centre[v];
        shift = sum_lanes(shift);
        if (reread::lane() == 0) z[k] += shift;
      }
      __syncthreads();
    }
    set_centre(problem, to);
    __syncthreads();
  }

  LINATTN_DEVICE void store_sample_mean(const Problem& problem, const Task& task,
                                        const Sample& sample, T* mean) const {
    const std::byte* values = problem.value.at(task.batch, task.head);
    const auto value = [&](int i, int v) {
      return load_element<T>(problem.dtype, values + sample.token(i) * problem.value.row_stride, v);
    };
    // Four threads to a token.
#pragma unroll 1
    for (int i = reread::thread_index() / 4; i < Sample::kMaxSize; i += thread_count() / 4) {
      const bool live = i < sample.size() && !problem.mask.ignores(task.batch, sample.token(i));
      const int count = live ? (problem.value_dim + 3 - reread::lane() % 4) / 4 : 0;
      const T norm = sum_lanes<4>(
          sum_of(count, [&](int n) { return magnitude(value(i, 4 * n + reread::lane() % 4)); }));
      if (reread::lane() % 4 == 0) norms[i] = live ? norm : T(NAN);
    }
    __syncthreads();
    const std::uint32_t members = sample.members(norms);
    const T count = sum_of(sample.size(), [&](int i) { return T(members >> i & 1); });
    for_each_index(problem.value_dim, [&](int v) {
      mean[v] = sum_of(sample.size(),
                       [&](int i) {
                         const T x = value(i, v);
                         return (members >> i & 1) != 0 ? x : 0;
                       }) /
                greater(count, T(1));
    });
  }

  // The mean of the values in the state, weighted by their keys; zeros if it is empty.
  LINATTN_DEVICE void store_mean_value(const Problem& problem, T* mean) const {
    for_each_index(problem.value_dim, [&](int v) {
      const T total = sum_of(problem.key_dim, [&](int k) { return magnitude(z[k]); });
      const T sum =
          sum_of(problem.key_dim, [&](int k) { return (z[k] < 0 ? -1 : 1) * (*this)(k, v); });
      mean[v] = total == 0 ? 0 : sum / total;
    });
  }
};

}  // namespace linattn::cuda::attention
