// Saved models bind to the public schemas: they may gain defaulted arguments at the end, and must
// not change otherwise. No argument is keyword-only, since torch.library cannot wrap such tensors.
#include <torch/library.h>

#include <string>

TORCH_LIBRARY(linattn, m) {
  const std::string tokens = "Tensor query, Tensor key, Tensor value, ";
  const std::string state = "Tensor? kv=None, Tensor? z=None, ";
  const std::string causal = "bool is_causal=False, ";
  const std::string options =
      "str feature_map='elu', bool normalize=True, float eps=1e-06, float? scale=None, "
      "Tensor? key_padding_mask=None, ";
  const std::string packing = "Tensor? cu_seqlens=None, ";
  const std::string gates = "Tensor? log_decay=None, Tensor? beta=None";
  const std::string all_options = options + packing + gates;
  const auto def = [&](const std::string& schema) {
    m.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  };

  def("linear_attention(" + tokens + causal + all_options + ") -> Tensor");
  def("linear_attention_with_state(" + tokens + state + all_options +
      ") -> (Tensor, Tensor, Tensor)");
  def("decode_step(" + tokens + "Tensor(a!) kv, Tensor(b!) z, " + options + gates + ") -> Tensor");

  // Private, but saved MultiheadLinearAttention layers bind to these as well.
  def("_padding_from_additive(Tensor mask) -> Tensor");
  def("_check_causal_mask(Tensor mask, SymInt queries, SymInt keys) -> Tensor");

  // The pair that autograd runs. Results that a call does not have are empty tensors.
  // -> out, kv, z, centre
  def("_forward(" + tokens + "bool returns_state, " + state + causal + all_options +
      ") -> (Tensor, Tensor, Tensor, Tensor)");
  // -> the gradients of query, key, value, kv, z, log_decay, beta
  def("_backward(Tensor grad_out, Tensor? grad_kv, Tensor? grad_z, Tensor centre, "
      "bool wants_decay_grad, " +
      tokens + state + causal + all_options +
      ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
}
