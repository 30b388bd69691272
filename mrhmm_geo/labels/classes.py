"""Matching classes by name and code, and merging the classes of label files into one legend.

A class has a *code* (its value in a map), a *name* and a colour; a file may give only some of them.
An *index* is the position of a class in a `Legend`. Names take precedence over codes everywhere,
and are compared without regard to case or extra whitespace.

`merge_classes` builds one legend from several label files. `match_names` and `match_codes` are the
basis of the other functions, each of which applies the policy of one use: scoring, comparing two
maps, retraining, fine-tuning, or selecting classes.
"""

from __future__ import annotations

import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mrhmm_geo.errors import InputError
from mrhmm_geo.labels.source import Labels, RemappedLabels
from mrhmm_geo.legend import (
    MAX_CLASSES,
    MAX_CODE,
    Colour,
    Legend,
    choose_default_colour,
    make_name_key,
)

log = logging.getLogger(__name__)

ClassKey = int | str
"""The identity of a class: its normalized name, or its code if no file names it."""

_MAX_LISTED_CLASSES = 8


class LabelClass(NamedTuple):
    """A class as one file defines it: with a code, a name or both."""

    code: int | None
    name: str | None
    colour: Colour | None = None


class FileClasses(NamedTuple):
    """The classes of one label raster or vector layer."""

    file_name: str
    classes: list[LabelClass]
    is_named: bool
    """Whether the file identifies classes by name or colour, rather than by code."""


class MergedClasses(NamedTuple):
    """The classes of all label files as one legend."""

    legend: Legend
    is_named: bool
    """Whether any file identifies classes by name or colour."""
    has_user_codes: bool
    """Whether every code in `legend` comes from a file, so that none was generated."""
    legend_indices: dict[LabelClass, int]

    def get_indices(self, file: FileClasses) -> np.ndarray:
        """Return the uint8 legend index of each class of `file`."""
        return np.array([self.legend_indices[entry] for entry in file.classes], np.uint8)


def merge_classes(files: list[FileClasses]) -> MergedClasses:
    """Merge the classes of `files` into one legend, sorted by code.

    Classes with equal names are merged, and a code without a name joins the named class with that
    code. The first file that gives a class a spelling, a code or a colour determines it. Classes
    without a code are numbered in alphabetical order, after the highest code.
    """
    file_names: dict[LabelClass, str] = {}
    for file in files:
        _check_limits(file)
        for entry in file.classes:
            file_names.setdefault(entry, file.file_name)
    if not file_names:
        raise InputError(
            f"{files[0].file_name} labels nothing over the imagery. Check `field` and "
            "`unlabelled`, or a raster's nodata value."
        )
    keys = {entry: _resolve_key(entry, file_names) for entry in file_names}
    groups: dict[ClassKey, list[LabelClass]] = {}
    for entry, key in keys.items():
        groups.setdefault(key, []).append(entry)
    _check_comparable(groups, file_names)

    codes = _collect_user_codes(groups, file_names)
    has_user_codes = len(codes) == len(groups)
    unused_codes = itertools.count(max(codes.values(), default=0) + 1)
    codes |= dict(zip(sorted(groups.keys() - codes, key=str), unused_codes, strict=False))
    sorted_keys = sorted(codes, key=codes.__getitem__)
    names_by_code = {
        codes[key]: next((entry.name for entry in groups[key] if entry.name), str(key))
        for key in sorted_keys
    }
    default_legend = Legend.from_names(names_by_code)
    colours = tuple(
        next((entry.colour for entry in groups[key] if entry.colour), default)
        for key, default in zip(sorted_keys, default_legend.colours, strict=True)
    )
    return MergedClasses(
        Legend(default_legend.codes, default_legend.names, colours),
        any(file.is_named for file in files),
        has_user_codes,
        {entry: sorted_keys.index(key) for entry, key in keys.items()},
    )


def _check_limits(file: FileClasses) -> None:
    if len(file.classes) > MAX_CLASSES:
        raise InputError(
            f"{file.file_name} holds {len(file.classes)} classes; the limit is {MAX_CLASSES}. "
            "Check that the field holds classes and not ids, or merge some classes."
        )
    invalid_codes = [entry.code for entry in file.classes if not 0 <= (entry.code or 0) <= MAX_CODE]
    if invalid_codes:
        raise InputError(
            f"Class codes must lie between 0 and {MAX_CODE}, but {file.file_name} holds "
            f"{invalid_codes}. Renumber these classes, or pass `unlabelled` with a value that "
            "means no label."
        )


def _resolve_key(entry: LabelClass, file_names: dict[LabelClass, str]) -> ClassKey:
    """Return the key of `entry`. An unnamed class takes the name that other files give its code."""
    if entry.name is not None:
        return make_name_key(entry.name)
    coded_names = {
        other: make_name_key(other.name)
        for other in file_names
        if other.name is not None and other.code is not None
    }
    names = {name for other, name in coded_names.items() if other.code == entry.code}
    related = [other for other, name in coded_names.items() if name in names]
    if len(names) > 1 or any(other.code != entry.code for other in related):
        details = "; ".join(
            f"{other.name} is {other.code} in {file_names[other]}" for other in related
        )
        raise InputError(
            f"{file_names[entry]} has the class {entry.code} without a name, and the other labels "
            f"disagree about it: {details}. Give each class one code and one name in all files."
        )
    return names.pop() if names else int(entry.code or 0)


def _check_comparable(
    groups: dict[ClassKey, list[LabelClass]], file_names: dict[LabelClass, str]
) -> None:
    """Raise an error if files identify their classes in notations that cannot be matched.

    With only codes in one file and only names or colours in another, every class would appear
    twice in the legend.
    """
    by_notation: dict[str, list[LabelClass]] = {}
    for key, entries in groups.items():
        if isinstance(key, int):
            notation = "codes"
        elif any(entry.code is not None for entry in entries):
            notation = "names with codes"
        else:
            notation = "colours" if re.fullmatch("#[0-9a-f]{6}", key) else "names"
        by_notation.setdefault(notation, []).append(entries[0])
    if "colours" not in by_notation:  # these can be matched both to names and to codes
        by_notation.pop("names with codes", None)

    def get_file_name(notation: str) -> str:
        return file_names[by_notation[notation][0]]

    def describe_notation(notation: str) -> str:
        file_name = get_file_name(notation)
        examples = [
            str(entry.name or entry.code)
            for entry in by_notation[notation]
            if file_names[entry] == file_name
        ]
        return f"{file_name} has {notation} ({', '.join(examples[:_MAX_LISTED_CLASSES])})"

    for first, second in itertools.combinations(by_notation, 2):
        if get_file_name(first) != get_file_name(second):
            raise InputError(
                f"{describe_notation(first)} and {describe_notation(second)}, so their classes "
                "cannot be matched. Identify the classes in the same way in all files, or add a "
                "field of codes to the features that have names."
            )


def _collect_user_codes(
    groups: dict[ClassKey, list[LabelClass]], file_names: dict[LabelClass, str]
) -> dict[ClassKey, int]:
    """Return for each class the first code from its files that no preceding class uses."""
    codes: dict[ClassKey, int] = {}
    for key, entries in groups.items():
        candidates = [(entry.code, entry) for entry in entries if entry.code is not None]
        if unused_codes := [code for code, _ in candidates if code not in codes.values()]:
            codes[key] = unused_codes[0]
        elif candidates:
            code, entry = candidates[0]
            log.warning(
                "%s gives %r the code %d, which another class has; it gets a new one.",
                file_names[entry],
                entry.name,
                code,
            )
    return codes


def match_names(names: Sequence[str], candidates: Sequence[str]) -> dict[int, int]:
    """Map the index of each name to the index of the equal candidate, where there is one.

    Case, extra whitespace and Unicode normalization form are ignored. If several candidates are
    equal, the last one is used.
    """
    candidate_indices = {make_name_key(name): index for index, name in enumerate(candidates)}
    return {
        index: candidate_indices[key]
        for index, key in enumerate(map(make_name_key, names))
        if key in candidate_indices
    }


def match_codes(codes: Sequence[int], candidates: Sequence[int]) -> dict[int, int]:
    """Map the index of each code to the index of the equal candidate, where there is one."""
    return {index: candidates.index(code) for index, code in enumerate(codes) if code in candidates}


def is_match_consistent(by_name: Mapping[int, int], by_code: Mapping[int, int]) -> bool:
    """Return whether every class that is matched by name has the same match by code."""
    return all(by_code.get(index) == match for index, match in by_name.items())


def has_name(legend: Legend, index: int) -> bool:
    """Return whether class `index` has a name. An unnamed class stores its code as its name."""
    return legend.names[index] != str(legend.codes[index])


def select_classes(
    legend: Legend, classes: Sequence[int | str] | None, map_name: str, option_name: str = "classes"
) -> list[int]:
    """Return the sorted legend indices of `classes`, given as names or codes; by default, all.

    A name takes precedence over an equal code. The error message has `map_name` and `option_name`.
    """
    if not classes:
        return list(range(len(legend)))
    candidates = [*map(str, legend.codes), *legend.names]
    requested = [str(value) for value in classes]
    # The command line splits its argument at commas, also those inside one name.
    if match_names([joined := ",".join(requested)], candidates):
        requested = [joined]
    matches = match_names(requested, candidates)
    if unknown := [value for index, value in enumerate(requested) if index not in matches]:
        raise InputError(
            f"{map_name} has no class {unknown[0]!r}. Pass `{option_name}` with some of "
            f"{', '.join(legend.names)}, or their codes."
        )
    return sorted({match % len(legend) for match in matches.values()})


def reuse_codes(legend: Legend, previous: Legend) -> Legend:
    """Return `legend` with the code and colour that `previous` gives to each of its names.

    The order of the classes is kept. A new name gets a code and a colour that `previous` does
    not use.
    """
    matches = match_names(legend.names, previous.names)
    # Gaps are filled last, because they may be the codes of classes that were removed before.
    max_code = max(previous.codes, default=0)
    all_codes = itertools.chain(range(max_code + 1, MAX_CODE + 1), range(1, max_code))
    unused_codes = (code for code in all_codes if code not in previous.codes)
    all_colours = (choose_default_colour("", index) for index in itertools.count())
    used_colours = previous.colours + legend.colours
    unused_colours = (colour for colour in all_colours if colour not in used_colours)
    codes = []
    colours = []
    for index, colour in enumerate(legend.colours):
        if index in matches:
            codes.append(previous.codes[matches[index]])
            colours.append(previous.colours[matches[index]])
        else:
            codes.append(next(unused_codes))
            colours.append(next(unused_colours) if colour in previous.colours else colour)
    return Legend(tuple(codes), legend.names, tuple(colours))


def match_map_classes(old: Legend, new: Legend) -> dict[int, int]:
    """Map the index of each class of an `old` map to its index in a `new` map, if it has one.

    Classes are matched by name. The remaining ones are matched by code if either has no name.
    """
    matches = match_names(old.names, new.names)
    matched_by_name = set(matches.values())
    for old_index, new_index in match_codes(old.codes, new.codes).items():
        is_unmatched = old_index not in matches and new_index not in matched_by_name
        if is_unmatched and not (has_name(old, old_index) and has_name(new, new_index)):
            matches[old_index] = new_index
    return matches


def match_classes(
    labels: Labels, map_legend: Legend, codes_known: bool = True
) -> tuple[list[str], list[int]]:
    """Match the classes of reference labels to those of a map, for a confusion matrix.

    Classes are matched by name. The remaining ones are matched by code, unless the names
    contradict the codes. `codes_known` says whether the author of the labels could know the map's
    codes; if not, labels that have only codes are rejected.

    Return the names of the map's classes followed by those of the unmatched label classes, and
    the index in that list of each label class.
    """
    legend = labels.legend
    matches = _match_label_classes(labels, map_legend, codes_known, "map")
    names = list(map_legend.names)
    for index, name in enumerate(legend.names):
        if index not in matches:
            log.warning("The map has no class %r, so all its pixels count as errors.", name)
            matches[index] = len(names)
            names.append(name)
        elif not has_name(map_legend, matches[index]):
            names[matches[index]] = name
    return names, [matches[index] for index in range(len(legend))]


def convert_to_model_classes(
    labels: Labels, model_legend: Legend, has_user_codes: bool, aliases: Mapping[str, str]
) -> Labels:
    """Return `labels` with the legend of a model, which must have all of their classes.

    `has_user_codes` says whether the model's codes came from its labels. `aliases` has the model's
    name for each class that a map among the labels has renamed.
    """
    legend = labels.legend
    names = [aliases.get(name, name) for name in legend.names]
    matches = match_names(names, model_legend.names)
    if len(matches) < len(legend):
        matches = _match_label_classes(labels, model_legend, has_user_codes, "model") | matches
    if unknown_names := [name for index, name in enumerate(legend.names) if index not in matches]:
        raise InputError(
            f"The labels have the class {', '.join(map(repr, unknown_names))}, and the initial "
            f"model has only {format_classes(model_legend, True)}. Fine-tuning cannot add a "
            "class: rename it with `legend`, exclude it with `unlabelled`, or train a new model."
        )
    indices = [matches[index] for index in range(len(legend))]
    return RemappedLabels.from_indices(labels, model_legend, indices, has_user_codes)


def _match_label_classes(
    labels: Labels, target: Legend, codes_known: bool, noun: str
) -> dict[int, int]:
    """Match by name and then by code. `noun` names the owner of `target` in messages."""
    legend = labels.legend
    matches = match_names(legend.names, target.names)
    if labels.has_user_codes:
        matches |= _match_remaining_by_code(labels, target, matches)
    if not matches:
        raise InputError(
            f"The labels have the classes {format_classes(legend, labels.has_user_codes)} and the "
            f"{noun} has "
            f"{format_classes(target, True)}: no name is in both. Name the classes as the "
            f"{noun} does, translate them with `legend`, or pass a `field` with its codes."
        )
    assumed_names = ", ".join(
        f"{legend.codes[index]} is {target.names[match]}"
        for index, match in matches.items()
        if not has_name(legend, index) and has_name(target, match)
    )
    if assumed_names and not codes_known:
        raise InputError(
            "The labels have only codes, and the model was trained on names, for which it "
            f"generated codes. By those codes, {assumed_names}. Pass `legend` with a CSV whose "
            "columns 'code' and 'name' define the labels' codes."
        )
    if assumed_names:
        log.warning(
            "The labels' codes are read as the %s's: %s. If not, pass `legend`.",
            noun,
            assumed_names,
        )
    return matches


def _match_remaining_by_code(
    labels: Labels, map_legend: Legend, by_name: dict[int, int]
) -> dict[int, int]:
    """Match the label classes that are not in `by_name` by code, where that is safe.

    Nothing is matched if an equal or a similar name has different codes on the two sides.
    """
    legend = labels.legend
    by_code = match_codes(legend.codes, map_legend.codes)
    if not is_match_consistent(by_name, by_code):
        return {}
    similar = {
        index: _find_similar_names(legend, index, map_legend)
        for index in range(len(legend))
        if index not in by_name
    }
    if any(indices and by_code.get(index) not in indices for index, indices in similar.items()):
        return {}
    may_be_translated = not any(has_name(legend, index) for index in by_name)
    matches = {}
    for index, match in by_code.items():
        if index in by_name:
            continue
        if not (has_name(legend, index) and has_name(map_legend, match)):
            matches[index] = match
        elif not labels.is_named and (similar[index] or may_be_translated):
            matches[index] = match
            log.warning(
                "%r is matched to %r, since both have the code %d.",
                legend.names[index],
                map_legend.names[match],
                legend.codes[index],
            )
    return matches


def _find_similar_names(legend: Legend, index: int, other: Legend) -> list[int]:
    """Return the indices in `other` of the names that contain, or are part of, that of `index`.

    For example, "bare soil" is similar to "bare".
    """
    if not has_name(legend, index):
        return []
    key = make_name_key(legend.names[index])
    return [
        other_index
        for other_index, other_key in enumerate(map(make_name_key, other.names))
        if has_name(other, other_index) and (key in other_key or other_key in key)
    ]


def format_classes(legend: Legend, show_codes: bool) -> str:
    """Return the class names as one text, optionally with each one's code."""
    return ", ".join(
        f"{name} ({code})" if show_codes and name != str(code) else name
        for code, name in zip(legend.codes, legend.names, strict=True)
    )
