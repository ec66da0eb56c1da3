// The config of the kernels in hopper/gemm.hip. cktune/kernels/hopper/config.py defines KeyChoices
// ahead of this file.
#pragma once
#include "hopper/config.h"

namespace hopper {

using Config = KernelConfig<KeyChoices<DefaultChoices>>;

}  // namespace hopper
