"""Train, predict and evaluate with xarray on a Dask cluster. Run it in the demo's directory."""

from dask.distributed import Client

import mrhmm_geo as mg

# For a remote cluster, use Client("tcp://scheduler:8786").
with Client(processes=False, host="127.0.0.1", protocol="tcp://", dashboard_address="127.0.0.1:0"):
    model = mg.train("ortho/", "training.gpkg", field="name")
    print(model)

    mosaic = mg.open_mosaic("ortho/")  # lazy (band, y, x)
    classes = mg.predict(mosaic, model)  # lazy (y, x)
    print(mg.evaluate(classes, "reference.tif"))
    mg.plot_map(classes).figure.savefig("predicted.png")

    print(mg.classify("ortho/", model, "from-cluster.tif", overwrite="own"))
