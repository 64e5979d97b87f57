// The public C++ calls.
#include "linattn/scan.h"
#include "ops/public_call.h"
#include "ops/scan/call.h"
#include "ops/scan/operator.h"
#include "ops/signature.h"

namespace linattn {
namespace {

using at::Tensor;
using ops::Form, ops::scan::Kind, ops::scan::ScanCall;
using Pair = std::tuple<Tensor, Tensor>;

Pair call_as(const ops::Signature& signature, ScanCall& call, const Tensor& state,
             const ScanOptions& options) {
  call.state = state;
  call.key_padding_mask = options.key_padding_mask;
  ops::dispatch_recurrent(signature, call, options);
  return {call.out, call.final_state};
}

Pair selective_as(Form form, const Tensor& x, const Tensor& dt, const Tensor& A, const Tensor& B,
                  const Tensor& C, const Tensor& state, const SelectiveScanOptions& options) {
  ScanCall call(Kind::kSelective);
  call.x = x;
  call.gate = dt;
  call.rate = A;
  call.B = B;
  call.C = C;
  call.skip = options.D;
  call.z = options.z;
  call.bias = options.dt_bias;
  call.dt_softplus = options.dt_softplus;
  call.dt_min = options.dt_limit.first;
  call.dt_max = options.dt_limit.second;
  return call_as(ops::scan::selective_operator()[form], call, state,
                 {options.key_padding_mask, options.cu_seqlens, options.slots, options.serving});
}

Pair gated_as(Form form, const Tensor& x, const Tensor& g, const Tensor& state,
              const ScanOptions& options) {
  ScanCall call(Kind::kGated);
  call.x = x;
  call.gate = g;
  return call_as(ops::scan::gated_operator()[form], call, state, options);
}

Pair rwkv4_as(Form form, const Tensor& k, const Tensor& v, const Tensor& w, const Tensor& u,
              const Tensor& state, const ScanOptions& options) {
  ScanCall call(Kind::kRwkv4);
  call.gate = k;
  call.x = v;
  call.rate = w;
  call.bias = u;
  return call_as(ops::scan::rwkv4_operator()[form], call, state, options);
}

}  // namespace

Tensor selective_scan(const Tensor& x, const Tensor& dt, const Tensor& A, const Tensor& B,
                      const Tensor& C, const SelectiveScanOptions& options) {
  return std::get<0>(selective_as(Form::kPlain, x, dt, A, B, C, {}, options));
}

Pair selective_scan_with_state(const Tensor& x, const Tensor& dt, const Tensor& A, const Tensor& B,
                               const Tensor& C, const Tensor& state,
                               const SelectiveScanOptions& options) {
  return selective_as(Form::kWithState, x, dt, A, B, C, state, options);
}

Tensor selective_scan_step(const Tensor& x, const Tensor& dt, const Tensor& A, const Tensor& B,
                           const Tensor& C, const Tensor& state,
                           const SelectiveScanOptions& options) {
  return std::get<0>(selective_as(Form::kStep, x, dt, A, B, C, state, options));
}

Tensor gated_scan(const Tensor& x, const Tensor& g, const ScanOptions& options) {
  return std::get<0>(gated_as(Form::kPlain, x, g, {}, options));
}

Pair gated_scan_with_state(const Tensor& x, const Tensor& g, const Tensor& state,
                           const ScanOptions& options) {
  return gated_as(Form::kWithState, x, g, state, options);
}

Tensor gated_scan_step(const Tensor& x, const Tensor& g, const Tensor& state,
                       const ScanOptions& options) {
  return std::get<0>(gated_as(Form::kStep, x, g, state, options));
}

Tensor rwkv4(const Tensor& k, const Tensor& v, const Tensor& w, const Tensor& u,
             const ScanOptions& options) {
  return std::get<0>(rwkv4_as(Form::kPlain, k, v, w, u, {}, options));
}

Pair rwkv4_with_state(const Tensor& k, const Tensor& v, const Tensor& w, const Tensor& u,
                      const Tensor& state, const ScanOptions& options) {
  return rwkv4_as(Form::kWithState, k, v, w, u, state, options);
}

Tensor rwkv4_step(const Tensor& k, const Tensor& v, const Tensor& w, const Tensor& u,
                  const Tensor& state, const ScanOptions& options) {
  return std::get<0>(rwkv4_as(Form::kStep, k, v, w, u, state, options));
}

}  // namespace linattn
