#include "ops/devices.h"

#include <ATen/Parallel.h>
#include <c10/util/Exception.h>
#include <torch/csrc/stable/c/shim.h>

#include <exception>
#include <mutex>

namespace linattn::ops {
namespace {

// torch_parallel_for uses torch's own pool. at::parallel_for is inline, and would need OpenMP flags
// here and risk a second OpenMP runtime.
void run_on_torch_threads(int workers, const std::function<void(int)>& work) {
  struct Job {
    const std::function<void(int)>& work;
    std::once_flag failed = {};
    std::exception_ptr error = {};
  } job{work};
  const auto worker = [](std::int64_t begin, std::int64_t end, void* context) {
    Job& shared = *static_cast<Job*>(context);
    try {
      for (std::int64_t w = begin; w < end; ++w) shared.work(static_cast<int>(w));
    } catch (...) {  // which the C interface would reduce to a status
      std::call_once(shared.failed, [&] { shared.error = std::current_exception(); });
    }
  };
  TORCH_CHECK(torch_parallel_for(0, workers, 1, worker, &job) == AOTI_TORCH_SUCCESS,
              "linattn: torch's thread pool failed");
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace

cpu::Threads torch_threads() {
  return {at::in_parallel_region() ? 1 : at::get_num_threads(), run_on_torch_threads};
}

}  // namespace linattn::ops
