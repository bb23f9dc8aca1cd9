// RUN: trilith-opt %s --split-input-file --canonicalize --cse --loop-invariant-code-motion | filecheck %s
// RUN: trilith-opt --split-input-file --print-locations --pretty -o %t < %s
// RUN: filecheck %s --check-prefix=LOCATION < %t

// CHECK-LABEL: @folds
// CHECK-NEXT: arith.constant 4 : index
// CHECK-NEXT: return
// LOCATION: arith.addi {{.*}} loc("<stdin>":11:8)
func.func @folds() -> index {
  %0 = arith.constant 2 : index
  %1 = arith.addi %0, %0 : index
  return %1 : index
}

// -----

// CHECK: // -----
// CHECK-LABEL: @hoists
// CHECK-NEXT: "plan.multiprocessors"
// CHECK-NEXT: scf.for
// CHECK-NOT: "plan.multiprocessors"
// LOCATION: plan.multiprocessors {{.*}} loc("<stdin>":25:10)
func.func @hoists(%n: index, %end: index) -> index {
  %sum = scf.for %i = %n to %end step %n iter_args(%total = %n) -> index {
    %0 = "plan.multiprocessors"() : () -> index
    %1 = "plan.multiprocessors"() : () -> index
    %2 = arith.muli %0, %total : index
    %3 = arith.addi %1, %2 : index
    scf.yield %3 : index
  }
  return %sum : index
}
