// The kernels read each tensor in its own dtype. So autocast lowers only the values, whose dtype is
// the output's, and leaves gates and keys their precision.
#include "ops/scan/call.h"
#include "ops/scan/operator.h"
#include "ops/signature.h"

namespace linattn::ops::scan {
namespace {

template <Kind kKind>
std::unique_ptr<Call> make_scan_call() {
  return std::make_unique<ScanCall>(kKind);
}

// clang-format off
Argument values(const char* name) {
  return {.name = name, .member = &ScanCall::x, .gradient = &ScanCall::grad_x,
          .autocast = Autocast::kLower};
}

// A recurrence's operands, the state, its options, and what every recurrence takes.
std::vector<Argument> arguments(std::vector<Argument> all, const std::vector<Argument>& options = {}) {
  using S = ScanCall;
  all.push_back({.name = "state", .member = &S::state, .is_state = true, .gradient = &S::grad_state});
  all.insert(all.end(), options.begin(), options.end());
  all.insert(all.end(), {
    {.name = "key_padding_mask", .member = &S::key_padding_mask, .default_value = "None"},
    {.name = "cu_seqlens", .member = &S::cu_seqlens, .default_value = "None",
     .batch_rank = kNoBatch},
    {.name = "slots", .member = &S::slots, .default_value = "None", .only_in = {Form::kStep}},
  });
  return with_serving(std::move(all));
}

std::vector<Result> results(bool saves_state = false) {
  using S = ScanCall;
  using enum Result::Kind;
  return {{.name = "out", .kind = kOutput, .member = &S::out, .gradient = &S::grad_out},
          {.name = "final_state", .kind = kState, .member = &S::final_state,
           .gradient = &S::grad_final_state, .saved = saves_state}};
}

}  // namespace

Operator& gated_operator() {
  using S = ScanCall;
  static Operator op({
    .names = {"gated_scan", "gated_scan_with_state", "gated_scan_step", "_gated_scan_forward",
              "_gated_scan_backward"},
    .make_call = make_scan_call<Kind::kGated>,
    .arguments = arguments({
      values("x"),
      {.name = "g", .member = &S::gate, .gradient = &S::grad_gate},
    }),
    .results = results(),
  });
  return op;
}

Operator& selective_operator() {
  using S = ScanCall;
  static Operator op({
    .names = {"selective_scan", "selective_scan_with_state", "selective_scan_step",
              "_selective_scan_forward", "_selective_scan_backward"},
    .make_call = make_scan_call<Kind::kSelective>,
    .arguments = arguments({
      values("x"),
      {.name = "dt", .member = &S::gate, .gradient = &S::grad_gate},
      {.name = "A", .member = &S::rate, .gradient = &S::grad_rate, .batch_rank = kNoBatch},
      {.name = "B", .member = &S::B, .gradient = &S::grad_B},
      {.name = "C", .member = &S::C, .gradient = &S::grad_C},
    }, {
      {.name = "D", .member = &S::skip, .default_value = "None", .gradient = &S::grad_skip,
       .batch_rank = kNoBatch},
      {.name = "z", .member = &S::z, .default_value = "None", .gradient = &S::grad_z},
      {.name = "dt_bias", .member = &S::bias, .default_value = "None", .gradient = &S::grad_bias,
       .batch_rank = kNoBatch},
      {.name = "dt_softplus", .member = &S::dt_softplus, .default_value = "False"},
      {.name = "dt_min", .member = &S::dt_min, .default_value = "0.0"},
      {.name = "dt_max", .member = &S::dt_max, .default_value = "None"},
    }),
    .results = results(),
  });
  return op;
}

// The final state's gradient is relative to its exponent, so the backward call needs that very one.
Operator& rwkv4_operator() {
  using S = ScanCall;
  static Operator op({
    .names = {"rwkv4", "rwkv4_with_state", "rwkv4_step", "_rwkv4_forward", "_rwkv4_backward"},
    .make_call = make_scan_call<Kind::kRwkv4>,
    .arguments = arguments({
      {.name = "k", .member = &S::gate, .gradient = &S::grad_gate},
      values("v"),
      {.name = "w", .member = &S::rate, .gradient = &S::grad_rate, .batch_rank = kNoBatch},
      {.name = "u", .member = &S::bias, .gradient = &S::grad_bias, .batch_rank = kNoBatch},
    }),
    .results = results(/*saves_state=*/true),
  });
  return op;
}
// clang-format on

}  // namespace linattn::ops::scan
