"""An observer that remembers events, and can end the work after some updates."""

import math

from engine.errors import Stopped


class Recorder:
    def __init__(self, stop_after=math.inf, by=Stopped):
        self.events, self.stop_after, self.by = [], stop_after, by

    def emit(self, kind, **fields):
        self.events.append({"kind": kind, **fields})

    def check(self):
        if len(self.of("step")) >= self.stop_after:
            raise self.by

    def of(self, kind, field=None):
        return [event[field] if field else event for event in self.events if event["kind"] == kind]
