"""Exceptions for invalid input, which the user must correct."""


class InputError(ValueError):
    """The input is invalid. The message gives the actual value, the expected value and a hint."""


class InvalidFilesError(InputError):
    """A set of input files is invalid. `faults` holds one message for each problem."""

    def __init__(self, faults: list[str]) -> None:
        super().__init__(faults)
        self.faults = faults

    def __str__(self) -> str:
        if len(self.faults) == 1:
            return self.faults[0]
        return "\n- ".join([f"The input has {len(self.faults)} faults:", *self.faults])
