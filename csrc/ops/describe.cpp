#include "ops/describe.h"

#include <sstream>

#include "ops/autocast.h"
#include "ops/stack.h"

namespace linattn::ops {
namespace {

// Writes 'key': value.
void write_item(std::ostream& out, const char* key, const c10::IValue& value) {
  out << '\'' << key << "': ";
  value.repr(out, [](std::ostream& /*out*/, const c10::IValue& /*value*/) { return false; });
  out << ", ";
}

void write_argument(std::ostream& out, const Argument& argument, const Call& initial) {
  const char* wanted = argument.wanted.name;
  write_item(out, "name", argument.name);
  write_item(out, "initial_value", get_value(argument.member, initial));
  write_item(out, "is_state", argument.is_state);
  write_item(out, "is_differentiable", static_cast<bool>(argument.gradient));
  write_item(out, "wanted", wanted == nullptr ? c10::IValue() : c10::IValue(wanted));
  write_item(out, "autocast", kAutocastNames.at(static_cast<int>(argument.autocast)));
  write_item(out, "batch_rank", argument.batch_rank);
}

void write_result(std::ostream& out, const Result& result) {
  write_item(out, "name", result.name);
  write_item(out, "is_state", result.kind == Result::Kind::kState);
  write_item(out, "is_differentiable", static_cast<bool>(result.gradient));
  write_item(out, "saved", result.saved);
}

}  // namespace

std::string describe(const Operator& op) {
  const std::unique_ptr<Call> initial = op.table.make_call();
  std::ostringstream out;
  out << "{'names': [";
  for (const char* name : op.table.names) out << '\'' << (name == nullptr ? "" : name) << "', ";
  out << "], 'arguments': [";
  for (const Argument& argument : op.table.arguments) {
    write_argument(out << '{', argument, *initial);
    out << "}, ";
  }
  out << "], 'results': [";
  for (const Result& result : op.table.results) {
    write_result(out << '{', result);
    out << "}, ";
  }
  out << "]}";
  return out.str();
}

}  // namespace linattn::ops
