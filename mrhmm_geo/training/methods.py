"""Choosing how a model learns from its labels: from scratch, by an update, or by a correction.

| Labels | Without an initial model | With one |
|---|---|---|
| A map | A fit from scratch, then an update | An update |
| Other large, dense labels | A fit from scratch | An update that trusts every label |
| Few or sparse labels | A fit from scratch | A correction |

Features that lie on a raster map are corrections, which follow its update.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from mrhmm_geo.errors import InputError
from mrhmm_geo.features.pyramid import FeatureExtractor
from mrhmm_geo.hmm.classifier import Classifier
from mrhmm_geo.hmm.default import DefaultClassifier
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.metrics import Evaluation
from mrhmm_geo.model.model import Model
from mrhmm_geo.model.record import CorrectionEffect, MapAgreement
from mrhmm_geo.radiometry.anomalies import UNUSUAL_SEVERITY
from mrhmm_geo.radiometry.estimation import Correction, estimate_radiometry, fit_radiometric_model
from mrhmm_geo.radiometry.model import RadiometricModel
from mrhmm_geo.training.cross_validation import Folds
from mrhmm_geo.training.dataset import (
    Fit,
    TaskContext,
    TrainingChip,
    TrainingSettings,
    count_unique_class_pixels,
)
from mrhmm_geo.training.fine_tuning import correct_classifier, update_classifier
from mrhmm_geo.training.fitting import fit_classifier, fit_extractor
from mrhmm_geo.training.map_checks import check_agreement, check_map_matches
from mrhmm_geo.training.map_labels import compute_confusion
from mrhmm_geo.training.pretrained import Embeddings
from mrhmm_geo.training.pseudo_labels import has_block_sized_labels, has_dense_labels
from mrhmm_geo.training.replay import to_chips
from mrhmm_geo.training.sampling import ChipReader, dilate_labels, sample_anchor_chips
from mrhmm_geo.window import Window

_MIN_UPDATE_PIXEL_COUNT = 250_000
"""The dense labels that an update needs, unless the initial model had under twice as many. An
update on fewer would overfit them, so they are treated as a correction."""


@dataclass(frozen=True, eq=False)
class FitPlan:
    """How one training fits its classifier."""

    fit: Fit
    """Fits all labels, or those of some folds. For a map, it returns the model to update."""
    trusted_chips: list[TrainingChip]
    """The labels that are no map."""
    is_map: bool = False
    is_correction: bool = False
    sample_chips: Sequence[TrainingChip] = ()
    """The crops of the initial model's training sample."""
    anchor_chips: Sequence[TrainingChip] = ()
    """Imagery away from the corrections."""


def plan_fit(
    reader: ChipReader,
    folds: Folds,
    initial: Model | None,
    label_kind: str,
    settings: TrainingSettings,
) -> FitPlan:
    """Choose the method for the labels of `folds`, and read any further imagery that it needs."""
    chips = folds.chips
    class_count = len(reader.labels.legend)
    sample_chips = to_chips(initial.sample if initial else None)
    is_update = initial is not None and _is_sufficient_for_update(chips, initial)
    is_raster = not reader.labels.is_vector
    is_map = label_kind == "map" or (label_kind == "auto" and is_update and is_raster)

    fit: Fit
    if initial is None:
        embeddings = _compute_embeddings(reader, chips, settings.teacher_weights)
        fit = partial(_fit_from_scratch, fit_extractor(chips, settings), embeddings, class_count)
    elif is_map:
        fit = partial(_get_initial_classifier, initial)
    elif is_update:
        fit = partial(_update_from_reference, _get_initial_classifier(initial), sample_chips)
    else:
        anchor_chips = sample_anchor_chips(reader, initial.classifier.fine_grained, settings.seed)
        anchor_groups = sample_chips, anchor_chips
        fit = partial(correct_classifier, _get_initial_classifier(initial), anchor_groups)
        return FitPlan(fit, chips, is_correction=True, anchor_chips=anchor_chips)
    if not is_map:
        return FitPlan(fit, chips)

    if initial:
        check_map_matches(initial.classifier, chips, initial.legend.names, label_kind == "auto")
    pairs = list(zip(chips, folds.feature_ids, strict=False)) if is_raster else []
    is_fine_grained = initial is not None and initial.classifier.fine_grained
    anchor_chips = [
        chip.remove_pixels(dilate_labels(ids >= 0, is_fine_grained)) for chip, ids in pairs
    ]
    return FitPlan(
        fit,
        trusted_chips=[chip.remove_labels(ids < 0) for chip, ids in pairs if ids.max() >= 0],
        is_map=True,
        sample_chips=sample_chips,
        anchor_chips=[chip for chip in anchor_chips if chip.valid.any()],
    )


def _compute_embeddings(
    reader: ChipReader, chips: list[TrainingChip], network_name: str | None
) -> Embeddings | None:
    """Return the embeddings of the pretrained teacher, if it was requested."""
    if network_name is None:
        return None
    if has_dense_labels(chips) or not has_block_sized_labels(chips):
        raise InputError(
            "The pretrained teacher labels the imagery around scattered polygons, but these labels "
            "are dense, or smaller than 4 x 4 px. Omit `teacher`."
        )
    return Embeddings.compute(chips, reader.source.profile, network_name, reader.executor)


def _fit_from_scratch(
    extractor: FeatureExtractor,
    embeddings: Embeddings | None,
    class_count: int,
    chips: list[TrainingChip],
    settings: TrainingSettings,
    context: TaskContext,
) -> Classifier:
    return fit_classifier(extractor, chips, class_count, settings, context, embeddings)


def _get_initial_classifier(initial: Model, *_: object) -> DefaultClassifier:
    assert isinstance(initial.classifier, DefaultClassifier)
    return initial.classifier


def _update_from_reference(
    initial: DefaultClassifier,
    sample_chips: list[TrainingChip],
    chips: list[TrainingChip],
    settings: TrainingSettings,
    context: TaskContext,
) -> Classifier:
    return update_classifier(initial, sample_chips, chips, settings, context, False).classifier


def _is_sufficient_for_update(chips: list[TrainingChip], initial: Model) -> bool:
    sample_size = int(initial.sample.valid.sum()) if initial.sample else 0
    initial_size = max(sample_size, sum(initial.training.pixel_counts))
    labelled_count = count_unique_class_pixels(chips, len(initial.legend)).sum()
    is_large = labelled_count >= min(_MIN_UPDATE_PIXEL_COUNT, initial_size / 2)
    return bool(is_large) and has_dense_labels(chips)


def fit_to_map(
    plan: FitPlan, chips: list[TrainingChip], settings: TrainingSettings, context: TaskContext
) -> tuple[Classifier, MapAgreement]:
    """Return the classifier of `chips` that a map labels, and its agreement with that map."""
    classifier = plan.fit(chips, settings, context.create_stage(0, 0.3))
    used_chips = chips
    if isinstance(classifier, DefaultClassifier):  # the paper's model has no gradient descent
        sample_chips = list(plan.sample_chips)
        classifier, used_chips = update_classifier(
            classifier, sample_chips, chips, settings, context.create_stage(0.3, 0.8), is_map=True
        )
        if plan.trusted_chips:
            # The update has made the model right on this imagery, so that limits the change.
            anchor_groups = list(plan.anchor_chips), sample_chips
            stage = context.create_stage(0.8, 1)
            classifier = correct_classifier(
                classifier, anchor_groups, plan.trusted_chips, settings, stage
            )
    confusion = compute_confusion(classifier, chips)
    check_agreement(confusion)
    scores = Evaluation(confusion, [""] * len(confusion)).to_dict()
    used_count, labelled_count = (
        count_unique_class_pixels(group, classifier.class_count).sum()
        for group in (used_chips, chips)
    )
    return classifier, {
        "overall": scores["accuracy"] or 0.0,
        "iou": [row["iou"] for row in scores["classes"]],
        "changed": float(1 - used_count / labelled_count),
    }


def measure_correction(plan: FitPlan, initial: Classifier, final: Classifier) -> CorrectionEffect:
    """Compare the two classifiers on the plan's corrections and on its anchor chips."""

    def predict_pixels(classifier: Classifier, chips: Sequence[TrainingChip]) -> np.ndarray:
        return np.concatenate([chip.predict_classes(classifier)[chip.valid] for chip in chips])

    labels = np.concatenate([chip.labels[chip.valid] for chip in plan.trusted_chips])
    before, after = (
        float(
            np.mean(
                predict_pixels(classifier, plan.trusted_chips) == labels, where=labels != NO_CLASS
            )
        )
        for classifier in (initial, final)
    )
    changed = None
    if chips := plan.anchor_chips:
        changed = float(np.mean(predict_pixels(initial, chips) != predict_pixels(final, chips)))
    return {"right_before": before, "right_after": after, "changed_elsewhere": changed}


def adapt_radiometry(
    reader: ChipReader,
    radiometry: RadiometricModel,
    windows: list[Window],
    may_be_map: bool,
    allow_mismatch: bool,
) -> tuple[RadiometricModel, Correction]:
    """Return a fine-tuned model's radiometric model, and the correction that it gives the imagery.

    The initial `radiometry` is kept unless a file under the training `windows` is anomalous, in
    which case it is extended to those files. A map also labels clouds and faulty files, which must
    stay anomalous, so under a map most files must be anomalous, and not for clouds.
    """
    source, _, preprocessor, executor = reader
    estimate = estimate_radiometry(source, radiometry, executor, preprocessor.read)
    labelled = {file.window for window in windows for file in source.crop(window).footprints}
    is_unfamiliar = []
    for (name, window), anomaly in zip(source.footprints, estimate.anomalies, strict=True):
        if window not in labelled:
            continue
        is_anomalous = anomaly.severity >= UNUSUAL_SEVERITY
        if is_anomalous and anomaly.has_wrong_bands and not allow_mismatch:
            raise InputError(
                f"{name} does not suit the initial model: {anomaly.cause}. Select the model's "
                "bands with `bands`, or pass `allow_mismatch=True` if they are right."
            )
        is_unfamiliar.append(is_anomalous and not (may_be_map and anomaly.is_cloud))
    if sum(is_unfamiliar) > (len(is_unfamiliar) / 2 if may_be_map else 0):
        radiometry = fit_radiometric_model(source, windows, executor, radiometry) or radiometry
        estimate = estimate_radiometry(source, radiometry, executor, preprocessor.read)
    return radiometry, estimate.correction
