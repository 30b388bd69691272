"""The model and its algorithms: arrays in, arrays out."""
