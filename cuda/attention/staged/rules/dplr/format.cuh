// RWKV-7's rule (attention/rules/dplr.h) on tensor cores. S is the state before a chunk, and each
// product of two tokens includes the decay between them. A token's `a` reads the state before that
// token's gate acts, and its query reads it after.
//
//   prepare    P_k = tril(Q K^T)       P_b = tril(Q B^T)
//              A_k = tril(A K^T, -1)   A_b = tril(A B^T, -1)   M = A_b (I - A_b)^-1
//   sweep      U = (I + M) (A S + A_k V)          out = Q S + P_k V + P_b U     S += K^T V + B^T U
//   in reverse dU = (I + M)^T (B dS + P_b^T dO)   dV = K dS + P_k^T dO + A_k^T dU
//              dS += Q^T dO + A^T dU
//   gradients  dq, dk, da, db and the gates', from S and dS
//
// The records' Q, P_k and P_b include the scale.
#pragma once

#include "cuda/attention/staged/record.cuh"

namespace linattn::cuda::attention::staged {

template <DType kDType>
using Dplr = Variant<kDType, Kind::kTwoWrites, true>;

namespace dplr {

// The triangles, by reader and writer. The records have M in the place of A_b.
enum Pairs : std::uint8_t { kQK, kAB, kQB, kAK };

using Operand = Split<2>;

}  // namespace dplr

}  // namespace linattn::cuda::attention::staged
