"""Which latents of a joint distribution are integrated out, and which are optimized."""

from keras_gabor.priors.distributions.dependence import Owners, is_separable, without
from keras_gabor.priors.distributions.integration import num_points
from keras_gabor.priors.distributions.latents import Latent

MAX_GRIDS = 2  # Each one within another multiplies the work by about 100.
# A number that bears on this many weights has so narrow a posterior that optimizing it serves.
MANY_WEIGHTS = 128
CHEAP_WORK = 2**21  # Up to this many numbers, a grid is quicker than an optimizer all the same.
MAX_WORK = 2**27  # Half a gigabyte of float32.
# An optimizer evaluates its points hundreds of times, so together they compute at most this much.
OPTIMIZER_WORK = 2**15


def choose_integrated(
    latents: list[Latent], owners: list[Owners], num_weights: int, work: int
) -> list[Latent]:
    """Return the latents to integrate out, from the innermost.

    Args:
        latents: Each parent comes before its children.
        work: How many numbers one evaluation of the density computes.
    """
    # Taken from the end: the largest first, as its numbers are the least certain; then children.
    waiting = sorted(latents, key=lambda latent: (latent.size, latent.is_discrete))
    chosen: list[Latent] = []

    def suits_a_grid(latent: Latent) -> bool:
        if not is_separable(latent, owners):
            return False
        if sum(not each.is_discrete for each in chosen) == MAX_GRIDS:
            return False
        after = without(latent, owners)
        if any(each.is_discrete and not is_separable(each, after) for each in waiting):
            return False
        is_wide = num_weights < MANY_WEIGHTS * latent.size
        spares_the_optimizer = len(chosen) == len(latents) - 1
        is_cheap = spares_the_optimizer and work * num_points(latent) <= CHEAP_WORK
        return not chosen or is_wide or is_cheap

    while waiting:
        latent = waiting.pop()
        if latent.is_discrete and not is_separable(latent, owners):
            raise ValueError(
                f"The discrete latent {latent.name!r} cannot be summed out, since a weight or "
                "another latent depends on several of its numbers at once. Give each weight one "
                "discrete parent, such as its unit's."
            )
        if latent.is_discrete or suits_a_grid(latent):
            chosen.append(latent)
            owners, work = without(latent, owners), work * num_points(latent)
    if work > MAX_WORK:
        raise ValueError(
            f"Integrating out {[latent.name for latent in chosen]} takes {work:,} numbers at once, "
            f"and the limit is {MAX_WORK:,}. Share a latent between a unit's weights, or use a "
            "distribution that has it integrated out, such as `tfd.Horseshoe` or `tfd.StudentT`."
        )
    return chosen


def choose_num_pairs(latents: list[Latent], work: int) -> int:
    """Return how many pairs of points stand for these coupled latents' posterior.

    A pair for each number is ideal. A large kernel gets fewer, and its posterior is narrower.
    """
    size, num_pairs = sum(latent.size for latent in latents if not latent.is_point), 1
    while num_pairs < size and 2 * num_pairs * work <= OPTIMIZER_WORK:
        num_pairs *= 2
    return num_pairs
