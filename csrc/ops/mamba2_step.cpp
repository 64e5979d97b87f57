#include "ops/mamba2_step.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/stack.h>

#include <limits>
#include <utility>

#include "linattn/conv.h"
#include "linattn/functional.h"
#include "linattn/norm.h"
#include "ops/aliases.h"
#include "ops/check.h"

namespace linattn::ops {
namespace {

// In the schema's order. A tensor that is None is undefined.
struct Mamba2Step {
  at::Tensor projected, conv_state, kv, conv_weight, conv_bias, A_log, D, dt_bias, norm_weight;
  at::Tensor key_padding_mask, slots;
  double eps;
  std::optional<std::int64_t> group_size;
  at::Tensor cu_seqlens;
  Serving serving;
};

// `count` channels of x, [B, T, C], from `first` on.
at::Tensor channels_of(const at::Tensor& x, std::int64_t first, std::int64_t count) {
  return x.as_strided({x.size(0), x.size(1), count}, x.strides(),
                      x.storage_offset() + first * x.stride(2));
}

// The same as [B, T, heads, width].
at::Tensor heads_of(const at::Tensor& x, std::int64_t first, std::int64_t heads,
                    std::int64_t width) {
  const auto strides = x.strides();
  return x.as_strided({x.size(0), x.size(1), heads, width},
                      {strides[0], strides[1], width * strides[2], strides[2]},
                      x.storage_offset() + first * strides[2]);
}

at::Tensor run_step(const Mamba2Step& step, std::pair<double, double> dt_limit, bool gate_first) {
  check_rank("in_proj's output", step.projected, "[B, T, C]", 3);
  check_rank("state.kv", step.kv, "[N, H, K, V]", 4);
  check_rank("conv1d.weight", step.conv_weight, "[C, 1, W]", 3);
  const std::int64_t heads = step.kv.size(1);
  const std::int64_t state_size = step.kv.size(2);
  const std::int64_t head_dim = step.kv.size(3);
  const std::int64_t inner = heads * head_dim;
  const std::int64_t channels = step.conv_weight.size(0);
  LINATTN_REQUIRE(state_size > 0 && channels > inner && (channels - inner) % (2 * state_size) == 0,
                  "conv1d's ", channels, " channels do not fit state.kv's shape ", step.kv.sizes());
  const std::int64_t groups = (channels - inner) / (2 * state_size);
  check_shape("in_proj's output", step.projected, "[B, T, C]",
              {step.projected.size(0), step.projected.size(1), inner + channels + heads});

  const at::Tensor mixed =
      causal_conv1d_step(channels_of(step.projected, inner, channels), step.conv_weight.squeeze(1),
                         step.conv_bias, step.conv_state,
                         {.activation = "silu",
                          .key_padding_mask = step.key_padding_mask,
                          .cu_seqlens = step.cu_seqlens,
                          .slots = step.slots,
                          .serving = step.serving});
  const at::Tensor y = ssd_step(
      heads_of(mixed, 0, heads, head_dim), channels_of(step.projected, inner + channels, heads),
      step.A_log, heads_of(mixed, inner, groups, state_size),
      heads_of(mixed, inner + groups * state_size, groups, state_size), transposed(step.kv, 2, 3),
      {.D = step.D,
       .dt_bias = step.dt_bias,
       .dt_softplus = true,
       .dt_limit = dt_limit,
       .key_padding_mask = step.key_padding_mask,
       .cu_seqlens = step.cu_seqlens,
       .slots = step.slots,
       .A_is_log = true,
       .serving = step.serving});
  step.kv.unsafeGetTensorImpl()->bump_version();  // ssd_step saw only an alias
  return gated_rms_norm(y.view({y.size(0), y.size(1), inner}),
                        channels_of(step.projected, 0, inner), step.norm_weight,
                        {.eps = step.eps, .group_size = step.group_size, .gate_first = gate_first});
}

}  // namespace

void define_mamba2_step(Library& library) {
  library.define_on_cpu(
      "_mamba2_step",
      "(Tensor projected, Tensor(a!) conv_state, Tensor(b!) kv, Tensor conv_weight, "
      "Tensor? conv_bias, Tensor A_log, Tensor D, Tensor dt_bias, Tensor? norm_weight, "
      "Tensor? key_padding_mask, Tensor? slots, float eps, int? group_size, "
      "Tensor? cu_seqlens=None, Tensor? read_slots=None, Tensor? snapshot_at=None, "
      "Tensor? snapshot_slots=None, float dt_min=0.0, float? dt_max=None, "
      "bool gate_first=True) -> Tensor",
      [](torch::jit::Stack& stack) {
        constexpr int kArguments = 20;
        constexpr double kNoLimit = std::numeric_limits<double>::infinity();
        const auto given = torch::jit::last(stack, kArguments);
        const auto x = [&](int i) {
          return given[i].isNone() ? at::Tensor() : given[i].toTensor();
        };
        const std::pair dt_limit(given[17].toDouble(),
                                 given[18].toOptional<double>().value_or(kNoLimit));
        const bool gate_first = given[19].toBool();
        const at::AutoDispatchBelowADInplaceOrView not_differentiable;
        at::Tensor out =
            run_step({x(0),
                      x(1),
                      x(2),
                      x(3),
                      x(4),
                      x(5),
                      x(6),
                      x(7),
                      x(8),
                      x(9),
                      x(10),
                      given[11].toDouble(),
                      given[12].toOptional<std::int64_t>(),
                      x(13),
                      {.read_slots = x(14), .snapshot_at = x(15), .snapshot_slots = x(16)}},
                     dt_limit, gate_first);
        torch::jit::drop(stack, kArguments);
        stack.emplace_back(std::move(out));
      });
}

}  // namespace linattn::ops
