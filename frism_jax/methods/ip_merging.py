"""IP-Merging (arXiv 2510.14387): add the donor's delta τ only along directions that the VLM's delta shares.

    S = |cosine between the i-th right singular vectors of the VLM's delta and of τ|, for each i below the rank
    ratio = min(Σ s_vlm / Σ s_donor, max_ratio)
    W = W_vlm + ratio · τ_rank · V_vlm diag(softmax(temperature · S) ^ power) V_vlmᵀ

A matrix is merged only if its largest S is high enough. The limit on the ratio is ours, and so is a rank that follows
the model's width. docs/methods.md gives the reasons.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from conversion import hosts
from conversion.layout import EMBEDDING_SLOT, Slot
from frism_jax import progress
from frism_jax.merging.algebra.combine import sum_arrays
from frism_jax.merging.algebra.sparsify import safe_divide
from frism_jax.merging.algebra.window import Matrix, Window
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.exact import jit_per_platform
from frism_jax.merging.refusal import refuse
from frism_jax.merging.spectra import Basis, decompose_compiled
from frism_jax.merging.streaming import read_operands
from frism_jax.merging.update import Operands, TensorUpdate
from frism_jax.methods.base import FittedMerge, MergeContext, MergeMethod, Needs, donor_weights
from frism_jax.parallel.spread import parallel_map
from frism_jax.recipes import MergeOptions
from frism_jax.recipes.values import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt
from frism_jax.report.page import Section, Table

_RANK_PER_WIDTH = 1 / 4
"""The default rank as a fraction of the decoder's width. It gives the authors' 1024 at a width of 4096."""
_MAX_GAIN = 4
"""A direction may go in at up to this multiple of the donor's change, unless a KL budget sets the scale."""
_NEGLIGIBLE_ENERGY = 1e-3
"""There is a warning if less than this fraction of the delta's squared norm goes in."""

_exact_matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


@dataclasses.dataclass(frozen=True)
class IPMerging(MergeMethod):
    """IP-Merging adds a delta only along the directions that the VLM's delta shares."""

    ip_threshold: Fraction = 0.4
    """The similarity from which a matrix is merged."""
    ip_top: Fraction | None = None
    """In place of the threshold: the fraction of matrices to merge, from 0 to 1."""
    ip_rank: PositiveInt | None = None
    """The rank of the SVDs. If unset, a quarter of the decoder's width. The authors take 1024."""
    ip_max_ratio: PositiveFloat | None = 1.0
    """The limit on the factor that brings the donor's delta to the size of the VLM's. With `null` there is none, as in
    the paper."""
    ip_temperature: NonNegativeFloat = 32.0
    """The factor on the similarities in the softmax."""
    ip_power: NonNegativeFloat = 2.0
    """The power of that softmax."""

    def needs(self, options: MergeOptions) -> Needs:
        """Asks for whole matrices and for the VLM's delta."""
        return Needs(donor_weights=True, vlm_delta=True, tensors="matrices", whole_tensors=True, delta_fingerprint=True)

    def unused_keys(self) -> Set[str]:
        """Returns the threshold if `ip_top` replaces it."""
        return set() if self.ip_top is None else {"ip_threshold"}

    def fit(self, context: MergeContext) -> FittedMerge:
        """Returns the merge. It scores the matrices as it writes them, so an interrupted one starts again."""
        merger = _Merger(self, context.alignment, context.options)
        if self.ip_top is not None:
            merger.choose_top_fraction(self.ip_top)
        update = TensorUpdate(merger.update, lambda slot: slot, whole=True)
        return FittedMerge(update, context.options.scale, merger.findings, can_resume=False)

    def warn_about(self, result: Mapping[str, Any]) -> None:
        """Warns if almost nothing went in."""
        if (result["selected_energy"] or 0) < _NEGLIGIBLE_ENERGY:
            progress.warn(
                "IP-Merging let in next to none of the delta. Check --vlm-base; lower ip_threshold, or set ip_top, "
                "to choose more matrices; lower ip_power to let more through."
            )

    @classmethod
    def summary(cls, result: Mapping[str, Any]) -> list[str]:
        """Returns sentences on how many matrices were chosen, and on the deltas' relative sizes there."""
        counts = " and ".join(str(len(donor["chosen"])) for donor in result["ip_merging"])
        lines = [f"IP-Merging chose {counts} of the matrices."]
        ratios = [donor["ratio"][name] for donor in result["ip_merging"] for name in donor["chosen"]]
        if ratios:
            lines.append(f"There the VLM had moved {min(ratios):.3g} to {max(ratios):.3g} times as far as the donor.")
            max_ratio = result["ip_merging"][0]["max_ratio"]
            if max_ratio is not None and max(ratios) > max_ratio:
                lines.append(f"ip_max_ratio limited that factor to {max_ratio:g}, which the paper does not.")
        return lines

    @classmethod
    def report_sections(cls, result: Mapping[str, Any], donor_names: Sequence[str]) -> list[Section]:
        """Returns a table of the chosen matrices for each donor."""
        sections = []
        for findings, donor_name in zip(result["ip_merging"], donor_names, strict=True):
            scores, ratios = findings["similarity"], findings["ratio"]
            lowest, highest = min(scores.values()), max(scores.values())
            text = f"For {donor_name}, the highest similarity of a matrix runs from {lowest:.3f} to {highest:.3f}."
            rows = [(name, f"{scores[name]:.3f}", f"{ratios[name]:.3g}") for name in findings["chosen"]]
            table = Table(("Chosen", "Similarity", "The VLM's delta over the donor's"), rows)
            sections.append(Section("IP-Merging's matrices", [text, table] if rows else [text]))
        return sections


class GainSettings(NamedTuple):
    """How strongly the most similar directions are favoured, and how far they may be enlarged."""

    temperature: float
    power: float
    max_ratio: float


def default_rank(alignment: Alignment) -> int:
    """Returns a rank that leaves out the weakest directions, which unrelated deltas of one base tend to share."""
    _, width = alignment.vlm.spec(EMBEDDING_SLOT).matrix
    return math.ceil(_RANK_PER_WIDTH * width)


@jax.jit
def similarities(vlm: Basis, donor: Basis) -> Float[Array, " rank"]:
    """Returns S. The sign of a singular vector is arbitrary, so the cosines are absolute."""
    return jnp.abs((vlm.input_directions * donor.input_directions).sum(axis=-1))


def size_ratio(vlm: Basis, donor: Basis) -> Float[Array, ""]:
    """Returns how many times as far as the donor the VLM has moved, by the sums of the singular values."""
    return safe_divide(vlm.values.sum(), donor.values.sum())


def direction_gains(vlm: Basis, donor: Basis, settings: GainSettings) -> Float[Array, " rank"]:
    """Returns the factor on the donor's change along each of the VLM's directions, before the scale."""
    importance = jax.nn.softmax(settings.temperature * similarities(vlm, donor)) ** settings.power
    return jnp.minimum(size_ratio(vlm, donor), settings.max_ratio) * importance


@jit_per_platform
def projected_delta(vlm: Basis, donor: Basis, settings: GainSettings) -> Matrix:
    """Returns one donor's update of one matrix, which is laid out as [outputs, inputs]."""
    gains = direction_gains(vlm, donor, settings)
    directions = vlm.input_directions
    along_directions = _exact_matmul(donor.right, directions.T) * gains
    return _exact_matmul(_exact_matmul(donor.left, along_directions), directions)


def top_fraction(scores: Mapping[Slot, float], fraction: float) -> set[Slot]:
    """Returns the `fraction` of the matrices with the highest scores, and at least one unless `fraction` is 0."""
    if fraction == 0:
        return set()
    count = max(round(fraction * len(scores)), 1)
    return set(sorted(scores, key=lambda slot: -scores[slot])[:count])


class _Merger:
    """Merges matrix by matrix, and keeps each one's similarity and size ratio for the findings.

    With a threshold, a matrix is scored as it is written, so that it is decomposed only once.
    """

    def __init__(self, method: IPMerging, alignment: Alignment, options: MergeOptions) -> None:
        self._method = method
        self._alignment = alignment
        self._options = options
        self._rank = method.ip_rank or default_rank(alignment)
        self._gain_settings = GainSettings(method.ip_temperature, method.ip_power, method.ip_max_ratio or math.inf)
        self._donors = range(len(alignment.pairs))
        # These three lists have an entry for each donor.
        self._scores: list[dict[Slot, float]] = [{} for _ in self._donors]
        self._ratios: list[dict[Slot, float]] = [{} for _ in self._donors]
        self._top_slots: list[set[Slot]] | None = None
        self._faults: list[str] = []

    def choose_top_fraction(self, fraction: float) -> None:
        """Scores all matrices in a first pass, and chooses the most similar for each donor."""

        def score(slot: Slot) -> None:
            for operands in read_operands(self._alignment, slot, whole=True):
                list(self._decompose_and_score(operands, slot))

        parallel_map(score, self._alignment.slots, "Comparing subspaces")
        self._gather_scores()
        self._top_slots = [top_fraction(scores, fraction) for scores in self._scores]

    def update(self, operands: Operands, scale: Float[Array, ""], slot: Slot, window: Window) -> Matrix:
        """Returns the sum of the projected deltas of the donors for which this matrix is chosen."""
        is_scored = slot in self._scores[-1]
        if is_scored and not any(self._is_chosen(donor, slot) for donor in self._donors):
            return jnp.zeros_like(operands.weight)
        weights = donor_weights(self._alignment, self._options, slot)
        updates = []
        for donor, vlm_basis, donor_basis in self._decompose_and_score(operands, slot):
            if self._is_chosen(donor, slot):
                factor = scale * weights[donor]
                gains = direction_gains(vlm_basis, donor_basis, self._gain_settings)
                self._check_gain(float(jnp.abs(factor * gains).max()), donor, slot)
                updates.append(factor * projected_delta(vlm_basis, donor_basis, self._gain_settings))
        return sum_arrays(updates) if updates else jnp.zeros_like(operands.weight)

    def findings(self) -> dict[str, Any]:
        """Returns each donor's chosen matrices, every matrix's similarity and size ratio, and the settings in force."""
        self._gather_scores()
        refuse(sorted(self._faults)[:1], self._options.force)
        names = {slot: self._alignment.vlm.names[slot] for slot in self._alignment.slots}
        by_donor = [
            {
                "chosen": [name for slot, name in names.items() if self._is_chosen(donor, slot)],
                "similarity": {name: self._scores[donor][slot] for slot, name in names.items()},
                "ratio": {name: self._ratios[donor][slot] for slot, name in names.items()},
                "rank": self._rank,
                "max_ratio": self._method.ip_max_ratio,
            }
            for donor in self._donors
        ]
        return {"ip_merging": by_donor}

    def _decompose_and_score(self, operands: Operands, slot: Slot) -> Iterator[tuple[int, Basis, Basis]]:
        """Yields each donor's index with the VLM's basis and the donor's, and records how the two compare."""
        vlm_basis = decompose_compiled(operands.vlm_delta, self._rank)
        for donor, delta in enumerate(operands.deltas):
            donor_basis = decompose_compiled(delta, self._rank)
            self._scores[donor][slot] = float(similarities(vlm_basis, donor_basis).max())
            self._ratios[donor][slot] = float(size_ratio(vlm_basis, donor_basis))
            yield donor, vlm_basis, donor_basis

    def _is_chosen(self, donor: int, slot: Slot) -> bool:
        if self._top_slots is not None:
            return slot in self._top_slots[donor]
        return self._scores[donor][slot] >= self._method.ip_threshold

    def _gather_scores(self) -> None:
        """Gives every host all scores and ratios, in the order of the slots, whichever host or thread found them."""
        for table in (*self._scores, *self._ratios):
            gathered = {}
            for host_table in hosts.gather({slot.key: value for slot, value in table.items()}):
                gathered.update(host_table)
            table.clear()
            table.update({slot: gathered[slot.key] for slot in self._alignment.slots})

    def _check_gain(self, gain: float, donor: int, slot: Slot) -> None:
        """Refuses at the first matrix that is amplified too much, since this method cannot resume.

        Under `force`, `findings` warns once for all such matrices.
        """
        if gain <= _MAX_GAIN or self._options.kl_budget:
            return
        ratio = self._ratios[donor][slot]
        safe_scale = 1 / min(ratio, self._gain_settings.max_ratio)
        fault = (
            f"IP-Merging would add {gain:.3g} times the donor's change along one direction of "
            f"{self._alignment.vlm.names[slot]}, where the VLM has moved {ratio:.3g} times as far from its "
            f"base as the donor. Check --vlm-base, and pass --scale {safe_scale:.2g} or a --kl-budget."
        )
        self._faults.append(fault)
        if not self._options.force:
            refuse([fault], force=False)
