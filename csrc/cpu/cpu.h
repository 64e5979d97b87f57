// The CPU back end. It knows nothing of torch: the caller lends it threads.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "core/problem.h"

namespace linattn::cpu {

struct Threads {
  int count = 1;
  // Calls `work` `workers` times, at the same time if it can, and returns when all are done.
  void (*run)(int workers, const std::function<void()>& work) = nullptr;
};

struct Kernels;

// The kernels compiled for one instruction set.
struct Isa {
  std::string_view name;
  const Kernels* kernels;
};

// Those that this processor can run, from the narrowest to the widest.
std::vector<Isa> supported_isas();

// The widest supported one that `cap`, a name or empty, allows. Throws on an unknown name.
Isa choose_isa(std::string_view cap);

// The choice under LINATTN_CPU_ISA, made once.
const Isa& default_isa();

// A forward or a backward call.
void attend(const Problem& problem, const Threads& threads, const Isa& isa = default_isa());

// One token, in place on `problem.final`.
void step(const Problem& problem, const Threads& threads, const Isa& isa = default_isa());

}  // namespace linattn::cpu
