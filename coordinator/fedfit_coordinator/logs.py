"""Log records that name the request which caused them, as lines of JSON."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime

request_id = ContextVar[str | None]("request_id", default=None)


class JsonFormatter(logging.Formatter):
    """A record's `fields`, given through `extra`, become keys of their own."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": request_id.get(),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
            **getattr(record, "fields", {}),
        }
        return json.dumps({key: value for key, value in entry.items() if value is not None})
