"""What training would launch on an H100, counted on a machine with no card. These are counts, not speeds.

    pip install --no-deps --target build/cuda jax-cuda12-plugin==V jax-cuda12-pjrt==V \\
        nvidia-cuda-nvcc-cu12 nvidia-cuda-runtime-cu12          # V is jax's own version
    PYTHONPATH=build/cuda python benchmarks/launches.py

XLA compiles for a description of the card, and the optimised program is read as text. The settings are 25
learners at [256, 256], with 8 environments of 256 steps and 80 gradient steps an update.

Matrix kernels are not tuned, and CUDA graphs can hide part of a launch's cost. The host is asked once an
epoch whether every learner has met its KL stop, once an update whether there is another, and in evaluation
once in 32 steps.
"""

import math
import os
import re
from dataclasses import dataclass

os.environ |= {"JAX_PLATFORMS": "cpu", "PHASEJAX_ACCELERATOR_FORM": "1"}

import jax
import numpy as np
import tyro
from jax.experimental import topologies

import phasejax as pj
from phasejax.agents.evaluation import scorer
from phasejax.agents.padded_policies import padded_policies
from phasejax.agents.ppo.loop import advance
from phasejax.agents.run import policy_of
from phasejax.agents.runner import padding
from phasejax.agents.runner.job import begin_seed
from phasejax.agents.runner.plans import plan
from phasejax.core import devices
from phasejax.core.loops import STEPS_A_CHECK
from phasejax.core.pytree import take

LEARNERS, SEEDS, EPOCHS, STEPS = 25, 5, 10, 5_000_000
WORLDS = {"pendulum": pj.envs.PhasePendulum, "grid": pj.envs.PhaseGridWorld, "haps": pj.envs.HAPS}
H100_SXM = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 84_942_979_072,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}
NO_KERNEL = {"bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple"}


@dataclass(frozen=True)
class Op:
    kind: str
    size: int
    """Of its result, in bytes."""
    operands: list[str]
    text: str

    def callee(self, role):
        return re.search(rf"\b{role}=%([\w.-]+)", self.text)[1]

    @property
    def trips(self):
        """None for a loop whose condition the host has to read."""
        known = re.search(r"known_trip_count\D+(\d+)", self.text)
        return known and int(known[1])


class Program:
    """`function` mapped over `count` copies of its arguments, as optimised for the card."""

    def __init__(self, function, count, *arguments):
        fields = " ".join(f"{name}: {value}" for name, value in H100_SXM.items())
        card = (
            f'platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {fields} }}'
        )
        (device,) = topologies.get_topology_desc("", "cuda", target_config=card, topology="1x1x1").devices
        there = jax.sharding.SingleDeviceSharding(device)
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype, sharding=there), arguments
        )
        text = jax.jit(jax.vmap(function)).lower(*shapes).compile().as_text()
        self.entry = re.search(r"^ENTRY %(\S+)", text, re.M)[1]
        self.parts = {
            name: dict(map(parsed, body.splitlines()))
            for name, body in re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)\n\}", text, re.M | re.S)
        }

    def loops(self, part):
        return [op for op in self.parts[part].values() if op.kind == "while"]

    def main_loop(self):
        """The body of the outermost loop with the most work: one update, or some steps of an evaluation."""
        return max(
            (loop.callee("body") for loop in self.loops(self.entry)), key=lambda body: self.cost(body)[0]
        )

    def cost(self, part):
        """Launches, and waits for the host. The only open-ended loop inside an update is that over epochs."""
        total = np.zeros(2, int)
        for op in self.parts[part].values():
            if op.kind == "while" and op.trips:
                total += op.trips * self.cost(op.callee("body"))
            elif op.kind == "while":
                check = self.cost(op.callee("condition")) + np.array([0, 1])
                total += EPOCHS * self.cost(op.callee("body")) + (EPOCHS + 1) * check
            elif op.kind == "call":
                total += self.cost(op.callee("to_apply"))
            elif op.kind not in NO_KERNEL:
                total += 1, op.kind == "conditional"
        return total

    def gradient_step_bytes(self):
        """Each kernel's operands and results, once each. Of an operand that it only slices, the slices."""
        (epochs,) = (loop for loop in self.loops(self.main_loop()) if not loop.trips)
        (steps,) = self.loops(epochs.callee("body"))
        body, total = self.parts[steps.callee("body")], 0
        for op in body.values():
            if op.kind == "fusion":
                inner = self.parts[op.callee("calls")]
                total += op.size + sum(read(inner, name) for name in inner if inner[name].kind == "parameter")
            elif op.kind not in NO_KERNEL:
                total += op.size + sum(body[name].size for name in op.operands)
        return total


def parsed(line):
    name, shape, kind, operands = re.search(r"%(\S+) = (.*?) ([a-z-]+)\((.*?)\)", line).groups()
    arrays = re.findall(r"(pred|\d+)\[([\d,]*)\]", shape)
    size = sum(
        (1 if bits == "pred" else int(bits) // 8) * math.prod(map(int, re.findall(r"\d+", lengths)))
        for bits, lengths in arrays
    )
    return name, Op(kind, size, re.findall(r"%([\w.-]+)", operands), line)


def read(fusion, name):
    users = [(user, op) for user, op in fusion.items() if name in op.operands]
    sizes = [
        read(fusion, user) if op.kind == "bitcast" else op.size if op.kind.endswith("slice") else math.inf
        for user, op in users
    ]
    return min(fusion[name].size, sum(sizes))


def begun(env, architecture, **settings):
    """A stage, and zeros in the shape of one seed's learners."""
    ppo = pj.PPO(rollout_steps=256, minibatch_size=256, **settings)
    stage = devices.to_host(plan(env, architecture, ppo, STEPS)[0])
    shapes = jax.eval_shape(begin_seed, stage, np.uint32(0), 0, None)[1]
    return stage, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def report(label, program):
    launches, waits = program.cost(program.main_loop())
    # One more wait, in which the host asks whether there is another update.
    print(f"  {label:22}{launches:7,} launches, {waits + 1} waits at most,", end=" ")
    print(f"{program.gradient_step_bytes() / 1e6:.0f} MB a gradient step", flush=True)


def one_architecture(env, precisions):
    for precision in precisions:
        stage, members = begun(env, pj.Shared(), precision=precision)
        report(f"train, {precision}", Program(advance, LEARNERS, stage, take(members, 0), np.int32(1)))
    train = pj.make_train(env, pj.Shared(), steps=STEPS, ppo=pj.PPO(rollout_steps=256, minibatch_size=256))
    report("vmap(make_train)", Program(train, LEARNERS, jax.random.key(0)))


def comparison(env):
    """The one program of three contenders, against Shared's alone. Both make the same number of updates."""
    stages, members = zip(
        *(begun(env, each) for each in (pj.Shared(), pj.Multihead(), pj.Multipolicy())), strict=True
    )
    policies = [
        devices.to_host(policy_of(s, m.learner, m.stream[0])) for s, m in zip(stages, members, strict=True)
    ]
    joint, learner = devices.to_host(padding.padded_stages(stages)[0]), take(members[0], 0)
    score, policy = scorer(env, None, False), padded_policies([(env, each) for each in policies])[0]
    pairs = {
        "an update": (
            Program(advance, 3 * SEEDS, joint, padding.pad(joint, learner), np.int32(1)),
            Program(advance, SEEDS, stages[0], learner, np.int32(1)),
        ),
        f"{STEPS_A_CHECK} evaluated steps": (
            Program(score, 3 * SEEDS, joint.env, policy, np.int32(0)),
            Program(score, SEEDS, joint.env, policies[0], np.int32(0)),
        ),
    }
    for label, programs in pairs.items():
        together, alone = (program.cost(program.main_loop())[0] for program in programs)
        print(f"  compare, {label}: {together:,} launches, {together / alone:.2f} times Shared's", flush=True)


def main(worlds: tuple[str, ...] = tuple(WORLDS)):
    for name in worlds:
        print(f"{name}, jax {jax.__version__}", flush=True)
        one_architecture(WORLDS[name](), ["float32"] + ["bfloat16"] * (name == "pendulum"))
        comparison(WORLDS[name]())


if __name__ == "__main__":
    tyro.cli(main)
