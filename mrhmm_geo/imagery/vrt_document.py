"""The XML of a VRT, from which a task opens only the sources under its window.

GDAL parses all sources whenever it opens a VRT, so opening the file in every task would take time
quadratic in their number. A source affects only the pixels of its `DstRect`, so omitting the others
changes no pixel.
"""

from __future__ import annotations

import math
import posixpath
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from xml.etree import ElementTree

from mrhmm_geo.imagery.window_index import UNBOUNDED_WINDOW, WindowIndex
from mrhmm_geo.storage.filesystem import open_bytes
from mrhmm_geo.storage.paths import is_remote, to_gdal_path
from mrhmm_geo.window import Window

MAX_UNCROPPED_SOURCES = 600
"""Source elements up to which a document is not cropped. More take longer to parse, but let the
reads of a task share one open dataset."""

_SOURCE_TAGS = "SimpleSource", "ComplexSource", "AveragedSource"
_SOURCE_PATTERN = re.compile(
    "({})".format("|".join(rf"<{tag}\b.*?</{tag}>" for tag in _SOURCE_TAGS)), re.DOTALL
)
_UNSUPPORTED_PATTERN = re.compile(
    r'<!|.<VRTDataset|subclass\s*=\s*(?!"VRTSourcedRasterBand")', re.IGNORECASE | re.DOTALL
)
"""Comments, nested datasets, and warped or derived bands, to which every source may matter."""


@dataclass(frozen=True)
class VrtDocument:
    """The text of a VRT, split around its sources."""

    directory: str
    """GDAL's name of the directory to which the names of the sources are relative."""
    fragments: tuple[str, ...]
    windows: tuple[Window, ...]
    """The pixels that each fragment affects."""
    uses_source_masks: bool
    """Whether it may read a source's mask, which any of that source's sidecars can define."""

    @classmethod
    def read_file(cls, path: str) -> VrtDocument | None:
        """Read the VRT at `path`. Return None unless its sources can be omitted."""
        if path.startswith("/vsi"):
            return None
        with open_bytes(path) as file:
            content = file.read()
        try:
            text = content[content.index(b"<VRTDataset") :].decode()
            root = ElementTree.fromstring(text)
        except (ValueError, ElementTree.ParseError):  # GDAL's parser is more lenient
            return None
        # The text is split, because GDAL's own serialization rounds scales and lookup tables.
        parts = _SOURCE_PATTERN.split(text)
        elements = [element for element in root.iter() if element.tag in _SOURCE_TAGS]
        if (
            len(parts) != 2 * len(elements) + 1
            or _UNSUPPORTED_PATTERN.search(text)
            or b"<!" in content
        ):
            return None
        windows = [UNBOUNDED_WINDOW] * len(parts)
        windows[1::2] = [parse_target_window(element) or UNBOUNDED_WINDOW for element in elements]
        kept = [index for index, part in enumerate(parts) if part.strip()]
        # GDAL follows a link to the VRT before it resolves the names of the sources.
        directory = (
            posixpath.dirname(to_gdal_path(path))
            if is_remote(path)
            else str(Path(path).resolve().parent)
        )
        return cls(
            directory,
            tuple(parts[index] for index in kept),
            tuple(windows[index] for index in kept),
            uses_source_masks="mask" in text.lower(),
        )

    def crop(self, window: Window) -> VrtDocument:
        """Return a document that has the same pixels within `window`."""
        if len(self.fragments) <= MAX_UNCROPPED_SOURCES:
            return self
        indices = self._window_index.find_intersecting(window)
        return replace(
            self,
            fragments=tuple(self.fragments[index] for index in indices),
            windows=tuple(self.windows[index] for index in indices),
        )

    @cached_property
    def text(self) -> str:
        """The XML, which GDAL accepts in place of a file name."""
        return "".join(self.fragments)

    @cached_property
    def _window_index(self) -> WindowIndex:
        return WindowIndex(self.windows)


def parse_target_window(source: ElementTree.Element) -> Window | None:
    """Return the pixels of a VRT that its `source` element fills, or None if it does not say."""
    if (target := source.find("DstRect")) is None:
        return None
    try:
        x, y, width, height = (
            float(target.attrib[key]) for key in ("xOff", "yOff", "xSize", "ySize")
        )
    except (KeyError, ValueError):  # GDAL has defaults, and tolerates any text
        return None
    return Window(math.floor(y), math.floor(x), math.ceil(y + height), math.ceil(x + width))
