"""A parallel loop over independent items."""

from ..jobs import HEADER_FIELDS, RowsJob
from .machine import NEXT_TASK, entry_point, fetch_add, invoke, record, record_reader

_FIELDS = HEADER_FIELDS + RowsJob._fields
_job_at = record_reader(record(_FIELDS))
_ARGUMENTS = 8 * len(_FIELDS)


def _worker(address: int) -> None:
    job = _job_at(address)
    first = fetch_add(address + NEXT_TASK, job.grain)
    while first < job.items:
        invoke(job.routine, (address + _ARGUMENTS, first, min(first + job.grain, job.items)))
        first = fetch_add(address + NEXT_TASK, job.grain)


def generate() -> str:
    return entry_point(_worker)
