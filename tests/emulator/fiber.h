// Threads of execution that take turns on one host thread, and that sanitizers know about.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

// Saves the running stack's pointer, and continues on another stack.
extern "C" void linattn_swap_stacks(void** save, void* load);

namespace linattn::emulator {

class Fiber {
 public:
  Fiber();                          // the caller's own
  explicit Fiber(void (*entry)());  // `entry` first calls entered(), and never returns

  // From this fiber, which is running. To ThreadSanitizer a switch orders nothing.
  void switch_to(Fiber& next) {
    if (sanitized_) {
      switch_under_sanitizer(next);
    } else {
      linattn_swap_stacks(&stack_pointer_, next.stack_pointer_);
    }
  }
  static void entered();

  std::span<const std::byte> stack() const { return memory_; }

 private:
  static bool has_sanitizer();
  void switch_under_sanitizer(Fiber& next);

  bool sanitized_ = has_sanitizer();
  std::vector<std::byte> memory_;
  void* stack_pointer_ = nullptr;
  const void* stack_bottom_ = nullptr;
  std::size_t stack_size_ = 0;
  void* sanitizer_fiber_ = nullptr;
};

// Tells ThreadSanitizer that what precedes a release precedes each later acquire of that address.
void release(void* address);
void acquire(void* address);

}  // namespace linattn::emulator
