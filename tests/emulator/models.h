// What the warp-wide instructions do to the registers of 32 lanes, after NVIDIA's PTX manual.
#pragma once

#include <array>
#include <cstdint>

namespace linattn::emulator {

inline constexpr int kLanes = 32;

// One lane's operands and results.
struct Registers {
  std::uint32_t a[4];  // mma's first operand; for ldmatrix the addressed row, and then the result
  std::uint32_t b[2];
  float sums[4];
  std::uint64_t shuffled;  // for a ballot the vote, and then the result
  int source_lane;
  std::uintptr_t address;
};

using Warp = std::array<Registers, kLanes>;

// Returns what is wrong with the operands, or null.
using Model = const char* (*)(Warp&);

const char* model_shuffle(Warp& warp);
const char* model_ballot(Warp& warp);
const char* model_mma_bf16(Warp& warp);
const char* model_mma_f16(Warp& warp);
const char* model_mma_tf32(Warp& warp);
const char* model_load_matrices(Warp& warp);
const char* model_load_matrices_transposed(Warp& warp);
const char* model_transpose_matrix(Warp& warp);

std::uint32_t model_pack_bf16(float low, float high);
std::uint32_t model_pack_f16(float low, float high);
float model_widen_f16(std::uint16_t bits);
std::uint32_t model_round_tf32(float x);
float model_exp2(float x);
float model_reciprocal(float x);
float model_reciprocal_sqrt(float x);
float model_log2(float x);

}  // namespace linattn::emulator
