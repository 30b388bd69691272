"""The package version, which outputs record and workers must share."""

VERSION = "0.3.0"
