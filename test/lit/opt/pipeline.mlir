// RUN: trilith-opt %s --pass-pipeline="builtin.module(func.func(cse), composite-to-tile{target=sm_75})" --pretty \
// RUN:   | filecheck %s
// RUN: trilith-opt %s --pass-pipeline "builtin.module(canonicalize,cse)" --mlir-print-ir-after-all -o %t 2>&1 \
// RUN:   | filecheck %s --check-prefix=DUMP
// RUN: not trilith-opt %s --pass-pipeline="cse" 2>&1 | filecheck %s --check-prefix=BARE
// RUN: not trilith-opt %s --pass-pipeline="builtin.module(cse{)" 2>&1 | filecheck %s --check-prefix=OPEN
// RUN: not trilith-opt %s --pass-pipeline="builtin.module(func.func(tile-allocate))" 2>&1 \
// RUN:   | filecheck %s --check-prefix=NESTED
// RUN: not trilith-opt %s --pass-pipeline="builtin.module()" --cse 2>&1 | filecheck %s --check-prefix=BOTH

// CHECK:      trilith.target = "sm_75"
// CHECK:      %once = arith.addi
// CHECK-NEXT: return %once, %once :

// DUMP:      IR Dump After canonicalize
// DUMP:      return %once, %again :
// DUMP:      IR Dump After cse
// DUMP:      return %once, %once :

// BARE:   --pass-pipeline: found 'cse', expected builtin.module(PASS,...)
// OPEN:   --pass-pipeline: found 'cse{', expected PASS
// NESTED: --pass-pipeline: found 'tile-allocate' in func.func, expected canonicalize or
// BOTH:   --pass-pipeline: found --cse beside it
func.func @twice(%size: index) -> (index, index) {
  %once = arith.addi %size, %size : index
  %again = arith.addi %size, %size : index
  return %once, %again : index, index
}
