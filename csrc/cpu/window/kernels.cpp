// The entry points of one instruction set. The build compiles this file once for each.
#include "cpu/window/kernels.h"

#include "cpu/window/advance.h"
#include "cpu/window/backward.h"
#include "cpu/window/forward.h"
#include "cpu/window/one_token.h"

namespace linattn::cpu::window::LINATTN_ISA {
namespace {

// Calls run.operator()<T>() for the type of the arithmetic.
template <class Run>
void in_arithmetic_of(DType dtype, Run run) {
  const FlushSubnormals flush;
  dtype == DType::kFloat64 ? run.template operator()<double>() : run.template operator()<float>();
}

template <class Worker>
void take_tasks(const Problem& problem, Pass pass, const Tasks& tasks, Queue& queue) {
  Worker worker(problem);
  for (std::int64_t number = 0; take(queue, number);) {
    const typename Worker::OwnTask task(problem, pass, tasks, number);
    const bool is_done =
        pass == Pass::kOutput && is_one_token(problem, task.history().tokens().size());
    if (task.size() > 0 && !is_done) worker.run(task);
  }
}

void run_pass(const Problem& problem, Pass pass, const Tasks& tasks, Queue& queue) {
  in_arithmetic_of(problem.dtype, [&]<class T>() {
    auto* run = take_tasks<Output<T>>;
    if (pass == Pass::kDeltas) run = take_tasks<Deltas<T>>;
    if (pass == Pass::kQueryGrad) run = take_tasks<Gradient<T, false>>;
    if (owns_keys(pass)) run = take_tasks<Gradient<T, true>>;
    run(problem, pass, tasks, queue);
  });
}

template <class T, int kHeads>
void take_tiles(const Problem& problem, bool attends, bool advances, Queue& queue) {
  const HeadTiles tiles(problem);
  OneToken<T, kHeads> worker(problem);
  for (std::int64_t task = 0; take(queue, task);) {
    const HeadTiles::Tile tile = tiles[task];
    const History history(problem.layout, tile.sequence);
    if (attends && history.tokens().size() == 1) worker.attend(history, tile.first, tile.count);
    if (advances) advance_rows<T>(problem, history, tile.sequence, tile.first);
  }
}

void run_one_token(const Problem& problem, bool attends, bool advances, Queue& queue) {
  const FlushSubnormals flush;
  const int size = HeadTiles(problem).size;
  auto* run = problem.dtype == DType::kFloat64 ? take_tiles<double, 1> : take_tiles<float, 1>;
  if (size > 1) run = size == 2 ? take_tiles<float, 2> : take_tiles<float, 4>;
  run(problem, attends, advances, queue);
}

void run_gather(const Gather& gather, const Blocks& blocks, Queue& queue) {
  in_arithmetic_of(gather.dtype, [&]<class T>() {
    const auto move = [&](Row from, Row to, int width) {
      if (!gather.backward) return copy<T>(from, width, to);
      alignas(kVectorBytes) T scratch[kMaxWidth];
      read(from, width, scratch);
      add<T>(scratch, 1, width, to);
    };
    for (std::int64_t number = 0; take(queue, number);) {
      const GatherTask task(gather, blocks, number);
      task.note_length();
      for (std::int64_t row = task.rows().begin; row < task.rows().end; ++row) {
        task.note_row(row);
        task.move_row(row, move);
      }
    }
  });
}

}  // namespace

extern const Kernels kKernels{run_pass, run_one_token, run_gather};

}  // namespace linattn::cpu::window::LINATTN_ISA
