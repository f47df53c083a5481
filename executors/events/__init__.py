"""What the compiler and its programs tell of themselves: to reports, the log, the profiler and the terminal."""

from executors.events.listening import Listener, built, fell_back, listeners, log, ran, stage

__all__ = ["Listener", "built", "fell_back", "listeners", "log", "ran", "stage"]
