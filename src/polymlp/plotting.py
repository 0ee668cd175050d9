"""Plots of loss curves, decision regions and importances. They require the `plot` extra."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from polymlp.argument_checks import check_integer
from polymlp.data.column_order import ColumnOrder
from polymlp.data.tables import try_as_frame
from polymlp.errors import require_extra
from polymlp.types import Array

_MIN_EPOCHS_WITHOUT_MARKERS = 30
_MAX_LINEAR_SCALE_RATIO = 100  # The highest loss divided by the lowest.
_GRID_POINTS_PER_AXIS = 400
_MARGIN_FRACTION = 0.1  # Of each feature's range.


class LossCurves(Protocol):
    """The attributes of `History` that `plot_history` reads."""

    loss: list[float]
    validation_loss: list[float]
    best_epoch: int | None


def plot_history(history: LossCurves, ax: Any = None) -> Any:
    """Plot the loss curves of `history` on `ax`, or on new axes, and return the axes."""
    ax = _get_or_create_axes(ax)
    for label, losses in (("training", history.loss), ("validation", history.validation_loss)):
        if losses:
            marker = "." if len(losses) < _MIN_EPOCHS_WITHOUT_MARKERS else ""
            ax.plot(range(1, len(losses) + 1), losses, label=label, marker=marker)
    if history.best_epoch is not None:
        ax.axvline(history.best_epoch + 1, color="gray", linestyle=":", label="best epoch")
    if history.loss and 0 < _MAX_LINEAR_SCALE_RATIO * min(history.loss) < max(history.loss):
        ax.set_yscale("log")
    ax.set(xlabel="epoch", ylabel="loss")
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.legend()
    return ax


def plot_decision_regions(model: Any, X: Any, y: Any, ax: Any = None) -> Any:
    """Color the plane by the class that `model` predicts, and draw the samples over it.

    Returns the Matplotlib axes.

    Args:
        model: a classifier, `Perceptron` or `Network` with two inputs. A network's class is the
            index of its largest output or, for a single output, 1 if that exceeds 0.5.
        X: the samples, with shape (samples, 2).
        y: their class labels, with shape (samples,).
        ax: the Matplotlib axes to draw on. None creates a figure.
    """
    # The axes are the model's inputs in order, whatever the order of the columns in X.
    fitted_names = getattr(model, "feature_names_in_", getattr(model, "feature_names", None))
    column_order = ColumnOrder(2, None if fitted_names is None else tuple(map(str, fitted_names)))
    X = column_order.match_features("X", X)
    points = np.asarray(X, float)
    y = np.ravel(y)
    if points.shape != (len(y), 2):
        raise ValueError(f"X must have shape ({len(y)}, 2), one row per label, not {points.shape}")

    grid_coordinates = _compute_grid_coordinates(points)
    grid_labels = _predict_grid_labels(model, X, grid_coordinates)
    classes, class_indices = np.unique(np.concatenate([y, grid_labels]), return_inverse=True)
    point_class_indices, grid_class_indices = np.split(class_indices, [len(y)])

    ax = _get_or_create_axes(ax)
    colors = _get_class_colors(len(classes))
    image = colors[grid_class_indices].reshape(_GRID_POINTS_PER_AXIS, _GRID_POINTS_PER_AXIS, -1)
    extent = grid_coordinates[:, [0, -1]].ravel().tolist()
    ax.imshow(image, extent=extent, origin="lower", aspect="auto", alpha=0.25)
    legend_handles = [
        ax.scatter(*points[point_class_indices == index].T, color=color, edgecolor="white")
        for index, color in enumerate(colors)
    ]
    _add_labels(ax, legend_handles, classes, column_order.feature_names or ("x₁", "x₂"))
    return ax


def plot_feature_importances(model: Any, max_columns: int = 20, ax: Any = None) -> Any:
    """Draw a bar for each column's `feature_importances_`, largest first, and return the axes.

    Args:
        model: a fitted `TabularClassifier` or `TabularRegressor`.
        max_columns: the most columns to draw.
        ax: the Matplotlib axes to draw on. None creates a figure.
    """
    max_columns = check_integer("max_columns", max_columns)
    if not (hasattr(model, "column_kinds_") and hasattr(model, "feature_importances_")):
        raise ValueError(
            "model must be a fitted TabularClassifier or TabularRegressor, and this "
            f"{type(model).__name__} lacks their column_kinds_ or feature_importances_"
        )
    names, importances = list(model.column_kinds_), model.feature_importances_
    indices = np.argsort(-importances, kind="stable")[:max_columns]
    labels = [str(names[index]) for index in indices]

    ax = _get_or_create_axes(ax)
    ax.barh(range(len(indices)), importances[indices])
    # A "$" in a column's name must not start a formula.
    ax.set_yticks(range(len(indices)), labels, parse_math=False)
    ax.yaxis.set_inverted(True)
    ax.set_xlabel("importance")
    return ax


def _get_or_create_axes(ax: Any) -> Any:
    with require_extra("plot"):
        from matplotlib import pyplot

    if ax is None:
        _, ax = pyplot.subplots(layout="constrained")
    return ax


def _compute_grid_coordinates(points: Array) -> Array:
    """Return evenly spaced coordinates that cover `points`, with one row per axis."""
    spans = np.ptp(points, axis=0)
    margins = _MARGIN_FRACTION * np.where(spans > 0, spans, 1)
    lower_bounds = points.min(axis=0) - margins
    upper_bounds = points.max(axis=0) + margins
    return np.linspace(lower_bounds, upper_bounds, _GRID_POINTS_PER_AXIS).T


def _predict_grid_labels(model: Any, X: Any, grid_coordinates: Array) -> Array:
    """Return the predicted class of each grid point, flattened in row-major order."""
    grid = np.stack(np.meshgrid(*grid_coordinates), axis=-1).reshape(-1, 2)
    if hasattr(model, "feature_names_in_") and (frame := try_as_frame(X)) is not None:
        import narwhals

        # scikit-learn warns if an estimator that was fitted on a data frame receives an array.
        columns = dict(zip(model.feature_names_in_, grid.T))
        grid = narwhals.from_dict(columns, backend=frame.implementation).to_native()
    predictions = model.predict(grid)
    if predictions.ndim != 2:
        return predictions
    if predictions.shape[1] == 1:
        return predictions[:, 0] > 0.5
    return predictions.argmax(axis=1)


def _get_class_colors(class_count: int) -> Array:
    """Return RGBA colors with shape (class_count, 4). They repeat after 20 classes."""
    from matplotlib import colormaps

    colormap = colormaps["tab10" if class_count <= 10 else "tab20"]
    return colormap(np.arange(class_count) % colormap.N)


def _add_labels(
    ax: Any, legend_handles: list[Any], classes: Array, axis_names: Sequence[str]
) -> None:
    legend = ax.legend(legend_handles, [str(label) for label in classes])
    x_label = ax.set_xlabel(axis_names[0])
    y_label = ax.set_ylabel(axis_names[1])
    for text in (*legend.get_texts(), x_label, y_label):
        text.set_parse_math(False)  # A "$" in a user's label must not start a formula.
