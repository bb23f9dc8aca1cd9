// The steps of a plan, as _runtime/plan.py defines them.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define FOR_EACH_OPERATION(X) \
  X(constant) X(require) X(select) \
  X(addi) X(subi) X(muli) X(divsi) X(remsi) X(floordivsi) X(ceildivsi) X(minsi) X(maxsi) \
  X(andi) X(ori) X(xori) X(shli) X(shrsi) X(eq) X(ne) X(slt) X(sle) X(sgt) X(sge)

typedef struct {
  int64_t operation, a, b, c;
} Step;

// Gives false where a requirement fails or the value is not strictly between -2^63 and 2^63.
bool evaluate(const Step *step, const int64_t *slots, int64_t *value);
