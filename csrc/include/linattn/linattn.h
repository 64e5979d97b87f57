// Linear attention for LibTorch programs: the operators and the torch::nn module.
#pragma once

#include "linattn/conv.h"
#include "linattn/functional.h"
#include "linattn/invariance.h"
#include "linattn/models.h"
#include "linattn/nn.h"
#include "linattn/norm.h"
#include "linattn/scan.h"
#include "linattn/serving.h"
#include "linattn/weighted.h"
#include "linattn/window.h"
