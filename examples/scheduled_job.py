"""Run a job from a scheduler such as cron or Airflow, and fail if a quality gate fails.

Run it twice in the demo's directory: the second run is up to date. `deploy/job.toml` is a similar
job as a file, for `mrhmm-geo run`.
"""

import mrhmm_geo as mg

result = mg.run(
    {
        "images": "ortho/",
        "model": "model.npz",
        "output": "scheduled/classes.tif",
        "hold_unusual": True,
        "reference": {"labels": "reference.tif"},
    }
)
print(result)
if result.status == "held":
    raise SystemExit(f"The map was not published. See {result.report}.")
