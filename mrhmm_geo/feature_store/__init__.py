"""The feature store: a Zarr group with a mosaic's pixels, validity and features."""
