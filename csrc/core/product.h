// The arithmetic of a Product.
#pragma once

#include "core/lanes.h"
#include "core/mix.h"

namespace ckpt {
inline namespace CKPT_TARGET {

// Reads the factors of a product, for any lanes.
template <class L>
struct FactorReader {
  using Number = typename L::Number;

  struct Left {
    const Number* numbers;
    CKPT_INLINE void read(const Number* from) { numbers = from; }
  };

  template <int N>
  static CKPT_INLINE void right(const Number* from, int rank, typename L::Real (&values)[N]) {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      const int column = n * L::kWidth;
      memcpy(&values[n], from + column / kPanel * kPanel * rank + column % kPanel, sizeof *values);
    }
  }
};

// N * L::kWidth columns of some rows, from a column that is a multiple of as many. Each element is
// one chain of fused multiply-adds, so it does not depend on the size of the tile.
template <class L, class Reader = FactorReader<L>, int Rows, int N>
CKPT_INLINE void multiply(const Product& product, int64_t row, int64_t column,
                          typename L::Real (&tile)[Rows][N]) {
  using Number = typename L::Number;
  using Real = typename L::Real;
  const int rank = product.rank;
  const Number* const left = reinterpret_cast<const Number*>(product.left) + row * rank;
  const Number* const right = reinterpret_cast<const Number*>(product.right) +
                              column / kPanel * kPanel * rank + column % kPanel;
  CKPT_UNROLL
  for (int i = 0; i < Rows * N; ++i) tile[i / N][i % N] = Real{};
  CKPT_NO_UNROLL
  for (int64_t first = 0; first < rank; first += kRankMultiple) {
    typename Reader::Left lefts[Rows];
    CKPT_UNROLL
    for (int i = 0; i < Rows; ++i) lefts[i].read(left + int64_t{i} * rank + first);
    CKPT_UNROLL
    for (int r = 0; r < kRankMultiple; ++r) {
      Real rights[N];
      Reader::right(right + (first + r) * kPanel, rank, rights);
      CKPT_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const Real factor = lefts[i].numbers[r] - Real{};
        CKPT_UNROLL
        for (int n = 0; n < N; ++n) tile[i][n] = L::fma(factor, rights[n], tile[i][n]);
      }
    }
  }
}

template <class Number>
CKPT_INLINE Number element_of(const Product& product, int64_t index) {
  Number value[1][1];
  index += product.first + product.columns;  // which is then not negative
  multiply<Scalar<Number>>(product, index / product.columns - 1, index % product.columns, value);
  return value[0][0];
}

}  // namespace CKPT_TARGET
}  // namespace ckpt
