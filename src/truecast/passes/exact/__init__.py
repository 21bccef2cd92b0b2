"""Rewrites that change nothing but rounding. Each says whether it changed the network."""

from truecast.passes.exact.branches import fold_branches
from truecast.passes.exact.chains import fold_chains
from truecast.passes.exact.constants import precompute, share_repeats
from truecast.passes.exact.flat_pixels import flatten_pixels
from truecast.passes.exact.heads import fuse_attention
from truecast.passes.exact.masks import drop_idle_masks
from truecast.passes.exact.moves import cancel_moves
from truecast.passes.exact.pixels import convolve_pixels
from truecast.passes.exact.plain_forms import use_plain_forms
from truecast.passes.exact.powers import vectorise_powers
from truecast.passes.exact.scales import fold_scales
from truecast.passes.exact.siblings import join_siblings
from truecast.passes.exact.unread import skip_unread
from truecast.passes.network import Network

_IN_ORDER = (
    precompute,
    use_plain_forms,
    drop_idle_masks,
    precompute,
    cancel_moves,
    vectorise_powers,
    fuse_attention,
    share_repeats,
    cancel_moves,
    fold_scales,
    convolve_pixels,
    cancel_moves,
    fold_chains,
    fold_branches,
    fold_scales,
    skip_unread,
    cancel_moves,
    flatten_pixels,
    join_siblings,
    cancel_moves,
)


def rewrite(network: Network) -> list[str]:
    """Gives the names of the passes that changed it."""
    fired = [each.__name__.replace("_", " ") for each in _IN_ORDER if each(network)]
    return list(dict.fromkeys(fired))
