#include "fiber.h"

// NOLINTBEGIN(bugprone-reserved-identifier): these are null unless the program has that sanitizer
extern "C" {
#pragma GCC visibility push(default)
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** save, const void* bottom,
                                                  std::size_t size);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* saved, const void** bottom,
                                                   std::size_t* size);
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_release(void* address);
[[gnu::weak]] void __tsan_acquire(void* address);
#pragma GCC visibility pop
}
// NOLINTEND(bugprone-reserved-identifier)

// swapcontext makes a system call, and every warp-wide instruction costs 32 switches. It ends in a
// jump, because the processor predicts that a `ret` goes to where this lane stops, while the next
// lane resumes one stop earlier.
asm(R"(
  .pushsection .text
  .globl linattn_swap_stacks
  .hidden linattn_swap_stacks
linattn_swap_stacks:
  .irp saved, rbx, rbp, r12, r13, r14, r15
  push %\saved
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp saved, r15, r14, r13, r12, rbp, rbx
  pop %\saved
  .endr
  pop %rax
  jmp *%rax
  .popsection
)");

namespace linattn::emulator {
namespace {

constexpr int kSavedRegisters = 6;
constexpr std::size_t kStackBytes = 128 << 10;
constexpr unsigned kWithoutOrdering = 1;

Fiber* last_running = nullptr;

}  // namespace

Fiber::Fiber() {
  if (__tsan_get_current_fiber != nullptr) sanitizer_fiber_ = __tsan_get_current_fiber();
}

Fiber::Fiber(void (*entry)())
    : memory_(kStackBytes), stack_bottom_(memory_.data()), stack_size_(kStackBytes) {
  // Staggered, or the tops of all stacks would compete for the same few cache sets.
  static std::size_t count = 0;
  auto* top = reinterpret_cast<void**>(memory_.data() + kStackBytes - count++ % 64 * 448);
  top[-2] = reinterpret_cast<void*>(entry);  // which then finds the stack as after a call
  stack_pointer_ = static_cast<void*>(top - 2 - kSavedRegisters);
  if (__tsan_create_fiber != nullptr) sanitizer_fiber_ = __tsan_create_fiber(0);
}

bool Fiber::has_sanitizer() {
  return __sanitizer_start_switch_fiber != nullptr || __tsan_switch_to_fiber != nullptr;
}

void Fiber::switch_under_sanitizer(Fiber& next) {
  void* saved = nullptr;
  last_running = this;
  if (__sanitizer_start_switch_fiber != nullptr) {
    __sanitizer_start_switch_fiber(&saved, next.stack_bottom_, next.stack_size_);
  }
  if (__tsan_switch_to_fiber != nullptr)
    __tsan_switch_to_fiber(next.sanitizer_fiber_, kWithoutOrdering);
  linattn_swap_stacks(&stack_pointer_, next.stack_pointer_);
  if (__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(saved, &last_running->stack_bottom_,
                                    &last_running->stack_size_);
  }
}

void Fiber::entered() {
  if (__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(nullptr, &last_running->stack_bottom_,
                                    &last_running->stack_size_);
  }
}

void release(void* address) {
  if (__tsan_release != nullptr) __tsan_release(address);
}

void acquire(void* address) {
  if (__tsan_acquire != nullptr) __tsan_acquire(address);
}

}  // namespace linattn::emulator
