"""The training record of a model: its stored keys, and its description in text and tables.

A group is the unit that cross-validation holds out whole: a label feature or, for dense labels, a
square block of the mosaic. The `TypedDict`s are JSON objects, stored and reported as they are.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, NotRequired, TypedDict

from mrhmm_geo.tables import Table, format_percent

FEATURE_GROUPS: Final = "whole features"
"""The stored value of `HeldOutScore["of"]` if the groups are label features."""

BLOCK_GROUPS: Final = "whole areas"
"""The stored value of `HeldOutScore["of"]` if the groups are square blocks."""

_GROUP_NOUNS = {FEATURE_GROUPS: "label features", BLOCK_GROUPS: "cross-validation blocks"}
_SCORE_LIMITS = {
    FEATURE_GROUPS: "The score covers feature interiors only; accuracy at class boundaries, on "
    "other land cover and on other acquisitions may be lower.",
    BLOCK_GROUPS: "The score covers areas like the labelled ones; accuracy on other land cover "
    "and on other acquisitions may be lower.",
}

_MAX_LISTED_FEATURES = 20

ConfusionCounts = list[tuple[int, int, int]]
"""A sparse confusion matrix: rows of (labelled class index, predicted class index, pixel count)."""


class HeldOutScore(TypedDict):
    """The cross-validated score: the keys of `Evaluation.to_dict`, and three more."""

    pixels: int
    accuracy: float
    error: float
    kappa: float | None
    mean_iou: float
    classes: list[dict[str, Any]]
    confusion: list[list[int]]
    accuracy_interval: NotRequired[float]
    """The half-width of the 95% confidence interval. Release 0.1.0 did not store it."""
    of: str
    """The kind of group: `FEATURE_GROUPS` or `BLOCK_GROUPS`."""
    units: NotRequired[int]
    """The number of scored groups. Release 0.1.0 did not store it."""


class ContradictedFeature(TypedDict):
    """A label feature that is probably mislabelled."""

    file: str
    fid: int
    label: str
    likely: str


class ScoreComparison(TypedDict):
    """The scores of a model and of the one that it replaced, on the groups that they share."""

    units: int
    """The number of shared groups."""
    before: dict[str, Any]
    now: dict[str, Any]
    change_interval: float
    """The half-width of the 95% confidence interval of the change in accuracy."""


class MapAgreement(TypedDict):
    """How a model's predictions agree with the map that labelled its training imagery."""

    overall: float
    """The fraction of the sampled pixels that have the map's class."""
    iou: list[float | None]
    """The intersection over union of each class, or None if neither has it."""
    changed: float
    """The fraction of the sampled pixels that training ignored, since their land has changed."""


class CorrectionEffect(TypedDict):
    """What a correction changed, as fractions of pixels."""

    right_before: float
    """Of the labelled pixels, those that the initial model classifies as labelled."""
    right_after: float
    changed_elsewhere: float | None
    """Of a sample of the imagery away from the labels, or None if there is no such imagery."""


@dataclass(frozen=True)
class TrainingRecord:
    """What a model was trained on, and how it scored. It has no effect on the model's maps."""

    pixel_counts: tuple[int, ...]
    """The number of sampled pixels of each class."""
    seed: int = 0
    held_out: HeldOutScore | None = None
    """None if there were too few groups for cross-validation."""
    group_confusions: dict[str, ConfusionCounts] = field(default_factory=dict)
    """The held-out results by group key, which the next model is compared with."""
    contradicted: list[ContradictedFeature] = field(default_factory=list)
    kept_count: int = 0
    """The number of contradicted features that are not listed, since their `keep` flag is set."""
    comparison: ScoreComparison | None = None
    provenance: dict[str, Any] = field(default_factory=dict)
    """The provenance digest under "making", and its components under "settings"."""
    has_generated_codes: bool = False
    """Whether the labels had only class names, so that training assigned the class codes."""
    initial_digest: str | None = None
    """The digest of the model that this one was fine-tuned from."""
    agreement: MapAgreement | None = None
    """It replaces `held_out` if the labels were a map."""
    correction: CorrectionEffect | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the `training` object of a model file's header."""
        return {
            "pixels": list(self.pixel_counts),
            "held_out": self.held_out,
            "seed": self.seed,
            "places": self.group_confusions,
            "contradicted": self.contradicted,
            "kept": self.kept_count,
            "comparison": self.comparison,
            "codes_made_up": self.has_generated_codes,
            "initial_model": self.initial_digest,
            "agreement": self.agreement,
            "correction": self.correction,
            **self.provenance,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> TrainingRecord:
        """Read the `training` object of a header. Older releases omitted the optional keys."""
        return cls(
            pixel_counts=tuple(stored["pixels"]),
            seed=stored["seed"],
            held_out=stored["held_out"],
            group_confusions={
                key: [(labelled, predicted, count) for labelled, predicted, count in rows]
                for key, rows in stored.get("places", {}).items()
            },
            contradicted=stored.get("contradicted", []),
            kept_count=stored.get("kept", 0),
            comparison=stored.get("comparison"),
            provenance={key: stored[key] for key in ("making", "settings") if key in stored},
            has_generated_codes=stored.get("codes_made_up", False),
            initial_digest=stored.get("initial_model"),
            agreement=stored.get("agreement"),
            correction=stored.get("correction"),
        )


def format_training_lines(record: TrainingRecord) -> list[str]:
    """Format the origin of a model, and its held-out score or its agreement, as lines of text."""
    lines = [f"Fine-tuned from the model {record.initial_digest}"] if record.initial_digest else []
    if agreement := record.agreement:
        return [
            *lines,
            f"Agreement with the map that gave the labels: {format_percent(agreement['overall'])}. "
            "This is not an accuracy, because that map has errors and may be out of date.",
            f"Ignored as changed land: {format_percent(agreement['changed'])} of that map",
        ]
    if effect := record.correction:
        before, after = map(format_percent, (effect["right_before"], effect["right_after"]))
        lines.append(f"Labelled pixels that are right: {before} before, {after} now")
        if effect["changed_elsewhere"] is not None:
            lines.append(f"Changed elsewhere: {effect['changed_elsewhere']:.2%} of the imagery")
    lines += format_score_lines(record.held_out)
    if record.initial_digest and record.held_out:
        lines.append("It is too high if the initial model was trained on the same labels.")
    return lines


def format_score_lines(held_out: Mapping[str, Any] | None) -> list[str]:
    """Format a `HeldOutScore` and its limits as lines of text."""
    if not held_out:
        return ["Held-out score: none, since there are too few separate labels to hold some out"]
    accuracy = format_percent(held_out["accuracy"])
    if half_width := held_out.get("accuracy_interval"):
        lower_bound = max(held_out["accuracy"] - half_width, 0)
        upper_bound = min(held_out["accuracy"] + half_width, 1)
        accuracy += (
            f" (95% interval {format_percent(lower_bound)} to {format_percent(upper_bound)})"
        )
    groups = _GROUP_NOUNS[held_out["of"]]
    if group_count := held_out.get("units"):
        groups = f"{group_count:,} {groups}"
    lines = [
        f"Held-out score: accuracy {accuracy}, mean IoU {format_percent(held_out['mean_iou'])} on "
        f"{held_out['pixels']:,} pixels of {groups}",
        _SCORE_LIMITS[held_out["of"]],
    ]
    if unscored_names := [row["name"] for row in held_out["classes"] if not row["pixels"]]:
        lines.append(f"Too few separate labels to be scored: {', '.join(unscored_names)}.")
    return lines


def iter_report_sections(record: TrainingRecord) -> Iterator[tuple[str, Table]]:
    """Yield a caption and a table for the contradicted features and the comparison, if any."""
    if record.contradicted:
        yield _describe_contradicted_features(record.contradicted)
    if record.comparison and record.held_out:
        yield _describe_comparison(record.comparison, _GROUP_NOUNS[record.held_out["of"]])


def _describe_contradicted_features(features: list[ContradictedFeature]) -> tuple[str, Table]:
    caption = (
        f"The other labels contradict {len(features)} feature(s). Check them with `review`: "
        "correct the wrong ones, and give right ones a 1 in a field `keep` to remove them from "
        "this list."
    )
    if len(features) > _MAX_LISTED_FEATURES:
        caption += f" The first {_MAX_LISTED_FEATURES} are:"
    rows = [
        [feature["file"], feature["fid"], feature["label"], feature["likely"]]
        for feature in features[:_MAX_LISTED_FEATURES]
    ]
    return caption, (["File", "FID", "Label", "Likely"], rows)


def _describe_comparison(comparison: ScoreComparison, group_noun: str) -> tuple[str, Table]:
    previous = comparison["before"]
    current = comparison["now"]
    half_width = comparison["change_interval"]
    is_significant = abs(current["accuracy"] - previous["accuracy"]) > half_width
    caption = (
        f"On the {comparison['units']:,} {group_noun} that it shares with the model it replaced, "
        f"held-out accuracy went from {format_percent(previous['accuracy'])} to "
        f"{format_percent(current['accuracy'])}: {'a' if is_significant else 'no'} significant "
        "change "
        f"(95% interval ±{100 * half_width:.1f} points). This measures the effect of new labels "
        "on the old ones, not their gain elsewhere, so inspect the map too."
    )
    rows = [
        [new["name"], *map(format_percent, (old["recall"], new["recall"], old["f1"], new["f1"]))]
        for old, new in zip(previous["classes"], current["classes"], strict=True)
        if new["pixels"]
    ]
    return caption, (["Class", "Recall before", "Recall now", "F1 before", "F1 now"], rows)
