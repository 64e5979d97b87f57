#include <ATen/Parallel.h>
#include <sys/mman.h>
#include <torch/csrc/stable/c/shim.h>

#include <exception>
#include <mutex>

#include "cpu/attention/backend.h"
#include "ops/adapter.h"
#include "ops/registration.h"

namespace linattn::ops {
namespace {

// torch_parallel_for uses torch's own pool. at::parallel_for is inline, and would need OpenMP flags
// here and risk a second OpenMP runtime.
void run_on_torch_threads(int workers, const std::function<void()>& work) {
  struct Job {
    const std::function<void()>& work;
    std::once_flag failed = {};
    std::exception_ptr error = {};
  } job{work};
  const auto worker = [](std::int64_t /*begin*/, std::int64_t /*end*/, void* context) {
    Job& shared = *static_cast<Job*>(context);
    try {
      shared.work();
    } catch (...) {  // which the C interface would reduce to a status
      std::call_once(shared.failed, [&] { shared.error = std::current_exception(); });
    }
  };
  TORCH_CHECK(torch_parallel_for(0, workers, 1, worker, &job) == AOTI_TORCH_SUCCESS,
              "linattn: torch's thread pool failed");
  if (job.error) std::rethrow_exception(job.error);
}

cpu::Threads torch_threads() {
  return {at::in_parallel_region() ? 1 : at::get_num_threads(), run_on_torch_threads};
}

// Faulting in a large fresh result 4 KB at a time costs a third of a forward call.
void ask_for_huge_pages([[maybe_unused]] const at::Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  std::size_t bytes = tensor.nbytes();
  if (bytes < 2 * kHugePage) return;
  void* start = tensor.mutable_data_ptr();
  std::align(kHugePage, kHugePage, start, bytes);
  madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // only advice: it may be refused
#endif
}

Results run_cpu(Call call) {
  static constexpr Backend kCpu{
      .attend = [](const Problem& problem,
                   std::byte* /*workspace*/) { cpu::attention::attend(problem, torch_threads()); },
      .step = [](const Problem& problem) { cpu::attention::step(problem, torch_threads()); },
      .will_fill = ask_for_huge_pages};
  return run_on(kCpu, call);
}

}  // namespace

TORCH_LIBRARY_IMPL(linattn, CPU, m) { implement<run_cpu>(m); }

}  // namespace linattn::ops
