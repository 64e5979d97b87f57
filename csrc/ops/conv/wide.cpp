// A convolution with more taps than the kernels take, as a sum of narrower ones.
//
// Part 0 has the newest kMaxTaps taps. Each further part has up to kMaxTaps - 1 older ones, and its
// input is the previous part's, delayed by as many tokens. That delay is a convolution too, so it
// skips ignored tokens and stays within each sequence. All of it runs in the state dtype.
#include <ATen/ops/ones.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/zeros.h>

#include <vector>

#include "ops/check.h"
#include "ops/conv/adapter.h"
#include "ops/conv/call.h"

namespace linattn::ops::conv {
namespace {

class WideConvolution {
 public:
  WideConvolution(const Backend& backend, const ConvCall& call)
      : backend_(backend),
        call_(call),
        dtype_(state_dtype_for(call.x)),
        delay_(at::zeros({call.x.size(2), kMaxTaps}, call.x.options().dtype(dtype_))) {
    delay_.select(1, 0).fill_(1);
    at::Tensor x = call.x.to(dtype_);
    for (std::int64_t end = call.weight.size(1) - 1; end > 0; end -= kMaxTaps - 1) {
      Part part{.columns = {greater<std::int64_t>(0, end - (kMaxTaps - 1)), end}, .x = x};
      part.weight = copy_of(call.weight, {part.columns.begin, end + 1});
      if (parts_.empty()) part.bias = copy_of(call.bias, {0, call.x.size(2)});
      if (!parts_.empty()) part.weight.select(1, -1).zero_();  // the previous part has that tap
      if (part.columns.begin > 0) x = delayed(part);
      parts_.push_back(part);
    }
  }

  void forward() const {
    const at::Tensor sum = sum_parts([&](const Part& part, const ConvCall& done) {
      if (call_.final_state.defined())
        columns_of(call_.final_state, part.columns).copy_(done.final_state);
    });
    if (!call_.accepted.defined()) call_.out.copy_(call_.activation ? activated(sum) : sum);
  }

  void backward() const {
    at::Tensor grad_sum = call_.grad_out.to(dtype_);
    if (call_.activation) grad_sum = at::silu_backward(grad_sum, sum_parts([](auto&&...) {}));
    at::Tensor grad_x;  // of the input of the part that was taken last
    for (auto part = parts_.rbegin(); part != parts_.rend(); ++part) {
      const Range columns = part->columns;
      ConvCall own = differentiate(*part, grad_sum, copy_of(call_.grad_final_state, columns));
      if (grad_x.defined()) {
        const ConvCall delay = differentiate(as_delay(*part), grad_x, {});
        own.grad_x.add_(delay.grad_x);
        if (own.grad_state.defined()) own.grad_state.add_(delay.grad_state);
      }
      grad_x = own.grad_x;
      // The last column is overwritten by the part that has that tap, which comes next.
      columns_of(call_.grad_weight, {columns.begin, columns.end + 1}).copy_(own.grad_weight);
      if (own.grad_state.defined()) columns_of(call_.grad_state, columns).copy_(own.grad_state);
      if (own.grad_bias.defined()) call_.grad_bias.copy_(own.grad_bias);
    }
    call_.grad_x.copy_(grad_x);
  }

 private:
  static constexpr std::int64_t kMaxTaps = linattn::conv::kMaxTaps;

  struct Part {
    Range columns;  // of the state; the weight has one more
    at::Tensor x;
    at::Tensor weight = {};
    at::Tensor bias = {};
  };

  static at::Tensor columns_of(const at::Tensor& x, Range columns) {
    return x.slice(-1, columns.begin, columns.end);
  }

  at::Tensor copy_of(const at::Tensor& x, Range columns) const {
    return x.defined() ? columns_of(x, columns).to(dtype_, false, /*copy=*/true) : x;
  }

  // Where the call's state has the part's inputs. An extra oldest one goes with the oldest part.
  Range state_columns(const Part& part) const {
    if (!call_.keeps_oldest) return part.columns;
    return {part.columns.begin == 0 ? 0 : part.columns.begin + 1, part.columns.end + 1};
  }

  Part as_delay(const Part& part) const { return {part.columns, part.x, delay_}; }

  Form forward_form() const { return call_.form == Form::kStep ? Form::kStep : Form::kWithState; }

  // A call on one part. A step works on its columns of the state, and the others on a copy.
  ConvCall prepared(const Part& part, Form form) const {
    ConvCall call;
    static_cast<RecurrentCall&>(call) = call_;
    call.form = form;
    call.returns_state = call_.final_state.defined();
    call.x = part.x;
    call.weight = part.weight;
    call.bias = part.bias;
    call.state = form == Form::kStep ? columns_of(call_.state, state_columns(part))
                                     : copy_of(call_.state, state_columns(part));
    call.keeps_oldest = call_.keeps_oldest && part.columns.begin == 0;
    call.key_padding_mask = call_.key_padding_mask;
    return call;
  }

  ConvCall run(ConvCall call) const {
    call.check();
    call.allocate_results();
    run_on(backend_, call);
    return call;
  }

  // The next part's input. A step leaves the state to this part's own call.
  at::Tensor delayed(const Part& part) const {
    ConvCall call = prepared(as_delay(part), forward_form());
    call.dry_run = call.form == Form::kStep;
    call.snapshot_at = call.snapshot_slots = call.accepted = at::Tensor();
    return run(call).out;
  }

  // SiLU as a convolution of one tap, since the bits of torch's depend on an element's place.
  at::Tensor activated(const at::Tensor& sum) const {
    ConvCall call;
    call.x = sum;
    call.weight = at::ones({sum.size(2), 1}, sum.options());
    call.activation = call_.activation;
    return run(call).out;
  }

  ConvCall differentiate(const Part& part, const at::Tensor& grad_out,
                         const at::Tensor& grad_final_state) const {
    ConvCall call = prepared(part, Form::kBackward);
    call.grad_out = grad_out;
    call.grad_final_state = grad_final_state;
    return run(call);
  }

  // The output before the activation. It calls visit(part, that part's finished call) for each.
  template <class Visit>
  at::Tensor sum_parts(Visit visit) const {
    at::Tensor sum;
    for (const Part& part : parts_) {
      const ConvCall done = run(prepared(part, forward_form()));
      sum = sum.defined() ? sum.add_(done.out) : done.out;
      visit(part, done);
    }
    return sum;
  }

  const Backend& backend_;
  const ConvCall& call_;
  const at::ScalarType dtype_;
  const at::Tensor delay_;  // the weight that gives each window's oldest input
  std::vector<Part> parts_;
};

}  // namespace

void run_wide(const Backend& backend, const ConvCall& call) {
  const WideConvolution wide(backend, call);
  call.form == Form::kBackward ? wide.backward() : wide.forward();
}

}  // namespace linattn::ops::conv
