"""Seeded samples of the big sweeps. docs/backend.md has the commands for all of them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from random_graphs import Layers, check_seed

import torch_tile


@pytest.mark.parametrize("seed", range(16))
def test_random_graphs(real_device, seed):
    assert check_seed(seed, real_device)


@pytest.mark.parametrize("seed", range(16, 24))
def test_random_graphs_in_the_simulator(seed):
    with torch_tile.simulate("sm_90a" if seed % 2 else "gfx942"):
        assert check_seed(seed)


@pytest.mark.parametrize("seed", range(11, 15))
def test_random_layers(device, seed):
    assert check_seed(seed, device, Layers)


def test_pytorchs_databases(real_device):
    command = [sys.executable, Path(__file__).with_name("database_sweep.py"), "--device", real_device.type]
    options = ["--entries", "60", "--samples", "1", "--backward", "--dtypes", "float32", "bfloat16", "int64"]
    sweep = subprocess.run([*command, *options], text=True, capture_output=True, timeout=600, check=False)
    assert sweep.returncode == 0, sweep.stdout + sweep.stderr
    lowered, entries = map(int, re.search(r"Lowered (\d+) of (\d+)", sweep.stdout).groups())
    assert lowered >= 0.9 * entries >= 9, sweep.stdout
