"""Jumps, operations across lanes and blocks, and messages in tile IR."""

import ctypes

import pytest
import torch
from ir_programs import amd_chip, assert_equal, integers, is_host, program, run, simulated_chip

import torch_tile
from torch_tile import _testing

FOREVER = "for turn = 0'i64 to 9223372036854775807'i64"


def test_each_point_loops_as_long_as_it_needs(device):
    body = f"""
      local n: i32[1]
      local odd_steps: i32[1]
      parallel (i) over [200] {{
        if i == 0 {{ continue }}
        n[0] = i
        odd_steps[0] = 0
        {FOREVER} {{
          if n[0] % 2 == 0 {{
            n[0] = n[0] / 2
            if n[0] != 3 {{ continue }}
          }} else {{
            if n[0] == 1 {{ break }}
          }}
          n[0] = 3 * n[0] + 1
          odd_steps[0] = odd_steps[0] + 1
        }}
        y[i] = odd_steps[0]
      }}"""

    def odd_steps(n):
        return 0 if n == 1 else odd_steps(n // 2) if n % 2 == 0 else 1 + odd_steps(3 * n + 1)

    y = run(body, device, y=torch.full((200,), -1, dtype=torch.int32))
    assert y.tolist() == [-1, *map(odd_steps, range(1, 200))]


@pytest.mark.parametrize(("jump", "kept"), [("break", [0, 1]), ("continue", [0, 1, 3, 5])])
def test_jumps_in_a_pipelined_loop(device, jump, kept):
    a, b = integers(64, 192, dtype=torch.float16), integers(192, 64, dtype=torch.float16)
    body = f"""
      shared a_tile: f16[64, 32]
      shared b_tile: f16[32, 64]
      fragment sums: f32[64, 64]
      for k = 0 to 6 pipelined stages 3 {{
        copy a[0 +: 64, k * 32 +: 32] -> a_tile
        if skip[k] {{ {jump} }}
        copy b[k * 32 +: 32, 0 +: 64] -> b_tile
        gemm a_tile, b_tile -> sums accumulate 0 < k
      }}
      copy sums -> c"""
    c = run(body, device, a=a, b=b, skip=torch.tensor([0, 0, 1, 0, 1, 0]).bool(), c=torch.empty(64, 64))
    assert_equal(c, sum(a[:, k * 32 : k * 32 + 32].float() @ b[k * 32 : k * 32 + 32].float() for k in kept))


@pytest.mark.parametrize("moves", [False, True])
def test_a_pipelined_copy_whose_origin_is_a_variable(device, moves):
    body = f"""
      shared s: f32[512]
      local first: i32[1]
      first[0] = i32(x[0, 0])
      for k = 0 to 4 pipelined stages 3 {{
        copy x[first[0] + k, 0 +: 512] -> s
        parallel (i) over [512] {{ y[k, i] = s[511 - i] }}
        {"first[0] = first[0] + 1" if moves else ""}
      }}"""
    tensors = {"x": torch.arange(1.0, 4097).view(8, 512), "y": torch.empty(4, 512)}
    assert_equal(run(body, device, **tensors), tensors["x"][1 :: 1 + moves][:4].flip(1))
    if simulated_chip() == "sm_80":
        [binary] = _testing.assemble(program(body, tensors), "sm_80")
        assert ("cp.async" in binary.assembly) != moves


def test_a_loop_that_ends_on_what_the_block_computed(device):
    body = f"""
      shared s: f32[256]
      fragment f: f32[256]
      fragment top: f32[1]
      copy x -> s
      {FOREVER} {{
        copy s -> f
        reduce max f dim 0 -> top
        if top[0] < 1.0 {{ break }}
        parallel (i) over [256] {{ s[255 - i] = f[i] * 0.5 }}
      }}
      copy s -> y"""
    x = torch.arange(256.0) / 2
    assert_equal(run(body, device, x=x, y=torch.empty(256)), x.flip(0) / 128)


def test_barriers_go_inside_a_loop_that_all_threads_leave_together(device):
    if is_host(device):
        pytest.skip("a block has no threads on the CPU")
    body = """
      shared s: i32[128]
      s[thread_index()] = thread_index()
      for turn = 0 to 100 {
        if turn == 3 { break }
        let next = s[(thread_index() + 1) % 128]
        s[thread_index()] = next
      }
      copy s -> y"""
    assert_equal(run(body, device, y=torch.empty(128, dtype=torch.int32)), torch.arange(128).int().roll(-3))


def test_shuffle_and_ballot(device):
    x = torch.randint(-(2**62), 2**62, (128,))
    body = """
      local got: i64[1]
      local sign: bool[1]
      local votes: u64[1]
      let t = thread_index()
      shuffle(x[t], t * 5 + 3) -> got[0]
      shuffle(x[t] < 0'i64, 1) -> sign[0]
      ballot(x[t] < 0'i64) -> votes[0]
      y[t, 0] = got[0]
      y[t, 1] = i64(sign[0])
      y[t, 2] = i64(votes[0])"""
    y = torch.empty(128, 3, dtype=torch.int64)
    if is_host(device):
        with pytest.raises(RuntimeError, match=r"uses thread_index, but on .* a block is a single thread"):
            run(body, device, x=x, y=y)
        return
    waves = x.view(-1, 64 if amd_chip(device) else 32)
    lanes = torch.arange(waves.shape[1])
    votes = ((waves < 0).long() << lanes).sum(1, keepdim=True)
    expected = torch.broadcast_tensors(waves[:, (lanes * 5 + 3) % len(lanes)], (waves[:, 1:2] < 0).long(), votes)
    assert_equal(run(body, device, x=x, y=y), torch.stack(expected, 2).view(128, 3))


def test_grid_barrier(device):
    body = """
      fragment f: f32[128]
      for turn = 0 to 3 {
        copy y[(block_index(0) + 1) % 20, 0 +: 128] -> f
        grid_barrier()
        parallel (i) over [128] { y[block_index(0), 127 - i] = f[i] + 1.0 }
        grid_barrier()
      }"""
    y = integers(20, 128)
    if is_host(device) or amd_chip(device):
        with pytest.raises(RuntimeError, match="grid_barrier"):
            run(body, device, grid=20, y=y)
    else:
        assert_equal(run(body, device, grid=20, y=y), y.roll(-3, 0).flip(1) + 3)


@pytest.mark.parametrize(
    ("body", "grid", "message"),
    [
        ("if block_index(0) == 1 { grid_barrier() }", 2, "deadlock\n.*waiting for the grid barrier"),
        ("if thread_index() < 64 { grid_barrier() }", 2, "deadlock\n.*waiting for the grid barrier"),
        ("grid_barrier()", 5000, "needs all 5000 blocks running at once"),
        ("grid_barrier()\n y[0] = f32(block_index(0))", 2, "race on byte 0"),
    ],
)
def test_the_simulator_checks_grid_barriers(body, grid, message):
    with torch_tile.simulate("sm_80"), pytest.raises(torch_tile.SimulationError, match=message):
        run(body, torch.device("cpu"), grid=grid, y=torch.zeros(1))


def test_print(device, capfd):
    body = """parallel (i) over [2] { print(i - 1, x[i], i == 1) text "100%s {} ", ": ", " ", "." }"""
    x = torch.tensor([0.25, -3], dtype=torch.bfloat16)
    if amd_chip(device):
        with pytest.raises(RuntimeError, match=f"{amd_chip(device)} has no print"):
            run(body, device, x=x)
        return
    run(body, device, x=x)
    ctypes.CDLL(None).fflush(None)
    assert sorted(capfd.readouterr().out.splitlines()) == ["100%s {} -1: 0.25 0.", "100%s {} 0: -3 1."]


CHECKED = """parallel (i) over [300] { if x[i] < 0 { abort(i) text "x[", "] is negative" } }"""


def test_abort(device):
    x = torch.ones(300, dtype=torch.int32)
    assert_equal(run(CHECKED, device, grid=4, x=x), x)
    if device.type == "cuda":
        return  # a failure would end the process's use of the GPU
    x[217] = -1
    with pytest.raises(RuntimeError, match=r"in kernel k: x\[217\] is negative"):
        run(CHECKED, device, grid=4, x=x)
    run(CHECKED, device, x=x.abs())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("break", "break: there is no loop here"),
        ("for k = 0 to 2 { parallel (i) over [8] { break } }", "the points of a parallel loop have no order"),
        (
            "for k = 0 to 2 {\n if thread_index() == k { break }\n parallel (i) over [8] { y[i] = 0.0 } }",
            "parallel: every thread must reach a tile operation",
        ),
        ("for k = 0 to 2 while y[0] < 1.0 { y[0] = 1.0 }", "reads only local buffers"),
        ('print(y[0]) text "a"', "print takes 2 pieces of text, not 1"),
        ("local r: i32[1]\n shuffle(y[0], 1) -> r[0]", "shuffle: an operand has the wrong type"),
    ],
)
def test_refusals(body, message):
    with pytest.raises(RuntimeError, match=message):
        _testing.assemble(program(body, {"y": torch.zeros(8)}), "sm_80")
