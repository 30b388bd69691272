"""Extract the features of a mosaic once, then classify the feature store with each decoder.

Run it in the demo's directory. If it is interrupted, the next run resumes the unfinished step.
"""

import mrhmm_geo as mg

store_path = "ortho.zarr"  # or s3://bucket/ortho.zarr
print(mg.featurize("ortho/", store_path, overwrite="own"))

for decoder in "progressive", "joint":
    map_path = f"{decoder}.tif"
    print(mg.classify(store_path, "model.npz", map_path, decoder=decoder, overwrite="own"))
    print(f"Accuracy: {mg.evaluate(map_path, 'reference.tif').accuracy:.1%}")

print(mg.areas("progressive.tif"))
