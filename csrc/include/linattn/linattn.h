// Linear attention for LibTorch programs: the three calls and the torch::nn module.
#pragma once

#include "linattn/functional.h"
#include "linattn/nn.h"
