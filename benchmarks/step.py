"""One FRISM step on a model of Qwen2.5-3B's shape with random weights, beside PyTorch. It needs no network.

Both sides get the same weights, basis, tokens and cached teacher states, and run in a process of their own. On a GPU
both use fused attention and recompute each block in the backward pass.
"""

import dataclasses
import json
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import typer

from frism_jax.cli.running import running

SHAPES = {
    "3b": (2048, 36, 16, 2, 11008, 151936),
    "135m": (576, 30, 9, 3, 1536, 49280),
    "tiny": (64, 2, 4, 2, 96, 512),
}
"""Width, depth, heads, key-value heads, MLP width and vocabulary."""
_ANSWER, _WARM_UP, _RATE = 96, 2, 0.2


class Job(NamedTuple):
    shape: str
    rows: int
    length: int
    on_gpu: bool
    bfloat16: bool

    def matrices(self) -> dict[str, tuple[int, int]]:
        width, _, heads, kv_heads, mlp, _ = SHAPES[self.shape]
        narrow = width // heads * kv_heads
        sizes = {"q": (width, width), "k": (width, narrow), "v": (width, narrow), "o": (width, width)}
        sizes |= {"gate": (width, mlp), "up": (width, mlp), "down": (mlp, width)}
        return {f"{name}_proj": size for name, size in sizes.items()}

    def arrays(self) -> dict[str, Any]:
        """Every layer gets the same random matrices, which is quick to make and as slow to multiply."""
        rng, (width, *_, vocab) = np.random.default_rng(0), SHAPES[self.shape]

        def normal(rows: int, columns: int, gain: float = 1) -> np.ndarray:
            return rng.standard_normal((rows, columns), np.float32) * np.float32(gain / rows**0.5)

        made: dict[str, Any] = {
            name: (normal(i, o), normal(i, min(i, o)), normal(min(i, o), o, 0.1))
            for name, (i, o) in self.matrices().items()
        }
        made["embedding"], made["tokens"] = normal(width, vocab).T, rng.integers(0, vocab, (self.rows, self.length))
        return made | {"teacher": rng.standard_normal((self.rows, _ANSWER, width), np.float32)}


def _ours(job: Job) -> tuple[Callable[[], float], dict[str, Any]]:
    import jax
    import jax.numpy as jnp

    from frism_jax.merging.deltas import in_projections
    from frism_jax.merging.spectra import Basis
    from frism_jax.methods.frism import objective as frism
    from frism_jax.models.decoder import Decoder, DecoderConfig
    from frism_jax.nn import rope
    from frism_jax.parallel.chips import peak_flops
    from frism_jax.parallel.mesh import make_mesh
    from frism_jax.processing.batching import AnsweredPrompt, Prompt, stack_answered
    from frism_jax.training.flops import count_flops
    from frism_jax.training.step import make_trainer

    (width, depth, heads, kv_heads, mlp, vocab), made = SHAPES[job.shape], job.arrays()
    dtype, turns = jnp.bfloat16 if job.on_gpu else jnp.float32, rope.Rope(tuple(rope.frequencies(width // heads, 1e6)))
    sizes = vocab, width, depth, heads, kv_heads, width // heads, mlp, job.length
    config = DecoderConfig(*sizes, turns, 1e-6, qkv_bias=True, tied=True, kernel="cudnn" if job.on_gpu else None)
    config = dataclasses.replace(config, mixed=job.bfloat16 and not job.on_gpu)

    def stacked(value: np.ndarray) -> jax.Array:
        return jnp.broadcast_to(jnp.asarray(value, dtype), (depth, *value.shape))

    layers: dict[str, Any] = {name: {"scale": stacked(np.ones(width))} for name in ("attention_norm", "mlp_norm")}
    bases, scales = {}, {}
    for name, size in job.matrices().items():
        kernel, left, right = map(stacked, made[name])
        layers[name] = {"kernel": kernel} | ({"bias": stacked(np.zeros(size[1]))} if name[0] in "qkv" else {})
        bases[name] = Basis(left, right, jnp.ones((depth, min(size))), jnp.full(depth, float(min(size))))
        scales[name] = jnp.ones((depth, 1))
    weights = {"embed": {"embedding": jnp.asarray(made["embedding"], dtype)}, "layers": layers}
    frozen = weights | {"norm": {"scale": jnp.ones(width, dtype)}}, in_projections(bases), in_projections(scales)
    start = job.length - _ANSWER + 1
    items = [
        AnsweredPrompt(Prompt(row[:start], np.zeros(start, bool)), [*row[start:], 0], states.copy)
        for row, states in zip(made["tokens"], made["teacher"], strict=True)
    ]
    batch = jax.device_put(stack_answered(items, job.rows, job.length, _ANSWER, width, width))
    gate = frism.GATINGS["spectral"]
    objective = frism.make_objective(Decoder(config), gate, frism.weighted_loss(1, 0))
    params = frism.init_gates(gate, frozen[1])
    trainer = make_trainer(objective, params, frism.make_optimizer(_RATE), make_mesh((1, 1, 1)))
    state, kind = trainer.start(params), jax.devices()[0].device_kind
    flops = count_flops(trainer.step.trace(state, frozen, batch).jaxpr)

    def step() -> float:
        nonlocal state
        state, metrics = trainer.step(state, frozen, batch)
        return float(metrics["loss"])

    return step, {
        "flops": flops,
        "peak": peak_flops(kind) if job.on_gpu else _matmul_rate(config.mixed),
        "device": kind,
    }


def _matmul_rate(mixed: bool, side: int = 2048) -> float:
    """The best of a few products of square matrices."""
    import jax

    from frism_jax.nn.matmul import product

    square, multiply = jax.random.normal(jax.random.key(0), (side, side)), jax.jit(lambda x: product(x, x, mixed))
    return 2 * side**3 / min(timeit.repeat(lambda: multiply(square).block_until_ready(), number=1, repeat=8))


def _torch(job: Job) -> tuple[Callable[[], float], dict[str, Any]]:
    import torch
    import transformers

    (width, depth, heads, kv_heads, mlp, vocab), made = SHAPES[job.shape], job.arrays()
    device, dtype = "cuda" if job.on_gpu else "cpu", torch.bfloat16 if job.bfloat16 else torch.float32

    def tensor(value: np.ndarray) -> Any:
        return torch.tensor(value, device=device).to(dtype)

    class Gated(torch.nn.Module):
        def __init__(self, name: str) -> None:
            super().__init__()
            self.kernel, self.left, self.right = map(tensor, made[name])
            self.logits = torch.nn.Parameter(torch.zeros(len(self.right), device=device))

        def forward(self, x: Any) -> Any:
            return x @ self.kernel + ((x @ self.left) * self.logits.sigmoid().to(dtype)) @ self.right

    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": depth, "vocab_size": vocab}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    config = transformers.Qwen2Config(**sizes, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    with torch.device(device):
        model = transformers.AutoModel.from_config(config, dtype=dtype, attn_implementation="sdpa").requires_grad_(
            False
        )
    model.embed_tokens.weight.data = tensor(made["embedding"])
    for layer in model.layers:
        for name in job.matrices():
            setattr(layer.mlp if hasattr(layer.mlp, name) else layer.self_attn, name, Gated(name))
    if job.on_gpu:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    gates = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(gates, _RATE, eps=1e-12, fused=job.on_gpu)
    tokens, teacher = torch.tensor(made["tokens"], device=device), tensor(made["teacher"])

    def step() -> float:
        student = model(tokens, use_cache=False).last_hidden_state[:, -_ANSWER:]
        log_q, log_p = ((x @ model.embed_tokens.weight.T).float().log_softmax(-1) for x in (student, teacher))
        loss = (log_p.exp() * (log_p - log_q)).sum(-1).mean() - torch.cat(gates).sigmoid().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step, {}


def _has_gpu() -> bool:
    check = "import jax, torch; assert jax.default_backend() == 'gpu' and torch.cuda.is_available()"
    return subprocess.run([sys.executable, "-c", check], capture_output=True, check=False).returncode == 0


def main(
    shape: str = "3b",
    rows: int = 4,
    length: int = 1024,
    steps: int = 10,
    cpu: bool = False,
    bfloat16: bool = False,
    side: str = "",
) -> None:
    """--cpu --shape tiny --length 128 checks the script itself. --side runs one of the two.

    A CPU computes in float32, or with --bfloat16 in that for PyTorch and mixed for ours.
    """
    if side:
        job, losses, times = Job(shape, rows, length, not cpu, bfloat16 or not cpu), [], []
        with running(None):
            step, facts = {"frism-jax": _ours, "PyTorch": _torch}[side](job)
            for _ in range(_WARM_UP + steps):
                began = time.perf_counter()
                losses.append(step())
                times.append(time.perf_counter() - began)
        print(json.dumps(facts | {"seconds": statistics.median(times[_WARM_UP:]), "losses": losses}))
        return
    if not cpu and not _has_gpu():
        print("Skipped: JAX and torch do not both see a GPU.")
        return
    command = [sys.executable, "-m", "benchmarks.step", *sys.argv[1:], "--side"]
    found = {name: json.loads(subprocess.check_output([*command, name])) for name in ("frism-jax", "PyTorch")}
    ours = found["frism-jax"]
    print(f"{ours['device']}, {rows} rows of {length} tokens. Utilisation counts our step's FLOPs for both sides.")
    print("| Side | Seconds a step | Tokens a second | Utilisation | First loss | Last loss |\n" + "|---" * 6 + "|")
    for name, own in found.items():
        used = f"{ours['flops'] / own['seconds'] / ours['peak']:.0%}" if ours["peak"] else ""
        speed = f"{own['seconds']:.3g} | {rows * length / own['seconds']:,.0f}"
        print(f"| {name} | {speed} | {used} | {own['losses'][0]:.4f} | {own['losses'][-1]:.4f} |")
    print(f"Ours is {found['PyTorch']['seconds'] / ours['seconds']:.2f} times as fast.")


if __name__ == "__main__":
    typer.run(main)
