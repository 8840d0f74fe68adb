// Works out whole rows of a Product, a tile of registers at a time.
#pragma once

#include "core/product.h"
#include "cpu/isa.h"

namespace ckpt {
inline namespace CKPT_TARGET {

template <class L>
struct Multiplier {
  using Number = typename L::Number;
  using Real = typename L::Real;
  // Six rows of four vectors fill 32 registers, as AVX-512 and NEON have; of two, 16.
#ifdef __aarch64__
  static constexpr int kVectors = 4;
#else
  static constexpr int kVectors = sizeof(Real) == 64 ? 4 : 2;
#endif
  static constexpr int kColumns = kVectors * L::kWidth;

  // Columns are the outer loop, so that their part of the right factor stays in the first cache.
  static void rows(const Product& shared, int64_t begin, int64_t end, char* out) {
    const Product product = shared;  // which no store can alias
    for (int64_t column = 0; column < product.columns; column += kColumns) {
      Number* to = reinterpret_cast<Number*>(out) + column;
      int64_t row = begin;
      for (; row + kTileRows <= end; row += kTileRows, to += kTileRows * product.columns) {
        tile<kTileRows>(product, row, column, to);
      }
      for (; row + 2 <= end; row += 2, to += 2 * product.columns) tile<2>(product, row, column, to);
      if (row < end) tile<1>(product, row, column, to);
    }
  }

  template <int Rows>
  static CKPT_INLINE void tile(const Product& product, int64_t row, int64_t column, Number* to) {
    Real values[Rows][kVectors];
    multiply<L>(product, row, column, values);
    const int64_t count = product.columns - column;
    Number edge[Rows][kColumns];
    Number* const first = count < kColumns ? edge[0] : to;
    const int64_t stride = count < kColumns ? kColumns : product.columns;
    CKPT_UNROLL
    for (int i = 0; i < Rows; ++i) {
      L::template write<Number>(reinterpret_cast<char*>(first + i * stride), values[i]);
    }
    for (int i = 0; count < kColumns && i < Rows; ++i) {
      memcpy(to + i * product.columns, edge[i], count * sizeof(Number));
    }
  }
};

}  // namespace CKPT_TARGET
}  // namespace ckpt
