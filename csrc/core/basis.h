// The weights that an interpolating B-spline gives its anchors at a point.
#pragma once

#include "core/table.h"

namespace ckpt {

struct Spline {
  int anchors;
  int order;
  const double* at;       // [anchors], increasing
  const double* knots;    // [anchors + order + 1]
  const double* inverse;  // [anchors][anchors], of the collocation matrix; unused below order 2
};

// Writes the order + 1 basis functions that are not zero at t, and returns the index of the first.
// Outside the knots it continues the nearest polynomial piece.
CKPT_INLINE int basis(const Spline& spline, double t, double* values) {
  const double* knots = spline.knots;
  int span = spline.order;
  while (span < spline.anchors - 1 && t >= knots[span + 1]) ++span;
  values[0] = 1;
  for (int degree = 1; degree <= spline.order; ++degree) {
    double carried = 0;
    for (int i = 0; i < degree; ++i) {
      const double left = knots[span + 1 + i - degree], right = knots[span + 1 + i];
      const double share = values[i] / (right - left);
      values[i] = carried + (right - t) * share;
      carried = (t - left) * share;
    }
    values[degree] = carried;
  }
  return span - spline.order;
}

// Whether t is `position` but for rounding, as 0.2 * 3 is 0.6: within 4 ulps.
CKPT_INLINE bool is_near(double t, double position) {
  uint64_t exponent;
  memcpy(&exponent, &position, sizeof exponent);
  exponent &= 0x7ff0000000000000u;
  double binade;
  memcpy(&binade, &exponent, sizeof binade);
  return __builtin_fabs(t - position) <= 4 * 0x1p-52 * binade;
}

// Whether t lies between the first and last anchors, give or take rounding.
CKPT_INLINE bool covers(const Spline& spline, double t) {
  const double first = spline.at[0], last = spline.at[spline.anchors - 1];
  return (t >= first && t <= last) || is_near(t, first) || is_near(t, last);
}

// An fp32 t means the anchor that rounds to it, if there is one.
CKPT_INLINE double from_f32(const Spline& spline, float t) {
  for (int k = 0; k < spline.anchors; ++k) {
    if (float(spline.at[k]) == t) return spline.at[k];
  }
  return t;
}

// Writes one weight per anchor. `scratch` has room for order + 1 values.
CKPT_INLINE void spline_weights(const Spline& spline, double t, double* weights, double* scratch) {
  for (int k = 0; k < spline.anchors; ++k) weights[k] = 0;
  // Order 0 does not snap: a step function must step exactly where scipy's does.
  for (int k = 0; k < spline.anchors && spline.order > 0; ++k) {
    if (is_near(t, spline.at[k])) {
      weights[k] = 1;
      return;
    }
  }
  const int first = basis(spline, t, scratch);
  for (int i = 0; i <= spline.order; ++i) {
    if (spline.order < 2) {
      weights[first + i] = scratch[i];
      continue;
    }
    const double* row = spline.inverse + int64_t{first + i} * spline.anchors;
    for (int k = 0; k < spline.anchors; ++k) {
      weights[k] = __builtin_fma(scratch[i], row[k], weights[k]);
    }
  }
  // Far outside the anchors the weights are large, and their rounding errors would hide that they
  // sum to one. The largest weight absorbs the difference.
  double total = 0;
  int largest = 0;
  for (int k = 0; k < spline.anchors; ++k) {
    total += weights[k];
    if (__builtin_fabs(weights[k]) > __builtin_fabs(weights[largest])) largest = k;
  }
  if (__builtin_fabs(total - 1) > 1e-13) weights[largest] += 1 - total;
}

}  // namespace ckpt
