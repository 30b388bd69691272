"""Reading imagery: headers, mosaics, stacks, arrays, bands, nodata and masks.

`scan` opens files and `array_layout` opens xarray objects. Both return a `source.Source`, which
`conform` adapts to the read options and to a model.
"""
