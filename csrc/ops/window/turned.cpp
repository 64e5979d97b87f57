#include "ops/window/turned.h"

#include <cmath>

#include "ops/check.h"

namespace linattn::ops::window {
namespace {

// Bool [B]: the sequences whose key_features are of the wrong key. Undefined if none can be.
at::Tensor find_misplaced(const WindowCall& call) {
  const bool is_plain =
      call.key.size(2) == 1 && !call.cu_seqlens.defined() && !call.read_slots.defined();
  const bool assumes_order = is_plain && !call.ring && call.has_evicted_features();
  if (!assumes_order || call.length.numel() == 0) return {};
  at::Tensor turned = call.length.lt(0);
  if (!call.slots.defined()) return turned;
  return turned.index_select(0, call.slots.clamp(0, turned.size(0) - 1))
      .logical_and(call.slots.ge(0));
}

}  // namespace

void refuse_misplaced_features(const WindowCall& call) {
  const at::Tensor misplaced = find_misplaced(call);
  LINATTN_REQUIRE(!misplaced.defined() || !misplaced.any().item<bool>(),
                  "a step with key_features and ring=False needs a state that is in order, got one "
                  "whose ring another step has turned; pass state.in_order()");
}

void spoil_misplaced_features(WindowCall& call) {
  if (const at::Tensor misplaced = find_misplaced(call); misplaced.defined())
    call.key_features = call.key_features.masked_fill(misplaced.view({-1, 1, 1, 1}), NAN);
}

}  // namespace linattn::ops::window
