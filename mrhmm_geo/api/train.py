"""The function `train`: it validates the inputs, and trains unless the output is up to date."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, Unpack

from mrhmm_geo.api.step import Step
from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.features.config import FeatureConfig
from mrhmm_geo.imagery.transformed_source import fit_projection
from mrhmm_geo.labels.classes import convert_to_model_classes
from mrhmm_geo.labels.opening import open_labels
from mrhmm_geo.labels.source import Labels
from mrhmm_geo.maps.metadata import MAP_KIND, read_record
from mrhmm_geo.model.model import Model
from mrhmm_geo.model.schema import serialize_profile
from mrhmm_geo.options import (
    LabelOptions,
    LabelsLike,
    PathLike,
    TrainOptions,
    accept_options,
    parse_options,
)
from mrhmm_geo.prediction.inputs import load_model
from mrhmm_geo.storage.filesystem import get_canonical_path, resolve_output_path
from mrhmm_geo.storage.paths import compute_digest, resolve_path
from mrhmm_geo.storage.provenance import Provenance, check_output, protect_inputs
from mrhmm_geo.training import pretrained
from mrhmm_geo.training.dataset import TrainingSettings
from mrhmm_geo.training.pipeline import TrainingRequest, TrainingResult, train_model
from mrhmm_geo.training.sampling import plan_training_windows
from mrhmm_geo.window import compute_union

_OUTPUT_KIND = "model"

_MAX_CHECKED_RASTERS = 16
"""The label rasters that are searched for a map's record. Each costs a read."""


@accept_options(TrainOptions)
def train(
    images: Any, labels: LabelsLike, output: PathLike | None = None, **options: Unpack[TrainOptions]
) -> Model:
    """Train a model on imagery and labels, and score it by spatial cross-validation.

    With `initial_model`, that model is fine-tuned instead: on a few corrections, or on the
    previous map of new imagery. The model stores some crops of the imagery, unless `omit_sample`.

    If the model at `output` was trained with the same labels, imagery under them and settings, it
    is returned without training. `overwrite="own"` replaces a previous model, but no other file.

    Parameters
    ----------
    images : path, list of paths, xarray.DataArray or xarray.Dataset
        Files, globs, directories or URLs that form one mosaic, a feature store, or an array.
    labels : path, GeoDataFrame, DataArray or list of them
        Vector files or class rasters. Where they overlap, later ones override earlier ones.
    output : path, optional
        The path or object storage URL of the model file. By default no file is written.

    Returns
    -------
    Model
        The trained model, or the one at `output` if its `up_to_date` is true.

    Raises
    ------
    InputError
        If an option is invalid, the labels have fewer than two classes, a class has no valid
        pixel or is unknown to `initial_model`, or `output` exists and may not be replaced.
    OSError
        If an input cannot be read, or changes during training.

    Examples
    --------
    ::

        model = mg.train("ortho/", "training.gpkg", "model.npz", field="name")
        print(model)

        # Next year:
        mg.train("ortho_2027/", "map_2026.tif", "model_2027.npz", initial_model=model)
    """
    step = TrainStep(images, labels, output, options)
    step.execute(lambda: Executor.from_options(options))
    assert step.model
    return step.model


class TrainStep(Step):
    """One training run. Construction validates the inputs and determines `up_to_date`.

    `map_output` is the path at which a job publishes this model's map. If that map is among the
    labels, replacing it does not make the model out of date.
    """

    def __init__(
        self,
        images: Any,
        labels: LabelsLike,
        output: PathLike | None,
        options: TrainOptions,
        map_output: str | None = None,
    ) -> None:
        self.initial_model = _load_initial_model(options)
        super().__init__(images, self.initial_model, options)
        self.settings = self._create_settings()
        self.user_labels = open_labels(
            labels, self.source.georeference, **parse_options(LabelOptions, options)
        )
        """The labels with the classes of their files, or of the option `legend`."""
        map_records = _read_map_records(self.user_labels)
        self.labels = self._match_classes(map_records)
        self.label_kind = options["label_kind"]
        if map_records and self.label_kind == "auto":
            self.label_kind = "map"
        self.training_windows = plan_training_windows(self.source, self.labels)
        self.output = None if output is None else resolve_output_path(output)
        self.provenance = self._build_provenance(map_output and get_canonical_path(map_output))

        self.previous_model: Model | None = None
        """The model that is at `output` before this run, if there is one."""
        self.up_to_date = False
        if self.output:
            protect_inputs([self.output], [*self.source.paths, *self.labels.paths])
            record = None
            with suppress(InputError):  # `check_output` reports a file that is no model
                self.previous_model = replace(Model.load(self.output), up_to_date=True)
                record = {"kind": _OUTPUT_KIND, **self.previous_model.training.provenance}
            status = check_output(self.output, _OUTPUT_KIND, self.provenance, record, options)
            self.up_to_date = status.up_to_date
        self.model = self.previous_model if self.up_to_date else None
        """The up-to-date model, or None until it has been trained."""
        self.result: TrainingResult | None = None
        """The result of training, or None unless this step has trained."""

    def _create_settings(self) -> TrainingSettings:
        options = self.options
        config = self.source.feature_config or FeatureConfig()
        if self.initial_model:
            config = self.initial_model.classifier.feature_config
        elif options["wavelet"]:
            config = FeatureConfig(options["wavelet"])
        settings = TrainingSettings.from_options(
            options["preset"], options["levels"], config, options["seed"]
        )
        settings = settings.set_step_count(options["step_count"])
        if options["teacher"] != "pretrained":
            if options["teacher_weights"]:
                raise InputError("`teacher_weights` is set, so `teacher` must be 'pretrained'.")
            return settings
        if self.initial_model or settings.preset == "paper":
            raise InputError(
                "The pretrained teacher applies neither to fine-tuning nor to the paper preset. "
                "Omit `teacher`."
            )
        pretrained.select_rgb_indices(self.source.profile)
        network_name = pretrained.resolve_network_name(options["teacher_weights"])
        return replace(settings, teacher_weights=network_name)

    def _match_classes(self, map_records: list[dict[str, Any]]) -> Labels:
        """Return the labels with the classes that the model will have."""
        labels = self.user_labels
        if initial := self.initial_model:
            has_user_codes = not initial.training.has_generated_codes
            aliases = {} if self.options["legend"] else _find_renamed_classes(map_records)
            return convert_to_model_classes(labels, initial.legend, has_user_codes, aliases)
        if len(labels.legend) < 2:
            raise InputError(
                f"The labels hold only {list(labels.legend.names)}; expected at least two "
                "classes. Check `field`, or label the other land cover too."
            )
        return labels

    def _build_provenance(self, map_output: str | None) -> Provenance:
        """Identify the settings, the bands, the labels, and only the files under the labels."""
        options = self.options
        windows = [training_window.window for training_window in self.training_windows]
        if map_output and map_output in map(get_canonical_path, self.labels.raster_paths):
            windows = [self.source.georeference.window]  # the next map covers all the imagery
        file_signatures = {
            signature
            for window in windows
            for signature in self.source.crop(window).list_signatures()
        }
        provenance = Provenance(
            fit=compute_digest(self.settings.to_dict(), self.label_kind, options["omit_sample"]),
            bands=compute_digest(serialize_profile(self.source.profile) | {"pixel_size": None}),
            labels=self.labels.compute_fingerprint(map_output),
            imagery=compute_digest(sorted(file_signatures)),
        )
        if not self.initial_model:
            return provenance
        # A model that replaces its initial model would otherwise be fine-tuned again by every run.
        initial = options["initial_model"]
        is_replaced = not isinstance(initial, Model) and (
            get_canonical_path(resolve_path(initial)) == self.output
        )
        return provenance.extend(
            initial_model="output" if is_replaced else self.initial_model.digest,
            adapt=options["adapt"],
        )

    def plan(self, executor: Executor) -> None:
        """Check that the workers can read the label rasters."""
        executor.check_workers(self.labels.raster_paths)

    def run(self, executor: Executor) -> None:
        """Train the model, and save it unless the imagery changed meanwhile."""
        windows = [training_window.window for training_window in self.training_windows]
        self.source = fit_projection(self.source, windows, executor)
        request = TrainingRequest(
            source=self.source,
            labels=self.labels,
            training_windows=self.training_windows,
            settings=self.settings,
            provenance=self.provenance,
            preprocessor=self.preprocessor,
            initial_model=self.initial_model,
            label_kind=self.label_kind,
            should_correct=self.options["adapt"] == "auto",
            allow_mismatch=self.options["allow_mismatch"],
            keeps_sample=not self.options["omit_sample"],
            previous_model=self.previous_model,
        )
        result = train_model(request, executor)
        self.source.crop(compute_union(request.windows)).verify()
        if self.output:
            result.model.save(self.output)
        self.model = result.model
        self.result = result


def _load_initial_model(options: TrainOptions) -> Model | None:
    """Return the model to fine-tune, if any. Raise InputError for an option that it contradicts."""
    argument = options["initial_model"]
    if argument is None:
        return None
    model = load_model(argument)
    classifier = model.classifier
    if "paper" in (classifier.preset, options["preset"]):
        raise InputError(
            "The paper preset is not trained by gradient descent, so it cannot be fine-tuned. "
            "Train without `initial_model`."
        )
    for name, requested, actual in (
        ("levels", options["levels"], len(classifier.levels)),
        ("wavelet", options["wavelet"], classifier.feature_config.wavelet),
    ):
        if requested not in (None, actual):
            raise InputError(
                f"`{name}` is {requested!r}, but the initial model has {actual!r}, which "
                f"fine-tuning keeps. Omit `{name}` or `initial_model`."
            )
    return model


def _read_map_records(labels: Labels) -> list[dict[str, Any]]:
    """Return the records of the label rasters that are maps of this package."""
    paths = [path for path in labels.raster_paths[:_MAX_CHECKED_RASTERS] if "/vsi" not in path]
    return [record for record in map(read_record, paths) if record and record["kind"] == MAP_KIND]


def _find_renamed_classes(map_records: list[dict[str, Any]]) -> dict[str, str]:
    """Return the model's name for each class of the maps, unless their legend merged several."""
    aliases = {}
    for record in map_records:
        for code, name in zip(record["legend"]["codes"], record["legend"]["names"], strict=True):
            rows = [row for row in record.get("model_classes", ()) if row["map_code"] == code]
            if len(rows) > 1:
                raise InputError(
                    f"The map's class {name!r} merges {', '.join(row['name'] for row in rows)}, so "
                    "it cannot label the model's classes. Pass a map that was written without "
                    "`legend`, or train a model with the merged classes."
                )
            if rows:
                aliases[name] = rows[0]["name"]
    return aliases
