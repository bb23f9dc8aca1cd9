"""Small simt-stage programs written by hand, so that the runtime is tested apart from the passes above it."""

import re

_POINTER = "!llvm.ptr<1>"

# out = a + b, for `count` groups of four floats.
_ADD_KERNEL = f"""
  "simt.kernel"() ({{
  ^bb0(%a: {_POINTER}, %b: {_POINTER}, %out: {_POINTER}, %count: i32):
    %threads = arith.constant 64 : i32
    %bytes = arith.constant 16 : i64
    %thread = "simt.thread_id"() : () -> i32
    %block = "simt.block_id"() : () -> i32
    %first = arith.muli %block, %threads : i32
    %group = arith.addi %first, %thread : i32
    %inside = arith.cmpi slt, %group, %count : i32
    %wide = arith.extsi %group : i32 to i64
    %offset = arith.muli %wide, %bytes : i64
    %x = "simt.load"(%a, %offset, %inside) : ({_POINTER}, i64, i1) -> vector<4xf32>
    %y = "simt.load"(%b, %offset, %inside) : ({_POINTER}, i64, i1) -> vector<4xf32>
    %sum = arith.addf %x, %y : vector<4xf32>
    "simt.store"(%sum, %out, %offset, %inside) : (vector<4xf32>, {_POINTER}, i64, i1) -> ()
  }}) {{sym_name = "add", threads = 64, shared_bytes = 0, resident = 1}} : () -> ()
"""

# Copies a box of 8 rows of 32 halves through shared memory, of which it asks for more than the default 48 KB.
_COPY_KERNEL = f"""
  "simt.kernel"() ({{
  ^bb0(%map: !llvm.ptr, %out: {_POINTER}):
    %true = arith.constant true
    %zero = arith.constant 0 : i32
    %eight = arith.constant 8 : i32
    %sixteen = arith.constant 16 : i32
    %barrier = arith.constant 512 : i32
    %thread = "simt.thread_id"() : () -> i32
    %block = "simt.block_id"() : () -> i32
    %row = arith.muli %block, %eight : i32
    %leader = arith.cmpi eq, %thread, %zero : i32
    scf.if %leader {{
      "simt.mbarrier_init"(%barrier) {{count = 1}} : (i32) -> ()
      "simt.mbarrier_init_fence"() : () -> ()
    }}
    "simt.barrier"() {{id = 0, threads = 32}} : () -> ()
    scf.if %leader {{
      "simt.mbarrier_expect"(%barrier) {{bytes = 512}} : (i32) -> ()
      "simt.tensor_copy"(%zero, %map, %barrier, %zero, %row) {{operandSegmentSizes = array<i32: 1, 1, 1, 2>}}
        : (i32, !llvm.ptr, i32, i32, i32) -> ()
    }}
    "simt.mbarrier_wait"(%barrier, %zero) : (i32, i32) -> ()
    %address = arith.muli %thread, %sixteen : i32
    %halves = "simt.shared_load"(%address) : (i32) -> vector<8xf16>
    %start = arith.muli %block, %barrier : i32
    %place = arith.addi %start, %address : i32
    %offset = arith.extsi %place : i32 to i64
    "simt.store"(%halves, %out, %offset, %true) : (vector<8xf16>, {_POINTER}, i64, i1) -> ()
  }}) {{sym_name = "copy", threads = 32, shared_bytes = 65536, resident = 1}} : () -> ()
"""

ROWS = "memref<?x4xf32>"


def module(target, *parts):
    return f'module attributes {{trilith.stage = "simt", trilith.target = "{target}"}} {{{"".join(parts)}}}\n'


def launch_add(blocks, a, b, out, count):
    return (
        f'"plan.launch"({blocks}, {a}, {b}, {out}, {count}) '
        "{kernel = @add, threads = 64, shared_bytes = 0, operandSegmentSizes = array<i32: 1, 4>} "
        f": (index, {ROWS}, {ROWS}, {ROWS}, index) -> ()"
    )


def with_plan(body, results=ROWS, target="sm_80"):
    """A plan over `x` and `y`, which may launch `add`. It has %rows and %y_rows, and a constant for each %cN."""
    constants = "".join(f"%c{n} = arith.constant {n} : index\n    " for n in sorted({0, *map(int, _used(body))}))
    plan = f"""
  func.func @main(%x: {ROWS} {{trilith.name = "x"}}, %y: {ROWS} {{trilith.name = "y"}}) -> ({results}) {{
    {constants}%rows = memref.dim %x, %c0 : {ROWS}
    %y_rows = memref.dim %y, %c0 : {ROWS}
    {body}
  }}
"""
    return module(target, _ADD_KERNEL, plan)


def _used(body):
    return re.findall(r"%c(\d+)\b", body)


def add_twice(target="sm_80"):
    """x + y + y, in two launches with a workspace between them."""
    body = f"""%same = arith.cmpi eq, %rows, %y_rows : index
    cf.assert %same, "y: expected as many rows as x {{sic}}"
    %blocks = arith.ceildivsi %rows, %c64 : index
    %once = memref.alloc(%rows) : {ROWS}
    %twice = memref.alloc(%rows) : {ROWS}
    {launch_add("%blocks", "%x", "%y", "%once", "%rows")}
    {launch_add("%blocks", "%once", "%y", "%twice", "%rows")}
    return %twice : {ROWS}"""
    return with_plan(body, target=target)


def several_results():
    """x + y as one flat row; the same buffer in pairs; x itself; and integers that nothing writes."""
    results = f"memref<?xf32>, memref<?x2xf32>, {ROWS}, memref<3xi32>"
    reshape = '"plan.reshape"(%sum, {}) {{operandSegmentSizes = array<i32: 1, 1>}} : (' + ROWS + ", index) -> {}"
    body = f"""%blocks = arith.ceildivsi %rows, %c64 : index
    %sum = memref.alloc(%rows) : {ROWS}
    {launch_add("%blocks", "%x", "%y", "%sum", "%rows")}
    %elements = arith.muli %rows, %c4 : index
    %pairs = arith.muli %y_rows, %c2 : index
    %flat = {reshape.format("%elements", "memref<?xf32>")}
    %paired = {reshape.format("%pairs", "memref<?x2xf32>")}
    %unwritten = memref.alloc() : memref<3xi32>
    return %flat, %paired, %x, %unwritten : {results}"""
    return with_plan(body, results)


def with_grid(blocks="%rows", count="%c0", before="", target="sm_80"):
    """One launch of any size, which adds the first `count` rows."""
    body = f"""{before}
    %out = memref.alloc(%rows) : {ROWS}
    {launch_add(blocks, "%x", "%y", "%out", count)}
    return %out : {ROWS}"""
    return with_plan(body, target=target)


def drop_last_row(stride=64, swizzle=0):
    """x[:-1] through a tensor map, padded with zeros to a multiple of 8 rows."""
    plan = f"""
  func.func @main(%x: memref<?x32xf16> {{trilith.name = "x"}}) -> memref<?x32xf16> {{
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c8 = arith.constant 8 : index
    %c32 = arith.constant 32 : index
    %stride = arith.constant {stride} : index
    %all = memref.dim %x, %c0 : memref<?x32xf16>
    %rows = arith.subi %all, %c1 : index
    %blocks = arith.ceildivsi %rows, %c8 : index
    %padded = arith.muli %blocks, %c8 : index
    %out = memref.alloc(%padded) : memref<?x32xf16>
    %map = "plan.encode_tensor_map"(%x, %c32, %rows, %stride)
      {{box = array<i64: 32, 8>, swizzle = {swizzle}, operandSegmentSizes = array<i32: 1, 2, 1>}}
      : (memref<?x32xf16>, index, index, index) -> !plan.tensor_map
    "plan.launch"(%blocks, %map, %out)
      {{kernel = @copy, threads = 32, shared_bytes = 65536, operandSegmentSizes = array<i32: 1, 2>}}
      : (index, !plan.tensor_map, memref<?x32xf16>) -> ()
    return %out : memref<?x32xf16>
  }}
"""
    return module("sm_90a", _COPY_KERNEL, plan)
