"""Atomics, views and single elements of fragments in tile IR."""

import pytest
import torch
from ir_programs import TYPES, assert_equal, integers, is_host, program, run, simulated_chip

import torch_tile
from torch_tile import _testing

NUMBERS = [torch.int8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", NUMBERS, ids=TYPES.get)
@pytest.mark.parametrize("columns", [1024, 1002])
def test_blocks_combine_into_a_tensor(device, dtype, columns):
    x = integers(5, 1024, dtype=dtype)
    updates = [f"y[{row}, i] = x[block_index(0), i] atomic {op}" for row, op in enumerate(["add", "max", "min"])]
    body = "parallel (i) over [1024] {\n" + "\n".join(updates) + "}"
    y = run(body, device, grid=5, x=x, y=torch.ones(3, columns, dtype=dtype))
    x = torch.cat([x, torch.ones(1, 1024, dtype=dtype)])[:, :columns]
    assert_equal(y, torch.stack([x.sum(0, dtype=dtype), x.amax(0), x.amin(0)]))


@pytest.mark.parametrize("dtype", [torch.int32, torch.float16, torch.bfloat16, torch.float32], ids=TYPES.get)
def test_histogram_in_shared_memory(device, dtype):
    x = torch.randint(16, (1000,), dtype=torch.int32)
    body = f"""
      shared bins: {TYPES[dtype]}[16]
      parallel (i) over [16] {{ bins[i] = 0'{TYPES[dtype]} }}
      parallel (i) over [1000] {{ bins[x[i]] = 1'{TYPES[dtype]} atomic add }}
      copy bins -> y"""
    assert_equal(run(body, device, x=x, y=torch.empty(16, dtype=dtype)), x.bincount().to(dtype))


@pytest.mark.parametrize("order", ["relaxed", "acquire", "release", "acquire_release", "sequential"])
def test_old_values_are_all_different(device, order):
    body = f"""
      local ticket: i32[1]
      parallel (i) over [200] {{
        counter[0] = 1 atomic add {order} previous ticket
        y[block_index(0), i] = ticket[0]
      }}"""
    y = run(body, device, grid=3, counter=torch.zeros(1, dtype=torch.int32), y=torch.empty(3, 200, dtype=torch.int32))
    assert y.flatten().sort().values.tolist() == list(range(600))


def test_every_thread_makes_an_atomic_outside_parallel_loops(device):
    if is_host(device):
        with pytest.raises(RuntimeError, match="uses an atomic that each of 128 threads makes"):
            run("y[0] = 1.0 atomic add", device, y=torch.zeros(1))
    else:
        assert run("y[0] = 1.0 atomic add", device, grid=2, y=torch.zeros(1)).item() == 256


def test_replicas_add_once(device):
    x = integers(8, 256)
    body = """
      fragment f: f32[8, 256]
      fragment sums: f32[8]
      copy x -> f
      reduce add f dim 1 -> sums
      parallel (i) over [8] { y[i] = sums[i] atomic add }
      parallel (i) over [8] {
        sums[i] = sums[i] * 2.0
        y[i] = sums[i] atomic add
      }
      parallel (i, j) over [8, 256] { y[i] = f[i, j] - sums[i] atomic add }"""
    assert_equal(run(body, device, x=x, y=torch.zeros(8)), x.sum(1) * (4 - 512))


LAST_BLOCK_SUMS = """
  shared order: i32[1]
  local ticket: i32[1]
  parallel (i) over [128] { parts[block_index(0), i] = f32(i + block_index(0)) }
  barrier(0, 128)
  parallel (i) over [1] {
    counter[0] = 1 atomic add acquire_release previous ticket
    order[0] = ticket[0]
  }
  if order[0] == 2 {
    parallel (i) over [128] { y[i] = parts[0, i] + parts[1, i] + parts[2, i] }
  }"""


def last_block_sums(device, body=LAST_BLOCK_SUMS):
    counter = torch.zeros(1, dtype=torch.int32)
    return run(body, device, grid=3, parts=torch.empty(3, 128), counter=counter, y=torch.empty(128))


def test_release_and_acquire_order_blocks(device):
    body = LAST_BLOCK_SUMS.replace("barrier(0, 128)", "") if is_host(device) else LAST_BLOCK_SUMS
    assert_equal(last_block_sums(device, body), torch.arange(128.0) * 3 + 3)


def test_the_simulator_finds_races_with_atomics():
    cpu = torch.device("cpu")
    with torch_tile.simulate("sm_80"):
        with pytest.raises(torch_tile.SimulationError, match=r"race on byte \d+ of global buffer parts"):
            last_block_sums(cpu, LAST_BLOCK_SUMS.replace("acquire_release", "relaxed"))
        with pytest.raises(torch_tile.SimulationError, match=r"race .* the atomic update by thread \d+ of block 1"):
            run("y[0] = 1.0 atomic add\n y[block_index(0) + 1] = y[0]", cpu, grid=2, y=torch.zeros(3))


@pytest.mark.parametrize(("dtype", "instruction"), [(torch.float32, "v4.f32"), (torch.bfloat16, "noftz.v4.bf16x2")])
def test_atomic_sums_are_vectors_on_hopper(dtype, instruction):
    tensors = {"x": torch.empty(1024, dtype=dtype), "y": torch.empty(1024, dtype=dtype)}
    [binary] = _testing.assemble(program("parallel (i) over [1024] { y[i] = x[i] atomic add }", tensors), "sm_90a")
    assert f"red.global.add.{instruction}" in binary.assembly


def test_a_value_for_reads_outside(device):
    text = """
      tensor x: f32[50, 64] outside -inf'f32
      tensor y: f32[64, 64]
      kernel "k" {
        shared s: f32[32, 64]
        for row = 0 to 64 step 32 pipelined stages 2 {
          copy x[row +: 32, 0 +: 64] -> s
          parallel (i, j) over [32, 64] { y[row + i, j] = min(s[i, j], x[0, j - 1]) }
        }
      }"""
    x, y = torch.randn(50, 64, device=device), torch.empty(64, 64, device=device)
    _testing.run_program(text, [x, y])
    padded = torch.nn.functional.pad(x, (1, 0, 0, 14), value=-torch.inf)
    assert_equal(y, torch.minimum(padded[:, 1:], padded[0, :-1]))


@pytest.mark.parametrize("scope", ["shared", "fragment"])
def test_reshaped_tile(device, scope):
    x = integers(16, 96)
    body = f"""
      {scope} tile: f32[16, 96]
      {scope} groups: f32[16, 3, 32] views tile
      fragment held: f32[16, 3, 32]
      fragment sums: f32[48]
      fragment by_group: f32[16, 3] views sums
      copy x -> tile
      copy groups -> held
      reduce add {"groups" if scope == "fragment" else "held"} dim 2 -> by_group
      parallel (i, g, j) over [16, 3, 32] {{ groups[i, g, j] = groups[i, g, j] + sums[i * 3 + g] }}
      copy tile -> y"""
    groups = x.view(16, 3, 32)
    assert_equal(run(body, device, x=x, y=torch.empty(16, 96)), (groups + groups.sum(2, keepdim=True)).view(16, 96))


@pytest.mark.parametrize("scope", ["shared", "fragment", "local"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.int64], ids=TYPES.get)
@pytest.mark.parametrize("writes_view", [False, True])
def test_views_of_other_types(device, scope, dtype, writes_view):
    x = torch.randn(4, 8).view(torch.int32)
    y = x.view(dtype).flatten()
    body = f"{scope} tile: i32[4, 8]\n {scope} other: {TYPES[dtype]}[{len(y)}] views tile\n"
    if writes_view:
        assert_equal(run(body + "copy y -> other\n copy tile -> x", device, y=y, x=torch.zeros_like(x)), x)
    else:
        assert_equal(run(body + "copy x -> tile\n copy other -> y", device, x=x, y=torch.zeros_like(y)), y)


def test_view_of_a_tensor_is_guarded_by_its_own_shape(device):
    x = torch.randn(6, 20)
    body = """
      global rows: i16[12, 20] views x
      global flat: i16[288] views y
      parallel (i, j) over [12, 24] { flat[i * 24 + j] = rows[i, j] }"""
    y = run(body, device, x=x, y=torch.ones(12, 24, dtype=torch.int16))
    assert_equal(y, torch.nn.functional.pad(x.view(torch.int16).view(12, 20), (0, 4)))


def test_product_of_views(device):
    a, b = integers(64, 32, dtype=torch.float16), integers(32, 64, dtype=torch.float16)
    body = """
      shared both: f16[2, 2048]
      shared a_tiles: f16[2, 64, 32] views both
      shared b_tiles: f16[2, 32, 64] views both
      fragment flat: f32[4096]
      fragment sums: f32[64, 64] views flat
      copy a -> a_tiles[0, 0 +: 64, 0 +: 32]
      copy b -> b_tiles[1, 0 +: 32, 0 +: 64]
      parallel (i) over [4096] { flat[i] = 1.0 }
      gemm a_tiles[0, 0 +: 64, 0 +: 32], b_tiles[1, 0 +: 32, 0 +: 64] -> sums
      copy flat -> c"""
    assert_equal(run(body, device, a=a, b=b, c=torch.empty(4096)), (a.float() @ b.float()).flatten() + 1)


GROUP_SUMS = """
  shared a_tile: f16[64, 32]
  shared b_tile: f16[32, 96]
  fragment scores: f32[64, 96]
  fragment groups: f32[64, 3, 32] views scores
  fragment sums: f32[64, 3]
  copy a -> a_tile
  copy b -> b_tile
  gemm a_tile, b_tile -> scores accumulate false
  parallel (i, g, j) over [64, 3, 32] { groups[i, g, j] = max(groups[i, g, j], f32(g - j)) }
  reduce add groups dim 2 -> sums
  copy sums -> c"""


def test_a_view_that_splits_an_accumulator_stays_in_registers(device):
    a, b = integers(64, 32, dtype=torch.float16), integers(32, 96, dtype=torch.float16)
    tensors = {"a": a, "b": b, "c": torch.empty(64, 3)}
    groups = (a.float() @ b.float()).view(64, 3, 32).maximum(torch.arange(3.0)[:, None] - torch.arange(32))
    assert_equal(run(GROUP_SUMS, device, **tensors), groups.sum(2))
    if simulated_chip() in ("sm_90a", "sm_80"):
        [binary] = _testing.assemble(program(GROUP_SUMS, tensors), simulated_chip())
        assert "ld.shared" not in binary.assembly


@pytest.mark.parametrize("length", [6, 500])
def test_scalar_statements_update_a_fragment(device, length):
    x = integers(length)
    body = f"""
      fragment f: f32[{length}]
      copy x -> f
      for i = 1 to {length} {{ f[i] = f[i] + f[i - 1] }}
      parallel (i, j) over [{length}, 32] {{ y[i, j] = f[i] - f[j % 4] }}"""
    totals = x.cumsum(0)
    assert_equal(run(body, device, x=x, y=torch.empty(length, 32)), totals[:, None] - totals[:4].repeat(8))


SCALED_ROWS = """
  fragment scale: f32[4]
  fragment f: f32[1024]
  for i = 0 to 4 { scale[i] = 0.0 }
  for row = 0 to 3 {
    for i = 0 to 2 {
      for j = 0 to 2 {
        let at = 2 * i + j
        scale[at] = scale[at] + x[row, at]
      }
    }
    copy x[row, 0 +: 1024] -> f
    parallel (i) over [1024] { y[row, i] = f[i] * scale[i % 4] }
  }"""


def test_a_small_fragment_that_scalar_statements_write(device):
    x = integers(3, 1024)
    assert_equal(run(SCALED_ROWS, device, x=x, y=torch.empty(3, 1024)), x * x[:, :4].cumsum(0).repeat(1, 256))


def test_a_small_fragment_stays_in_registers():
    [binary] = _testing.assemble(program(SCALED_ROWS, dict.fromkeys("xy", torch.empty(3, 1024))), "sm_80")
    assert "st.shared" not in binary.assembly
    assert " 0 bytes stack frame" in binary.log


def test_threads_write_elements_of_a_fragment(device):
    if is_host(device):
        pytest.skip("a block has no threads on the CPU")
    x = integers(128)
    body = """
      fragment f: f32[128]
      fragment total: f32[1]
      fragment own: f32[1]
      own[0] = x[thread_index()]
      own[0] = own[0] * 2.0
      f[127 - thread_index()] = own[0]
      reduce add f dim 0 -> total
      if thread_index() == 70 { total[0] = total[0] + 1.0 }
      parallel (i) over [128] { y[i] = f[i] + total[0] }"""
    assert_equal(run(body, device, x=x, y=torch.empty(128)), x.flip(0) * 2 + x.sum() * 2 + 1)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("local r: f32[1]\n r[0] = 1.0 atomic add", "atomic: r lives in registers"),
        ("y[0] = 1.0 atomic xor", "atomic: there is no xor of f32"),
        ("local r: i32[1]\n y[0] = 1.0 atomic add previous r", "r must be a local buffer of one f32"),
        ("shared s: f32[8]\n shared v: f16[8] views s\n v[0] = 0'f16", "v has 16 bytes, but s, which it views, has 32"),
        ("global v: u8[32] views y\n v[0] = 0'u8", "v cannot be written, since it views the wider elements"),
        ("global v: i32[8] views y\n v[0] = 1 atomic add", "v is stored as f32, so it has no atomics of i32"),
    ],
)
def test_refusals(body, message):
    with pytest.raises(RuntimeError, match=message):
        run(body, torch.device("cpu"), y=torch.zeros(8))
