// Fits an interpolating B-spline: not-a-knot knots, and the inverse of the collocation matrix.
#pragma once

#include <vector>

#include "core/basis.h"

namespace ckpt {

class FittedSpline {
 public:
  // `at` increases strictly and has more than `order` entries.
  FittedSpline(std::vector<double> at, int order);

  std::vector<double> weights(double t) const;
  // Whether t lies between the first and last anchors, give or take rounding.
  bool covers(double t) const;
  Spline view() const;

  const std::vector<double> at;
  const int order;
  std::vector<double> knots;
  std::vector<double> inverse;

 private:
  void place_knots();
  void invert_collocation();
};

}  // namespace ckpt
