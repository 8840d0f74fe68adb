// Loads the inputs of a mix: a block of adjacent elements, or scattered ones.
#pragma once

#include "core/convert.h"
#include "core/product.h"

namespace ckpt {
inline namespace CKPT_TARGET {

template <class L>
CKPT_INLINE typename L::Real splat(double value) {
  return typename L::Number(value) - typename L::Real{};
}

template <class L, int N>
CKPT_INLINE void load_tensor(const Tensor& input, int64_t index, typename L::Real (&values)[N]) {
  if constexpr (L::kMultiplies) {
    if (input.is_product) {
      const Product& product = *reinterpret_cast<const Product*>(input.data);
      values[0] = input.dtype == kF64 ? element_of<double>(product, index)
                                      : element_of<float>(product, index);
      return;
    }
  }
  load<L>(input.data, input.dtype, index, values);
  if constexpr (L::kRounds) L::round(input, index, values);
}

template <class L, int N>
CKPT_INLINE void load_input(const Mix& mix, int k, int64_t index, typename L::Real (&values)[N]) {
  const Tensor input = mix.inputs[k];
  const int size = item_size(dtype_for<L>(input.dtype));
  L::prefetch(input.data + index * size, N * L::kWidth * size);
  load_tensor<L>(input, index, values);
}

template <int Size, int Count>
CKPT_INLINE void copy_scattered(const char* from, const int32_t (&offsets)[Count], char* to) {
  CKPT_UNROLL
  for (int i = 0; i < Count; ++i) memcpy(to + i * Size, from + int64_t{offsets[i]} * Size, Size);
}

// The elements that lie some `offsets` from element `index`.
template <class L, int N>
CKPT_INLINE void load_scattered(Tensor input, int64_t index, const typename L::I32 (&offsets)[N],
                                typename L::Real (&values)[N]) {
  if constexpr (L::kWidth == 1) {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      typename L::Real value[1];
      load_tensor<L>(input, index + offsets[n], value);
      values[n] = value[0];
    }
  } else {
    int32_t each[N * L::kWidth];
    char packed[N * sizeof(typename L::Real)];
    memcpy(each, offsets, sizeof each);
    const int size = item_size(dtype_for<L>(input.dtype));
    const char* const from = input.data + index * size;
    if (size == 2) {
      copy_scattered<2>(from, each, packed);
    } else if (size == 1) {
      copy_scattered<1>(from, each, packed);
    } else if (size == 4) {
      copy_scattered<4>(from, each, packed);
    } else if constexpr (sizeof(typename L::Number) == 8) {
      copy_scattered<8>(from, each, packed);
    } else {
      __builtin_unreachable();
    }
    input.data = packed;
    load_tensor<L>(input, 0, values);
  }
}

}  // namespace CKPT_TARGET
}  // namespace ckpt
