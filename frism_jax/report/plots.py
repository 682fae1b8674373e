"""The reports' plots. They do not use pyplot, so they need no display and leave no global state."""

import io
import itertools
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.figure
import numpy as np
from jaxtyping import Float
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator

from frism_jax.report.page import Figure

_WIDTH = 10.0


def _canvas(height: float) -> matplotlib.figure.Figure:
    return matplotlib.figure.Figure(figsize=(_WIDTH, height), dpi=110, layout="constrained")


def _finish(canvas: matplotlib.figure.Figure, description: str) -> Figure:
    buffer = io.BytesIO()
    canvas.savefig(buffer, format="png", metadata={"Software": None})
    return Figure(buffer.getvalue(), description)


def curves(series: Mapping[str, Sequence[float]]) -> Figure:
    """A panel for each series, against the training step."""
    canvas = _canvas(2.7)
    for axes, (name, values) in zip(canvas.subplots(1, len(series), squeeze=False)[0], series.items(), strict=True):
        axes.plot(range(1, len(values) + 1), values, marker="." if len(values) < 20 else None)
        axes.set(title=name, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.grid(alpha=0.3)
    return _finish(canvas, f"{', '.join(series)}, by training step")


def gate_maps(
    gates: Mapping[str, Float[np.ndarray, "layers rank"]],
    values: Mapping[str, Float[np.ndarray, "layers rank"]],
) -> Figure:
    """For each projection, the gates by layer and direction; then all of them against the singular value."""
    canvas = _canvas(5.6)
    *maps, last = canvas.subplots(2, (len(gates) + 2) // 2).flat
    for axes, (name, z) in zip(maps, gates.items(), strict=False):
        # The few largest directions matter most, so the axis of directions is logarithmic.
        mesh = axes.pcolormesh(
            np.arange(1, z.shape[1] + 2), np.arange(len(z) + 1) - 0.5, z, vmin=0, vmax=1, cmap="RdBu"
        )
        axes.set(title=name, xscale="log", xlabel="direction, largest first", ylabel="layer")
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    for spare in maps[len(gates) :]:
        spare.remove()
    canvas.colorbar(mesh, ax=canvas.axes, label="gate: 0 closed, 1 open", shrink=0.8)

    z, s = (np.concatenate([array.ravel() for array in arrays.values()]) for arrays in (gates, values))
    order = np.argsort(s)[np.count_nonzero(s == 0) :]
    bins = np.array_split(order, max(1, min(60, len(order) // 20)))
    middle = [np.median(s[members]) for members in bins]
    last.fill_between(middle, *np.array([np.quantile(z[members], (0.1, 0.9)) for members in bins]).T, alpha=0.25)
    last.plot(middle, [z[members].mean() for members in bins])
    last.set(title="mean, 10th to 90th pct.", xscale="log", xlabel="singular value", ylabel="gate", ylim=(0, 1.02))
    return _finish(canvas, "Gates by layer and singular direction")


def spectra(values: Mapping[str, Mapping[int, Float[np.ndarray, " rank"]]]) -> Figure:
    """A panel for each module, with a line for each layer."""
    rows = -(-len(values) // 4)
    canvas = _canvas(2.7 * rows)
    depth = ScalarMappable(Normalize(0, max(1, *(max(layers) for layers in values.values()))), "viridis")
    for index, (name, layers) in enumerate(values.items(), 1):
        axes = canvas.add_subplot(rows, min(4, len(values)), index)
        for layer, own in layers.items():
            axes.plot(np.arange(1, len(own) + 1), own, color=depth.to_rgba(np.array(layer)), linewidth=0.8)
        axes.set(title=name, xscale="log", xlabel="direction, largest first", ylim=(0, None))
    canvas.colorbar(depth, ax=canvas.axes, label="layer", shrink=0.8)
    return _finish(canvas, "Singular values by module and layer")


def layer_lines(series: Mapping[str, Mapping[int, float]], quantity: str) -> Figure:
    canvas = _canvas(3.0)
    axes = canvas.subplots()
    for name, values in series.items():
        axes.plot(list(values), list(values.values()), label=name, marker=".")
    axes.set(xlabel="layer", ylabel=quantity, ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    canvas.legend(loc="outside right upper")
    return _finish(canvas, f"{quantity}, by layer")


def front(
    named: Mapping[str, Sequence[tuple[Sequence[float], Sequence[float]]]],
    edge: Sequence[tuple[float, float]],
    floor: float,
) -> Figure:
    """For each name, points whose perception and reasoning are each (value, low, high). `edge` is the front."""
    canvas = _canvas(4.6)
    axes = canvas.subplots()
    for (name, own), marker in zip(named.items(), itertools.cycle("sDo^vP*X"), strict=False):
        x, y = np.array(own).transpose(1, 2, 0)
        bars = {"xerr": np.abs(x[1:] - x[0]), "yerr": np.abs(y[1:] - y[0]), "elinewidth": 0.5}
        axes.errorbar(x[0], y[0], fmt=marker, label=_plain(name), **bars)
    axes.plot(*np.array(sorted(edge)).T, "o--", color="black", markersize=14, fillstyle="none", label="the front")
    axes.axvline(floor, color="grey", linestyle=":", label="the floor")
    axes.set(xlabel="perception, %", ylabel="reasoning, %")
    axes.grid(alpha=0.3)
    canvas.legend(loc="outside right upper")
    return _finish(canvas, "Reasoning against perception, for every candidate")


def group_scores(models: Sequence[tuple[str, Sequence[Mapping[str, Any]]]]) -> Figure:
    canvas = _canvas(3.6)
    axes, sizes = canvas.subplots(), np.arange(1, len(models[0][1]) + 1)
    for place, (name, scores) in enumerate(models):
        shares = 100 * np.array([[own["share"][key] for key in ("value", "low", "high")] for own in scores]).T
        axes.errorbar(sizes + 0.03 * place, shares[0], np.abs(shares[1:] - shares[0]), fmt="o-", label=_plain(name))
    if None not in (chances := [own["chance"] for own in models[0][1]]):
        axes.plot(sizes, 100 * np.array(chances), ":", color="grey", label="guessing")
    axes.set(xlabel="n", ylabel="groups with at least n right, %", ylim=(0, 102))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    canvas.legend(loc="outside right upper")
    return _finish(canvas, "Groups with at least n questions right")


def separability(models: Sequence[tuple[str, Sequence[Mapping[str, float]], float]]) -> Figure:
    """For each model: its name, the probe's accuracy by layer, and its generative accuracy."""
    canvas = _canvas(3.8)
    axes = canvas.subplots()
    for name, layers, generative in models:
        value, low, high = (100 * np.array([own[key] for own in layers]) for key in ("value", "low", "high"))
        (line,) = axes.plot(value, marker=".", label=_plain(f"{name[-40:]}: probe"))
        axes.fill_between(range(len(layers)), low, high, alpha=0.15)
        axes.axhline(100 * generative, color=line.get_color(), linestyle="--", label="its answers")
    axes.axhline(50, color="grey", linestyle=":", label="chance")
    axes.set(xlabel="blocks passed (0 is the ceiling)", ylabel="right, %")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    canvas.legend(loc="outside right upper")
    return _finish(canvas, "The probe's accuracy by layer")


def scatter(panels: Mapping[str, Float[np.ndarray, "points 2"]], labels: Sequence[str]) -> Figure:
    canvas = _canvas(3.8)
    for axes, (title, own) in zip(canvas.subplots(1, len(panels)), panels.items(), strict=True):
        marks = [axes.scatter(*own[np.equal(labels, name)].T, s=18, alpha=0.7) for name in sorted(set(labels))]
        axes.set(title=title, xticks=[], yticks=[])
    canvas.legend(marks, sorted(set(labels)), loc="outside right upper")
    return _finish(canvas, "A projection of the embeddings")


def changes(
    image: Float[np.ndarray, "height width 3"],
    maps: Float[np.ndarray, "2 questions rows columns"],
    questions: Sequence[str],
) -> Figure:
    """The image, and for each question both maps over it. Each row has one scale."""
    canvas = _canvas(min(6.4, 1.2 + 2 * (_WIDTH - 1) / (len(questions) + 1)))
    grid = canvas.subplots(2, len(questions) + 1)
    for (first, *others), own, label in zip(grid, maps, ("whole change", "the question's own"), strict=True):
        first.imshow(image, extent=(0, 1, 0, 1))
        for axes, values in zip(others, own, strict=True):
            axes.imshow(image.mean(axis=-1), cmap="gray", extent=(0, 1, 0, 1))
            heat = axes.imshow(values, cmap="inferno", alpha=0.7, vmin=0, vmax=own.max() or 1, extent=(0, 1, 0, 1))
        canvas.colorbar(heat, ax=others, label=label, shrink=0.7)
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, question in zip(grid[0, 1:], questions, strict=True):
        axes.set_title(_plain(textwrap.fill(question.partition("\n")[0], 26, max_lines=3)), fontsize=8)
    return _finish(canvas, "Where each question changes the image's features")


def _plain(text: str) -> str:
    """Between dollar signs, matplotlib would read mathematics."""
    return text.replace("$", r"\$")


def points(named: Mapping[str, tuple[float, float]], x_label: str, y_label: str) -> Figure:
    canvas = _canvas(3.6)
    axes = canvas.subplots()
    for name, (x, y) in named.items():
        axes.scatter(x, y, s=70, label=name, marker="D" if name.startswith("FRISM") else "o", clip_on=False, zorder=3)
    axes.set_xscale("symlog", linthresh=0.01)
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.3)
    canvas.legend(loc="outside right upper")
    return _finish(canvas, f"{y_label} against {x_label}")
