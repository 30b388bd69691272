"""Job files, which describe a repeatable run from imagery to a published map and its report."""
