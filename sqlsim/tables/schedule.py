"""Cron schedules. All arguments and results are naive UTC times, as in the catalog."""

from dataclasses import dataclass
from datetime import UTC, datetime
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from sqlsim.errors import SqlsimError, format_suggestion

CRON_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


@dataclass(frozen=True)
class Schedule:
    expression: str
    timezone: str

    def compute_next_run(self, timestamp: datetime) -> datetime:
        """Return the first scheduled time after `timestamp`."""
        local_time = timestamp.replace(tzinfo=UTC).astimezone(parse_timezone(self.timezone))
        text = str(self.expression).strip()
        try:
            # In the hour that repeats when clocks go back, the first times may be in the past.
            times = (
                run_time.astimezone(UTC)
                for run_time in CronSim(CRON_ALIASES.get(text.lower(), text), local_time)
            )
            next_run: datetime = next(
                run_time for run_time in times if run_time > timestamp.replace(tzinfo=UTC)
            )
        except (CronSimError, StopIteration) as error:
            raise SqlsimError(
                f"Bad schedule {self.expression!r}: {str(error).lower() or 'it matches no time'}. "
                f"Write five cron fields, as in '0 3 * * *', or one of {', '.join(CRON_ALIASES)}."
            ) from None
        return next_run.replace(tzinfo=None)


def parse_timezone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except LookupError, ValueError, OSError, TypeError:
        hint = (
            format_suggestion(name, available_timezones())
            or " Pass an IANA name such as 'Europe/Paris'."
        )
        raise SqlsimError(f"Unknown timezone {name!r}.{hint}") from None
