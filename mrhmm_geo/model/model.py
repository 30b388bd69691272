"""The trained model that users hold, load and save."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from html import escape
from itertools import zip_longest
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from mrhmm_geo.errors import InputError
from mrhmm_geo.hmm.classifier import Classifier, check_array, check_equal
from mrhmm_geo.imagery.source import Profile
from mrhmm_geo.imagery.transformed_source import check_transform
from mrhmm_geo.legend import Legend
from mrhmm_geo.model import schema
from mrhmm_geo.model.migrations import SUPPORTED_VERSIONS, load_parts
from mrhmm_geo.model.record import TrainingRecord, format_training_lines, iter_report_sections
from mrhmm_geo.model.sample import TrainingSample
from mrhmm_geo.options import PathLike
from mrhmm_geo.radiometry.model import RadiometricModel
from mrhmm_geo.storage.filesystem import open_bytes, write_atomically
from mrhmm_geo.storage.paths import redact_urls, resolve_path
from mrhmm_geo.tables import Table, format_html_table, format_text_table
from mrhmm_geo.window import get_block_side

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A trained classifier with its classes, its expected imagery and its training record.

    `train` and `Model.load` return one. Printing it shows its classes and cross-validated scores.

    Attributes
    ----------
    classifier : Classifier
        The feature extractor and the parameters of the hidden Markov model.
    legend : Legend
        The `codes`, `names` and `colours` of the classes.
    profile : Profile
        The bands, dtype and pixel size of the training imagery. Later input is checked against it.
        With derived bands or a projection, its `input_profile` describes the imagery.
    training : TrainingRecord
        The sample sizes, scores and provenance of the training run.
    up_to_date : bool
        Whether `train` found this model at its `output`, and so did not train.
    radiometry : RadiometricModel or None
        The distribution of the training imagery's values, for radiometric normalization and
        anomaly detection. None if the imagery was too small to estimate it.
    sample : TrainingSample or None
        Up to 96 crops of the training imagery with their labels, which fine-tuning replays. None
        for the paper preset, with `omit_sample`, and for models of releases before 0.3.0.

    Examples
    --------
    ::

        model = mg.train("ortho/", "training.gpkg")
        model.save("model.npz")
        print(mg.Model.load("model.npz").to_dict()["held_out"]["accuracy"])
    """

    classifier: Classifier
    legend: Legend
    profile: Profile
    training: TrainingRecord
    up_to_date: bool = False
    radiometry: RadiometricModel | None = None
    sample: TrainingSample | None = None

    def __post_init__(self) -> None:
        legend = self.legend
        class_count = self.classifier.class_count
        check_array("class codes", np.array(legend.codes), (class_count,), "i", 0)
        check_equal("distinct class code count", len(set(legend.codes)), class_count)
        check_equal("class name types", list(map(type, legend.names)), [str] * class_count)
        check_array("class colours", np.array(legend.colours), (class_count, 3), "i", 0, 255)
        check_array("pixel_counts", np.array(self.training.pixel_counts), (class_count,), "i", 0)
        check_equal(
            "profile band count", self.profile.band_count, self.classifier.scaling.band_count
        )
        check_transform(self.profile)
        for band_index in self.radiometry.bands if self.radiometry else ():
            check_array(
                "radiometric band index", band_index, (), "i", 0, self.profile.band_count - 1
            )
        if self.sample:
            self.sample.validate(self.profile.band_count, class_count)

    @classmethod
    def load(cls, path: PathLike) -> Model:
        """Read a model file of this release or an earlier one.

        Parameters
        ----------
        path : str or path-like
            A local path or a URL.

        Returns
        -------
        Model

        Raises
        ------
        InputError
            If the file is missing, damaged, not a model, or of an unsupported format version.
        """
        resolved_path = resolve_path(path)
        try:
            with open_bytes(resolved_path) as file:
                return read_model(file, redact_urls(resolved_path))
        except (FileNotFoundError, IsADirectoryError):
            raise InputError(f"There is no model file at {redact_urls(resolved_path)}.") from None

    def save(self, path: PathLike, *, omit_sample: bool = False) -> None:
        """Write the model file, atomically replacing any file at `path`.

        Parameters
        ----------
        path : str or path-like
            A local path or an object storage URL.
        omit_sample : bool, default=False
            Leave out the `sample`, so that the file holds no imagery. Its maps are the same.
        """
        sample = None if omit_sample else self.sample
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            schema.write_archive(file, self._parts, self.training.to_dict(), sample)

    @cached_property
    def digest(self) -> str:
        """A hash of what determines the model's maps: all but `training` and `sample`."""
        return schema.compute_digest(self._parts)

    def has_generated_codes(self, legend: PathLike | None) -> bool:
        """Return whether a map's codes come from neither the labels nor the `legend` file."""
        return bool(self.training.has_generated_codes and not legend)

    def to_dict(self) -> dict[str, Any]:
        """Describe the model in JSON values, as ``--json`` prints them.

        Returns
        -------
        dict
            `classes`, `bands`, `derived_bands`, `components`,
            `layers`, `mask`, `dtype`, `pixel_size`, `preset`, `wavelet`,
            `levels`, `held_out`, `contradicted`, `kept`, `comparison`, `initial_model`,
            `agreement`, `correction`, `sample_crops` and `digest`.
        """
        profile = self.profile.input_profile
        transform = self.profile.transform
        training = self.training
        classes = zip(self.legend.codes, self.legend.names, training.pixel_counts, strict=True)
        return {
            "classes": [
                {"code": code, "name": name, "pixels": count} for code, name, count in classes
            ],
            "bands": list(profile.band_numbers),
            "derived_bands": dict(transform.derived_bands) if transform else {},
            "components": len(transform.projection) if transform else 0,
            "layers": list(dict(profile.layers or ())),
            "mask": {"band": profile.mask[0], "values": profile.mask[1]} if profile.mask else None,
            "dtype": profile.dtype,
            "pixel_size": profile.pixel_size,
            "preset": self.classifier.preset,
            "wavelet": self.classifier.feature_config.wavelet,
            "levels": [
                {"block": get_block_side(level_index), "states": level.state_count}
                for level_index, level in enumerate(self.classifier.levels)
            ],
            "held_out": training.held_out,
            "contradicted": training.contradicted,
            "kept": training.kept_count,
            "comparison": training.comparison,
            "initial_model": training.initial_digest,
            "agreement": training.agreement,
            "correction": training.correction,
            "sample_crops": len(self.sample.pixels) if self.sample else 0,
            "digest": self.digest,
        }

    def to_xarray(self) -> xr.DataTree:
        """Return the parameters of the hidden Markov model, with named dimensions.

        Returns
        -------
        xarray.DataTree
            The nodes `level_0` (the finest) and up. Each has the `composition` (state, class), the
            Gaussians' `mean` and `covariance`, and `prior` (parent_state, state). A default model
            has the log-potentials `neighbours` and `children`, and the paper preset `transitions`.
        """
        from mrhmm_geo.model.tree import build_tree

        return build_tree(self.classifier, self.legend)

    def __repr__(self) -> str:
        lines = [format_text_table(*self._build_class_table()), "", *self._format_summary()]
        for caption, table in iter_report_sections(self.training):
            lines += ["", caption, format_text_table(*table)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        summary = "<br>".join(map(escape, self._format_summary()))
        html = f"{format_html_table(*self._build_class_table())}<p>{summary}</p>"
        for caption, table in iter_report_sections(self.training):
            html += f"<p>{escape(caption)}</p>{format_html_table(*table)}"
        return html

    @property
    def _parts(self) -> schema.ModelParts:
        return schema.ModelParts(self.classifier, self.legend, self.profile, self.radiometry)

    def _build_class_table(self) -> Table:
        pixel_counts = self.training.pixel_counts
        held_out = self.training.held_out
        class_scores = held_out["classes"] if held_out else []
        scores = [row["f1"] if row["pixels"] else None for row in class_scores]
        score_title = "Held-out F1"
        if agreement := self.training.agreement:
            scores, score_title = agreement["iou"], "IoU with the map"
        classes = zip_longest(self.legend.names, self.legend.codes, pixel_counts, scores)
        rows = []
        for name, code, count, score in classes:
            score_text = "-" if score is None else f"{score:.1%}"
            rows.append([name, code, f"{count:,}", f"{count / sum(pixel_counts):.1%}", score_text])
        return ["Class", "Code", "Pixels sampled", "Share", score_title], rows

    def _format_summary(self) -> list[str]:
        metadata = self.to_dict()
        lines = [f"Bands: {', '.join(map(str, metadata['bands']))} ({metadata['dtype']})"]
        if component_count := metadata["components"]:
            lines.append(f"Projection: {component_count} principal components")
        lines += [f"Derived: {name} = {text}" for name, text in metadata["derived_bands"].items()]
        if metadata["layers"]:
            lines.append(f"Layers: {', '.join(metadata['layers'])}")
        if metadata["mask"]:
            lines.append(f"Mask: band {metadata['mask']['band']}")
        if pixel_size := self.profile.pixel_size:
            lines.append(f"Pixel size: {pixel_size[0]:.3g} x {pixel_size[1]:.3g} m")
        else:
            lines.append("Pixel size: unknown")
        levels = ["pixels"] if self.classifier.pixel_gaussians else []
        levels += [f"{row['block']} px ({row['states']} states)" for row in metadata["levels"]]
        lines.append(f"Levels: {', '.join(levels)}")
        if crop_count := metadata["sample_crops"]:
            lines.append(f"Stored imagery: {crop_count} crop(s) for fine-tuning")
        lines += format_training_lines(self.training)
        if kept_count := self.training.kept_count:
            lines.append(f"Contradicted, but marked with `keep`: {kept_count} feature(s)")
        return lines


def read_model(file: IO[bytes], name: str) -> Model:
    """Read a model from an open binary file. `name` identifies the file in an `InputError`."""
    invalid_message = (
        f"{name} is truncated, damaged, edited or no model of mrhmm-geo. "
        "Check the path, copy the file again, or retrain."
    )
    if not schema.is_small_zip(file):
        raise InputError(invalid_message)
    content = file.read()  # outside the `try`, so that an I/O error is not reported as damage
    try:
        archive = schema.read_archive(content)
        version = archive.header["version"]
        if version in SUPPORTED_VERSIONS:
            parts = load_parts(archive)
            training = TrainingRecord.from_dict(archive.header["training"])
            return Model(
                parts.classifier,
                parts.legend,
                parts.profile,
                training,
                radiometry=parts.radiometry,
                sample=archive.get_sample(),
            )
    except Exception as error:  # zipfile, zlib, NumPy and json each raise several types
        raise InputError(invalid_message) from error
    raise InputError(
        f"{name} has model format {version}; this mrhmm-geo reads {SUPPORTED_VERSIONS[0]} to "
        f"{SUPPORTED_VERSIONS[-1]}. Upgrade mrhmm-geo, or retrain the model."
    )


def is_model(path: PathLike) -> bool:
    """Return whether `path` ends in .npz or is a zip archive with a model's header."""
    resolved_path = resolve_path(path)
    if redact_urls(resolved_path).endswith(".npz"):
        return True
    try:
        with open_bytes(resolved_path) as file:
            return schema.is_model_archive(file)
    except OSError:
        return False
