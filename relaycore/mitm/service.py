"""All that depends on the settings, and so is replaced when they change."""

from typing import NamedTuple

from relaycore.mitm.recorder import TurnRecorder
from relaycore.turn import Engine


class Service(NamedTuple):
    engine: Engine
    recorder: TurnRecorder

    def close(self) -> None:
        self.engine.history.close()
        self.recorder.close()
