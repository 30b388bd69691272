"""The stages of training, from the planned windows to a finished `Model`.

1. Sample chips of imagery and labels, and assign the labels to folds.
2. Fit the final classifier and one for each fold, concurrently, from scratch or by fine-tuning.
3. From the folds, calibrate and score the final classifier, and detect label noise.
4. Check the model on its own training windows, fit its radiometric model, and select its sample.

Labels that are a map have no folds, since a score against them would not be an accuracy.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.execution.worker import limit_blas_threads
from mrhmm_geo.hmm.classifier import Classifier
from mrhmm_geo.imagery.source import Source
from mrhmm_geo.labels.classes import reuse_codes
from mrhmm_geo.labels.source import Labels, find_line_classes
from mrhmm_geo.model.model import Model
from mrhmm_geo.model.record import MapAgreement, TrainingRecord
from mrhmm_geo.prediction.diagnosis import check_has_valid_pixels, check_minority_classes
from mrhmm_geo.prediction.tile_task import Preprocessor
from mrhmm_geo.radiometry.estimation import fit_radiometric_model
from mrhmm_geo.storage.provenance import Provenance
from mrhmm_geo.training import methods
from mrhmm_geo.training.concurrency import run_fits
from mrhmm_geo.training.cross_validation import (
    FoldResult,
    Folds,
    compare_with_previous,
    compute_held_out_score,
    fit_and_score_fold,
    fit_inverse_temperatures,
    select_stored_confusions,
)
from mrhmm_geo.training.dataset import (
    Fit,
    TrainingChip,
    TrainingSettings,
    count_unique_class_pixels,
)
from mrhmm_geo.training.label_noise import (
    LabelQuality,
    collect_keep_flags,
    estimate_label_quality,
    list_contradicted_features,
)
from mrhmm_geo.training.replay import build_sample
from mrhmm_geo.training.sampling import ChipReader, TrainingWindow, sample_chips
from mrhmm_geo.window import Window


@dataclass(frozen=True, eq=False)
class TrainingRequest:
    """The validated inputs of one training."""

    source: Source
    labels: Labels
    """If there is an `initial_model`, their legend is that model's."""
    training_windows: list[TrainingWindow]
    settings: TrainingSettings
    provenance: Provenance
    preprocessor: Preprocessor
    """The check of the imagery's value range against the `initial_model`."""
    initial_model: Model | None
    label_kind: str
    """Either "map", "reference", or "auto" to decide by the labels' format and amount."""
    should_correct: bool
    """Whether fine-tuning normalizes the imagery's radiometry, as classification will."""
    allow_mismatch: bool
    keeps_sample: bool
    previous_model: Model | None
    """The model that the result replaces. Its score is compared, and its class codes are reused if
    the labels have none."""

    @property
    def windows(self) -> list[Window]:
        return [training_window.window for training_window in self.training_windows]


class TrainingResult(NamedTuple):
    """A trained model, with the intermediate results that active learning uses."""

    model: Model
    label_quality: LabelQuality
    fold_classifiers: list[Classifier]
    """The classifier of each fold that could be scored."""
    chips: list[TrainingChip]
    """The training sample."""


def train_model(request: TrainingRequest, executor: Executor) -> TrainingResult:
    """Train a model on a sample of the request's windows."""
    source, labels, initial = request.source, request.labels, request.initial_model
    settings = replace(request.settings, line_class_indices=find_line_classes(labels))
    reader = ChipReader(source, labels, request.preprocessor, executor)
    radiometry = initial.radiometry if initial else None
    if radiometry:
        may_be_map = request.label_kind != "reference" and not labels.is_vector
        radiometry, correction = methods.adapt_radiometry(
            reader, radiometry, request.windows, may_be_map, request.allow_mismatch
        )
        if request.should_correct:
            reader = reader._replace(
                preprocessor=replace(request.preprocessor, correction=correction)
            )
    folds, pixel_counts = _sample_folds(request, reader)
    plan = methods.plan_fit(reader, folds, initial, request.label_kind, settings)

    results: list[FoldResult] = []
    agreement = None
    with limit_blas_threads():
        if plan.is_map:
            task = partial(methods.fit_to_map, plan, folds.chips, settings)
            ((classifier, agreement),) = run_fits([task], folds.chips, executor)
        else:
            classifier, results = _fit_and_validate(
                plan.fit, folds, len(labels.legend), settings, executor
            )
        if results and not initial:  # few new labels would calibrate worse than all the old ones
            inverse_temperatures = fit_inverse_temperatures(results, folds)
            classifier = replace(classifier, inverse_temperatures=inverse_temperatures)
        quality = estimate_label_quality(
            results, folds, classifier.extractor, labels.part_classes, len(labels.legend)
        )
    record = _build_record(request, folds, pixel_counts, results, quality, agreement)
    if initial and plan.is_correction:
        effect = methods.measure_correction(plan, initial.classifier, classifier)
        record = replace(record, correction=effect)

    profile = source.profile
    if initial:
        pixel_size = initial.profile.pixel_size if plan.is_correction else profile.pixel_size
        profile = replace(initial.profile, pixel_size=pixel_size)
    model = Model(classifier, labels.legend, profile, record)
    if not initial:
        check_minority_classes(model, source, labels, request.windows)
    if not radiometry and not plan.is_correction:
        radiometry = fit_radiometric_model(source, request.windows, executor)
    sample = None
    if request.keeps_sample and classifier.preset == "default":
        sample = build_sample(
            classifier,
            plan.trusted_chips,
            folds.chips if plan.is_map else [],
            initial.sample if initial else None,
            np.random.default_rng(settings.seed),
        )
    model = replace(model, radiometry=radiometry, sample=sample)
    if request.previous_model and not initial and not labels.has_user_codes:
        model = replace(model, legend=reuse_codes(model.legend, request.previous_model.legend))
    return TrainingResult(model, quality, [result.classifier for result in results], folds.chips)


def _sample_folds(request: TrainingRequest, reader: ChipReader) -> tuple[Folds, tuple[int, ...]]:
    """Return the sample's folds and its pixel count by class. Only fine-tuning allows a 0."""
    labels = request.labels
    try:
        windows, chips = sample_chips(reader, request.training_windows, request.settings.seed)
        folds = Folds.from_chips(chips, windows, labels, request.source.georeference)
        pixel_counts = tuple(count_unique_class_pixels(folds.chips, len(labels.legend)).tolist())
        classes = zip(labels.legend.names, pixel_counts, strict=True)
        missing_names = [name for name, count in classes if not count]
        if missing_names and not request.initial_model:
            raise InputError(
                f"No valid pixel of the imagery is labelled as {', '.join(missing_names)}. Label "
                "some there, or remove the class from the labels."
            )
    except InputError:
        # This raises a more specific error if a band is empty.
        check_has_valid_pixels(request.source, request.windows)
        raise
    return folds, pixel_counts


def _fit_and_validate(
    fit: Fit, folds: Folds, class_count: int, settings: TrainingSettings, executor: Executor
) -> tuple[Classifier, list[FoldResult]]:
    """Return the classifier of all labels, and the results of the folds that could be scored."""
    fold_fits = [
        partial(fit_and_score_fold, fold_index, folds, fit, class_count, settings)
        for fold_index in range(folds.fold_count)
    ]
    final_fit = partial(fit, folds.chips, settings)
    classifier, *results = run_fits([final_fit, *fold_fits], folds.chips, executor)
    return classifier, [result for result in results if result is not None]


def _build_record(
    request: TrainingRequest,
    folds: Folds,
    pixel_counts: tuple[int, ...],
    results: list[FoldResult],
    quality: LabelQuality,
    agreement: MapAgreement | None,
) -> TrainingRecord:
    """Return the model's record. Features with a `keep` flag are cleared in `quality`."""
    labels = request.labels
    is_suppressed = quality.contradicted & collect_keep_flags(labels)
    quality.contradicted[is_suppressed] = False
    class_names = labels.legend.names
    group_confusions = select_stored_confusions(results, folds)
    comparison = None
    if request.previous_model and results:
        comparison = compare_with_previous(
            request.previous_model, group_confusions, class_names, cap_sizes=folds.by_feature
        )
    return TrainingRecord(
        pixel_counts=pixel_counts,
        seed=request.settings.seed,
        held_out=compute_held_out_score(results, folds, class_names),
        group_confusions=group_confusions,
        contradicted=list_contradicted_features(quality, labels),
        kept_count=int(is_suppressed.sum()),
        comparison=comparison,
        provenance=request.provenance.to_record(),
        has_generated_codes=not labels.has_user_codes,
        initial_digest=request.initial_model.digest if request.initial_model else None,
        agreement=agreement,
    )
