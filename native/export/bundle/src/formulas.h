// The arithmetic that a kernel's Python did on M, alpha and beta, done again with Python's rules.
#pragma once
#include <cmath>
#include <cstdint>
#include <vector>

namespace cktune::bundle {

using Integer = std::int64_t;
using Index = std::int32_t;  // Of a row in one of a bundle's tables.

enum class Operator {
  kInteger,
  kReal,
  kM,
  kAlpha,
  kBeta,
  kAdd,
  kSubtract,
  kMultiply,
  kFloorDivide,
  kModulo,
  kAnd,
  kAbsolute,
  kTruncate,
  kIsInteger,
  kLess,
  kEqual,
};

struct Formula {
  Operator kind;
  bool is_real;
  Integer left, right;  // Earlier formulas, except that an integer constant is its own `left`.
  double constant;
};

// A number fits neither 64 bits nor the place that a plan has for it.
struct Overflow {};

class Evaluation {
 public:
  Evaluation(const std::vector<Formula>& formulas, Integer m, double alpha, double beta)
      : formulas_(formulas), m_(m), alpha_(alpha), beta_(beta) {}

  Integer integer(Integer index) const {
    const Formula& formula = formulas_.at(index);
    switch (formula.kind) {
      case Operator::kInteger:
        return formula.left;
      case Operator::kM:
        return m_;
      case Operator::kTruncate:
        if (std::abs(real(formula.left)) >= 0x1p63) throw Overflow{};
        return Integer(real(formula.left));
      case Operator::kIsInteger:
        return std::trunc(real(formula.left)) == real(formula.left);
      default:
        if (formulas_.at(formula.left).is_real || formulas_.at(formula.right).is_real) {
          const double left = real(formula.left), right = real(formula.right);
          return formula.kind == Operator::kLess ? left < right : left == right;
        }
        return compute(formula.kind, integer(formula.left), integer(formula.right));
    }
  }

  double real(Integer index) const {
    const Formula& formula = formulas_.at(index);
    if (!formula.is_real) return double(integer(index));
    switch (formula.kind) {
      case Operator::kAlpha:
        return alpha_;
      case Operator::kBeta:
        return beta_;
      case Operator::kAdd:
        return real(formula.left) + real(formula.right);
      case Operator::kSubtract:
        return real(formula.left) - real(formula.right);
      case Operator::kMultiply:
        return real(formula.left) * real(formula.right);
      case Operator::kAbsolute:
        return std::abs(real(formula.left));
      default:
        return formula.constant;
    }
  }

 private:
  static Integer compute(Operator kind, Integer left, Integer right) {
    Integer result;
    switch (kind) {
      case Operator::kAdd:
        return __builtin_add_overflow(left, right, &result) ? throw Overflow{} : result;
      case Operator::kSubtract:
        return __builtin_sub_overflow(left, right, &result) ? throw Overflow{} : result;
      case Operator::kMultiply:
        return __builtin_mul_overflow(left, right, &result) ? throw Overflow{} : result;
      case Operator::kFloorDivide:
      case Operator::kModulo: {
        if (right == 0 || left == INT64_MIN) throw Overflow{};
        // C++ rounds a quotient towards zero, and Python rounds it down.
        const bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
        return kind == Operator::kModulo ? left % right + rounded_up * right
                                         : left / right - rounded_up;
      }
      case Operator::kAnd:
        return left & right;
      case Operator::kAbsolute:
        return left < 0 ? compute(Operator::kSubtract, 0, left) : left;
      case Operator::kLess:
        return left < right;
      default:
        return left == right;
    }
  }

  const std::vector<Formula>& formulas_;
  Integer m_;
  double alpha_, beta_;
};

}  // namespace cktune::bundle
