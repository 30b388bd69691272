"""Task execution on local threads or a Dask cluster, and progress reporting."""
