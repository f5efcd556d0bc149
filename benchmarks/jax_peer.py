"""The strongest simple peer: JAX with jit, vmap over runs and scan over steps, data included.

In bf16 the model computes in bf16 from fp32 weights.
"""

import functools

import jax
import jax.numpy as jnp
import optax
from workloads import TrainingLoop

from trainables.cell import Cell

SCAN_LENGTH = 20
_POOL_SIZE = 16


def _init_parameters(cell, key):
    shapes = cell.model.shapes(cell.task.layout)
    return {
        name: 0.02 * jax.random.normal(subkey, shape if "positions" in name else shape[::-1])
        + name.endswith(".gain")
        for subkey, (name, shape) in zip(
            jax.random.split(key, len(shapes)), shapes.items(), strict=True
        )
    }


def _forward(cell, parameters, tokens):
    is_causal = cell.model.causal
    if cell.training.precision == "bf16":
        parameters, tokens = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (parameters, tokens))

    def linear(name, x):
        return x @ parameters[f"{name}.weight"] + parameters[f"{name}.bias"]

    def layer_norm(name, x):
        unit = jax.nn.standardize(x, epsilon=1e-5)
        return unit * parameters[f"{name}.gain"] + parameters[f"{name}.bias"]

    def attention(block, x):
        qkv = linear(f"{block}.qkv", x).reshape(*x.shape[:2], 3, cell.model.h, -1)
        mixed = jax.nn.dot_product_attention(*jnp.moveaxis(qkv, 2, 0), is_causal=is_causal)
        return linear(f"{block}.attention_out", mixed.reshape(x.shape))

    def mlp(block, x):
        hidden = jax.nn.gelu(linear(f"{block}.mlp_in", x), approximate=is_causal)
        return linear(f"{block}.mlp_out", hidden)

    x = linear("read_in", tokens) + parameters["positions.weight"]
    x = x if is_causal else layer_norm("norm", x)
    for block in range(cell.model.l):
        for branch in (attention, mlp):
            norm = f"{block}.{branch.__name__}_norm"
            if is_causal:
                x = x + branch(block, layer_norm(norm, x))
            else:
                x = layer_norm(norm, x + branch(block, x))
    return linear("read_out", layer_norm("norm", x) if is_causal else x)[..., 0]


def _compute_loss(cell, parameters, pool, key):
    index_key, prompt_key = jax.random.split(key)
    task, batch_size = cell.task, cell.training.batch_size
    functions = pool[jax.random.randint(index_key, (batch_size,), 0, len(pool))]
    if task.name == "normal_means":
        tokens = (functions + jax.random.normal(prompt_key, functions.shape))[..., None]
        return jnp.square(_forward(cell, parameters, tokens) - functions).mean()
    x = jax.random.normal(prompt_key, (batch_size, task.points, task.d))
    y = x @ functions[..., None]
    padded_y = jnp.pad(y, ((0, 0), (0, 0), (0, task.d - 1)))
    tokens = jnp.stack([x, padded_y], 2).reshape(batch_size, -1, task.d)
    return jnp.square(_forward(cell, parameters, tokens)[:, ::2] - y[..., 0]).mean()


def build_loop(runs: list[Cell], device: str) -> TrainingLoop:
    cell, optimizer = runs[0], optax.adam(1e-4)
    flops = cell.training.batch_size * cell.model.flops(cell.task.layout)
    step_count = 1 if device == "cpu" and flops > 1e9 else SCAN_LENGTH
    function_size = cell.task.n if cell.task.name == "normal_means" else cell.task.d
    jax.config.update("jax_platforms", device)
    is_fp32 = cell.training.precision == "fp32"
    jax.config.update("jax_default_matmul_precision", "highest" if is_fp32 else "default")

    @jax.jit
    @jax.vmap
    def init_run(key):
        parameters = _init_parameters(cell, key)
        pool = jax.random.normal(key, (_POOL_SIZE, function_size))
        return parameters, optimizer.init(parameters), pool, key

    def train_step(state, _):
        parameters, moments, pool, key = state
        key, batch_key = jax.random.split(key)
        grads = jax.grad(functools.partial(_compute_loss, cell))(parameters, pool, batch_key)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(parameters, updates), moments, pool, key), None

    @functools.partial(jax.jit, donate_argnums=0)
    @jax.vmap
    def train_steps(state):
        return jax.lax.scan(train_step, state, length=step_count)[0]

    state = init_run(jax.random.split(jax.random.key(0), len(runs)))

    def run():
        nonlocal state
        state = train_steps(state)
        if device == "cpu":  # Queueing further calls gains nothing there, and can take minutes.
            jax.block_until_ready(state)

    return TrainingLoop(run, step_count, lambda: jax.block_until_ready(state))
