"""Draws a graph. Every choice comes from one `random.Random`, which is Hypothesis's in the test."""

from contextlib import suppress
from dataclasses import replace

from litekiln.graph.tensor import DType
from tests.delegate.random_graphs import arithmetic, layers, movement
from tests.delegate.random_graphs.grower import REAL, Grower, MisfitError

FEWEST_OPERATORS, MOST_OPERATORS = 2, 20
ATTEMPTS = 200
EXTENTS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 13, 14, 16, 17, 20, 28, 33, 40, 56, 64, 96)


def random_sample(random, largest=20_000):
    """A graph with no tensor of more than `largest` elements."""
    grower, is_image = Grower(random, largest), random.random() < 0.6
    dtype = random.choice([*REAL, DType.FLOAT32, DType.INT8])
    grower.pool.append(
        grower.input(_first_shape(random, is_image, largest), dtype, random.choice([1, 1, 4, 0.1, 20]))
    )
    emphasis = 6 if is_image else 0.5
    recipes = {recipe: weight * emphasis for recipe, weight in layers.IMAGE_RECIPES.items()}
    recipes |= layers.RECIPES | arithmetic.RECIPES | movement.RECIPES
    operators, wanted = grower.builder.graph.operators, random.randint(FEWEST_OPERATORS, MOST_OPERATORS)
    for _ in range(ATTEMPTS):
        if len(operators) >= wanted:
            break
        with suppress(MisfitError):
            random.choices(list(recipes), list(recipes.values()))[0](grower)
    exposed = frozenset(index for index in grower.pool if random.random() < 0.1)
    sample = grower.sample.with_operators(operators[:MOST_OPERATORS])
    threads, has_small_caches = random.choice([1, 1, 2, 3]), random.random() < 0.6
    return replace(sample, exposed=exposed, threads=threads, has_small_caches=has_small_caches)


def _first_shape(random, is_image, largest):
    """Its size leaves room for the tensors after it to grow."""
    rank = 4 if is_image else random.choice([1, 2, 2, 3, 3, 3, 4, 4, 5, 6])
    shape = [random.choice(layers.CHANNELS)]
    room = largest // 3 // max(shape[0], 8)
    for axis in range(1, rank):
        is_batch = axis == rank - 1 and rank > 2
        most = room ** (0.6 if axis < rank - 2 else 1)
        shape.append(
            random.choice([size for size in ((1, 1, 1, 2, 3) if is_batch else EXTENTS) if size <= most])
        )
        room //= shape[-1]
    return tuple(reversed(shape))
