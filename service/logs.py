"""Structured logs on standard error: JSON lines, or the same fields as text on a terminal."""

from __future__ import annotations

import json
import logging
import re
import sys
from datetime import UTC, datetime

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
# Nothing here logs a secret on purpose. This catches tokens and passwords inside other libraries' messages.
_SECRET = re.compile(r"loom_[\w-]{20,}|(?<=://)[^/\s:@]*:[^\s@]+(?=@)|(?<=password=)[^\s&]+")


class Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields = {name: value for name, value in vars(record).items() if name not in _STANDARD}
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        fields = {"message": record.getMessage(), **fields}
        fields = {name: _SECRET.sub("***", each) if isinstance(each, str) else each for name, each in fields.items()}
        time, level = datetime.fromtimestamp(record.created, UTC), record.levelname.lower()
        if self._as_json:
            return json.dumps({"time": time.isoformat(), "level": level, "logger": record.name, **fields}, default=str)
        message = fields.pop("message")
        return " ".join([f"{time:%H:%M:%S} {level:7} {message}", *(f"{name}={each}" for name, each in fields.items())])


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(as_json=not sys.stderr.isatty()))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("loomtune").setLevel(logging.INFO)
