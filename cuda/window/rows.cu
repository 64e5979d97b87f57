// The kernels that only move or reduce rows. A team of eight lanes takes each row.
#include "cuda/tiles/fragments.cuh"
#include "cuda/tiles/row_team.cuh"
#include "cuda/window/launchers.h"
#include "window/advance.h"
#include "window/mix.h"

namespace linattn::cuda::window {
namespace {

constexpr int kRowsPerBlock = 4 * kPanelRows;
constexpr int kAtOnce = 4;  // packs that a lane has in flight

template <class T>
LINATTN_DEVICE GlobalRow<T> packs_of(Row row, int width) {
  return {row.data, row.data == nullptr ? 0 : width, row.dtype};
}

// Whether a row can be moved 16 bytes at a time, whatever its dtype.
LINATTN_DEVICE bool is_whole_packs(Row row, int width) {
  return (reinterpret_cast<std::uintptr_t>(row.data) | width * size_of(row.dtype)) % kPackBytes ==
         0;
}

// Calls visit(p, pack p of a, pack p of b) for this lane's packs of two rows.
template <class T, class Visit>
LINATTN_DEVICE void for_each_pair(Row a, Row b, int width, Visit visit) {
  for (int first = RowTeam::mine().lane; first * Pack<T>::kSize < width;
       first += kAtOnce * kTeamLanes) {
    Pack<T> of_a[kAtOnce];
    Pack<T> of_b[kAtOnce];
    packs_of<T>(a, width).load(first, kTeamLanes, of_a);
    packs_of<T>(b, width).load(first, kTeamLanes, of_b);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) visit(first + i * kTeamLanes, of_a[i], of_b[i]);
  }
}

template <DType kDType>
LINATTN_DEVICE float dot_halves(Row a, Row b, int width) {
  const auto* left = reinterpret_cast<const Halves<kDType>*>(a.data);
  const auto* right = reinterpret_cast<const Halves<kDType>*>(b.data);
  float sum = 0;
#pragma unroll 2
  for (int i = RowTeam::mine().lane; i * kPerLane < width; i += kTeamLanes)
    sum += dot(Halves<kDType>(left[i]), Halves<kDType>(right[i]));
  return sum;
}

// This lane's share of a . b, for two rows of the call's dtype.
template <class T>
LINATTN_DEVICE T dot_share(Row a, Row b, int width) {
  if (sizeof(T) == 4 && size_of(a.dtype) == 2 && width % kPerLane == 0) {
    return a.dtype == DType::kBFloat16 ? dot_halves<DType::kBFloat16>(a, b, width)
                                       : dot_halves<DType::kFloat16>(a, b, width);
  }
  Pack<T> sum{};
  for_each_pair<T>(a, b, width, [&](int /*p*/, Pack<T> x, Pack<T> y) { sum += x * y; });
  return sum.sum();
}

template <class T>
__global__ void __launch_bounds__(kPanelThreads)
    deltas_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Tasks tasks) {
  const Task<false> task(problem, Pass::kDeltas, tasks, blockIdx.x);
  const RowTeam team = RowTeam::mine();
  for (int first = 0; first < task.size(); first += kPanelRows) {
    const int own = lesser(first + team.row, task.size() - 1);
    const std::int64_t token = task.token(own);
    const auto dot_with = [&](const Rows& rows) {
      return dot_share<T>(task.own_row(Operand::kValues, own),
                          {task.of_query(rows, task.head(), token), problem.dtype},
                          problem.value.width);
    };
    const Mix<T> mix = *task.of_query<Mix<T>>(problem.mixes, task.head(), token);
    const T near_terms = dot_with(problem.near);
    const T far_terms = problem.far ? dot_with(problem.far) : 0;
    const T near_dot = sum_lanes<kTeamLanes>(near_terms);
    const T far_dot = sum_lanes<kTeamLanes>(far_terms);
    if (team.lane == 0 && own == first + team.row)
      mix.save_deltas(problem, task.history().batch(), task.head(), token, near_dot, far_dot);
  }
}

template <class T>
LINATTN_DEVICE void move(Row from, Row to, int width, bool adds) {
  if (!adds && from.dtype == to.dtype && is_whole_packs(from, width) && is_whole_packs(to, width)) {
    // The same bytes, as numbers of T.
    width = width * size_of(to.dtype) / int{sizeof(T)};
    from.dtype = to.dtype = sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;
  }
  for_each_pair<T>(from, adds ? to : Row{nullptr, to.dtype}, width,
                   [&](int p, Pack<T> x, Pack<T> before) {
                     packs_of<T>(to, width).store(p, adds ? x + before : x);
                   });
}

template <class T>
__global__ void __launch_bounds__(kPanelThreads)
    gather_kernel(const __grid_constant__ Gather gather, const __grid_constant__ Blocks blocks) {
  const GatherTask task(gather, blocks, blockIdx.x);
  const RowTeam team = RowTeam::mine();
  if (thread_index() == 0) task.note_length();
  for (std::int64_t row = task.rows().begin + team.row; row < task.rows().end; row += kPanelRows) {
    if (team.lane == 0) task.note_row(row);
    task.move_row(row,
                  [&](Row from, Row to, int width) { move<T>(from, to, width, gather.backward); });
  }
}

// Moves rows of a state up, in batches whose rows are all read before any is written.
template <class T>
LINATTN_DEVICE void move_up(const Advance& advance, const HistoryRows& rows, int head) {
  const RowTeam team = RowTeam::mine();
  constexpr int kBatch = kRowsPerBlock / kPanelRows;
  constexpr int kPacks = 2;
  for (std::int64_t top = advance.moved.begin; top < advance.moved.end; top += kRowsPerBlock) {
    const auto moved = [&](int n, std::int64_t up) {
      const std::int64_t row = top + n * kPanelRows + team.row;
      std::byte* data =
          row < advance.moved.end ? rows.state.at(advance.slot, head, row - up) : nullptr;
      return packs_of<T>({data, rows.state_dtype}, rows.width);
    };
    for (int first = 0; first * Pack<T>::kSize < rows.width; first += kPacks * kTeamLanes) {
      Pack<T> held[kBatch][kPacks];
#pragma unroll
      for (int n = 0; n < kBatch; ++n) moved(n, 0).load(first + team.lane, kTeamLanes, held[n]);
      __syncthreads();
#pragma unroll
      for (int n = 0; n < kBatch * kPacks; ++n)
        moved(n / kPacks, advance.shift)
            .store(first + team.lane + n % kPacks * kTeamLanes, held[n / kPacks][n % kPacks]);
    }
  }
}

// A block takes the keys or the values of one head.
template <class T>
__global__ void __launch_bounds__(kPanelThreads, 4)
    advance_kernel(const __grid_constant__ Problem problem) {
  const unsigned value_heads = problem.heads / problem.group();
  const HistoryRows& rows = blockIdx.x % 2 == 0 ? problem.key : problem.value;
  const int head = static_cast<int>(blockIdx.x / 2 % value_heads) * problem.group();
  if (!rows.state.owned_by(head)) return;
  const std::int64_t sequence = blockIdx.x / 2 / value_heads;
  const History history(problem.layout, sequence);
#pragma unroll 1
  for (int turn = 0; turn < Advance::kStates; ++turn) {
    const Advance advance(problem, history, sequence, turn);
    move_up<T>(advance, rows, head);
    for (std::int64_t n = RowTeam::mine().row; n < advance.writes(); n += kPanelRows) {
      const Advance::Write write = advance.write(rows, head, n);
      move<T>(write.from, write.to, rows.width, false);
    }
    __syncthreads();  // the next state may overwrite what this one has read
  }
}

__global__ void __launch_bounds__(kPanelThreads)
    lengths_kernel(const __grid_constant__ Problem problem) {
  const std::int64_t sequence = std::int64_t{blockIdx.x} * kPanelThreads + thread_index();
  if (sequence < problem.layout.sequences.count) advance_lengths(problem, sequence);
}

}  // namespace

void launch_deltas(const Problem& problem, cudaStream_t stream) {
  const Tasks tasks(problem, Pass::kDeltas, kRowsPerBlock);
  launch(problem.dtype == DType::kFloat64 ? deltas_kernel<double> : deltas_kernel<float>,
         {tasks.count(problem), kPanelThreads}, stream, problem, tasks);
}

void launch_gather(const Gather& gather, cudaStream_t stream) {
  const Blocks blocks = gather.blocks(kRowsPerBlock);
  launch(gather.dtype == DType::kFloat64 ? gather_kernel<double> : gather_kernel<float>,
         {gather.task_count(blocks), kPanelThreads}, stream, gather, blocks);
}

void launch_advance(const Problem& problem, cudaStream_t stream) {
  const std::int64_t sequences = problem.layout.sequences.count;
  launch(problem.dtype == DType::kFloat64 ? advance_kernel<double> : advance_kernel<float>,
         {2 * sequences * (problem.heads / problem.group()), kPanelThreads}, stream, problem);
  launch(lengths_kernel, {ceil_div<std::int64_t>(sequences, kPanelThreads), kPanelThreads}, stream,
         problem);
}

}  // namespace linattn::cuda::window
