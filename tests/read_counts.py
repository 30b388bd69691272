"""Counts of what GDAL opens and decodes for the package."""

import threading
from collections import Counter

from mrhmm_geo.imagery.decode_cache import to_window
from mrhmm_geo.storage import gdal


def count_reads(monkeypatch):
    """Return a counter of `opens`, decoded `blocks`, and `xml_sources` of VRTs opened as text."""
    counts = Counter()
    lock = threading.Lock()

    class CountingReader(gdal.DatasetReader):
        def __init__(self, path, **options):
            with lock:
                counts.update(opens=1, xml_sources=path.count("<SourceFilename"))
            super().__init__(path, **options)

        def read(self, *arguments, window, **options):
            with lock:
                counts["blocks"] += len(list(to_window(window).iter_tiles(*self.block_shapes[0])))
            return super().read(*arguments, window=window, **options)

    monkeypatch.setattr(gdal, "DatasetReader", CountingReader)
    return counts
