#include "ops/library.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "ops/autocast.h"
#include "ops/autograd.h"
#include "ops/describe.h"
#include "ops/stack.h"
#include "ops/value_checks.h"

namespace linattn::ops {
namespace {

using c10::DispatchKey;

struct BoxedKernel final : c10::OperatorKernel {
  explicit BoxedKernel(std::function<void(Stack&)> function) : run(std::move(function)) {}

  void operator()(const c10::OperatorHandle& /*handle*/, c10::DispatchKeySet /*keys*/,
                  Stack* stack) const {
    run(*stack);
  }

  std::function<void(Stack&)> run;
};

void add_kernel(torch::Library& library, const char* name, DispatchKey key,
                std::function<void(Stack&)> run) {
  auto kernel = std::make_unique<BoxedKernel>(std::move(run));
  library.impl(name,
               torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
}

void add_schema(torch::Library& library, const std::string& schema) {
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
}

// The kernels that are the same for every operator.
void add_common_kernels(torch::Library& library, const Signature& signature) {
  add_kernel(library, signature.name, DispatchKey::Meta, [&signature](Stack& stack) {
    const std::unique_ptr<Call> call = pop_call(signature, stack);
    run_on_shapes(*call);
    push_results(signature, *call, stack);
  });
  add_kernel(library, signature.name, DispatchKey::Autograd,
             [&signature](Stack& stack) { autograd_kernel(signature, stack); });
  if (signature.form == Form::kForward || signature.form == Form::kBackward) return;
  for (const AutocastDevice& device : kAutocastDevices) {
    add_kernel(library, signature.name, device.key,
               [&signature, device](Stack& stack) { autocast_kernel(device, signature, stack); });
  }
}

}  // namespace

Library::Library(const char* name, void (*add)(Library&), const char* file, int line)
    : name_(name),
      library_(std::make_unique<torch::Library>(torch::Library::FRAGMENT, name, std::nullopt, file,
                                                line)) {
  add(*this);
}

Library::~Library() = default;

void Library::define(const std::vector<Operator*>& operators) {
  std::string tables;
  for (Operator* op : operators) {
    remember_for_backward(*op);
    tables.append(describe(*op)).append(", ");
    for (Signature& signature : op->signatures) {
      if (signature.name == nullptr) continue;
      add_schema(*library_, signature.schema());
      const std::string qualified = std::string(name_) + "::" + signature.name;
      signature.handle = std::make_shared<c10::OperatorHandle>(
          c10::Dispatcher::singleton().findSchemaOrThrow(qualified.c_str(), ""));
      add_common_kernels(*library_, signature);
    }
  }
  add_schema(*library_, "_tables() -> str");
  add_kernel(*library_, "_tables", DispatchKey::CompositeImplicitAutograd,
             [list = "[" + tables + "]"](Stack& stack) { stack.emplace_back(list); });
}

void Library::define_helpers() {
  // It is only a cast, so autograd and torch.func are to see what it calls.
  add_schema(*library_, "_autocast(Tensor(a) tensor, str rule, ScalarType lower) -> Tensor(a)");
  for (const DispatchKey key :
       {DispatchKey::CompositeImplicitAutograd, DispatchKey::FuncTorchDynamicLayerFrontMode})
    add_kernel(*library_, "_autocast", key, autocast_by_name);
  define_value_checks(*library_);
  add_schema(*library_, std::string(kSavingDevices) + "() -> ()");
}

void Library::define_on_cpu(const char* name, const char* arguments_and_results,
                            std::function<void(Stack&)> run) {
  library_->def((std::string(name) + arguments_and_results).c_str());
  add_kernel(*library_, name, DispatchKey::CPU, std::move(run));
}

void Library::implement(const Operator& op, DispatchKey device, const Kernel& kernel) {
  for (const Signature& signature : op.signatures) {
    if (signature.name == nullptr) continue;
    add_kernel(*library_, signature.name, device, [&signature, kernel](Stack& stack) {
      const std::unique_ptr<Call> call = pop_call(signature, stack);
      run_kernel(kernel, *call);
      push_results(signature, *call, stack);
    });
  }
}

void Library::save_on(DispatchKey device) {
  add_kernel(*library_, kSavingDevices, device, [](Stack& /*stack*/) {});
}

}  // namespace linattn::ops
