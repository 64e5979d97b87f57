// Runs a kernel on a struct of test data, on a GPU or in the emulator.
#pragma once

#include "cuda/launch.h"

namespace linattn::cuda {

// Calls launch_on(the device's copy of `memory`), and copies that back.
template <class Memory, class Launch>
void on_device(Memory& memory, Launch launch_on) {
#ifdef __CUDACC__
  Memory* device = nullptr;
  check(cudaMalloc(&device, sizeof memory));
  check(cudaMemcpy(device, &memory, sizeof memory, cudaMemcpyHostToDevice));
  launch_on(device);
  check(cudaMemcpy(&memory, device, sizeof memory, cudaMemcpyDeviceToHost));
  check(cudaFree(device));
#else
  launch_on(&memory);
#endif
}

}  // namespace linattn::cuda
