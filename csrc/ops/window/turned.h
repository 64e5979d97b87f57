// Guards the one-token steps that take key_features without `ring`, as programs stored by earlier
// releases do. They compute those from row `sinks` of the state, which in a turned ring is another
// key.
#pragma once

#include "ops/window/call.h"

namespace linattn::ops::window {

// Refuses such a step on a turned ring. It reads the lengths.
void refuse_misplaced_features(const WindowCall& call);

// For a device that cannot be waited for: makes those sequences' features NaN.
void spoil_misplaced_features(WindowCall& call);

}  // namespace linattn::ops::window
