"""The result of one of the doctor's checks."""

from enum import StrEnum
from typing import NamedTuple


class Grade(StrEnum):
    OK = "ok"
    NOT_RUN = "not run"
    FAILED = "FAILED"


class Finding(NamedTuple):
    name: str
    grade: Grade
    detail: str

    def __str__(self) -> str:
        return f"{self.grade:<8}{self.name}: {self.detail}"


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
