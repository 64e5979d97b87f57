#pragma once

#include "array.h"
#include "base/planes.h"

namespace linattn::test {

// The array is [rows, 1, C, planes].
inline Planes planes_of(Array& array) {
  const Rows rows = array.rows(1);
  return {rows.data, rows.batch_stride, rows.row_stride, size_of(array.dtype()), array.dtype()};
}

}  // namespace linattn::test
