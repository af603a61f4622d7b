"""Functions that reach tilemm through its tables of ATen's ops, of NumPy's names and of JAX's primitives."""

from __future__ import annotations

from fuzzer.drafts import Draft, Rejected
from fuzzer.steps.products import weight
from fuzzer.steps.table import as_operand, axis_of, step

# y is an array of x's shape. In a product, w is a matrix that suits x, and b has its width.
_ARRANGING = {
    "torch": (
        *("{x}.diagonal({small} - 2, -2, -1)", "{x}.narrow({axis}, 1, {small})", "{x}[..., :3].unbind(-1)[-1]"),
        *("{x}.movedim({axis}, 0)", "{x}.unfold({axis}, {small}, {small})", "{x}.rot90({small}, (-2, -1))"),
        *("{x}.tensor_split(3, {axis})[1]", "torch.hstack(({x}, {y}))", "torch.diag_embed({x}[..., :3])"),
        *("{x}.select_scatter({y}.select({axis}, 0), {axis}, -1)", "{x}.split({small}, {axis})[-1]"),
    ),
    "numpy": (
        *("np.diagonal({x}, {small} - 2, -2, -1)", "np.moveaxis({x}, {axis}, 0)", "np.rot90({x}, {small})"),
        *("np.array_split({x}, 3, {axis})[1]", "np.hstack(({x}, {y}))", "np.pad({x}, 1)", "np.ravel({x})"),
    ),
    "jax.numpy": (
        *("jnp.diagonal({x}, {small} - 2, -2, -1)", "jnp.moveaxis({x}, {axis}, 0)", "jnp.rot90({x}, {small})"),
        *("jnp.hstack(({x}, {y}))", "jnp.pad({x}, 1)", "jnp.unstack({x}[..., :3], axis=-1)[-1]"),
        *("{x}.at[..., ::{small}].set({y}[..., ::{small}])", "{x}.at[1 : 1 + {small}].add({y}[0])"),
        "jax.lax.dynamic_slice_in_dim({x}, ({y} > 0).sum() % 7, {small}, {x}.ndim + {axis})",
    ),
}
_MATHS = {
    "torch": (
        *("{x}.cumsum({axis}, dtype={x}.dtype)", "{x}.diff(dim={axis})", "torch.addcmul({x}, {y}, {y}, value=2)"),
        *("F.hardtanh({x}, -4, 6)", "F.leaky_relu({x}, 0.5)", "F.threshold({x}, 1, -2)", "F.relu6({x})"),
        *("{x}.masked_fill({y} > 0, 3)", "torch.add({x}, {y}, alpha=3)", "F.l1_loss({x}, {y}, reduction='none')"),
        *("F.softshrink({x}, 1.5)", "F.huber_loss({x}, {y}, reduction='none')"),
    ),
    "numpy": (
        *("np.cumsum({x}, {axis}, dtype={x}.dtype)", "np.diff({x}, axis={axis})", "np.fmax({x}, {y})"),
        *("np.sort({x}[..., :40])", "np.fft.fft({x} % 8.0, 4, {axis}).imag.astype({x}.dtype)"),
    ),
    "jax.numpy": (
        *("jnp.sort({x}[..., :40])", "jax.lax.fori_loop(0, {small}, lambda _, z: z[..., ::-1] + 1, {x})"),
        *("jnp.cumsum({x}, {axis}, dtype={x}.dtype)", "jnp.diff({x}, axis={axis})", "jax.nn.relu6({x})"),
        *("jax.nn.leaky_relu({x}, 0.5)", "jax.nn.hard_tanh({x})", "jax.checkpoint(jnp.multiply)({x}, {y})"),
    ),
}
_PRODUCTS = {
    "torch": (
        *("F.linear({x}, {w}.T, {b})", "torch.addmm({b}, {x}, {w}, beta=2, alpha=-1)", "torch.inner({x}, {w}.T)"),
        *("torch.baddbmm({b}, {x}, {w}.expand({x}.shape[0], -1, -1), alpha=2)", "torch.mv({x}, {w}[:, 0])"),
    ),
    "numpy": ("np.dot({x}, {w}) + {b}", "np.inner({x}, {w}.T)"),
    "jax.numpy": ("jnp.dot({x}, {w}) + {b}", "jnp.inner({x}, {w}.T)", "jax.vmap(jnp.dot, (None, 1), -1)({x}, {w})"),
}


def _way(draft: Draft, ways: dict[str, tuple[str, ...]]) -> str:
    if draft.library.name not in ways:
        raise Rejected
    return draft.rng.choice(ways[draft.library.name])


@step
@step
def named_function(draft: Draft, x: str) -> None:
    way, axis = _way(draft, draft.rng.choice((_ARRANGING, _MATHS))), axis_of(draft, x)
    if "fft" in way and draft.aim.kernel in ("mma", "wgmma"):  # it multiplies float32, which those rungs rightly refuse
        raise Rejected
    y = draft.array(*draft.shape(x)) if "{y}" in way else None
    if y and not draft.has_one_type:  # some of them promote no types
        y = draft.let(draft.spell("cast", y, x))
    draft.let(way.format(x=x, y=y, axis=axis, small=draft.rng.randint(1, 3)))


@step
def named_product(draft: Draft, x: str) -> None:
    way, width = _way(draft, _PRODUCTS), draft.rng.choice((1, 8, 40))
    axis_of(draft, x)
    depth = draft.shape(x)[-1]
    w, b = weight(draft, depth, width, depth=depth), draft.array(width)
    draft.let(way.format(x=as_operand(draft, x, b), w=w, b=b))
