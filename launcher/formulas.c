#include "formulas.h"

#define ENUMERATE(name) OP_##name,
enum { FOR_EACH_OPERATION(ENUMERATE) };

static bool calculate(int64_t operation, int64_t a, int64_t b, int64_t *value) {
  bool divides = operation >= OP_divsi && operation <= OP_ceildivsi;
  bool shifts = operation == OP_shli || operation == OP_shrsi;
  if ((divides && b == 0) || (shifts && (b < 0 || b >= 63))) return false;
  switch (operation) {
    case OP_addi: return !__builtin_add_overflow(a, b, value);
    case OP_subi: return !__builtin_sub_overflow(a, b, value);
    case OP_muli: return !__builtin_mul_overflow(a, b, value);
    case OP_shli: return !__builtin_mul_overflow(a, INT64_C(1) << b, value);
    case OP_shrsi: *value = a >> b; break;
    case OP_divsi: *value = a / b; break;
    case OP_remsi: *value = a % b; break;
    case OP_floordivsi: *value = a / b - (a % b != 0 && (a < 0) != (b < 0)); break;
    case OP_ceildivsi: *value = a / b + (a % b != 0 && (a < 0) == (b < 0)); break;
    case OP_minsi: *value = a < b ? a : b; break;
    case OP_maxsi: *value = a > b ? a : b; break;
    case OP_andi: *value = a & b; break;
    case OP_ori: *value = a | b; break;
    case OP_xori: *value = a ^ b; break;
    case OP_eq: *value = a == b; break;
    case OP_ne: *value = a != b; break;
    case OP_slt: *value = a < b; break;
    case OP_sle: *value = a <= b; break;
    case OP_sgt: *value = a > b; break;
    case OP_sge: *value = a >= b; break;
    default: return false;
  }
  return true;
}

bool evaluate(const Step *step, const int64_t *slots, int64_t *value) {
  switch (step->operation) {
    case OP_constant:
      *value = step->a;
      return true;
    case OP_require:
      *value = slots[step->a];
      return *value != 0;
    case OP_select:
      *value = slots[slots[step->a] ? step->b : step->c];
      return true;
    default:  // No slot holds -2^63, so no division overflows.
      return calculate(step->operation, slots[step->a], slots[step->b], value) && *value != INT64_MIN;
  }
}
