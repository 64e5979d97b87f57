// Moves a block's state between its scratch memory and the caller's tensors or the segment sums.
#pragma once

#include "cuda/attention/roles.cuh"

namespace linattn::cuda::attention {

// (S, z), or its gradient in a reverse sweep. The whole block calls each member.
template <class T>
struct State {
  T* kv;
  int key_stride;
  int value_stride;
  T* z;

  LINATTN_DEVICE T& operator()(int k, int v) const { return kv[k * key_stride + v * value_stride]; }

  // Sets the K x V elements that the route starts from, and ends with a barrier.
  LINATTN_DEVICE void start(const Work& work, const Route& route) const {
    const Problem& problem = work.problem;
    const Origin from = origin_of(problem, work.plan, route);
    const int head = route.task.head;
    for (int k = warp(); k < problem.key_dim; k += warp_count()) {
      const T* row = from.state.kv ? from.state.kv.at<T>(from.row, head, k) : nullptr;
      for (int v = lane(); v < problem.value_dim; v += kWarp) (*this)(k, v) = row ? row[v] : 0;
      if (lane() == 0) z[k] = from.state.z ? from.state.z.at<T>(from.row, head)[k] : 0;
    }
    __syncthreads();
    if (from.uncentred) shift(problem, route, 1);
  }

  // Stores what the route ends with. It starts with a barrier.
  LINATTN_DEVICE void finish(const Work& work, const Route& route) const {
    const Problem& problem = work.problem;
    const Task& task = route.task;
    __syncthreads();
    if (route.target >= 0) {
      store(problem, work.plan.states, route.target, task.head);
    } else if (route.sweep == Sweep::kReverse) {
      if (problem.centre) shift(problem, route, -1);
      store(problem, problem.grad.initial, task.sequence, task.head);
    } else {
      store(problem, problem.final, task.sequence, task.head);
      if (problem.centre) store_mean_value(problem, problem.centre.at<T>(task.sequence, task.head));
    }
  }

  // Stores the state at a checkpoint, or takes the product with the one there. It starts and ends
  // with a barrier.
  LINATTN_DEVICE void checkpoint(const Work& work, const Route& route, std::int64_t entry) const {
    const Problem& problem = work.problem;
    const StateRows& checkpoints = work.plan.states;
    const int head = route.task.head;
    __syncthreads();
    if (route.sweep == work.plan.first_gradient_sweep) {
      store(problem, checkpoints, entry, head);
    } else {
      for (int k = warp(); k < problem.key_dim; k += warp_count()) {
        const T* other = checkpoints.kv.at<T>(entry, head, k);
        T product = lane() == 0 ? z[k] * checkpoints.z.at<T>(entry, head)[k] : 0;
        for (int v = lane(); v < problem.value_dim; v += kWarp) product += (*this)(k, v) * other[v];
        product = sum_lanes(product);
        if (lane() == 0) work.plan.decays.at<T>(entry, head)[k] = product;
      }
    }
    __syncthreads();
  }

  // Whether finish() has anything to store. Of the two reverse roles, only kKeyGrad has z.
  LINATTN_DEVICE static bool is_wanted(const Problem& problem, const Route& route, Role role) {
    if (route.target >= 0) return true;
    if (!route.task.is_last(route.sweep)) return false;
    if (role == Role::kOutput) return problem.final.kv || problem.centre;
    return role == Role::kKeyGrad && problem.grad.initial.kv;
  }

 private:
  // Into (sign 1) or out of (sign -1) the terms of centred values: S - z c^T, and dz + dS c.
  LINATTN_DEVICE void shift(const Problem& problem, const Route& route, T sign) const {
    const T* centre = problem.centre.at<T>(route.task.sequence, route.task.head);
    for (int k = warp(); k < problem.key_dim; k += warp_count()) {
      T along = 0;
      for (int v = lane(); v < problem.value_dim; v += kWarp) {
        if (route.sweep == Sweep::kForward) (*this)(k, v) -= sign * z[k] * centre[v];
        along += (*this)(k, v) * centre[v];
      }
      if (route.sweep == Sweep::kForward) continue;
      along = sum_lanes(along);
      if (lane() == 0) z[k] += sign * along;
    }
    __syncthreads();
  }

  LINATTN_DEVICE void store(const Problem& problem, const StateRows& to, std::int64_t row,
                            int head) const {
    if (!to.kv.owned_by(head)) return;
    for (int k = warp(); k < problem.key_dim; k += warp_count()) {
      T* values = to.kv.at<T>(row, head, k);
      for (int v = lane(); v < problem.value_dim; v += kWarp) values[v] = (*this)(k, v);
      if (lane() == 0 && to.z) to.z.at<T>(row, head)[k] = z[k];
    }
  }

  // The mean of the values in the state, weighted by their keys; zeros if it is empty.
  LINATTN_DEVICE void store_mean_value(const Problem& problem, T* mean) const {
    for (int v = thread_index(); v < problem.value_dim; v += thread_count()) {
      T sum = 0;
      T total = 0;
      for (int k = 0; k < problem.key_dim; ++k) {
        const T sign = z[k] < 0 ? -1 : 1;
        sum += sign * (*this)(k, v);
        total += sign * z[k];
      }
      mean[v] = total == 0 ? 0 : sum / total;
    }
  }
};

}  // namespace linattn::cuda::attention
