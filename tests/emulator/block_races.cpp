// Finds races between the blocks of a launch: a byte of global memory that two blocks access, and
// at least one of them writes.
//
// ThreadSanitizer cannot see those, because the blocks run in turn on the same fibers. But code
// compiled with -fsanitize=thread calls a function before each access to memory, and this file
// defines those functions in place of ThreadSanitizer's runtime. The program must be linked with
// -no-pie, so that an instruction's address fits 32 bits and is the one that addr2line knows, and
// with --wrap for memcpy, memmove and memset.
//
// Like ThreadSanitizer, it misses the copy of a struct that is passed to or returned from a
// function that GCC did not inline.
#include <execinfo.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>
#include <unordered_map>
#include <utility>

#include "emulator.h"

namespace linattn::emulator {
namespace {

// How the first block that accessed a byte used it. Blocks run one after another, so a later block
// races exactly if it writes the byte or the first block wrote it.
struct Use {
  std::uint32_t code = 0;  // the return address in the accessing code; 0 for an untouched byte
  std::uint32_t block : 31 = 0;
  std::uint32_t writes : 1 = 0;
};

// The first use of every byte in the running launch.
class FirstUses {
 public:
  // Those of the `size` bytes at `address`, as far as they lie in one page.
  std::span<Use> at(std::uintptr_t address, std::size_t size) {
    if (launch_ != launch_count) {
      launch_ = launch_count;
      pages_.clear();
      recent_ = {};
    }
    const std::uintptr_t number = address / kPageBytes;
    Recent& recent = recent_[number % recent_.size()];
    if (recent.page == nullptr || recent.number != number) recent = {number, &pages_[number]};
    const std::size_t offset = address % kPageBytes;
    return std::span(*recent.page).subspan(offset, std::min(size, kPageBytes - offset));
  }

 private:
  static constexpr std::size_t kPageBytes = 1024;
  using Page = std::array<Use, kPageBytes>;

  struct Recent {
    std::uintptr_t number;
    Page* page;
  };

  std::uint64_t launch_ = 0;
  std::unordered_map<std::uintptr_t, Page> pages_;
  std::array<Recent, 256> recent_ = {};  // saves most lookups in pages_
};

FirstUses first_uses;

// Prints the function and the source line of each return address.
void print_source(std::span<void* const> return_addresses) {
  std::ostringstream command;
  command << "addr2line --pretty-print --functions --inlines --demangle --exe=/proc/" << getpid()
          << "/exe >&2";
  for (void* address : return_addresses)
    command << ' ' << static_cast<void*>(static_cast<char*>(address) - 1);
  // NOLINTNEXTLINE(bugprone-command-processor): only numbers vary in the command
  if (std::system(command.str().c_str()) != 0) std::fprintf(stderr, "%s\n", command.str().c_str());
}

[[noreturn]] void report(Use first, Use second) {
  const auto kind = [](Use use) { return use.writes ? "write" : "read"; };
  // NOLINTBEGIN(performance-no-int-to-ptr): these are only printed
  void* const first_code = reinterpret_cast<void*>(first.code);
  void* const second_code = reinterpret_cast<void*>(second.code);
  // NOLINTEND(performance-no-int-to-ptr)
  std::array<void*, 64> frames{};
  void** const end = frames.data() + backtrace(frames.data(), frames.size());

  std::fprintf(stderr, "Block %u of %u %ss a byte in:\n", first.block, gridDim.x, kind(first));
  print_source({&first_code, 1});
  std::fprintf(stderr, "Block %u then %ss it in:\n", second.block, kind(second));
  print_source({std::find(frames.data(), end, second_code), end});
  fail((std::string("a ") + kind(first) + "-" + kind(second) + " race between blocks").c_str());
}

template <class T>
bool contains(std::span<T> memory, std::uintptr_t address) {
  return address - reinterpret_cast<std::uintptr_t>(memory.data()) < memory.size_bytes();
}

// Whether the address is in the memory that every block reuses in the emulator, and that each has
// to itself on a GPU.
bool is_private_to_block(std::uintptr_t address) {
  return contains(thread->stack, address) || contains(shared, address) ||
         contains(std::span(thread, 1), address) ||
         contains(std::span(thread->registers, 1), address);
}

void check_global(std::uintptr_t address, std::size_t size, Use use) {
  // The bookkeeping is host code, whose own calls of memset must not be checked.
  Thread* const running = std::exchange(thread, nullptr);
  while (size > 0) {
    const std::span<Use> uses = first_uses.at(address, size);
    for (Use& first : uses) {
      if (first.code != 0 && first.block != use.block) {
        if (first.writes || use.writes) report(first, use);
      } else if (first.code == 0 || use.writes) {
        first = use;
      }
    }
    address += uses.size();
    size -= uses.size();
  }
  thread = running;
}

// Always inlined, so that the return address is that of the function which the kernel called.
template <bool kWrites>
[[gnu::always_inline]] inline void check(const void* pointer, std::size_t size) {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  if (thread == nullptr || is_private_to_block(address)) return;
  const auto code = reinterpret_cast<std::uintptr_t>(__builtin_return_address(0));
  check_global(address, size, {static_cast<std::uint32_t>(code), blockIdx.x, kWrites});
}

constexpr bool kRead = false;
constexpr bool kWrite = true;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the compiler and the linker choose these names
extern "C" {

#define LINATTN_ACCESSES_OF(size)                                        \
  void __tsan_read##size(void* address) { check<kRead>(address, size); } \
  void __tsan_write##size(void* address) { check<kWrite>(address, size); }
LINATTN_ACCESSES_OF(1)
LINATTN_ACCESSES_OF(2)
LINATTN_ACCESSES_OF(4)
LINATTN_ACCESSES_OF(8)
LINATTN_ACCESSES_OF(16)

void __tsan_read_range(void* address, std::size_t size) { check<kRead>(address, size); }
void __tsan_write_range(void* address, std::size_t size) { check<kWrite>(address, size); }

#define LINATTN_COPY_BY(name)                                         \
  void* __real_##name(void* to, const void* from, std::size_t size);  \
  void* __wrap_##name(void* to, const void* from, std::size_t size) { \
    check<kRead>(from, size);                                         \
    check<kWrite>(to, size);                                          \
    return __real_##name(to, from, size);                             \
  }
LINATTN_COPY_BY(memcpy)
LINATTN_COPY_BY(memmove)

void* __real_memset(void* to, int byte, std::size_t size);
void* __wrap_memset(void* to, int byte, std::size_t size) {
  check<kWrite>(to, size);
  return __real_memset(to, byte, size);
}

// Only host code needs the rest.
void __tsan_init() {}
void __tsan_func_entry(void* /*caller*/) {}
void __tsan_func_exit() {}
void __tsan_vptr_update(void* /*object*/, void* /*table*/) {}
char __tsan_atomic8_load(const volatile char* flag, int /*order*/) {
  return __atomic_load_n(flag, __ATOMIC_SEQ_CST);
}
int __tsan_atomic32_fetch_add(volatile int* count, int step, int /*order*/) {
  return __atomic_fetch_add(count, step, __ATOMIC_SEQ_CST);
}
int __tsan_atomic32_fetch_sub(volatile int* count, int step, int /*order*/) {
  return __atomic_fetch_sub(count, step, __ATOMIC_SEQ_CST);
}
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace linattn::emulator
