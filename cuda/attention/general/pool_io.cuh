// A step's state in the general kernel: from its row of the pool, and to its slot and its snapshot.
#pragma once

#include "cuda/attention/state.cuh"

namespace linattn::cuda::attention {

// The whole block calls each member.
template <class T>
class PoolIo {
 public:
  LINATTN_DEVICE PoolIo(const Work& work, const Task& task, const State<T>& state)
      : work_(work), problem_(work.problem), task_(task), state_(state) {}

  // Into a state of zeros. It ends with a barrier.
  LINATTN_DEVICE void load() const {
    const PoolWork& pool = work_.pool;
    const StateSource source =
        pool.source_of(problem_, task_.sequence, initial_row(problem_, task_.sequence));
    for_each_element(
        pool.first_state(problem_, source, kKv, task_.head),
        pool.first_state(problem_, source, kZ, task_.head),
        [&](T& own, std::byte* row, int c) { own = load_element<T>(problem_.pool_dtype, row, c); });
    __syncthreads();
  }

  // To a row of the pool, unless that is kNoRow. It starts after a barrier.
  LINATTN_DEVICE void store(std::int64_t to) const {
    for_each_element(
        HeadState::owned_in(problem_.final.kv, to, task_.head),
        HeadState::owned_in(problem_.final.z, to, task_.head),
        [&](T own, std::byte* row, int c) { store_element(problem_.pool_dtype, row, c, own); });
  }

 private:
  // Calls visit(the block's element, row, column). A warp's lanes lie along a row of the pool.
  template <class Visit>
  LINATTN_DEVICE void for_each_element(HeadState kv, HeadState z, Visit visit) const {
    const bool values_first = problem_.values_first;
    const int rows = !kv ? 0 : values_first ? problem_.value_dim : problem_.key_dim;
    const int columns = values_first ? problem_.key_dim : problem_.value_dim;
#pragma unroll 1
    for (int c = reread::lane(); c < columns; c += kWarp) {
#pragma unroll 4
      for (int r = reread::warp(); r < rows; r += warp_count())
        visit(state_(values_first ? c : r, values_first ? r : c), kv.data + r * kv.row_stride, c);
    }
#pragma unroll 1
    for (int k = reread::thread_index(); z && k < problem_.key_dim; k += thread_count())
      visit(state_.z[k], z.data, k);
  }

  const Work& work_;
  const Problem& problem_;
  const Task& task_;
  const State<T>& state_;
};

}  // namespace linattn::cuda::attention
