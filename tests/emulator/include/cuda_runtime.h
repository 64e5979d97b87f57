// Stands in for the toolkit's header: as much of CUDA as the kernels and their launchers use.
// __shared__ is left out on purpose, since kernels take all shared memory from
// ptx::shared_memory().
//
// The race detectors see a memcpy only if it stays a call, so their build inlines none. Here and in
// ptx.cuh, __builtin_memcpy keeps the copies between a thread's registers inline.
#pragma once

#include <bit>
#include <cstring>
#include <map>
#include <utility>

#include "emulator.h"

// NOLINTBEGIN(bugprone-reserved-identifier, performance-enum-size): CUDA's own names
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline

using dim3 = linattn::emulator::Dimension;

using linattn::emulator::blockDim, linattn::emulator::blockIdx, linattn::emulator::gridDim;

inline void __syncthreads(int line = __builtin_LINE()) {
  linattn::emulator::reach_barrier({0, blockDim.x / linattn::emulator::kLanes, true, line});
}

namespace linattn::emulator {

inline void check_whole_warp(unsigned lanes) {
  if (lanes != ~0U) fail("only instructions of a whole warp are emulated");
}

// The running thread's place in its group of `width` lanes.
inline int lane_within(int width) { return static_cast<int>(thread->index) % width; }

}  // namespace linattn::emulator

inline void __syncwarp(unsigned lanes = ~0U) {
  linattn::emulator::check_whole_warp(lanes);
  linattn::emulator::wait_for_warp();
}

template <class T>
T __shfl_sync(unsigned lanes, T x, int source_lane, int width = 32) {
  namespace emulator = linattn::emulator;
  emulator::check_whole_warp(lanes);
  emulator::Registers& registers = *emulator::thread->registers;
  __builtin_memcpy(&registers.shuffled, &x, sizeof x);
  registers.source_lane = (emulator::lane_within(32) & -width) | (source_lane & (width - 1));
  emulator::execute_with_warp(emulator::model_shuffle);
  __builtin_memcpy(&x, &registers.shuffled, sizeof x);
  return x;
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T x, int lane_mask) {
  return __shfl_sync(lanes, x, static_cast<int>(linattn::emulator::thread->index) ^ lane_mask);
}

template <class T>
T __shfl_up_sync(unsigned lanes, T x, unsigned distance, int width = 32) {
  const int own = linattn::emulator::lane_within(width);
  const int source = own - static_cast<int>(distance);
  return __shfl_sync(lanes, x, source >= 0 ? source : own, width);
}

template <class T>
T __shfl_down_sync(unsigned lanes, T x, unsigned distance, int width = 32) {
  const int own = linattn::emulator::lane_within(width);
  const int source = own + static_cast<int>(distance);
  return __shfl_sync(lanes, x, source < width ? source : own, width);
}

inline unsigned __ballot_sync(unsigned lanes, int predicate) {
  namespace emulator = linattn::emulator;
  emulator::check_whole_warp(lanes);
  emulator::Registers& registers = *emulator::thread->registers;
  registers.shuffled = predicate != 0;
  emulator::execute_with_warp(emulator::model_ballot);
  return static_cast<unsigned>(registers.shuffled);
}

inline int __any_sync(unsigned lanes, int predicate) {
  return __ballot_sync(lanes, predicate) != 0;
}
inline int __all_sync(unsigned lanes, int predicate) {
  return __ballot_sync(lanes, predicate) == lanes;
}

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __clz(int bits) { return std::countl_zero(static_cast<unsigned>(bits)); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorInvalidConfiguration };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
};
// NOLINTEND(bugprone-reserved-identifier, performance-enum-size)

using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidValue ? "invalid argument" : "invalid configuration argument";
}

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int /*device*/) {
  const linattn::emulator::Settings& card = linattn::emulator::settings;
  *value = std::array{card.compute_major, 0, card.multiprocessors, card.shared_bytes}.at(which);
  return cudaSuccess;
}

namespace linattn::emulator {

// What a launch of the kernel may ask for.
template <class Kernel>
int& shared_limit(Kernel* kernel) {
  thread_local std::map<Kernel*, int> limits;
  return limits.try_emplace(kernel, 48 << 10).first->second;
}

}  // namespace linattn::emulator

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute /*which*/, int bytes) {
  if (bytes > linattn::emulator::settings.shared_bytes) return cudaErrorInvalidValue;
  linattn::emulator::shared_limit(kernel) = bytes;
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "the limit on a kernel's parameters");
  const unsigned blocks = config->gridDim.x;
  const unsigned threads = config->blockDim.x;
  if (blocks == 0 || blocks >= 1U << 31 || threads == 0 || threads > 1024)
    return cudaErrorInvalidConfiguration;
  if (std::cmp_greater(config->dynamicSmemBytes, linattn::emulator::shared_limit(kernel)))
    return cudaErrorInvalidValue;
  linattn::emulator::run_grid(blocks, threads, config->dynamicSmemBytes,
                              [&] { kernel(arguments...); });
  return cudaSuccess;
}
