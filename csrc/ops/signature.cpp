#include "ops/signature.h"

#include <algorithm>

namespace linattn::ops {
namespace {

bool takes(Form form, const Argument& argument) {
  if (form == Form::kForward || form == Form::kBackward) {
    return takes(Form::kPlain, argument) || takes(Form::kWithState, argument) ||
           argument.only_in == std::vector{Form::kForward};
  }
  if (argument.is_state) return form != Form::kPlain;
  return argument.only_in.empty() || std::ranges::count(argument.only_in, form) != 0;
}

bool returns(Form form, const Result& result) {
  if (result.kind == Result::Kind::kOutput || form == Form::kForward) return true;
  return result.kind == Result::Kind::kState && form == Form::kWithState;
}

// What kBackward takes before the arguments of the forward call.
std::vector<Parameter> backward_parameters(const Table& table) {
  std::vector<Parameter> parameters;
  for (const Result& result : table.results) {
    if (!result.gradient) continue;
    parameters.push_back({.name = std::string("grad_") + result.name,
                          .member = result.gradient,
                          .may_be_none = result.kind == Result::Kind::kState});
  }
  for (const Result& result : table.results) {
    if (result.saved) parameters.push_back({result.name, result.member});
  }
  for (const Argument& argument : table.arguments) {
    if (argument.wanted.member)
      parameters.push_back({argument.wanted.name, argument.wanted.member});
  }
  return parameters;
}

// Saved programs pass a step's first arguments by position. So its cu_seqlens does not stand where
// that of the other forms does, but just before the arguments of serving.h.
void move_offsets_last(std::vector<Parameter>& parameters) {
  const auto offsets = std::ranges::find(parameters, "cu_seqlens", &Parameter::name);
  const auto serving = std::ranges::find(parameters, "read_slots", &Parameter::name);
  if (offsets < serving) std::rotate(offsets, offsets + 1, serving);
}

std::vector<Parameter> parameters_of(const Table& table, Form form) {
  std::vector<Parameter> parameters;
  if (form == Form::kBackward) parameters = backward_parameters(table);
  for (const Argument& argument : table.arguments) {
    if (!takes(form, argument)) continue;
    const bool is_written = argument.is_state && form == Form::kStep;
    const char* default_value = argument.is_state ? "None" : argument.default_value;
    if (is_written) default_value = nullptr;
    parameters.push_back({.name = argument.name,
                          .member = argument.member,
                          .default_value = default_value,
                          .may_be_none = default_value != nullptr,
                          .is_written = is_written,
                          .argument = &argument});
  }
  if (form == Form::kStep) move_offsets_last(parameters);
  // A default cannot stand before an argument that has none.
  auto defaults = parameters.end();
  while ((defaults - 1)->default_value != nullptr) --defaults;
  for (auto it = parameters.begin(); it != defaults; ++it) it->default_value = nullptr;
  if (form == Form::kForward && table.names[static_cast<int>(Form::kWithState)] != nullptr)
    parameters.insert(defaults, {"returns_state", Member<bool>(&Call::returns_state)});
  return parameters;
}

std::vector<TensorMember> results_of(const Table& table, Form form) {
  std::vector<TensorMember> results;
  if (form == Form::kBackward) {
    for (const Argument& argument : table.arguments) {
      if (argument.gradient) results.push_back(argument.gradient);
    }
  } else {
    for (const Result& result : table.results) {
      if (returns(form, result)) results.push_back(result.member);
    }
  }
  return results;
}

TensorMember tensor_named(std::string_view name, const Table& table) {
  for (const Argument& argument : table.arguments) {
    if (argument.name == name) return std::get<TensorMember>(argument.member);
  }
  return {};
}

// In the order of AnyMember.
constexpr std::array kTypeNames{"Tensor", "bool", "int",    "float", "float?",
                                "str",    "str?", "SymInt", "int?"};
static_assert(kTypeNames.size() == std::variant_size_v<AnyMember>);

}  // namespace

std::string Signature::schema() const {
  std::string text = std::string(name) + "(";
  char alias = 'a';
  for (const Parameter& parameter : parameters) {
    if (&parameter != parameters.data()) text += ", ";
    text += kTypeNames.at(parameter.member.index());
    if (parameter.is_written) text += {'(', alias++, '!', ')'};
    if (parameter.may_be_none && std::holds_alternative<TensorMember>(parameter.member))
      text += '?';
    text += " " + parameter.name;
    if (parameter.default_value != nullptr) text.append("=").append(parameter.default_value);
  }
  text += ") -> (Tensor";
  for (std::size_t i = 1; i < results.size(); ++i) text += ", Tensor";
  return text + ")";
}

Operator::Operator(Table described)
    : table(std::move(described)),
      offsets(tensor_named("cu_seqlens", table)),
      slots(tensor_named("slots", table)) {
  for (std::size_t i = 0; i < signatures.size(); ++i) {
    const auto form = static_cast<Form>(i);
    signatures[i] = {
        this, form, table.names[i], parameters_of(table, form), results_of(table, form), nullptr};
  }
}

}  // namespace linattn::ops
