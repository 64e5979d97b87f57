// Runs the public C++ call of an operator with a state.
#pragma once

#include "linattn/serving.h"
#include "ops/check.h"
#include "ops/dispatch.h"
#include "ops/serving.h"
#include "ops/signature.h"

namespace linattn::ops {

// dispatch_public(), with the sequences and the rows of the pool that `options` names.
template <class Options>
void dispatch_recurrent(const Signature& signature, RecurrentCall& call, const Options& options) {
  const Serving& serving = options.serving;
  LINATTN_REQUIRE(!serving.dry_run || signature.form == Form::kStep, "only ",
                  (*signature.op)[Form::kStep].name, " takes dry_run");
  call.cu_seqlens = options.cu_seqlens;
  call.slots = options.slots;
  call.read_slots = serving.read_slots;
  call.snapshot_at = serving.snapshot_at;
  call.snapshot_slots = serving.snapshot_slots;
  call.accepted = serving.accepted;
  call.dry_run = serving.dry_run;
  dispatch_public(signature, call);
}

}  // namespace linattn::ops
