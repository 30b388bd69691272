"""The wavelet pyramid and the block features: arrays in, arrays out."""
