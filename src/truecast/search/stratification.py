"""Moving samples between the splits, so that rare classes are calibrated on and tested."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence, Set

from truecast.search.evidence import Evidence, Stored

type SampleClasses = Mapping[Stored, Set[Hashable]]


def _count_classes(samples: Sequence[Stored], classes: SampleClasses) -> Counter[Hashable]:
    return Counter(class_id for sample in samples for class_id in classes[sample])


def _fill_missing_classes(
    split: list[Stored], donor: list[Stored], classes: SampleClasses, min_donor_count: int
) -> None:
    """Swap redundant samples of `split` for those of `donor` whose classes `split` lacks.

    Half of `split` stays as it was drawn, and `donor` keeps `min_donor_count` of each class.
    """
    group_sizes = Counter(sample.group for sample in (*split, *donor))
    counts, donor_counts = _count_classes(split, classes), _count_classes(donor, classes)
    slots = [i for i in range(len(split) // 2, len(split)) if group_sizes[split[i].group] == 1]
    for donor_index, sample in enumerate(donor):
        is_missing = any(not counts[class_id] for class_id in classes[sample])
        is_spare = all(donor_counts[class_id] > min_donor_count for class_id in classes[sample])
        if not (is_missing and is_spare and group_sizes[sample.group] == 1):
            continue
        redundant = (i for i in slots if all(counts[c] > 1 for c in classes[split[i]]))
        if (index := next(redundant, None)) is None:
            return
        slots.remove(index)
        split[index], donor[donor_index] = sample, split[index]
        for counter, added, removed in (
            (counts, sample, donor[donor_index]),
            (donor_counts, donor[donor_index], sample),
        ):
            counter.update(classes[added])
            counter.subtract(classes[removed])


def _order_by_new_classes(samples: Sequence[Stored], classes: SampleClasses) -> list[Stored]:
    """Put a sample of each class first, since a time limit may cut calibration short."""
    seen = set[Hashable]()
    first, rest = list[Stored](), list[Stored]()
    for sample in samples:
        (rest if classes[sample] <= seen else first).append(sample)
        seen |= classes[sample]
    return first + rest


def stratify_splits(evidence: Evidence, classes: SampleClasses) -> None:
    """Give calibration every predicted class, and the test split each that has a second sample.

    It depends on the reference alone. A test split that the user made stays as it is.
    """
    _fill_missing_classes(evidence.calibration, evidence.unused, classes, 0)
    _fill_missing_classes(evidence.calibration, evidence.choice, classes, 0)
    if not evidence.is_verdict_held_out:
        _fill_missing_classes(evidence.calibration, evidence.verdict, classes, 0)
        _fill_missing_classes(evidence.verdict, evidence.unused, classes, 0)
        _fill_missing_classes(evidence.verdict, evidence.choice, classes, 0)
        _fill_missing_classes(evidence.verdict, evidence.calibration, classes, 1)
    evidence.calibration = _order_by_new_classes(evidence.calibration, classes)
