// The list of operators.
#pragma once

#include <vector>

#include "ops/attention/operator.h"
#include "ops/conv/operator.h"
#include "ops/mlstm/operator.h"
#include "ops/norm/operator.h"
#include "ops/scan/operator.h"
#include "ops/window/operator.h"

namespace linattn::ops {

template <class Device>
struct Implementation {
  Operator* op;
  void (*run)(Call& call, const Device& device);
};

// Device is Cpu or Cuda. A program links the kernels of only those that it asks for.
template <class Device>
std::vector<Implementation<Device>> operators() {
  // clang-format off
  return {
    {&conv::get_operator(), conv::run},
    {&mlstm::gates_operator(), mlstm::run_gates},
    {&mlstm::divisor_operator(), mlstm::run_divisor},
    {&norm::get_operator(), norm::run},
    {&scan::selective_operator(), scan::run},
    {&scan::gated_operator(), scan::run},
    {&scan::rwkv4_operator(), scan::run},
    {&window::get_operator(), window::run},
    {&attention::get_operator(), attention::run},
    {&attention::gated_operator(), attention::run},
    {&attention::weighted_operator(), attention::run},
    {&attention::rwkv6_operator(), attention::run},
    {&attention::rwkv7_operator(), attention::run},
    {&attention::ssd_operator(), attention::run},
  };
  // clang-format on
}

}  // namespace linattn::ops
