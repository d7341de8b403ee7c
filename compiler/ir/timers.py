"""The layout of an in-kernel timer's record: 32 bits of nanoseconds, 20 of stream, 10 of event and 2 of kind."""

STREAM_SHIFT = 12
EVENT_SHIFT = 2
START, END, INSTANT, FINALIZE = range(4)
