#include "ops/serving.h"

#include "ops/check.h"
#include "ops/signature.h"
#include "ops/views.h"

namespace linattn::ops {
namespace {

void check_integers(const char* name, const at::Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  LINATTN_REQUIRE_TYPE(dtype == at::kInt || dtype == at::kLong, name,
                       " must be int32 or int64, got ", dtype_name(dtype));
}

c10::SymInt count_packed(const at::Tensor& cu_seqlens, const c10::SymInt& batch) {
  check_integers("cu_seqlens", cu_seqlens);
  LINATTN_REQUIRE(cu_seqlens.dim() == 1 && holds(cu_seqlens.sym_size(0).sym_ge(1)),
                  "cu_seqlens must have shape [N + 1], got ", cu_seqlens.sym_sizes());
  LINATTN_REQUIRE(holds(batch.sym_eq(1)), "cu_seqlens needs a batch of 1, got ", batch);
  return cu_seqlens.sym_size(0) - 1;
}

}  // namespace

c10::SymInt RecurrentCall::check_sequences(const c10::SymInt& batch,
                                           const at::Tensor& state) const {
  c10::SymInt sequences = cu_seqlens.defined() ? count_packed(cu_seqlens, batch) : batch;
  if (form != Form::kStep) return sequences;
  const auto check_indices = [&](const char* name, const at::Tensor& indices) {
    if (!indices.defined()) return;
    check_integers(name, indices);
    check_shape(name, indices, cu_seqlens.defined() ? "[N]" : "[B]", {sequences});
  };
  check_indices("slots", slots);
  check_indices("read_slots", read_slots);
  check_indices("snapshot_at", snapshot_at);
  check_indices("snapshot_slots", snapshot_slots);
  check_indices("accepted", accepted);
  LINATTN_REQUIRE(snapshot_at.defined() == snapshot_slots.defined(),
                  "snapshot_at and snapshot_slots must be given together, got only ",
                  snapshot_at.defined() ? "snapshot_at" : "snapshot_slots");
  LINATTN_REQUIRE(!dry_run || (!accepted.defined() && !snapshot_at.defined()),
                  "dry_run=True writes no state, so it takes no ",
                  accepted.defined() ? "accepted" : "snapshot_at");
  // The state's own check comes later.
  return slots.defined() && state.dim() > 0 ? state.sym_size(0) : sequences;
}

std::int64_t RecurrentCall::count_sequences() const {
  return cu_seqlens.defined() ? cu_seqlens.size(0) - 1 : signature->op->first_tensor(*this).size(0);
}

Pool RecurrentCall::pool(const at::Tensor& state) const {
  if (form != Form::kStep) return {};
  return {.slots = view_integers(slots),
          .rows = state.size(0),
          .read_slots = view_integers(read_slots),
          .snapshot_at = view_integers(snapshot_at),
          .snapshot_slots = view_integers(snapshot_slots),
          .accepted = view_integers(accepted),
          .dry_run = dry_run};
}

const RecurrentCall* as_recurrent(const Call& call) {
  return call.signature->op->slots ? static_cast<const RecurrentCall*>(&call) : nullptr;
}

std::vector<Argument> with_serving(std::vector<Argument> own) {
  const auto add = [&](const char* name, AnyMember member, const char* default_value) {
    own.push_back(
        {.name = name, .member = member, .default_value = default_value, .only_in = {Form::kStep}});
  };
  add("read_slots", &RecurrentCall::read_slots, "None");
  add("snapshot_at", &RecurrentCall::snapshot_at, "None");
  add("snapshot_slots", &RecurrentCall::snapshot_slots, "None");
  add("accepted", &RecurrentCall::accepted, "None");
  add("dry_run", &RecurrentCall::dry_run, "False");
  return own;
}

void check_pool_dtype(const char* name, const at::Tensor& state, at::ScalarType state_dtype) {
  if (state_dtype != at::kFloat) return check_dtype(name, state, state_dtype);
  const at::ScalarType dtype = state.scalar_type();
  LINATTN_REQUIRE_TYPE(dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf, name,
                       " must be float32, bfloat16 or float16, got ", dtype_name(dtype));
}

}  // namespace linattn::ops
