#include "cpu/spline.h"

#include <stdexcept>
#include <utility>

namespace ckpt {

FittedSpline::FittedSpline(std::vector<double> positions, int spline_order)
    : at(std::move(positions)), order(spline_order) {
  if (order < 0 || at.size() <= size_t(order) || at.size() > kMaxInputs) {
    throw std::invalid_argument("a spline needs from order + 1 to 1024 anchors");
  }
  place_knots();
  if (order >= 2) invert_collocation();
}

Spline FittedSpline::view() const {
  return {int(at.size()), order, at.data(), knots.data(), inverse.data()};
}

std::vector<double> FittedSpline::weights(double t) const {
  std::vector<double> result(at.size()), scratch(order + 1);
  spline_weights(view(), t, result.data(), scratch.data());
  return result;
}

bool FittedSpline::covers(double t) const { return ckpt::covers(view(), t); }

void FittedSpline::place_knots() {
  knots.assign(order + 1, at.front());
  const int interior = int(at.size()) - order - 1;
  for (int i = 0; i < interior; ++i) {
    const int next = i + order / 2 + 1;
    const bool on_anchor = order % 2 == 1 || order == 0;
    knots.push_back(on_anchor ? at[next] : (at[next - 1] + at[next]) / 2);
  }
  knots.insert(knots.end(), order + 1, at.back());
}

// Not LAPACK, whose last bits vary with the processor. The matrix is banded and totally positive,
// so elimination is stable without pivoting.
void FittedSpline::invert_collocation() {
  const size_t n = at.size();
  std::vector<double> matrix(n * n), values(order + 1);
  inverse.assign(n * n, 0);
  for (size_t row = 0; row < n; ++row) {
    const int first = basis(view(), at[row], values.data());
    for (int i = 0; i <= order; ++i) matrix[row * n + first + i] = values[i];
    inverse[row * n + row] = 1;
  }
  const auto eliminate = [&](size_t row, size_t pivot) {
    const double factor = matrix[row * n + pivot] / matrix[pivot * n + pivot];
    if (factor == 0) return;
    for (size_t column = 0; column < n; ++column) {
      matrix[row * n + column] -= factor * matrix[pivot * n + column];
      inverse[row * n + column] -= factor * inverse[pivot * n + column];
    }
    matrix[row * n + pivot] = 0;
  };
  for (size_t pivot = 0; pivot < n; ++pivot) {
    for (size_t row = pivot + 1; row < n; ++row) eliminate(row, pivot);
  }
  for (size_t pivot = n; pivot-- > 0;) {
    for (size_t row = 0; row < pivot; ++row) eliminate(row, pivot);
  }
  for (size_t row = 0; row < n; ++row) {
    for (size_t column = 0; column < n; ++column)
      inverse[row * n + column] /= matrix[row * n + row];
  }
}

}  // namespace ckpt
