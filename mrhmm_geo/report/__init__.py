"""Preview images of maps and imagery, plots, and the HTML report of a job."""
